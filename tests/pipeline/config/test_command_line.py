"""Overrides, limits and config folders, as a user meets them."""

from pathlib import Path

import pytest
from gapscope.pipeline import cli, load
from gapscope.pipeline.config.compose import compose_sweep

TINY = ["seeds=2", "train.epochs=1", "measures=[]", "model.width=4"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "model.width=range(8,8)"], "has no values"),
        (["model.width=8,16"], "Add -m"),
        (["data.path=my data/year=2024/a,b.csv"], "\"data.path='my data/year=2024/a,b.csv'\""),
        (["seeds=100000000"], "seeds=100000000"),
        (["model.width=1000000000"], "model.width=1000000000"),
        (["model.width=100000", "model.depth=3"], "model.width=100000"),
        (["-m", "first_seed=range(1000000000)"], "first_seed"),
        (["model._target_=my_nets.Net"], "Add model=custom"),
    ],
)
def test_a_slip_is_refused_with_its_remedy(capsys, words, message):
    assert cli.main(["run", *words]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not Path("outputs").exists()


def test_two_spellings_of_one_number_are_one_run():
    assert cli.main(["run", "-m", "optimizer.lr=1e-3,0.001", *TINY]) == 0
    assert len(load().runs) == 1


def test_the_command_line_outranks_an_experiment_which_outranks_the_site(write):
    site = "# @package _global_\nseeds: 3\nstore: big/runs\ntrain: {epochs: 7, batch_size: 9}"
    write(Path("~/.config/gapscope/site/default.yaml").expanduser(), site)
    write("mine/experiment/own.yaml", "# @package _global_\nseeds: 4\ntrain: {epochs: 8}")
    (config,) = compose_sweep(["experiment=own", "seeds=5"], config_dir="mine").configs
    assert (config.seeds, config.train.epochs, config.train.batch_size) == (5, 8, 9)
    assert config.store == "big/runs"


def test_a_site_can_be_chosen_and_a_group_can_gain_an_option(write):
    write(Path("~/.config/gapscope/site/lab.yaml").expanduser(), "# @package _global_\nseeds: 3")
    write("mine/model/wide.yaml", "defaults: [mlp]\nwidth: 512")
    (config,) = compose_sweep(["site=lab", "model=wide"], config_dir="mine").configs
    assert (config.seeds, config.model["width"]) == (3, 512)
