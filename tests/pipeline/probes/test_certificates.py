"""The hold-out and twin certificates, from the data to the words."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.analysis.families import certificates
from gapscope.analysis.record import Record
from gapscope.analysis.results import CommonSettings
from gapscope.pipeline import Recorder, load
from gapscope.pipeline.builders.loss import build_loss
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.builders.twins import without_fold
from gapscope.pipeline.cli import main
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.probes.certificates import Twin
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.store.arrays import read_arrays
from scipy.stats import beta
from tiny_runs import TINY, PauseAfter, finished, stored_arrays, summary_of
from torch import nn

CERTIFIED = ["measures=[certificates]", "train.epochs=3", "optimizer.lr=0.1", "probes.gap.points=2"]
OWN_CODE = """
import torch
from torch import nn

class Net(nn.Sequential):
    def __init__(self, input_shape, num_outputs, width, tracked=True):
        norm = nn.BatchNorm1d(width, track_running_stats=tracked)
        first, last = nn.Linear(input_shape[0], width), nn.Linear(width, num_outputs)
        super().__init__(first, norm, nn.ReLU(), nn.Dropout(0.2), last)

weighted = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0]))
"""


def limit(errors, size, delta):
    return beta.ppf(1 - delta, errors + 1, size - errors)


def rows(*overrides):
    summary = summary_of([*TINY, *CERTIFIED, *overrides])
    return summary[summary.variant == "standard"].set_index("measure")


def blobs(rng, size, classes=3, noise=1.0):
    y = rng.integers(classes, size=size)
    return np.eye(classes, 4)[y] * 2 + noise * rng.standard_normal((size, 4)), y


def fold_of(job, size):
    return without_fold(Setup.of(job.config, torch.device("cpu")), size)


@pytest.fixture
def twin_tensors(monkeypatch):
    """The last weights and buffers of each twin that is trained, by seed."""
    found, original = {}, Twin.on_seed_end

    def keep(self, stack):
        for place, seed in enumerate(stack.seeds):
            found[seed] = {k: v[place].clone() for k, v in (stack.weights | stack.buffers).items()}
        original(self, stack)

    monkeypatch.setattr(Twin, "on_seed_end", keep)
    return found


def test_the_certificates_equal_those_of_a_plain_loop():
    summary_of([*TINY, *CERTIFIED, "seeds=3", "data.label_noise=0.2", "optimizer.momentum=0.5"])
    study = load("o")
    job, seed = study.index.jobs[0], 2
    twin, fold = fold_of(job, 33)
    own, lacking = twin.samples.of_seeds([seed]), fold.examples.of_seeds([seed])
    lacking = lacking.part(slice(size := int(fold.counted[seed, 0].sum())))
    assert size == 33 and not set(lacking.rows[0].tolist()) & set(own.train.rows[0].tolist())

    orders = torch.cat([epoch_order("training", "shuffle", [seed], e, 100) for e in range(3)])
    start, data = study.model(job.id, seed, initial=True).train(), study.data(job.id, seed)
    x, y, loss = own.train.inputs()[0], own.train.labels[0], build_loss(job.config)
    h, _ = train(start, loss, x, y, job.config.optimizer, orders.view(-1, 20))
    predicted = study.model(job.id, seed)(data.x_test).argmax(1)
    errors = int((h(lacking.inputs()[0]).argmax(1) != lacking.labels[0]).sum())
    differ = int((h(own.test.inputs()[0]).argmax(1) != predicted).sum())
    expected = {
        "risk_holdout": limit(int((predicted != data.y_test).sum()), 100, 0.05),
        "risk_twin": min(1, limit(errors, 33, 0.025) + limit(differ, 100, 0.025)),
        "twin_fold_error": errors / 33,
        "twin_disagreement": differ / 100,
    }
    found = study.seeds[study.seeds.seed == seed].set_index("measure").value
    assert found[list(expected)].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("source", ["npz", "table"])
def test_nothing_of_the_twin_depends_on_its_fold(source, twin_tensors, monkeypatch):
    Path("mine.py").write_text(OWN_CODE)
    rng = np.random.default_rng(0)
    x, y = blobs(rng, 240)
    if source == "table":
        x[rng.random(len(x)) < 0.2, 1] = np.nan
        # The usual split is by class, so other labels would move rows to the test set.
        split = np.arange(240) >= 200, []
        monkeypatch.setattr("gapscope.pipeline.data.table.features.choose_test", lambda *_: split)

    def trained(name):
        np.savez(name, x=x[:200], y=y[:200], x_test=x[200:], y_test=y[200:])
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(f"{name}.csv", index=False)
        data = [f"data.path={name}.npz"] if source == "npz" else [f"data.path={name}.csv"]
        data += [f"data={source}", "data.n_train=200", "data.n_test=40"]
        data += ["data.target=y"] if source == "table" else []
        model = ["model=custom", "model._target_=mine.Net", "train.loss=mine.weighted"]
        steps = ["optimizer=sgld", "train.stop_loss=0.55", "train.epochs=8", "seeds=1"]
        return finished(*CERTIFIED, *data, *model, *steps), twin_tensors.pop(0)

    first, before = trained("first")
    changed = fold_of(first, 58)[1].examples.rows[0].numpy()
    x[changed], y[changed] = 300 * rng.standard_normal((58, 4)), 2
    second, after = trained("second")
    assert before.keys() == after.keys() and "1.running_mean" in before
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert not np.allclose(*(stored_arrays(job)["weights.0.weight"] for job in (first, second)))


@pytest.mark.parametrize("optimizer", ["sam", "custom optimizer._target_=torch.optim.RMSprop"])
def test_no_regularizer_lets_the_fold_reach_the_twin(optimizer, twin_tensors):
    Path("views.py").write_text("def blend(x, y): return (x + x.mean(0)) / 2, y\n")
    rng = np.random.default_rng(0)
    x, y = 1 + rng.standard_normal((240, 1, 4, 4)), rng.integers(3, size=240)
    keys = [*CERTIFIED, *f"optimizer={optimizer}".split(), "optimizer.clip=1", "seeds=1"]
    keys += ["train.mixup=1", "train.label_smoothing=0.1", "model.dropout=0.2"]
    keys += ["train.augment=[crop,flip,views.blend]", "data.n_train=200", "data.n_test=40"]

    def trained(name):
        np.savez(name, x=x[:200], y=y[:200], x_test=x[200:], y_test=y[200:])
        return finished(*keys, "data=npz", f"data.path={name}.npz"), twin_tensors.pop(0)

    first, before = trained("first")
    changed = fold_of(first, 58)[1].examples.rows[0].numpy()
    x[changed], y[changed] = 30 * rng.standard_normal((58, 1, 4, 4)), 2
    second, after = trained("second")
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    assert not np.allclose(*(stored_arrays(job)["weights.1.weight"] for job in (first, second)))


def test_the_twin_has_the_runs_noise_and_masks(twin_tensors, monkeypatch):
    Path("mine.py").write_text(OWN_CODE)
    np.savez("blobs", **dict(zip("xy", blobs(np.random.default_rng(0), 600), strict=True)))
    monkeypatch.setattr(Twin, "twin", lambda self: self.setup)
    model = ["model=custom", "model._target_=mine.Net", "data=npz", "data.path=blobs.npz"]
    final = stored_arrays(finished(*CERTIFIED, *model, "optimizer=sgld", "seeds=2"))
    assert np.array_equal(twin_tensors[1]["0.weight"], final["weights.0.weight"][1])


def test_adding_the_family_neither_replays_nor_changes_the_run(caplog):
    plain = finished(*CERTIFIED, "seeds=2", "measures=[]")
    with caplog.at_level("INFO", "gapscope"):
        added = finished(*CERTIFIED, "seeds=2")
    assert "Starting twin" in caplog.text and "Starting training" not in caplog.text
    at_once = finished(*CERTIFIED, "seeds=2", "store=other")
    assert plain.id == added.id == at_once.id
    np.testing.assert_equal(stored_arrays(added), stored_arrays(at_once))


def test_a_paused_twin_resumes_to_the_same_numbers():
    keys = [*CERTIFIED, "seeds=2", "optimizer=adam", "model=nin", "model.width=2", "model.depth=1"]
    whole, paused_twin = finished(*keys, "store=whole"), False
    for _ in range(40):
        try:
            job = finished(*keys, control=PauseAfter(12))
            break
        except InterruptedError:
            paused_twin |= bool(list(Path("outputs/runs").glob("*/checkpoint-twin*")))
    assert paused_twin
    np.testing.assert_equal(stored_arrays(job), stored_arrays(whole))


def test_certificates_fail_in_at_most_delta_of_the_seeds():
    """The data are drawn from a finite population, so the true error is known exactly."""
    rng, failures = np.random.default_rng(0), []
    population, labels = blobs(rng, 100_000)
    for number in range(60):
        pool, test = rng.integers(len(labels), size=300), rng.integers(len(labels), size=100)
        parts = {"x": population[pool], "x_test": population[test]}
        np.savez(f"d{number}", **parts, y=labels[pool], y_test=labels[test])
        data = ["data=npz", f"data.path=d{number}.npz", "data.standardize=false"]
        job = finished(*CERTIFIED, *data, "model.depth=0", "seeds=5", f"first_seed={5 * number}")
        final = stored_arrays(job)
        logits = final["weights.1.weight"] @ population.T + final["weights.1.bias"][..., None]
        risk = (logits.argmax(1) != labels).mean(1)
        probes = {name: read_arrays(job.folder.probe(key)) for name, key in job.probes.items()}
        record = Record(job.facts, np.ones(5, bool), np.arange(5), final["progress.step"], probes)
        found = [certificates.compute(record, CommonSettings(delta=d))[:2] for d in (0.05, 0.4)]
        failures.append([[each.values < risk for each in results] for results in found])
    rates = np.mean(failures, (0, 3))  # (δ, certificate)
    assert (rates <= [[0.05], [0.4]]).all()
    assert rates[1, 0] > 0.15, "the hold-out certificate is tight enough to fail at times"


@pytest.mark.parametrize("copies", [1, 4])
def test_random_labels_get_no_certificate_even_if_rows_are_copied(copies):
    rng = np.random.default_rng(copies)
    x, y = rng.standard_normal((400, 30)), rng.integers(10, size=400)
    np.savez("random", x=np.tile(x, (copies, 1)), y=np.tile(y, copies))
    fit = ["model.width=64", "optimizer=adam", "optimizer.lr=0.03", f"train.epochs={24 // copies}"]
    sizes = [f"data.n_train={300 * copies}", f"data.n_test={80 * copies}", "train.batch_size=50"]
    found = rows("data=npz", "data.path=random.npz", *sizes, *fit, "seeds=10")
    assert found["mean"]["train_error"] < 0.05
    seeds = load("o").seeds
    assert seeds.value[seeds.bounds == "risk"].min() >= 0.85
    assert found.vacuous["risk_twin"] and ("share their input" in found.note["risk_twin"]) == (
        copies > 1
    )


@pytest.mark.parametrize("test_set", ["split off", "given", "recorded"])
def test_a_frequent_input_with_a_random_label_hides_no_errors(test_set):
    """No classifier errs on less than 0.3 × ½ of these data."""
    rng = np.random.default_rng(0)
    x, y = blobs(rng, 3000, classes=2, noise=0.1)
    blank = rng.random(3000) < 0.3
    x[blank], y[blank] = 0, rng.integers(2, size=blank.sum())
    if test_set == "recorded":
        model, x, y = nn.Linear(4, 2, bias=False), torch.tensor(x).float(), torch.tensor(y)
        model.weight.data = torch.eye(2, 4)
        sets = (x[:2000], y[:2000]), (x[2000:], y[2000:])
        Recorder("o", model, nn.CrossEntropyLoss(), *sets, measures=["certificates"]).finish()
    else:
        given = {"x": x[:2000], "y": y[:2000], "x_test": x[2000:], "y_test": y[2000:]}
        np.savez("blank", **(given if test_set == "given" else {"x": x, "y": y}))
        search = ["probes.posterior.steps=40", "probes.posterior.draws=5000"]
        data = ["data=npz", "data.path=blank.npz", "model.depth=0", "seeds=1"]
        summary_of([*CERTIFIED, *data, *search, "measures=[certificates,pacbayes]"])
    risks = load("o").seeds.query("bounds == 'risk'").value.dropna()
    assert len(risks) == (1 if test_set == "recorded" else 3) and risks.min() > 0.15


@pytest.mark.parametrize(
    ("overrides", "holdout", "reason"),
    [
        (["data=synthetic", "optimizer.lr=0.001"], "not_applicable", "classification"),
        (["data.n_test=5"], "not_applicable", "data.n_test"),
        (["data.n_train=20"], "ok", "data.n_train"),
    ],
)
def test_a_run_that_cannot_be_certified_says_why(overrides, holdout, reason):
    found = rows("seeds=2", *overrides)
    assert (found.status["risk_holdout"], found.status["risk_twin"]) == (holdout, "not_applicable")
    assert reason in found.note["risk_twin"] and np.isnan(found["mean"]["risk_twin"])


def test_a_net_that_predicts_from_its_batch_has_no_certificate():
    Path("mine.py").write_text(OWN_CODE)
    np.savez("blobs", **dict(zip("xy", blobs(np.random.default_rng(0), 600), strict=True)))
    model = ["model=custom", "model._target_=mine.Net", "+model.tracked=false"]
    found = rows("seeds=1", "data=npz", "data.path=blobs.npz", *model)
    assert found.status["risk_twin"] == "not_applicable"
    assert "rest of its batch" in found.note["risk_holdout"]


@pytest.mark.parametrize("broken", [[1], [0, 1]])
def test_a_diverged_twin_costs_its_seed_the_twin_certificate_only(broken, monkeypatch):
    def blow_up(self, stack, lr):
        for place in (place for place, seed in enumerate(stack.seeds) if seed in broken):
            stack.weights["1.weight"][place] = torch.nan

    monkeypatch.setattr(Twin, "before_step", blow_up)
    found = rows("seeds=2")
    assert (found.seeds["risk_holdout"], found.seeds["risk_twin"]) == (2, 2 - len(broken))
    assert "twin's training blew up" in found.note["risk_twin"]
    assert load("o").seeds.set_index(["measure", "seed"]).status["risk_twin", 1] == "diverged"


def test_the_outputs_set_certificates_beside_the_test_error_and_in_words(capsys):
    keys = [*TINY, *CERTIFIED, "seeds=2", "optimizer=sgld", "data.label_noise=0,0.2", "out=o"]
    assert main(["run", "-m", *keys, "measures=[certificates,information]"]) == 0
    assert main(["report", "o", "analysis.delta=0.01"]) == 0
    first = load("o").summary.drop_duplicates("measure").set_index("measure")["mean"]
    claim = (
        f"True error at most {np.ceil(first['risk_twin'] * 1000) / 10:.1f}%, with 99% confidence, "
        f"without test labels. Measured: {first['test_error']:.1%}."
    )
    assert claim in " ".join(capsys.readouterr().out.split())
    assert claim in Path("o/report.html").read_text()
    table = Path("o/tables/summary.md").read_text().partition("## Standard variant")[2]
    names = [word for word in table.split() if word in first.index]
    assert names[:3] == ["test_error", "risk_holdout", "risk_twin"]
    drawn = (
        pd.read_csv("o/figures/true_error.csv").drop_duplicates("measure").set_index("measure").y
    )
    assert drawn["risk_twin"] == pytest.approx(first["risk_twin"])
    assert drawn["bound_error"] == pytest.approx(first["train_error"] + first["bound_error"])


def test_a_recorder_gives_the_hold_out_certificate():
    x, y = map(torch.tensor, blobs(np.random.default_rng(0), 200))
    model, sets = nn.Linear(4, 3), ((x[:100].float(), y[:100]), (x[100:].float(), y[100:]))
    measures = ["certificates", "pacbayes", "stability"]
    Recorder("o", model, nn.CrossEntropyLoss(), *sets, measures=measures).finish()
    found = load("o").summary.set_index("measure")
    errors = int((model(sets[1][0]).argmax(1) != sets[1][1]).sum())
    assert found["mean"]["risk_holdout"] == pytest.approx(limit(errors, 100, 0.05))
    for name, reason in (
        ("risk_twin", "twin"),
        ("stability_loss", "twin"),
        ("pacbayes_kl", "initial"),
    ):
        assert found.status[name] == "not_applicable" and reason in found.note[name]
