"""Whether every `standard` bound lies above its gap, in settings that strain the theorems."""

import json
import tempfile
from collections.abc import Sequence

import pandas as pd
from gapscope.analysis import families
from gapscope.analysis.bound_kinds import BOUND_KINDS, RISK
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from torch import Tensor

from .training import tables_of

_BOUNDS = {
    measure.name: (name, measure.bounds)
    for name in families.NAMES
    for measure in families.family(name).measures
    if measure.bounds not in (None, RISK)
}
# Theorem 13 grows with β, so it is hardest to meet at 0. The short probes serve no bound's value.
COMMON = (
    f"measures=[{','.join(dict.fromkeys(name for name, _ in _BOUNDS.values()))}] analysis.beta=0 "
    "train.supersample=true probes.hessian.vectors=2 probes.frozen_series.steps=100"
)
HINGE = "train.loss=benchmarks.validity.hinge"
_SMALL = "data.n_train=200 model.width=64"
_MEMORIZED = f"{_SMALL} data.label_noise=0.6 optimizer.lr=0.2 train.epochs=200"
CASES = {
    "the default": "",
    "memorized label noise": _MEMORIZED,
    "memorized random labels": f"{_MEMORIZED} data.label_noise=1 data.n_train=100",
    "memorized from one initialization": f"{_MEMORIZED} train.shared_init=true seeds=30",
    "memorized by SGLD": f"{_MEMORIZED} optimizer=sgld",
    "memorized by Adam": f"{_MEMORIZED} optimizer=adam optimizer.lr=0.01 train.epochs=60",
    "memorized by whole batches": f"{_MEMORIZED} data.n_train=100 train.batch_size=100",
    "memorized with smoothing": f"{_MEMORIZED} train.label_smoothing=0.1 model.dropout=0.1",
    "memorized with flips": f"{_MEMORIZED} train.augment=[flip] optimizer=sgld",
    "a large rate": f"{_SMALL} optimizer.lr=1",
    "a large rate that decays": f"{_SMALL} optimizer.lr=1 optimizer.schedule=cosine",
    "a tiny rate": f"{_SMALL} optimizer.lr=1e-4",
    "a hinge loss": f"{_SMALL} {HINGE} optimizer.lr=0.1 data.label_noise=0.2",
    "a hinge loss at σ² = 1": f"{_SMALL} {HINGE} optimizer.lr=0.1 optimizer.noise_var=1",
    "SGLD with much noise": f"{_SMALL} optimizer=sgld optimizer.noise_var=1e-3",
    "early stopping": f"{_SMALL} optimizer.lr=0.2 train.stop_loss=0.1 train.epochs=100",
    "a linear model": f"{_SMALL} model.depth=0 optimizer.lr=0.1 data.label_noise=0.4",
    "regression": "data=synthetic data.n_train=100 model.width=10 optimizer.lr=0.001",
}


def hinge(outputs: Tensor, labels: Tensor) -> Tensor:
    """The multi-class hinge loss, whose Hessian is zero wherever it has one."""
    shortfalls = (1 + outputs - outputs.gather(1, labels[:, None])).clamp(min=0)
    return (shortfalls.sum(1) - 1) / outputs.shape[1]


def bounds_beside_gaps(overrides: Sequence[str]) -> pd.DataFrame:
    """One run's `standard` bounds, by measure: their `family`, `status`, `mean` and `gap`."""
    with tempfile.TemporaryDirectory() as store:
        words = {word.partition("=")[0]: word for word in overrides}
        jobs = plan_sweep(compose_sweep([*words.values(), f"store={json.dumps(store)}"])).jobs
        tables = tables_of(jobs, store)
    summary = tables.summary.query("variant == 'standard'").set_index("measure")
    seeds = tables.seeds.query("variant == 'standard'")

    def gap(kind: str) -> float:
        values = seeds.value[seeds.measure == BOUND_KINDS[kind].target]
        return (values**2 if BOUND_KINDS[kind].squared else values).mean()

    rows = summary.loc[summary.index.isin(_BOUNDS), ["status", "mean"]]
    names, kinds = zip(*map(_BOUNDS.get, rows.index), strict=True)
    return rows.assign(family=names, gap=list(map(gap, kinds)))


def faults(bounds: pd.DataFrame) -> pd.DataFrame:
    """The bounds that are below their gap, or whose status is `violated` or `failed`."""
    below = (bounds.status == "ok") & ~(bounds["mean"] >= bounds.gap)
    return bounds[below | bounds.status.isin(["violated", "failed"])]


def compare(only: str | None = None) -> None:
    print(f"  Each run: gapscope run {COMMON}")
    checked = broken = 0
    for name, overrides in CASES.items():
        if only is not None and only not in name:
            continue
        bounds = bounds_beside_gaps(f"{COMMON} {overrides}".split())
        valued, wrong = bounds[bounds.status == "ok"], faults(bounds)
        checked, broken = checked + len(valued), broken + len(wrong)
        print(f"\n  {name}: {overrides}")
        for family, rows in valued.groupby("family"):
            closest = rows.loc[(rows["mean"] - rows.gap).idxmin()]
            beside = f"{closest.name} = {closest['mean']:.3g} over a gap of {closest.gap:.3g}"
            print(f"    {family}: {len(rows)} ok, the closest {beside}", flush=True)
        if len(wrong):
            print(wrong.to_string())
    print(f"\n  {checked} bounds are ok. {broken} are below their gap, violated or failed.")
    if broken:
        raise SystemExit(1)
