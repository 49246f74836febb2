"""The check of a loop's steps: it finds what the measures do not cover, and nothing else."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from torch import nn, optim

MOMENTUM = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)
ADAM = partial(optim.Adam, lr=0.01)


def edited(before=lambda loop: None, after=lambda loop: None):
    """A step with edits around `optimizer.step()`."""

    def update(loop, x, y):
        loop.recorder.observe(x, y)
        loop.backward(x, y)
        with torch.no_grad():
            before(loop)
            loop.optimizer.step()
            after(loop)

    return update


def clip(loop, most=0.1):
    nn.utils.clip_grad_norm_(loop.model.parameters(), most)


def clip_once(loop):
    clip(loop, 0.01 if loop.step == 7 else 1e9)


def penalized(loop, x, y):
    loop.recorder.observe(x, y)
    loop.backward(x, y)
    (0.01 * sum(each.abs().sum() for each in loop.model.parameters())).backward()
    loop.optimizer.step()


def by_hand(rule):
    def update(loop, x, y):
        loop.backward(x, y)
        loop.recorder.observe(x, y)
        for weight in loop.model.parameters():
            weight.data -= 0.1 * rule(weight.grad)

    return update


def in_parts(loop, x, y, size=5, divisor=None):
    """Gradient accumulation. Without a divisor each part counts by its size."""
    loop.recorder.observe(x, y)
    loop.optimizer.zero_grad()
    for inputs, targets in zip(x.split(size), y.split(size), strict=True):
        share = 1 / divisor if divisor else len(inputs) / len(x)
        (share * loop.loss(loop.model(inputs), targets)).backward()
    loop.optimizer.step()


def part_by_part(loop, x, y):
    """The same from a loader of half batches, in epochs of nine."""
    loop.recorder.observe(x, y)
    place = loop.step % 9
    (loop.loss(loop.model(x), y) / (1 if place == 8 else 2)).backward()
    if place % 2 or place == 8:
        loop.optimizer.step()
        loop.optimizer.zero_grad()


def set_rate(loop):
    loop.optimizer.param_groups[0]["lr"] = 0.1 * 0.8**loop.step


def in_bfloat16(loop, x, y):
    loop.recorder.observe(x, y)
    with torch.autocast("cpu", torch.bfloat16):
        loop.backward(x, y)
    loop.optimizer.step()


def with_closure(loop, x, y):
    loop.optimizer.step(lambda: (loop.recorder.observe(x, y), loop.backward(x, y))[0])


def validating(loop, x, y):
    loop.model.eval()
    loop.model(x + 1)
    loop.model.train()
    loop.plain(x, y)


def probe_of(name, out="study"):
    job = open_study(out).jobs[0]
    return read_arrays(job.folder.probe(job.probes[name]))


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (edited(clip), "as after clipping"),
        (edited(clip_once), "At step 8"),
        (penalized, "added loss term"),
        (by_hand(torch.sign), "sign update"),
        (edited(after=lambda loop: loop.model[0].weight.clamp_(-0.3, 0.3)), "outside optimizer"),
        (lambda loop, x, y: loop.plain(x + 0.05 * torch.randn_like(x), y), "augmentation"),
    ],
    ids=["clipping", "clipping once", "penalty", "signs", "projection", "augmentation"],
)
def test_other_steps_rule_out_just_the_measures_that_assume_them(fit, summary, update, reason):
    fit(update=update, measures=["information"])
    table = summary()
    for measure in ("info_logdet", "bound_logdet", "bound_trace"):
        assert table.status[measure] == "not_applicable"
        assert table.note[measure].startswith("Seed 0: ") and reason in table.note[measure]
    assert table.status["loss_gap"] == table.status["hessian_trace"] == "ok"


@pytest.mark.parametrize("make", [MOMENTUM, ADAM], ids=["momentum", "adam"])
def test_further_steps_are_not_taken_for_a_loop_that_clips(fit, summary, mlp, make, capsys):
    build = partial(mlp, nn.Dropout(0.2))
    fit(update=edited(clip), build=build, make=make, measures=["trajectory"])
    table = summary()
    assert table.status["hurst"] == table.status["rademacher_fbm"] == "not_applicable"
    assert "clipping" in table.note["hurst"] and table.status["diameter"] == "ok"
    assert "Seed 0: At step 1 " in capsys.readouterr().out


def test_one_seed_that_clips_is_named_in_its_run(fit, summary):
    for seed in (3, 4, 5):
        fit(seed, edited(partial(clip, most=0.1 if seed == 4 else 1e9)), measures=["information"])
    table = summary()
    assert table.note["bound_logdet"].startswith("Seed 4: ") and table.seeds["loss_gap"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {"make": partial(optim.SGD, lr=0.1, weight_decay=0.1)},
        {"make": partial(optim.SGD, lr=1e-7)},
        {"update": edited(partial(clip, most=1e9))},
        {"update": edited(after=set_rate)},
        {"update": by_hand(lambda gradient: gradient)},
        {"update": in_bfloat16},
        {"update": with_closure},
        {"update": partial(in_parts, size=3), "layer": nn.Dropout()},
        {"update": validating, "layer": nn.Dropout()},
        {"update": partial(in_parts, divisor=2), "loss": nn.CrossEntropyLoss(torch.rand(3) + 1)},
        {"layer": nn.LayerNorm(6)},
        {"make": partial(optim.SGD, lr=1.0), "epochs": 60},
        {"make": MOMENTUM, "layer": nn.BatchNorm1d(6), "steps": 4},
        {"make": partial(optim.AdamW, lr=0.01), "update": in_parts, "layer": nn.Dropout()},
    ],
    ids=[
        *("weight decay", "tiny rate", "idle clipping", "scheduler", "by hand", "autocast"),
        *("closure", "dropout in parts", "validation", "class weights in parts", "layer norm"),
        *("to a minimum", "momentum and batch norm", "adamw"),
    ],
)
def test_an_honest_loop_raises_no_alarm(fit, mlp, options, capsys):
    options = copy.deepcopy(options)
    build = partial(mlp, options.pop("layer", nn.Identity()))
    has_moments = "make" in options and options["make"].keywords.keys() & {"momentum"}
    plain = not has_moments and getattr(options.get("make"), "func", None) is not optim.AdamW
    fit(build=build, measures=["information" if plain else "trajectory"], **options)
    assert "Seed 0" not in capsys.readouterr().out
    assert probe_of("batch_gradients" if plain else "gradient_series")["measured"].all()


def test_a_rate_that_is_set_after_observe_is_the_one_that_counts(fit):
    fit(update=edited(set_rate), measures=["information"])
    expected = (0.1 * 0.8 ** np.arange(10)) ** 2 / 1e-4
    np.testing.assert_allclose(probe_of("batch_gradients")["scale"][0], expected, 1e-6)


def test_accumulated_gradients_count_as_the_steps_that_they_make(fit):
    options = {"measures": ["information"]}
    fit(out="whole", **options)
    fit(update=part_by_part, split=5, out="parts", **options)
    whole, parts = (probe_of("batch_gradients", out) for out in ("whole", "parts"))
    np.testing.assert_allclose(parts["logdet"], whole["logdet"], 1e-3)

    # The last batch has one part, and its loss is halved all the same.
    fit(update=partial(in_parts, divisor=2), out="halved", **options)
    fit(update=partial(in_parts, divisor=1), out="added", **options)
    for out, factors in (("halved", [1, 1, 1, 1, 0.5]), ("added", [2, 2, 2, 2, 1])):
        scales = probe_of("batch_gradients", out)["scale"]
        np.testing.assert_allclose(scales, whole["scale"] * np.square(factors * 2), 1e-6)


def test_accumulation_that_the_recorder_was_not_told_of_is_named(fit, summary):
    fit(update=part_by_part, split=5, batch_size=5, measures=["information"])
    assert "batch_size of a whole update" in summary().note["bound_logdet"]


def test_a_skipped_step_counts_for_nothing(fit):
    def skipping(loop, x, y):
        return loop.recorder.observe(x, y) if loop.step == 2 else loop.plain(x, y)

    fit(update=skipping, measures=["information"])
    scales = probe_of("batch_gradients")["scale"][0]
    assert np.flatnonzero(scales == 0).tolist() == [2]


@pytest.mark.parametrize("early", [False, True], ids=["after observe", "before observe"])
@pytest.mark.parametrize(
    ("rate", "reason"),
    [
        (lambda step, size: 0.1 * min(1, 0.05 / size), "which is clipping"),
        (lambda step, size: 0.1 / (1 + size**2), "as no schedule does"),
        (lambda step, size: 0.01 / size if step == 7 else 0.1, "as no schedule does"),
    ],
    ids=["clipping", "damping", "clipping once"],
)
def test_a_rate_that_follows_the_gradient_rules_out_the_bounds(fit, summary, rate, reason, early):
    def update(loop, x, y):
        if not early:
            loop.recorder.observe(x, y)
        loop.backward(x, y)
        size = torch.cat([each.grad.flatten() for each in loop.model.parameters()]).norm()
        loop.optimizer.param_groups[0]["lr"] = rate(loop.step, size.item())
        if early:
            loop.recorder.observe(x, y)
        loop.optimizer.step()

    fit(update=update, measures=["information"], epochs=3)
    assert reason in summary().note["bound_logdet"]


SCHEDULES = {
    "warm-up and root": lambda t: 0.1 * min((t + 1) ** -0.5, (t + 1) / 8),
    "stairs": lambda t: 0.1 * 0.7 ** (t // 3),
    "restarts": lambda t: 0.05 * (1 + np.cos(np.pi * (t % 5) / 5)),
    "shrinking restarts": lambda t: 0.05 * 0.8 ** (t // 10) * (1 + np.cos(np.pi * (t % 10) / 10)),
    "triangles": lambda t: 0.01 + 0.02 * abs(t % 4 - 2),
    "by the batch's size": lambda t: 0.01 if t % 5 == 4 else 0.1,
    "in float32": lambda t: float(np.float32(0.1 - 1e-4 * t)),
}


@pytest.mark.parametrize("schedule", [*SCHEDULES, "random"])
def test_a_schedule_passes_even_if_it_is_set_after_the_batchs_pass(fit, schedule, capsys):
    def set_rate(loop):
        rate = SCHEDULES.get(schedule, lambda t: 0.1 * torch.rand(()).item())(loop.step)
        loop.optimizer.param_groups[0]["lr"] = rate

    update = edited(after=set_rate) if schedule == "random" else edited(set_rate)
    fit(update=update, measures=["information"], epochs=8)
    assert "Seed 0" not in capsys.readouterr().out


def test_a_restored_checkpoint_is_named(fit, summary, mlp):
    def restore(loop):
        if loop.step == 9:
            loop.model.load_state_dict(mlp().state_dict())

    fit(update=edited(after=restore), measures=["information"])
    assert "restoring a checkpoint" in summary().note["bound_logdet"]
