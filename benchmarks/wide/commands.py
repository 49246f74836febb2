"""`report` and `status` as whole commands. No plain way makes the same page or listing."""

import tempfile
from functools import cache, partial

from ..timing import gapscope
from .case import Case, Times


@cache
def _seconds(runs: int) -> dict[str, float]:
    rates = ",".join(f"{0.01 * (1 + run / runs):.6f}" for run in range(runs))
    small = "seeds=4", "data.n_train=100", "train.epochs=2", "measures=[information,norms]"
    with tempfile.TemporaryDirectory() as folder:
        gapscope(folder, "run", "-m", *small, f"optimizer.lr={rates}")
        # A new setting, since a report that is up to date does no work.
        report = gapscope(folder, "report", "analysis.tau=0.1")
        return {"report": report.seconds, "status": gapscope(folder, "status").seconds}


def _command(name: str, runs: int) -> Times:
    return Times(_seconds(runs)[name])


CASES: dict[str, Case] = {
    f"command: {name}, {size}": partial(_command, name, runs)
    for size, runs in (("1 run", 1), ("50 runs", 50))
    for name in ("report", "status")
}
