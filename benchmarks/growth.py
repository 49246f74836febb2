"""How a whole command's time, records and memory grow with its steps, seeds and runs."""

import tempfile
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

from gapscope.analysis.families import NAMES

from .timing import gapscope

_BASE = "data.n_train=500 train.epochs=200 seeds=10"
_NOTHING = "data.n_train=50 train.epochs=1 seeds=1 measures=[]"
_EVERY_FAMILY = f"train.supersample=true measures=[{','.join(NAMES)}]"
_RATES = ",".join(f"{0.01 + run / 1000:.3f}" for run in range(10))
# What both commands change about the base, and what makes the second ten times the first.
_CASES = {
    "steps": ("", "train.epochs=2000"),
    "seeds": ("", "seeds=100"),
    "runs": ("", f"optimizer.lr={_RATES}"),
    "steps, with every family": (_EVERY_FAMILY, "train.epochs=2000"),
}


@dataclass(frozen=True)
class _Cost:
    seconds: float
    record_bytes: int
    peak_bytes: int  # of the largest process


@cache
def _cost(*overrides: str) -> _Cost:
    with tempfile.TemporaryDirectory() as folder:
        timed = gapscope(folder, "run", "-m", *overrides)
        files = [path for path in Path(folder, "outputs/runs").rglob("*") if path.is_file()]
        return _Cost(timed.seconds, sum(path.stat().st_size for path in files), timed.peak_bytes)


def compare() -> None:
    print(f"  gapscope run {_BASE}, and the same with ten times the:")
    start_up = _cost(*_NOTHING.split()).seconds
    for name, (both, tenfold) in _CASES.items():
        one, ten = (_cost(*f"{_BASE} {both} {change}".split()) for change in ("", tenfold))
        units = ("time", "s", 1), ("records", "MB", 1e6), ("peak memory", "MB", 1e6)
        parts = [
            f"{what} {before / unit:.1f} to {after / unit:.1f} {symbol} ({after / before:.2f}x)"
            for (what, symbol, unit), before, after in zip(
                units, astuple(one), astuple(ten), strict=True
            )
        ]
        work = (ten.seconds - start_up) / (one.seconds - start_up)
        print(f"  {name}: {'; '.join(parts)}; time beyond start-up {work:.1f}x", flush=True)
    print(f"  Start-up is the {start_up:.1f} s of a run that does next to nothing.")
