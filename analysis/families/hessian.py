"""The trace of the test loss's Hessian, which `information` and `flatness` both report."""

import numpy as np

from ..arrays import Array
from ..record import Record
from ..results import PUBLISHED, STANDARD, Measure, Result, mean_and_stderr, where_available

HESSIAN_TRACE = Measure(
    "hessian_trace",
    "tr ∇²(mean test loss) at the last weights, as the mean of vᵀHv over Rademacher vectors",
    "Hutchinson 1990; Dong et al. 2023",
    held_out=True,
)


def hessian_trace_results(record: Record) -> list[Result]:
    """`standard` reads the test labels noised as in training, and `published` the clean ones."""
    splits = {STANDARD: "test"} | ({PUBLISHED: "clean_test"} if record.facts.label_noise else {})
    return where_available(
        lambda: [_result(record.probes["hessian"][split], v) for v, split in splits.items()],
        [HESSIAN_TRACE.name],
        *splits,
    )


def _result(draws: Array, variant: str) -> Result:
    """From (seeds, vectors) draws."""
    finite = np.isfinite(draws.sum(1))
    traces, errors = mean_and_stderr(np.where(finite[:, None], draws, np.nan).T)
    # The spread between seeds holds the Hutchinson error already, but few seeds can understate it.
    hutchinson = np.linalg.norm(errors[finite]) / finite.sum() if finite.any() else np.nan
    return Result(
        HESSIAN_TRACE.name,
        traces,
        variant,
        stderr=float(np.fmax(mean_and_stderr(traces)[1], hutchinson)),
    )
