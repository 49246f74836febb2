"""A key applies to the swept choices that take it."""

from pathlib import Path

import pytest
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.support.errors import UserError

OWN = """
def narrow(hidden=1): ...
def wide(width=1, hidden=1, dropout=0): ...
def sized(size=1): ...
"""
ADAM = "optimizer=custom optimizer._target_=torch.optim.Adam"


@pytest.fixture(autouse=True)
def own():
    Path("own.py").write_text(OWN)


def configs(words):
    return compose_sweep(words.split()).configs


@pytest.mark.parametrize(
    ("sweep", "runs"),
    [
        (
            "optimizer=sgd,sam optimizer.rho=0.1,0.2",
            ["", "optimizer=sam optimizer.rho=0.1", "optimizer=sam optimizer.rho=0.2"],
        ),
        ("regularizer=none,sam optimizer.rho=0.1", ["", "optimizer=sam optimizer.rho=0.1"]),
        (
            "optimizer=sgd,adam optimizer.momentum=0.9 optimizer.eps=0.1",
            ["optimizer.momentum=0.9", "optimizer=adam optimizer.eps=0.1"],
        ),
        (
            f"{ADAM} optimizer=sam,custom optimizer.rho=1 optimizer.amsgrad=true optimizer.lr=2",
            [
                "optimizer=sam optimizer.rho=1 optimizer.lr=2",
                f"{ADAM} optimizer.amsgrad=true optimizer.lr=2",
            ],
        ),
        (
            f"{ADAM},torch.optim.Rprop optimizer.eps=1",
            [f"{ADAM} optimizer.eps=1", f"{ADAM} optimizer._target_=torch.optim.Rprop"],
        ),
        (
            "experiment=grokking optimizer=sgd,adamw optimizer.weight_decay=1",
            [
                "experiment=grokking optimizer=sgd optimizer.betas=[0.9,0.999] "
                "optimizer.weight_decay=1",
                "experiment=grokking optimizer.weight_decay=1",
            ],
        ),
        ("model=cnn,mlp model.depth=2,3", ["model=cnn", "model.depth=2", "model.depth=3"]),
        (
            "model=mlp,custom model._target_=own.narrow,own.wide model.width=4 model.hidden=5",
            [
                "model.width=4",
                "model=custom model._target_=own.narrow model.hidden=5",
                "model=custom model._target_=own.wide model.width=4 model.hidden=5",
            ],
        ),
        (
            "model=custom,cnn model._target_=own.wide regularizer=dropout,none",
            [
                "model=custom model._target_=own.wide model.dropout=0.2",
                "model=custom model._target_=own.wide",
                "model=cnn model.dropout=0.2",
                "model=cnn",
            ],
        ),
        (
            "data=digits,synthetic,custom data._target_=own.sized data.resize=4 data.size=2",
            ["data.resize=4", "data=synthetic", "data=custom data._target_=own.sized data.size=2"],
        ),
    ],
)
def test_a_sweep_has_the_runs_of_separate_commands(sweep, runs):
    assert configs(sweep) == [config for words in runs for config in configs(words)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer=sgd,adam optimizer.rho=0.1", "does not apply to sgd.*optimizer=sam"),
        ("optimizer=sgd,sam optimizer.roh=0.1", "no config key 'optimizer.roh'"),
        (f"{ADAM} optimizer=sgd,custom optimizer.amsgard=true", "not an argument.*'amsgrad'"),
        ("model=mlp,cnn model.heads=2", "no config key 'model.heads'"),
        ("data=digits,synthetic data.modulus=7", "does not apply to data=digits"),
        ("optimizer=rmsprop", "optimizer._target_=torch.optim.NAME"),
        ("optimizer=adam optimizer.betas=0.9,0.99", "takes a list"),
    ],
)
def test_a_key_that_no_choice_takes_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        plan_sweep(compose_sweep([*words.split(), "measures=[]"]))
