import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline.builders.model import build_module
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine import custom_optimizer
from gapscope.pipeline.engine.hardware import Budget
from gapscope.pipeline.engine.network import Gradients
from gapscope.pipeline.engine.optimizers import clipped
from gapscope.pipeline.engine.per_example import Dense, Factored
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.engine.state import State
from gapscope.pipeline.jobs.execute import complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.reference.verify import verify
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.labels import labels_of
from gapscope.pipeline.store.runs import Run
from gapscope.pipeline.store.tensors import read_tensors
from gapscope.pipeline.support.errors import UserError
from gapscope.pipeline.support.importing import user_object
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_runs import TINY, PauseAfter, finished, stored_arrays
from torch import optim
from torch.nn.functional import cross_entropy

SHORT = ["train.epochs=2", "seeds=3", "measures=[]", "probes.gap.points=2"]
CUSTOM = "optimizer=custom optimizer._target_="
SAM = "optimizer.base_optimizer=torch.optim.SGD optimizer.lr=0.1 optimizer.momentum=0.9"
LBFGS = f"{CUSTOM}torch.optim.LBFGS optimizer.max_iter=3 optimizer.history_size=4"
NORMALIZED = "model=custom model._target_=zoo.normalized"


@pytest.fixture(autouse=True)
def zoo():
    shutil.copy(Path(__file__).with_name("optimizer_zoo.py"), "zoo.py")


def planned(words):
    return plan_sweep(compose_sweep([*TINY, *SHORT, *words.split()]))


def job_of(words):
    return finished(*SHORT, *words.split())


def own(name, *arguments, **keys):
    """Makes a class of the zoo."""
    return lambda p: [user_object(f"zoo.{name}", "test")(p, *arguments, **keys)]


def torchs(kind, **keys):
    return lambda parameters: [kind(parameters, **keys)]


def muon_and_adamw(parameters):
    matrices, others = ([p for p in parameters if p.dim() == size] for size in (2, 1))
    return [optim.Muon(matrices, 0.02), optim.AdamW(others, 0.02, weight_decay=0.1)]


def split(parameters):
    return [optim.SGD(parameters[:2], 0.05, 0.9), optim.Adam(parameters[2:], 0.005)]


def plain_loop(job, seed, make, rate=lambda step: 1.0):
    """One seed's module after ordinary PyTorch training on the run's batches."""
    config, setup = job.config, Setup.of(job.config, torch.device("cpu"))
    module, train = build_module(config, setup.dataset, seed).train(), setup.samples.train
    x, y = train.inputs()[seed], train.labels[seed]
    optimizers = make(list(module.parameters()))
    schedulers = [optim.lr_scheduler.LambdaLR(each, rate) for each in optimizers]

    def closure(batch):
        module.zero_grad()
        loss = cross_entropy(module(x[batch]), y[batch])
        loss.backward()
        if config.optimizer.clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), config.optimizer.clip)
        return loss

    orders = [epoch_order("training", config.train.sampling, [seed], e, 100) for e in range(2)]
    for batch in torch.cat(orders).view(-1, config.train.batch_size):
        name = type(optimizers[0]).__name__
        if name not in ("LBFGS", "ClosureSam"):
            closure(batch)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step(*[partial(closure, batch)] * (name in ("LBFGS", "Sam", "ClosureSam")))
            scheduler.step()
    for each in (optimizers[0], getattr(optimizers[0], "base_optimizer", None)):
        if hasattr(each, "eval"):
            each.eval()
    return module


def assert_trained_as(job, make, tolerance=2e-5, **more):
    final = State.from_flat(read_tensors(job.folder.final))
    for seed in (0, job.config.seeds - 1):
        expected = plain_loop(job, seed, make, **more).state_dict()
        found = {name: final.model_tensors(seed)[name] for name in expected}
        torch.testing.assert_close(found, dict(expected), rtol=1e-3, atol=tolerance)


a_sam = partial(own, base_optimizer=optim.SGD, lr=0.1, momentum=0.9)
METHODS = {
    "optimizer.momentum=0.9 optimizer.nesterov=true optimizer.weight_decay=0.1": torchs(
        optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1
    ),
    "optimizer=adamw optimizer.betas=[0.5,0.9] optimizer.eps=1e-2 optimizer.clip=0.7": torchs(
        optim.AdamW, betas=(0.5, 0.9), eps=1e-2
    ),
    "optimizer.clip=0.9 optimizer.lr=0.3 model.width=64": torchs(optim.SGD, lr=0.3),
    "optimizer=sam optimizer.rho=0.5 optimizer.lr=0.1 optimizer.momentum=0.9 optimizer.clip=1": (
        a_sam("Sam", rho=0.5)
    ),
    f"optimizer=sam optimizer.lr=0.1 optimizer.momentum=0.9 {NORMALIZED}": a_sam("Sam"),
    "train.batch_size=full train.sampling=iid optimizer.lr=0.5": torchs(optim.SGD, lr=0.5),
    f"{CUSTOM}torch.optim.Adadelta": torchs(optim.Adadelta),
    f"{CUSTOM}zoo.Lars optimizer.clip=0.5 model=cnn": own("Lars"),
    f"{CUSTOM}zoo.Sam {SAM} optimizer.rho=0.5 seeds=5": a_sam("Sam", rho=0.5),
    f"{CUSTOM}zoo.ClosureSam {SAM} {NORMALIZED}": a_sam("ClosureSam"),
    f"{CUSTOM}zoo.split": split,
    f"{CUSTOM}zoo.ScheduleFree": own("ScheduleFree"),
    f"{CUSTOM}zoo.Sam optimizer.base_optimizer=zoo.ScheduleFree": lambda parameters: own(
        "Sam", user_object("zoo.ScheduleFree", "test")
    )(parameters),
}


@pytest.mark.filterwarnings("ignore:Seems like")
@pytest.mark.parametrize("words", METHODS)
def test_a_seed_trains_as_in_a_plain_loop(words, monkeypatch):
    monkeypatch.setattr(custom_optimizer, "MOST_TASKS", 3)
    assert_trained_as(job_of(words), METHODS[words])


def test_lbfgs_with_a_line_search_trains_as_in_a_plain_loop():
    keys = {"max_iter": 3, "history_size": 4, "line_search_fn": "strong_wolfe"}
    job = job_of(
        f"{LBFGS} optimizer.line_search_fn=strong_wolfe train.batch_size=full {NORMALIZED}"
    )
    assert_trained_as(job, torchs(optim.LBFGS, **keys), 2e-4)


def test_muon_leaves_the_biases_to_adamw_and_says_so():
    words = f"{CUSTOM}torch.optim.Muon optimizer.lr=0.02 train.batch_size=50"
    assert "AdamW updates 1.bias and 3.bias" in " ".join(planned(words).notices)
    assert_trained_as(job_of(words), muon_and_adamw, 2e-3)  # it rounds to bfloat16


def test_the_launch_says_which_methods_are_called():
    assert "Nothing calls its swap()." in " ".join(planned(f"{CUSTOM}zoo.Swapping").notices)
    notices = " ".join(planned(f"{CUSTOM}zoo.ScheduleFree").notices)
    assert "weights that eval() gives" in notices and "Nothing calls" not in notices


def test_a_schedule_scales_each_groups_own_rate():
    job = job_of(f"{CUSTOM}zoo.split optimizer.schedule=cosine optimizer.warmup=0.4")

    def rate(step):
        return (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 8)) / 2

    assert_trained_as(job, split, rate=rate)


@pytest.mark.parametrize(
    "words",
    [
        "optimizer=sam optimizer.momentum=0.9 optimizer.nesterov=true optimizer.clip=0.5",
        f"{CUSTOM}torch.optim.Muon optimizer.schedule=cosine",
        f"{LBFGS} optimizer.lr=0.1",
        f"{CUSTOM}zoo.Sam {SAM} train.mixup=0.3 model.dropout=0.2",
        f"{CUSTOM}zoo.Hoarder",
        f"{CUSTOM}zoo.Lars",
        f"{CUSTOM}zoo.ScheduleFree",
    ],
)
def test_a_run_paused_again_and_again_equals_an_undisturbed_one(words):
    whole, pauses = job_of(f"{words} store=whole"), 0
    pieced = replace(whole, config=replace(whole.config, store="pieced"))
    while not pieced.is_done():
        try:
            complete(pieced, PauseAfter(7))
        except InterruptedError:
            pauses += 1
    assert pauses > 1
    np.testing.assert_equal(stored_arrays(pieced), stored_arrays(whole))


class Killed(BaseException):
    pass


class KilledAfterACheckpoint(PauseAfter):
    """The run goes on after one checkpoint, and then dies without another."""

    saved = False

    def pausing(self):
        asked = super().pausing()
        if asked and self.saved:
            raise Killed
        return asked

    def paused(self):
        self.saved, self.left = True, 4


@pytest.mark.parametrize(
    "words",
    [
        "optimizer=sam train.label_smoothing=0.1 train.augment=[crop,flip] model.dropout=0.2",
        f"{CUSTOM}zoo.Sam {SAM} train.mixup=0.3 train.augment=zoo.noise",
        f"{CUSTOM}zoo.Hoarder",
    ],
)
def test_the_steps_that_a_kill_loses_are_taken_again_alike(words):
    whole, kills = job_of(f"{words} probes.along_training=4 measures=[norms] store=whole"), 0
    pieced = replace(whole, config=replace(whole.config, store="pieced"))
    while not pieced.is_done() and kills < 50:
        try:
            complete(pieced, KilledAfterACheckpoint(7))
        except Killed:
            kills += 1
    assert kills > 1
    np.testing.assert_equal(stored_arrays(pieced), stored_arrays(whole))


def test_optimizers_that_outgrow_memory_give_the_same_numbers(monkeypatch):
    words = f"{CUSTOM}zoo.Hoarder train.stop_loss=1e-9"
    kept = job_of(f"{words} store=kept")
    monkeypatch.setattr(custom_optimizer, "STATE_BUDGET", Budget(0))
    np.testing.assert_equal(stored_arrays(job_of(f"{words} store=files")), stored_arrays(kept))


def test_further_steps_and_twins_go_on_as_with_the_built_in_optimizer():
    common = "optimizer.lr=0.05 optimizer.momentum=0.9 optimizer.schedule=cosine "
    common += "measures=[trajectory,certificates] probes.gradient_series.steps=100 "
    common += "probes.gradient_series.series=8 probes.frozen_series.steps=100 "
    common += "probes.gradient_series.keep=true probes.frozen_series.keep=true"
    built_in = stored_arrays(job_of(common))
    custom = stored_arrays(job_of(f"{CUSTOM}torch.optim.SGD {common}"))
    compared = [name for name in built_in if name.endswith(".series") or "twin" in name]
    assert len(compared) > 3
    for name in compared:
        np.testing.assert_allclose(custom[name], built_in[name], 1e-2, 1e-4, err_msg=name)


def test_verify_takes_a_closure_and_full_batches():
    words = f"{LBFGS} optimizer.lr=0.1 train.batch_size=full model.depth=0 data.n_train=30"
    checks = verify(compose_sweep([*TINY, *words.split()]).configs[0])
    made = [check for check in checks if not check.skipped]
    assert len(made) >= 2
    assert [check for check in made if not check.passed] == []


def test_an_optimizers_draws_belong_to_the_seed_and_the_step():
    def moves(words):
        job = job_of(f"{CUSTOM}zoo.Noise model.width=100 {words}")
        first, last = (read_arrays(f, "weights.") for f in (job.folder.initial, job.folder.final))
        return (last["1.weight"] - first["1.weight"]).reshape(job.config.seeds, -1)

    among = moves("seeds=3")
    np.testing.assert_array_equal(moves("seeds=1 first_seed=2 store=alone")[0], among[2])
    assert among.var(1) == pytest.approx([10] * 3, rel=0.06)
    assert abs(np.corrcoef(among)[0, 1]) < 0.05


def test_an_error_on_infinite_gradients_ends_the_seed_as_diverged():
    job = job_of(f"{CUSTOM}zoo.Polar optimizer.lr=1e14")
    assert read_arrays(job.folder.final)["progress.outcome"].tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer=custom", "Add optimizer._target_="),
        ("optimizer=torch.optim.Adam", "use optimizer=custom optimizer._target_=torch.optim.Adam"),
        ("optimizer._target_=zoo.Lars", "Remove it, or use optimizer=custom"),
        ("optimizer.rho=0.1", "does not apply to sgd.*optimizer=sam"),
        ("optimizer.nesterov=true", "needs a momentum"),
        ("optimizer=adam optimizer.betas=[0.9]", "two numbers"),
        ("optimizer=adam optimizer.betas=[0.9,1]", r"betas\[1\]=1.0 is out of range"),
        ("train.batch_size=all", "set it to full"),
        (f"{CUSTOM}zoo.Lar", "Lars"),
        (f"{CUSTOM}zoo.Lars optimizer.trusts=1", "not an argument of zoo.Lars.*'trust'"),
        (f"{CUSTOM}zoo.Sam", "missing.*base_optimizer"),
        (f"{CUSTOM}torch.optim.Adam optimizer.lr=-1", "Invalid learning rate"),
        (f"{CUSTOM}zoo.nothing", "returns a int"),
        (f"{CUSTOM}zoo.Noise optimizer.schedule=cosine", "has a group without one"),
        (f"{CUSTOM}zoo.Counting", r"cannot be checkpointed: .*counter is a count"),
        (f"{CUSTOM}zoo.Sharing", "keeps state outside itself"),
        (f"{CUSTOM}zoo.SecondOrder", "create_graph.*Recorder"),
        (f"{CUSTOM}zoo.Lenient", "create_graph.*Recorder"),
        (f"{CUSTOM}zoo.Backward", "calls backward"),
        (f"{CUSTOM}zoo.Sophia", r"update_hessian\(\)"),
        (f"{CUSTOM}zoo.TwoSteps", r"first_step\(\)"),
        (f"{CUSTOM}zoo.Sam optimizer.base_optimizer=zoo.Sophia", r"update_hessian\(\)"),
        (f"{CUSTOM}zoo.scheduled", "returns a scheduler"),
        (f"{CUSTOM}torch.optim.SparseAdam", "raised RuntimeError.*Recorder"),
    ],
)
def test_a_mistake_is_refused_before_training(words, message):
    with pytest.raises(UserError, match=message):
        planned(words)


def test_the_source_is_part_of_the_id_and_shows_in_the_tables():
    before = planned(f"{CUSTOM}zoo.Lars").jobs[0]
    Path("zoo.py").write_text(Path("zoo.py").read_text().replace("trust=0.02", "trust=0.03"))
    after = planned(f"{CUSTOM}zoo.Lars").jobs[0]
    assert before.id != after.id
    assert (
        len({label["optimizer.version"] for label in labels_of([Run([before]), Run([after])])}) == 2
    )


def test_a_config_file_may_hold_a_custom_optimizers_keys():
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/lars.yaml").write_text("{name: custom, _target_: zoo.Lars, trust: 0.1}")
    sweep = compose_sweep(["optimizer=lars", "optimizer.lr=2"], config_dir="conf")
    assert sweep.configs[0].optimizer.arguments == {"trust": 0.1, "lr": 2}


def test_a_full_batch_is_the_run_whose_batch_is_the_training_set():
    assert len({job.id for job in planned("train.batch_size=full,100").jobs}) == 1
    labels = labels_of(
        [Run([j]) for j in planned("train.batch_size=full data.n_train=50,100").jobs]
    )
    assert "train.batch_size" not in labels[0]


@pytest.mark.parametrize(
    ("words", "run"),
    [
        ("optimizer.momentum=0.9", "r247e1a2176a2"),
        ("optimizer=sgld", "r108d3eb2ce3c"),
        ("optimizer=adamw train.sampling=iid", "rc9a6f1a21638"),
    ],
)
def test_the_ids_of_release_0_4_0_stay(words, run):
    assert planned(words).jobs[0].id == run


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 9), st.floats(0.1, 30), st.booleans())
def test_clipping_scales_the_whole_gradient_to_the_limit(batch, positions, width, limit, factored):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(batch), dtype=torch.float64)
    x, d, bias = draw(2, batch * positions, 7), draw(2, batch * positions, width), draw(2, width)
    sums = {"weight": Factored(x, Dense(d), positions), "bias": bias}
    found = clipped(Gradients(torch.zeros(2, batch), sums, None), limit, factored)
    whole = torch.cat([(d.mT @ x).flatten(1), bias], 1)
    expected = whole * (limit / (whole.norm(dim=1, keepdim=True) / batch + 1e-6)).clamp(max=1)
    torch.testing.assert_close(
        torch.cat([found.sum(name).flatten(1) for name in sums], 1), expected
    )
