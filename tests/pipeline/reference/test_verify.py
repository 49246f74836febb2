import pytest
from gapscope.pipeline import cli
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import per_example
from gapscope.pipeline.reference import trajectory
from gapscope.pipeline.reference.verify import verify

SMALL = ["model.width=6", "train.batch_size=16", "data.n_test=64"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.depth=2", "optimizer=sgld", "optimizer.schedule=cosine"],
        ["model=cnn", "optimizer.lr=0.1"],
        ["model.dropout=0.2", "train.label_smoothing=0.1", "train.augment=[crop,flip]"],
        ["data=synthetic", "model.depth=0", "optimizer.lr=0.001"],
    ],
    ids=["mlp", "cnn", "regularized", "batch larger than the model"],
)
def test_every_number_agrees_with_its_reference_library(overrides):
    checks = verify(compose_sweep([*SMALL, *overrides]).configs[0])
    sgd = "optimizer=sgld" not in overrides
    libraries = [check.library for check in checks if not check.skipped]
    assert (libraries.count("BackPACK"), libraries.count("plain loop")) == (10 + 3 * sgd, sgd)
    assert [check for check in checks if not check.passed and not check.skipped] == []


def test_verify_fails_on_a_wrong_gram_matrix_and_says_what_it_skipped(monkeypatch, capsys):
    product = per_example.product
    monkeypatch.setattr(per_example, "product", lambda a, b: 1.001 * product(a, b))
    monkeypatch.setattr(trajectory, "ball_radius", lambda points: None)
    assert cli.main(["verify", *SMALL]) == 1
    printed = capsys.readouterr().out
    assert "DIFFERS" in printed
    assert "cyminiball is not installed" in printed
