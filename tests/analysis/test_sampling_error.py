"""The shared error against closed forms, and against simulations in which the truth is known."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from gapscope.analysis.families import AnalysisSettings, gap
from gapscope.analysis.record import Facts, Record
from gapscope.analysis.sampling_error import overlaps_of, shared_errors
from gapscope.pipeline.probes.gap import _sketch, example_keys
from pytest import approx

FACTS = Facts(1, 1, 1, "regression", 1, 1, 1, 1, "sgd", 0.0)


def record_of(losses, rows):
    """`losses` and `rows` hold the (seeds, examples) losses and numbers of both sets."""
    (keys,) = example_keys(torch.arange(max(each.max() for each in rows) + 1.0))
    seeds = np.arange(len(losses[0]))
    probe = {"shared.steps": np.ones(1), "train_labels": seeds}
    for name, values, chosen in zip(("train", "test"), losses, rows, strict=True):
        probe[f"{name}_loss"] = values.mean(1)[:, None]
        probe[f"{name}_loss_deviation"] = values.std(1)[:, None]
        probe[f"{name}_examples"] = np.sort(keys.numpy()[chosen])[:, :256]
    pairs = zip(torch.tensor(losses[1]), rows[1], strict=True)
    probe["test_loss_sketch"] = np.stack(
        [_sketch(each[None], keys[chosen]) for each, chosen in pairs]
    )
    facts = replace(FACTS, seeds=len(seeds), n_train=rows[0].shape[1], n_test=rows[1].shape[1])
    return Record(facts, seeds >= 0, seeds, seeds, {"gap": probe})


def subsets(random, seeds, pool, n, m):
    """Training sets from one pool, and one test set."""
    train = np.stack([random.permutation(pool)[:n] for _ in range(seeds)])
    return train, np.tile(pool + np.arange(m), (seeds, 1))


def resplit(random, seeds, pool, n, m):
    """Both sets anew from one pool."""
    orders = np.stack([random.permutation(pool) for _ in range(seeds)])
    return orders[:, :n], orders[:, n : n + m]


def fresh(random, seeds, pool, n, m):
    rows = np.arange(seeds * (n + m)).reshape(seeds, -1)
    return rows[:, :n], rows[:, n:]


def simulated(random, rows, seed_share, train_scale=1.0):
    """Losses of variance 1, of which `seed_share` is a seed's and the rest an example's."""
    hardness = random.standard_normal(max(each.max() for each in rows) + 1)
    train, test = (
        np.sqrt(1 - seed_share) * hardness[chosen]
        + np.sqrt(seed_share) * random.standard_normal(chosen.shape)
        for chosen in rows
    )
    return record_of((train_scale * train, test), rows)


def results_of(record):
    return {result.measure: result for result in gap.compute(record, AnalysisSettings())}


@pytest.mark.parametrize(
    ("draw", "pool", "expected"),
    [
        (subsets, 1000, (1, 1, 0)),
        (subsets, 4000, (0.25, 1, 0)),
        (resplit, 1500, (2 / 3, 1 / 3, 2 / 3)),
        (fresh, 0, (0, 0, 0)),
    ],
)
def test_the_keys_tell_how_many_examples_seeds_share(draw, pool, expected):
    random = np.random.default_rng(0)
    record = simulated(random, draw(random, 10, pool, 1000, 500), 0)
    assert astuple(overlaps_of(record)) == approx(expected, abs=0.03)


@pytest.mark.parametrize("seed_share", [0, 0.5, 0.9])
def test_only_what_the_seeds_losses_have_in_common_is_shared(seed_share):
    random = np.random.default_rng(0)
    record = simulated(random, subsets(random, 30, 4000, 1000, 2000), seed_share)
    found, common = shared_errors(record, "loss"), 1 - seed_share
    assert found.train**2 == approx(common / 4000, rel=0.25)
    assert found.test**2 == approx(common / 2000, rel=0.25)
    assert found.gap**2 == approx(common / 2000 + common / 4000, rel=0.25)


def test_a_net_that_interpolates_still_has_the_luck_of_its_training_set():
    random = np.random.default_rng(0)
    record = simulated(random, subsets(random, 3, 100, 100, 2000), 0, train_scale=0)
    found, variance = shared_errors(record, "loss"), record.probes["gap"]["test_loss_deviation"][0]
    assert found.train == 0
    assert found.gap**2 == approx(variance**2 * (1 / 2000 + 1 / 100))


@pytest.mark.parametrize(
    ("draw", "seeds", "pool"),
    [(subsets, 1, 200), (subsets, 6, 200), (subsets, 6, 600), (resplit, 6, 300), (fresh, 6, 0)],
)
def test_the_whole_error_of_a_gap_is_its_scatter_over_fresh_data(draw, seeds, pool):
    random = np.random.default_rng(0)
    records = (simulated(random, draw(random, seeds, pool, 200, 100), 0.3) for _ in range(200))
    gaps = [results_of(record)["loss_gap"] for record in records]
    scatter = np.std([each.statistics()[0] for each in gaps])
    assert np.sqrt(np.mean([each.total_error() ** 2 for each in gaps])) == approx(scatter, rel=0.2)


@pytest.mark.parametrize(("data", "pool"), [("digits", 1297), ("npz", 100)])
def test_a_record_without_sketches_takes_the_most_that_its_seeds_can_share(data, pool):
    probe = {"train_loss": 0.5, "test_loss": 0.5, "test_loss_deviation": 2.0}
    probe = {name: np.full((4, 1), value) for name, value in probe.items()}
    facts, seeds = replace(FACTS, n_train=100, n_test=500), np.arange(4)
    found = shared_errors(Record(facts, seeds >= 0, seeds, seeds, {"gap": probe}, data), "loss")
    assert found.gap**2 == approx(4 / 500 + 4 / pool)


@pytest.mark.parametrize("seeds", [2, 3])
def test_a_few_seeds_that_agree_by_chance_keep_the_error_of_their_data(seeds):
    random = np.random.default_rng(0)
    records = (simulated(random, fresh(random, seeds, 0, 100, 100), 1.0) for _ in range(100))
    gaps = [results_of(record)["loss_gap"] for record in records]
    errors = np.array([each.total_error().item() for each in gaps])
    assert errors.min() > 0.7 * np.sqrt(2 / 100 / seeds)  # the scatter alone can be 0
    assert (np.abs([each.values.mean() for each in gaps]) < 1.96 * errors).sum() >= 92


def test_no_mistake_on_the_test_set_does_not_make_the_error_certain():
    probe = {"train_error": np.zeros((1, 1)), "test_error": np.zeros((1, 1))}
    one = np.ones(1, bool)
    record = Record(replace(FACTS, n_train=100, n_test=500), one, one, one, {"gap": probe})
    assert shared_errors(record, "error").gap == approx(1 / 500, rel=0.01)


def test_the_largest_gap_is_each_seeds_own_so_far():
    test = np.array([[0.0, 3, 1], [0, 1, 2]])
    probe = {"shared.steps": np.arange(3), "train_loss": 0 * test, "test_loss": test}
    probe["test_loss_deviation"] = np.array([[1.0, 2, 4]] * 2)
    seeds = np.arange(2)
    found = results_of(Record(FACTS, seeds >= 0, seeds, seeds, {"gap": probe}))
    assert found["max_loss_gap"].values.tolist() == [[0, 3, 3], [0, 1, 2]]
    assert found["max_loss_gap"].shared_error[-1] == approx(
        found["loss_gap"].shared_error[1:].mean()
    )
