"""Inputs that nothing was tuned to, each against the plain way of getting the same numbers.

The cases are runs of other sizes, models and families, the library functions, and commands.
"""

import tempfile
import time
from dataclasses import replace
from functools import cache, partial

from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.reporting.read import analyse

from . import commands, library
from .plain.families import AFTER_TRAINING, WAYS, Run
from .plain.networks import loss_and_error
from .plain.posterior import pacbayes
from .timing import Case, Stopwatch, Times
from .training import work_seconds

_WORST = 5
_POINTS = 4
_BASE = (
    "data=mnist data.resize=14 data.n_train=5000 optimizer=sgld seeds=3 train.epochs=10 "
    "measures=[information]"
)
_SIZES = {
    "1 seed": "seeds=1",
    "3 seeds": "",
    "300 seeds": "seeds=300 train.epochs=2",
    "batches of 8": "train.batch_size=8 train.epochs=3",
    "batches of 2,048": "train.batch_size=2048 train.epochs=3",
    "batches of 2,048, linear": "train.batch_size=2048 train.epochs=3 model.depth=0",
    "width 16": "model.width=16",
    "width 2,048": "model.width=2048 train.epochs=2",
    "28x28": "data.resize=28",
    "32x32": "data.resize=32",
    "500 examples": "data.n_train=500",
    "50,000 examples": "data.n_train=50000 train.epochs=1",
}
_CNN = "model=cnn model.width=8 data.n_train=1000 data.n_test=1000"
# Batch norm rules out `information`.
_NORMED = "data.resize=32 data.n_train=1000 data.n_test=500 train.epochs=3 measures=[]"
_MODELS = {
    "mlp": "model.width=32 model.depth=3",
    "cnn": _CNN,
    "nin": f"model=nin model.width=32 {_NORMED}",
    "resnet18": f"model=resnet18 model.width=8 {_NORMED}",
    "vgg16": f"model=vgg16 model.width=8 {_NORMED}",
    "custom": "model=custom model._target_=benchmarks.custom_model.Net",
}
_INPUTS = {
    "small": "data.resize=8 model.width=16 data.n_train=200 data.n_test=1000",
    "large": "data.resize=28 train.epochs=2",
    "cnn": f"{_CNN} train.epochs=3",
}
_NEEDS = {"kernel": "seeds=10", "supersample": "seeds=10 train.supersample=true"}


def compare(only: str | None = None) -> None:
    """Time the cases whose name contains `only`, or else all."""
    cases = _RUN_CASES | library.CASES | commands.CASES
    names = [name for name in cases if (only or "") in name]
    if not names:
        raise SystemExit(f"No case's name contains '{only}'. They are:\n" + "\n".join(cases))
    print(f"  Runs change: gapscope run {_BASE}")
    print("  Plain ways are timed on one seed, one point or a few steps, and scaled up.")
    print("  The bare loop only trains, with BackPACK's batch log-dets under `information`.")
    print("  Start-up is left out, except for the commands.")
    print(f"  Training and the gaps are left out for {', '.join(AFTER_TRAINING)}.")
    width = max(map(len, names))
    print(f"  {'':{width}} {'gapscope':>11} {'plain':>11} {'speed-up':>9} {'over bare':>9}")
    found = {}
    for name in names:
        found[name] = cases[name]()
        print(f"  {name:{width}} {_columns(found[name])}", flush=True)
    ratios = {name: times.plain / times.ours for name, times in found.items() if times.plain}
    if ratios:
        print("  The worst cases:")
    for name in sorted(ratios, key=ratios.__getitem__)[:_WORST]:
        print(f"  {name:{width}} {_columns(found[name])}")


def _columns(times: Times) -> str:
    seconds = [f"{each:9.4g} s" for each in (times.ours, times.plain) if each]
    ratios = [f"{each / times.ours:8.2f}x" for each in (times.plain, times.bare) if each]
    return " ".join(seconds + ratios)


def _config(changes: str) -> Config:
    return compose_sweep([*_BASE.split(), *changes.split()]).configs[0]


@cache
def _warm_up() -> None:
    """Load what all runs then share."""
    tiny = "data.n_train=100 data.n_test=100 model.width=2 train.epochs=1"
    steps = [f"probes.{name}.steps=8" for name in ("gradient_series", "frozen_series", "iterates")]
    families = ",".join(name for name in WAYS if name != "gap")
    work_seconds(_config(f"{tiny} {' '.join(steps)} measures=[{families}]"))


def _whole_run(changes: str) -> Times:
    """Training, the gaps and the families."""
    _warm_up()
    config = _config(changes)
    with tempfile.TemporaryDirectory() as store:
        ours, run = work_seconds(config, store), Run.stored(config, store)
        plain = Stopwatch(bare := run.training_seconds())
        for name in ("gap", *config.measures):
            WAYS[name](run, plain)
    return Times(ours, plain.seconds, bare)


def _family(name: str, changes: str) -> Times:
    """A family that starts from the final weights is timed as what it adds to a finished run."""
    changes = f"{changes} {_NEEDS.get(name, '')} measures=[{name}]"
    if name not in AFTER_TRAINING:
        return replace(_whole_run(changes), bare=None)
    _warm_up()
    config, plain = _config(changes), Stopwatch()
    with tempfile.TemporaryDirectory() as store:
        work_seconds(replace(config, measures=[]), store)
        without = work_seconds(replace(config, measures=[]), store)  # now only its tables
        run = Run.stored(config, store)
        started = time.perf_counter()
        complete(run.study.index.jobs[0], Unattended(), run.surveys)
        analyse(run.study.index)
        ours = time.perf_counter() - started - without
        WAYS[name](run, plain)
    return Times(ours, plain.seconds)


def _twin(name: str, changes: str) -> Times:
    """A whole run with a family that trains it a second time, and evaluates both."""
    _warm_up()
    config = _config(f"{changes} measures=[{name}]")
    with tempfile.TemporaryDirectory() as store:
        ours, run = work_seconds(config, store), Run.stored(config, store)
        plain = Stopwatch(2 * run.training_seconds())
        WAYS["gap"](run, plain)
        if name == "stability":
            points, examples = len(run.probe("path_losses")["steps"]), (run.x, run.y)
        else:
            points, examples = 1, (run.x_test, run.y_test)
        plain.add(2 * run.seeds * points, loss_and_error, run.module(), *examples)
    return Times(ours, plain.seconds)


def _along_training(changes: str) -> Times:
    """A whole run with `norms` and `flatness` at `_POINTS` steps, of which one is the last."""
    _warm_up()
    config = _config(f"{changes} measures=[norms,flatness] probes.along_training={_POINTS}")
    with tempfile.TemporaryDirectory() as store:
        ours, run = work_seconds(config, store), Run.stored(config, store)
        plain, point = Stopwatch(run.training_seconds()), Stopwatch()
        WAYS["gap"](run, plain)
        for name in config.measures:
            WAYS[name](run, point)
    return Times(ours, plain.seconds + _POINTS * point.seconds)


def _pacbayes(changes: str) -> Times:
    """A whole run with the search for a posterior, and the draws that certify it."""
    _warm_up()
    config = _config(f"{changes} seeds=2 measures=[pacbayes]")
    with tempfile.TemporaryDirectory() as store:
        ours, run = work_seconds(config, store), Run.stored(config, store)
        plain = Stopwatch(run.training_seconds())
        WAYS["gap"](run, plain)
        pacbayes(run, plain)
    return Times(ours, plain.seconds)


_RUN_CASES: dict[str, Case] = {
    **{f"size: {name}": partial(_whole_run, changes) for name, changes in _SIZES.items()},
    **{f"model: {name}": partial(_whole_run, changes) for name, changes in _MODELS.items()},
    **{
        f"family: {name}, {size}": partial(_family, name, changes)
        for name in WAYS
        for size, changes in _INPUTS.items()
        if name != "gap"
    },
    **{
        f"measure: {name}, {size}": partial(case, changes)
        for name, case in {
            "certificates": partial(_twin, "certificates"),
            "stability": partial(_twin, "stability"),
            "along training": _along_training,
            "pacbayes": _pacbayes,
        }.items()
        for size, changes in _INPUTS.items()
    },
}
