import numpy as np
import pandas as pd
from gapscope.analysis import rank_measures


def sweep():
    generator = np.random.default_rng(0)
    rows = [
        {"run": f"r{width}", "model.width": width, "seed": seed, "measure": name, "value": value}
        for width in range(6)
        for seed in range(3)
        for name, value in zip(
            ("train_loss", "test_loss", "loss_gap", "norm"), generator.random(4), strict=True
        )
    ]
    return pd.DataFrame(rows)


def test_a_network_in_two_runs_is_ranked_once_with_the_measures_of_both():
    once = sweep()
    added = once[once.measure == "norm"].assign(measure="plugin")
    again = pd.concat([once, added]).assign(run=lambda table: table.run + " again")
    expected = rank_measures(pd.concat([once, added]), bootstrap=0)
    pd.testing.assert_frame_equal(rank_measures(pd.concat([once, again]), bootstrap=0), expected)
    # A copy of some seeds gives way to the run that has them all, wherever it stands.
    partly = pd.concat([again[again.seed == 0], once, added])
    pd.testing.assert_frame_equal(rank_measures(partly, bootstrap=0), expected)


def test_rounded_losses_that_agree_do_not_make_one_network():
    table = sweep()
    table.loc[table.measure.isin(["train_loss", "test_loss"]), "value"] = 0.31
    assert rank_measures(table, bootstrap=0).runs.tolist() == [6]


def test_a_network_counts_once_whatever_its_seed():
    once = sweep()
    expected = rank_measures(once, bootstrap=0)
    renumbered = once.assign(seed=once.seed + 7)
    for again in (renumbered.assign(run=once.run + " again"), renumbered[once.seed == 1]):
        found = rank_measures(pd.concat([once, again]), bootstrap=0)
        pd.testing.assert_frame_equal(found, expected)


def test_networks_that_only_guess_are_not_one_network():
    table = sweep()
    table.loc[table.measure.isin(["train_loss", "test_loss"]), "value"] = np.log(2)
    assert rank_measures(table, bootstrap=0).runs.tolist() == [6]
