import importlib
import re
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gapscope.pipeline import load
from gapscope.pipeline.builders.loss import build_loss
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.builders.twins import with_swap, without_fold
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.data.loading import load_dataset
from gapscope.pipeline.engine import backends, threads
from gapscope.pipeline.engine.network import Mask, Network
from gapscope.pipeline.engine.regularizers import Key, Regularizers, draw_mask
from gapscope.pipeline.engine.rng import beta_draws, keyed_bits, torch_seed
from gapscope.pipeline.engine.stack import Stack
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.probes.ops.logdet import SetGradients
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import add_to_study
from gapscope.pipeline.support.errors import UserError
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from tiny_runs import TINY, PauseAfter, finished, stored_arrays
from torch.func import functional_call
from torch.nn import functional

CPU = torch.device("cpu")
SHORT = ["train.epochs=2", "seeds=3", "measures=[]", "optimizer.lr=0.1"]
PER_EXAMPLE = [
    "model.dropout=0.2",
    "train.label_smoothing=0.1",
    "train.augment=[crop,flip,own.noise]",
]
ALL = [*PER_EXAMPLE, "train.mixup=0.5"]
OWN = """
import os, random, threading, time
import numpy as np
import torch
from torch import nn
from torch.nn import functional

def noise(x, y):
    scale = random.random() + np.random.rand()
    return x.add_(float(os.environ.get("STRENGTH", 0.1)) * scale * torch.randn_like(x)), y

def slow_noise(x, y):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(1e-3)  # another thread gets its turn
    return noise(x, y)

def cutmix(x, y):
    if random.random() < 0.8:
        return x, y
    x[..., :4] = x.roll(1, 0)[..., :4]
    soft = functional.one_hot(y, 10).double()
    return x, (soft + soft.roll(1, 0)) / 2

def centre(x, y): return x - 1e-3 * x.mean(0), y
def swap_labels(x, y): return x, y.flip(0)
def soften(x, y): return x, 0.5 * functional.one_hot(y, 10) + 0.05
def only_x(x, y): return x
def smaller(x, y): return x[..., 1:], y
def arrays(x, y): return x.numpy(), y
def root(x, y): return x.sqrt(), y
def unseeded(x, y): return x + np.random.default_rng().random(), y
def doubled(x, y): return x, 2.0 * functional.one_hot(y, 10)
def broken(x, y): return x.nothing, y

def records():
    rows = torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
    return [({"size": x, "kind": (x[1] > 0).long()}, int(x[0] > 0)) for x in rows]

class OneLogit(nn.Linear):
    def __init__(self, width): super().__init__(3, 1)
    def forward(self, size, kind): return super().forward(size)[:, 0] + kind

def blur(x, y): return x | {"size": x["size"] + 0.1 * torch.randn_like(x["size"])}, 0.1 + 0.8 * y
binary = nn.BCEWithLogitsLoss()
WEIGHTS = torch.arange(1.0, 11)
weighted = nn.CrossEntropyLoss(WEIGHTS)
def hinge(outputs, y): return (1 - outputs.gather(1, y[:, None]) + outputs).relu().mean()
"""


@pytest.fixture(autouse=True)
def own_code():
    Path("own.py").write_text(OWN)


@cache
def composed(*overrides):
    return compose_sweep([*TINY, *SHORT, "out=o", *overrides])


def planned(*overrides):
    """Composing takes longer than these runs, so plain `train.` keys are set on its result."""
    own = [
        each
        for each in overrides
        if re.fullmatch(r"(train\.\w+|model\.dropout)=(\[[\w.,]*\]|[^,]*)", each)
    ]
    sweep = deepcopy(composed(*(each for each in overrides if each not in own)))
    for config in sweep.configs:
        for group, name, text in (re.split(r"[.=]", each, maxsplit=2) for each in own):
            value = yaml.safe_load(f"[{text.strip('[]')}]" if name == "augment" else text)
            (config.model if group == "model" else vars(config.train))[name] = value
    return plan_sweep(sweep)


def trained(*overrides):
    plan = planned(*overrides)
    add_to_study(plan.out, plan.jobs, "gapscope run")
    for job in plan.jobs:
        complete(job, Unattended())
    return load("o")


def setup_of(*overrides):
    return Setup.of(planned(*overrides).jobs[0].config, CPU)


def first_stack(setup):
    seeds = setup.config.seed_numbers
    rows = torch.arange(len(seeds))
    return Stack.of(setup.initial_state(), rows, seeds, setup.samples, setup.network)


def key(seeds=50, count=200, step=0):
    return Key("training", tuple(range(seeds)), step, 0, count, CPU)


def example_loss(config, labels):
    """The loss of a batch with hard labels, written with torch's own functions."""
    name, smoothing = config.train.loss, config.train.label_smoothing
    if name == "own.hinge":
        return importlib.import_module("own").hinge
    if config.data.task == "regression":
        return functional.mse_loss
    if name == "squared_error":
        return lambda out, y: functional.mse_loss(
            out, torch.eye(10)[y] * (1 - smoothing) + smoothing / 10
        )
    options = {"label_smoothing": smoothing}
    if name == "own.weighted":
        options["weight"] = torch.arange(1.0, 11) / (labels + 1.0).mean()
    return lambda out, y: functional.cross_entropy(out, y, reduction="none", **options).mean()


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.label_smoothing=0.2"],
        ["train.mixup=0.4"],
        ["train.augment=[crop,flip]"],
        ["train.augment=own.cutmix"],
        ["model.dropout=0.3", "model.depth=2"],
        ["model.dropout=0.3", "model=cnn"],
        ["model.dropout=0.3", "model=nin", "optimizer.lr=0.01"],
        [
            "model.dropout=0.3",
            "model=transformer",
            "data=modular",
            "data.modulus=13",
            "data.n_test=20",
        ],
        ALL,
        ["train.mixup=1", "data=synthetic", "optimizer.lr=0.001"],
        ["train.mixup=1", "train.loss=own.hinge"],
        ["train.mixup=1", "train.label_smoothing=0.2", "train.loss=squared_error"],
        ["train.label_smoothing=0.2", "train.loss=own.weighted"],
    ],
    ids=" ".join,
)
def test_a_seed_ends_at_the_weights_of_a_plain_loop_with_the_same_draws(overrides):
    study = trained(*overrides)
    run, config = study.runs[0], study.index.jobs[0].config
    data, model = study.data(run, 2), study.model(run, 2, initial=True).train()
    optimizer = torch.optim.SGD(model.parameters(), config.optimizer.lr)
    loss = example_loss(config, load_dataset(config.data).y)
    for batch in (batches := list(study.batches(run, 2))):
        x, y, draws = data.x_train[batch.positions], data.y_train[batch.positions], batch.draws
        for name in config.train.augment:
            if name == "crop":  # a digit's corner is black
                padded = functional.pad(x, (1, 1, 1, 1), value=float(data.x_train.min()))
                corners = zip(padded, draws["shifts"] + 1, strict=True)
                x = torch.stack([image[:, i : i + 8, j : j + 8] for image, (i, j) in corners])
            elif name == "flip":
                x = torch.where(draws["flips"].view(-1, 1, 1, 1), x.flip(-1), x)
            else:
                own, seed = importlib.import_module("own"), int(draws["function_seeds"][0])
                own.random.seed(seed), np.random.seed(seed % 2**32), torch.manual_seed(seed)
                x, y = getattr(own, name.removeprefix("own."))(x, y)
        share, partners = 1.0, slice(None)
        if config.train.mixup:
            share, partners = draws["shares"][0], draws["partners"]
        x = share * x + (1 - share) * x[partners]
        torch.testing.assert_close(batch.x, x.to(batch.x))
        outputs = functional_call(model, batch.masks, x.to(batch.x))
        optimizer.zero_grad()
        (share * loss(outputs, y) + (1 - share) * loss(outputs, y[partners])).backward()
        optimizer.step()
    assert len(batches) == 10 and bool(batch.masks) == bool(config.model["dropout"])
    final = study.model(run, 2)
    torch.testing.assert_close(final.state_dict(), model.state_dict(), rtol=1e-3, atol=2e-5)
    # The gap is measured without any regularizer.
    plain = build_loss(config)(final(data.x_train), data.y_train).mean()
    assert study.probe(run, "gap")["train_loss"][2, -1] == pytest.approx(plain.item(), 1e-4)


@pytest.mark.parametrize("loss", ["auto"])
def test_a_function_takes_dict_inputs_and_softens_the_labels_of_one_logit(loss):
    own = ["data=custom", "data._target_=own.records", "data.n_test=20", f"train.loss={loss}"]
    own += ["model=custom", "model._target_=own.OneLogit", "train.augment=own.blur"]
    study = trained(*own)
    run = study.runs[0]
    data, model = study.data(run, 1), study.model(run, 1, initial=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in study.batches(run, 1):
        noise = batch.x["size"] - data.x_train["size"][batch.positions]
        assert 0.05 < noise.std() < 0.2
        soft = 0.1 + 0.8 * data.y_train[batch.positions]
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model(**batch.x), soft).backward()
        optimizer.step()
    torch.testing.assert_close(study.model(run, 1).state_dict(), model.state_dict())
    with pytest.raises(UserError, match="integers"):
        planned(*own, "train.mixup=1")


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(0, 10**8), st.integers(0, 2**31))
def test_keyed_bits_are_those_of_splitmix64(seed, step, word):
    z = (torch_seed("any", seed) + ((step << 32) + word) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    found = keyed_bits("any", (5, seed), step, range(word, word + 2), CPU)
    assert int(found[1, 0]) % 2**64 == z ^ z >> 31


def test_crops_flips_and_partners_are_uniform_and_independent():
    images, labels = torch.zeros(50, 200, 1, 32, 16), torch.zeros(50, 200, dtype=torch.long)
    regularizers = Regularizers(("crop", "flip"), 1.0, classes=2, fill=torch.zeros(()))
    draws = regularizers.apply(images, labels, {}, key()).draws
    down, right = draws["shifts"].unbind(2)
    cells = np.bincount((((down + 4) * 5 + right + 2) * 2 + draws["flips"]).flatten())
    assert len(cells) == 9 * 5 * 2 and stats.chisquare(cells).pvalue > 1e-3
    assert (draws["partners"].sort().values == torch.arange(200)).all()
    moves = np.bincount(((draws["partners"] - torch.arange(200)) % 200).flatten())
    assert stats.chisquare(moves).pvalue > 1e-3


@pytest.mark.parametrize("alpha", [0.2, 4.0])
def test_the_shares_of_mixup_follow_the_beta_distribution(alpha):
    shares = torch.stack([beta_draws("any", (0, 1, 2), step, alpha, CPU) for step in range(400)])
    assert stats.kstest(shares.flatten(), stats.beta(alpha, alpha).cdf).pvalue > 1e-3
    assert not torch.equal(shares[:128], shares[128:256])


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_masks_drop_at_their_rate_independently_and_keep_the_mean(rate):
    mask = Mask(torch.Size([3, 7]), rate)
    first = draw_mask(key(), "a", mask)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert stats.binomtest(int((first == 0).sum()), first.numel(), rate).pvalue > 1e-3
    others = [draw_mask(key(step=1), "a", mask), draw_mask(key(), "b", mask)]
    for other in [*others, *(first.roll(1, axis) for axis in range(4))]:
        assert abs(np.corrcoef(first.flatten(), other.flatten())[0, 1]) < 4 / first.numel() ** 0.5


def test_a_crop_pads_each_channel_with_black_as_it_is_standardized():
    images = np.random.default_rng(0).integers(1, [80, 160, 250], (300, 8, 8, 3), np.uint8)
    np.savez("colours.npz", x=images, y=np.arange(300) % 2)
    setup = setup_of("data=npz", "data.path=colours.npz", "data.n_test=20", "train.augment=crop")
    stack, lowest = first_stack(setup), setup.dataset.x.amin((0, 2, 3))  # that of the value 1
    step = setup.dataset.x[:, 0].unique()[1] - lowest[0]
    steps = step * setup.dataset.raw_scale[0] / setup.dataset.raw_scale
    cropped = stack.training_batch(stack.samples.train, "any").x
    torch.testing.assert_close(cropped.amin((0, 1, 3, 4)), lowest - steps.flatten())


def test_a_paused_run_resumes_to_the_same_numbers():
    overrides = [*ALL, "measures=[certificates]"]
    whole = planned(*overrides).jobs[0]
    job, surveys, pauses = replace(whole, config=replace(whole.config, store="paused")), {}, 0
    complete(whole, Unattended(), surveys)
    while not job.is_done():
        try:
            complete(job, PauseAfter(7), surveys)
        except InterruptedError:
            pauses += 1
    assert pauses >= 2
    np.testing.assert_equal(stored_arrays(job), stored_arrays(whole))


def test_a_seed_does_not_depend_on_its_stack_or_on_other_threads(monkeypatch):
    overrides = [*SHORT, *ALL, "train.augment=[crop,flip,own.slow_noise]"]
    alone = read_arrays(finished(*overrides, "seeds=1", "first_seed=4").folder.final, "weights.")
    division = threads.Division(2, threads.Team(3, 1))
    monkeypatch.setattr(threads, "divide_cores", lambda *given, **options: division)
    together = read_arrays(finished(*overrides, "seeds=6", "store=other").folder.final, "weights.")
    for name, value in alone.items():
        np.testing.assert_allclose(together[name][4], value[0], atol=1e-6)


def test_an_example_that_a_twin_shares_gets_the_same_draws():
    setup = setup_of(*PER_EXAMPLE)
    stacks = [first_stack(each) for each in (setup, with_swap(setup))]
    run, twin = (stack.training_batch(stack.samples.train, "training") for stack in stacks)
    assert torch.equal(run.x[:, 1:], twin.x[:, 1:]) and not torch.equal(run.x, twin.x)
    torch.testing.assert_close(run.masks, twin.masks)
    # The twin of a certificate pads by its own standardization, which has not seen its fold.
    other = without_fold(setup, 20)[0]
    assert other.samples.regularizers.fill == other.dataset.x.min() != setup.dataset.x.min()


def test_a_whole_set_gets_one_draw_an_example_however_it_is_cut(monkeypatch):
    stack = first_stack(setup_of(*PER_EXAMPLE))
    split = stack.samples.test.part(slice(90))

    def dense():
        chunks = SetGradients(stack, split)
        return torch.cat([torch.cat([b.dense() for b in blocks], 2) for blocks, _ in chunks], 1)

    whole = dense()
    monkeypatch.setattr("gapscope.pipeline.engine.stack.pass_values", lambda device: 1)
    torch.testing.assert_close(dense(), whole)


@pytest.mark.parametrize(
    "backend", [backends.MappedNetwork, backends.CapturedNetwork, backends.FusedPerceptron]
)
def test_every_backend_gives_each_example_its_own_mask(backend):
    setup = setup_of("model.dropout=0.5", "model.depth=2")
    assert type(setup.network) is backends.FusedPerceptron and setup.traits.stackable
    stack = first_stack(setup)
    batch = stack.training_batch(stack.samples.train.part(slice(6)), "any")
    found, expected = (
        kind(setup.network.module, setup.network.loss, setup.traits).gradients(
            stack.weights, batch.masks, batch.x, batch.y, True
        )
        for kind in (backend, Network)
    )
    for name in stack.weights:
        torch.testing.assert_close(found.sum(name), expected.sum(name))
        torch.testing.assert_close(
            found.examples[name].gram, expected.examples[name].gram, rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize(
    ("name", "mixes"),
    [
        ("noise", False),
        ("soften", False),
        ("cutmix", True),
        ("centre", True),
        ("swap_labels", True),
    ],
)
def test_trials_tell_whether_a_function_mixes_examples(name, mixes):
    facts = planned(f"train.augment=[flip,own.{name}]").jobs[0].facts
    assert (facts.augment, facts.augment_mixes) == (f"flip, own.{name}", mixes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.augment=crops", "Did you mean 'crop'"),
        ("train.augment=[crop,crop]", "twice"),
        ("train.augment=[own.noise,own.centre]", "one function"),
        ("train.augment=flip data=synthetic", "needs images"),
        ("train.label_smoothing=0.1 data=synthetic", "needs classes"),
        ("train.label_smoothing=1", "out of range"),
        ("train.mixup=1 data=modular model=transformer", "tokens"),
        ("model.dropout=1", "out of range"),
        ("model.dropout=0.1 model.depth=0", "hidden layers"),
        ("train.augment=own.only_x", r"Return the pair \(x, y\)"),
        ("train.augment=own.smaller", r"shape \(20, 1, 8, 8\)"),
        ("train.augment=own.arrays", "ndarray"),
        ("train.augment=own.root", "not finite"),
        ("train.augment=own.doubled", "add up to 1"),
        ("train.augment=own.unseeded", "two results"),
        ("train.augment=own.broken", r"AttributeError.*own.py, line"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        planned(*overrides.split())


def test_augmentations_are_swept_and_labelled_by_their_names():
    plan = planned("train.augment=[],none,null,crop,[crop],[crop,flip]", "model.dropout=0")
    assert plan.jobs[0].id == planned().jobs[0].id
    labels = add_to_study(plan.out, plan.jobs, "gapscope run").labels
    assert [label["train.augment"] for label in labels] == ["none", "crop", "crop+flip"]
    assert "model.dropout" not in labels[0]


def test_a_function_that_changes_is_another_run(monkeypatch):
    first = finished(*SHORT, "train.augment=own.noise").id
    assert planned("train.augment=own.noise").jobs[0].id == first
    monkeypatch.setenv("STRENGTH", "0.5")
    assert planned("train.augment=own.noise").jobs[0].id == f"{first}v2"
    Path("own.py").write_text(OWN.replace("randn_like", "rand_like"))
    assert not planned("train.augment=own.noise").jobs[0].id.startswith(first)


def test_auto_and_the_loss_that_it_stands_for_are_one_run():
    plan = planned("train.loss=auto,cross_entropy,squared_error")
    assert [job.facts.loss for job in plan.jobs] == ["cross_entropy", "squared_error"]
    assert plan.jobs[0].id == planned().jobs[0].id
    labels = add_to_study(plan.out, plan.jobs, "gapscope run").labels
    assert [label["train.loss"] for label in labels] == ["cross_entropy", "squared_error"]
    regression = planned("data=synthetic", "train.loss=auto,squared_error").jobs
    assert [job.id for job in regression] == [planned("data=synthetic").jobs[0].id]


def test_a_stored_run_that_spelled_its_loss_out_serves_both_spellings(monkeypatch):
    auto = planned().jobs[0].id
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("gapscope.pipeline.jobs.plan.with_stored_loss", lambda each: each)
        stored = trained("train.loss=cross_entropy", "measures=[norms]")
    assert stored.runs != [auto]
    for name in ("cross_entropy", "auto"):
        study = trained(f"train.loss={name}")
        assert study.runs == stored.runs and "norms" in study.index.jobs[0].probes
    more = trained("train.loss=cross_entropy", "seeds=4").summary
    assert set(more["run"]) == set(stored.runs) and "train.loss" not in more
