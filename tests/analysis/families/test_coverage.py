"""Which training each family covers, and that its guarantee holds under what it covers."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.analysis.coverage import Method, methods_of
from gapscope.analysis.families import FAMILIES, family, information
from gapscope.analysis.record import Facts
from gapscope.pipeline import load
from gapscope.pipeline.builders.batches import seed_batch
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine.regularizers import TEST_SET, WHOLE_SET
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.reference.curvature import dense_hessian
from tiny_runs import TINY, example_losses, finished
from torch.nn import functional

PAGE = (Path(__file__).parents[3] / "docs" / "measures.md").read_text(encoding="utf-8")
TABLE = re.findall(r"^\| `([^`]+)`[^|]*((?:\| (?:yes|no) ){4})\|$", PAGE, re.MULTILINE)
FOR_ANY_TRAINING = ("certificates", "pacbayes", "supersample", "stability", "norms", "flatness")
PLAIN = Facts(10, 100, 100, "classification", 10, 50, 20, 1, "sgd", 1e-5, supersample=True)
PER_EXAMPLE = ["train.label_smoothing=0.2", "model.dropout=0.3", "train.augment=[crop,flip]"]
SHORT = ["train.epochs=2", "optimizer.lr=0.1", "data.resize=4", "seeds=1"]


def planned(*overrides):
    return plan_sweep(compose_sweep([*TINY, *overrides]))


def covers(name, facts, measure=None):
    return not (family(name).obstacle(facts) or family(name).uncovered(facts).get(measure))


@pytest.mark.parametrize(("overrides", "cells"), TABLE, ids=[row[0] for row in TABLE])
def test_the_table_in_the_docs_is_what_the_families_say(overrides, cells):
    facts = planned(*overrides.split(), "train.supersample=true", "measures=[]").jobs[0].facts
    of_noise = [("trajectory", "hurst"), ("tails", "bg_index"), ("topology", None)]
    columns = [("information", None), ("kernel", "bound_kernel_steps"), ("trajectory", "bound_fbm")]
    said = [cell == "yes" for cell in re.findall("yes|no", cells)]
    found = [covers(name, facts, measure) for name, measure in columns + of_noise]
    assert found == said + said[-1:] * 2
    assert all(covers(name, facts) for name in (*FOR_ANY_TRAINING, "kernel", "trajectory"))


def test_an_optimizer_of_a_new_name_is_covered_by_no_theorem():
    assert len(TABLE) == 16
    facts = replace(PLAIN, optimizer="lion")
    notes = [each.obstacle(facts) or "".join(filter(None, each.uncovered(facts).values()))
             for each in FAMILIES]  # fmt: skip
    refusing = {each.name for each, note in zip(FAMILIES, notes, strict=True) if "lion" in note}
    assert refusing == {"information", "kernel", "trajectory"}


def test_one_note_names_every_obstacle():
    methods = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "clip": 1.0, "mixup": 0.2}
    methods |= {"label_smoothing": 0.1, "dropout": 0.1, "augment": "my.cutmix", "coupled": True}
    facts = replace(PLAIN, **methods, augment_mixes=True, departure="it clips", full_batch=True)
    assert set(Method) - methods_of(facts).keys() == {Method.AUGMENTATION}
    note = information.obstacle(replace(facts, optimizer="sam", batch_size=1))
    named = ["sam", "Nesterov", "clipping", "mixup", "my.cutmix", "batch norm", "it clips"]
    assert all(word in note for word in [*named, "batch of one"])
    assert not any(word in note for word in ("smoothing", "dropout", "decay", "full"))
    note = family("supersample").obstacle(replace(PLAIN, task="x", supersample=False, seeds=1))
    assert all(word in note for word in ("classification", "paired", "Raise seeds"))


def test_what_does_not_apply_is_said_at_launch_and_costs_no_probe_or_replay(run):
    keys = [*SHORT, "optimizer.momentum=0.5", "train.mixup=0.2", "train.batch_size=full"]
    finished(*keys, "measures=[]")
    asked = planned(*keys, "measures=[information,topology,tails]")
    assert set(asked.jobs[0].probes) == {"gap", "spectra"}
    assert not any("replayed" in notice for notice in asked.notices)
    rows = run([*TINY, *keys, "measures=[information,topology,tails,trajectory]"])
    rows = rows[rows.variant == "standard"].set_index("measure")
    assert "momentum and mixup" in rows.note["bound_logdet"]
    assert "momentum, mixup and full batches" in rows.note["bound_fbm"]
    for name in ("bound_logdet", "bg_index", "ph_dim_loss", "hurst"):
        assert rows.status[name] == "not_applicable"
        assert any(rows.note[name] in notice for notice in asked.notices)
    assert rows.status["diameter"] == "ok" and "failed" not in set(rows.status)


def training_gradients(model, batch):
    """(examples, parameters) of a perceptron with one hidden layer, by the chain rule."""
    first, bias, second, last_bias = (each.detach().double() for each in model.parameters())
    x, (mask,) = batch.x.flatten(1).double(), batch.masks.values()
    gate = ((x @ first.T + bias) > 0) * mask.double()
    hidden = (x @ first.T + bias) * gate
    outer = (hidden @ second.T + last_bias).softmax(1) - batch.y.double()
    inner = outer @ second * gate
    parts = inner[:, :, None] * x[:, None], inner, outer[:, :, None] * hidden[:, None], outer
    return torch.cat([part.flatten(1) for part in parts], 1)


def test_gradients_are_the_regularized_ones_and_losses_the_plain_ones(run):
    few = ["probes.covariance.points=2", "probes.hessian.vectors=2", "probes.perturbation.draws=1"]
    keys = [*TINY, *SHORT, *PER_EXAMPLE, *few, "optimizer=sgld"]
    rows = run([*keys, "measures=[information,flatness,norms]"])
    rows, study = rows[rows.variant == "standard"].set_index("measure"), load("o")
    (name,), setup = study.runs, Setup.of(study.index.jobs[0].config, torch.device("cpu"))
    model, data, whole = study.model(name, 0), study.data(name, 0), study.probe(name, "covariance")
    train, test = (
        training_gradients(model, seed_batch(setup, 0, split, purpose, 10))
        for split, purpose in ((setup.samples.train, WHOLE_SET), (setup.samples.test, TEST_SET))
    )
    c = 0.1**2 / 1e-5
    scaled = c * train.T.cov() / 20
    shift = (train.mean(0) - test.mean(0)).square().sum() - test.var(0).sum() / 100
    logdet = torch.logdet(torch.eye(len(scaled)) + scaled) / 2
    for array, expected in (("trace", scaled.trace()), ("logdet", logdet), ("shift", c * shift)):
        assert whole[array][0, -1] == pytest.approx(float(expected), rel=1e-3)

    gap = study.probe(name, "gap")
    ends = [
        gap[f"{split}_loss_{end}"] for split in ("train", "test") for end in ("lowest", "highest")
    ]
    assert rows["mean"]["subgaussian_r"] == pytest.approx(np.ptp(ends) / 2)
    with torch.no_grad():
        outputs = model(data.x_train)
    plain = functional.cross_entropy(outputs, data.y_train, reduction="none")
    assert gap["train_loss_highest"][0, -1] == pytest.approx(float(plain.max()), rel=1e-5)
    top = torch.linalg.eigvalsh(dense_hessian(model, example_losses, data.x_train, data.y_train))[
        -1
    ]
    assert rows["mean"]["hessian_top_eigenvalue"] == pytest.approx(float(top), rel=1e-3)
    others = outputs.scatter(1, data.y_train[:, None], -np.inf).amax(1)
    margins = outputs[range(100), data.y_train] - others
    np.testing.assert_allclose(study.probe(name, "norms")["margins"][0], margins, atol=1e-5)


def test_a_draw_that_a_batch_shares_is_the_same_for_both_whole_sets():
    Path("views.py").write_text("import torch\ndef lit(x, y): return x + torch.rand(()), y\n")
    job = planned("train.augment=views.lit", "seeds=1", "measures=[information]").jobs[0]
    assert "covariance" in job.probes
    setup = Setup.of(job.config, torch.device("cpu"))

    def added(split, purpose, step):
        return seed_batch(setup, 0, split, purpose, step).x - split.inputs()[0]

    sets = (setup.samples.train, WHOLE_SET), (setup.samples.test, TEST_SET)
    now, later = (torch.cat([added(*each, step) for each in sets]) for step in (3, 4))
    assert now.std() < 1e-6 and later.std() < 1e-6 and abs(now.mean() - later.mean()) > 1e-3


@pytest.mark.parametrize("optimizer", ["sgd", "sgld"])
def test_a_large_full_batch_loses_only_the_published_log_dets(run, monkeypatch, optimizer):
    keys = [*TINY, *SHORT, "train.batch_size=full", f"optimizer={optimizer}"]
    keys += ["measures=[information]", "probes.hessian.vectors=2"]
    whole = run(keys).set_index(["measure", "variant"])["mean"].dropna()
    monkeypatch.setattr(information, "_LARGEST_SIDE", 50)
    rows = run([*keys, "out=large"]).set_index(["measure", "variant"])
    lost = whole.index.difference(rows["mean"].dropna().index)
    assert set(rows.status[lost]) == {"not_applicable"} and len(lost) == 6 + 3 * (
        optimizer != "sgd"
    )
    assert set(lost.get_level_values("variant")) == {"published"}
    kept = whole.drop(lost)
    np.testing.assert_allclose(rows["mean"][kept.index], kept, rtol=1e-4)
