"""Whole commands: workload E, a large SLURM submission, growth with size, and those on a study."""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from functools import cache, partial
from pathlib import Path

from .plain import results
from .timing import Case, Times, gapscope, seconds, spread

_PAPERS = "measures=[information,kernel,trajectory]"
_GROWTH_BASE = f"data.n_train=500 train.epochs=200 seeds=10 {_PAPERS}"
_NOTHING = "data.n_train=50 train.epochs=1 seeds=1 measures=[]"
_RIVALS = "norms,flatness,tails,topology,supersample"
_EVERY_FAMILY = f"train.supersample=true {_PAPERS[:-1]},{_RIVALS}]"
_TEN_RATES = ",".join(f"{0.01 + run / 1000:.3f}" for run in range(10))
# The overrides of both commands of a case, and the one that makes the second ten times larger.
_GROWTH_CASES = {
    "steps": ("", "train.epochs=2000"),
    "seeds": ("", "seeds=100"),
    "runs": ("", f"optimizer.lr={_TEN_RATES}"),
    "steps, with the rival families too": (_EVERY_FAMILY, "train.epochs=2000"),
}


def local_pool(repeats: int, runs: int = 200) -> None:
    """Overhead is the time that the workers spend on anything but training and probes."""
    found: dict[str, list[float]] = {}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            whole = gapscope(folder, *_sweep(runs))
            workers = int(whole.output.split(" at a time")[0].split()[-1])
            logs = "".join(path.read_text() for path in Path(folder).glob("outputs/runs/*/log.txt"))
            work = sum(map(float, re.findall(r"Finished .* in ([\d.]+) s", logs)))
            taken = {
                "the whole sweep": whole.seconds,
                "overhead a run": (whole.seconds - work / workers) / runs,
                "status": gapscope(folder, "status").seconds,
                "report": gapscope(folder, "report", "analysis.tau=0.1").seconds,
                "--help": gapscope(folder, "run", "--help").seconds,
            }
        for name, value in taken.items():
            found.setdefault(name, []).append(value)
    for name, values in found.items():
        print(f"  {runs} runs, {name}: {spread(values, ' s')}")


def submission(runs: int = 1000) -> None:
    """The jobs are submitted on hold and then cancelled, so none runs."""
    if not shutil.which("sbatch"):
        print("  Skipped: there is no sbatch.")
        return
    words = [*_sweep(runs), "device=cpu", "launcher=slurm", "launcher.sbatch.hold=true"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            timed = {"submit": gapscope(folder, *words), "status": gapscope(folder, "status")}
            timed["repeat the command"] = gapscope(folder, *words)
        finally:
            gapscope(folder, "cancel")
    shown, repeated = timed["status"].output, timed["repeat the command"].output
    if f"{runs} pending" not in shown or "Submitted" in repeated:
        raise SystemExit(f"The runs were not queued once each:\n{shown[-500:]}\n{repeated}")
    for name, each in timed.items():
        print(f"  {runs} runs, {name}: {each.seconds:.2f} s")


def _sweep(runs: int) -> list[str]:
    """Digits with the papers' families, and another learning rate for each run."""
    return ["run", "-m", "seeds=8", _PAPERS, "out=study", _rates(runs)]


def _rates(runs: int) -> str:
    return "optimizer.lr=" + ",".join(f"{0.01 * (1 + run / runs):.6f}" for run in range(runs))


def growth() -> None:
    """How a command's time, records and memory grow with its steps, seeds and runs."""
    print(f"  gapscope run {_GROWTH_BASE}, and the same with ten times the:")
    start_up = _cost(*_NOTHING.split()).seconds
    for name, (both, tenfold) in _GROWTH_CASES.items():
        one, ten = (_cost(*f"{_GROWTH_BASE} {both} {change}".split()) for change in ("", tenfold))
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


@cache
def _study_commands(runs: int) -> dict[str, Times]:
    """`table` and `plot` against a script that reads `summary.csv`. The others have no baseline."""
    small = "seeds=4", "data.n_train=100", "train.epochs=2", "measures=[information,norms]"
    key, measures = "optimizer.lr", "error_gap,loss_gap"
    with tempfile.TemporaryDirectory() as folder:

        def own_script(target: str) -> float:
            words = [sys.executable, "-P", results.__file__, "study/tables/summary.csv"]
            words += [key, measures, target]
            return seconds(partial(subprocess.run, words, cwd=folder, check=True))

        gapscope(folder, "run", "-m", *small, _rates(runs), "out=study")
        table = gapscope(folder, "table", "--measures", measures, "-o", "table.tex")
        plot = gapscope(folder, "plot", "--x", key, "--y", measures, "-o", "plot.pdf")
        return {
            "table": Times(table.seconds, own_script("own.tex")),
            "plot": Times(plot.seconds, own_script("own.pdf")),
            # A new setting, since a report that is up to date does no work.
            "report": Times(gapscope(folder, "report", "analysis.tau=0.1").seconds),
            "status": Times(gapscope(folder, "status").seconds),
        }


def _command(name: str, runs: int) -> Times:
    return _study_commands(runs)[name]


def _extend(before: str, added: str) -> Times:
    """Against running everything anew."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        gapscope(folder, "run", *before.split())
        extended = gapscope(folder, "extend", added)
        return Times(extended.seconds, gapscope(other, "run", *before.split(), added).seconds)


_MNIST = "data=mnist data.resize=14 data.n_train=5000 train.epochs=20"
_EXTENSIONS = {
    "default, seeds": ("", "seeds=20"),
    "MNIST, seeds": (f"{_MNIST} seeds=30 measures=[certificates,norms]", "seeds=40"),
    "MNIST, a family": (f"{_MNIST} seeds=30 measures=[]", "measures=[norms]"),
}
# For `wide`.
CASES: dict[str, Case] = {
    **{
        f"command: {name}, {runs} runs": partial(_command, name, runs)
        for runs in (2, 50)
        for name in ("table", "plot", "report", "status")
    },
    **{f"command: extend, {name}": partial(_extend, *each) for name, each in _EXTENSIONS.items()},
}
