"""MERGED: write this module's docstring."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from .arrays import Array
from .ranges import Fraction, NotNegative, OneOf, Positive, Range
from .record import Facts, Record, Unavailable
from .status import Status

# MERGED: The `analysis.` keys. Changing one never touches a model.


@dataclass
class AnalysisSettings:
    """How records become tables. Each family's docs page describes its keys."""

    kernel_percentile: Annotated[float, Range(above=0, most=100)] = 15.0
    renyi_order: Positive = 1.0
    shuffles: Annotated[int, Range(100, 100_000)] = 200
    published_widths: Annotated[str, OneOf("synthetic", "mnist", "cifar10")] | None = None
    hurst_method: Annotated[str, OneOf("whittle", "rescaled_range")] = "whittle"
    zeta: Positive | None = None
    beta: NotNegative | None = None
    tau: Fraction = 0.05
    margin_level: Fraction = 0.1
    conv_spectral_norm: Annotated[str, OneOf("fft", "reshaped")] = "fft"
    lifetime_power: Positive = 1.0
    bootstrap: Annotated[int, Range(0, 100_000)] = 200
    gap: Annotated[str, OneOf("auto", "error_gap", "loss_gap")] = "auto"
    delta: Fraction = 0.05


# MERGED: What a family of measures declares, and what it returns.

STANDARD = "standard"
PUBLISHED = "published"
GAPS = ("loss_gap", "error_gap")
LARGEST_GAP = "max_loss_gap"
BASELINE = "baseline_sqrt_n"
# The note of a seed that is marked in `Result.diverged`.
DIVERGED = "The loss or the weights blew up in the steps after training. Lower optimizer.lr."


@dataclass(frozen=True)
class Measure:
    """`bounds` names the gap that it bounds, and `held_out` says that it reads held-out data.

    A bound on the loss gap that is `uniform` holds at all points of training at once.
    """

    name: str
    formula: str
    source: str
    bounds: Literal["loss", "squared_loss", "error"] | None = None
    held_out: bool = False
    uniform: bool = False


@dataclass(frozen=True)
class Result:
    """One measure and variant of one run.

    `values` is (seeds,), or (seeds, points) at `steps`, where the last point is the final value.
    It is None for a result with no number. NaN marks a seed for which the measure is undefined, and
    `undefined` says why, for all such seeds or seed by seed. `mean` and `stderr` replace the plain
    statistics over seeds. They and `shared_error` have the shape of one row of `values`.
    """

    measure: str
    values: Array | None
    variant: str = STANDARD
    steps: Array | None = None
    mean: Array | float | None = None
    stderr: Array | float | None = None
    null: float | None = None
    status: Status = Status.OK
    note: str = ""
    undefined: str | Sequence[str] | None = None
    # Set where a measure reads held-out data in this run only.
    held_out: bool = False
    # Of the test against `null`.
    p_value: float | None = None
    # The sampling error that all seeds share, as that of their test set. Tables add it to `stderr`.
    shared_error: Array | float | None = None
    # Set by a bound that knows better than the usual limits whether it says nothing.
    vacuous: bool | None = None
    # (seeds,) True where a seed has no value because it blew up in steps taken after training.
    diverged: Array | None = None

    def final_values(self) -> Array:
        """(seeds,)"""
        assert self.values is not None
        return self.values if self.steps is None else self.values[:, -1]

    def statistics(self) -> tuple[Array, Array]:
        """The mean and its standard error over seeds."""
        assert self.values is not None
        mean, stderr = mean_and_stderr(self.values)
        return (
            mean if self.mean is None else np.asarray(self.mean),
            stderr if self.stderr is None else np.asarray(self.stderr),
        )

    def total_error(self) -> Array:
        """The standard error with `shared_error`, which is all that one seed has."""
        over_seeds = self.statistics()[1]
        if self.shared_error is None:
            return over_seeds
        return np.hypot(np.where(np.isnan(over_seeds), 0, over_seeds), self.shared_error)


def not_applicable(measure: str, reason: str, variant: str = STANDARD) -> Result:
    return Result(measure, None, variant, status=Status.NOT_APPLICABLE, note=reason)


def where_available(
    compute: Callable[[], list[Result]], measures: Iterable[str], *variants: str
) -> list[Result]:
    """`compute()`, or else the reason that a probe which it reads has no output.

    A family wraps each group of rows that has probes of its own in this, so that one probe's
    trouble costs no other rows. The reason goes to `measures` in `variants` (or `standard`).
    """
    try:
        return compute()
    except Unavailable as absent:
        return [
            Result(measure, None, variant, status=absent.status, note=absent.reason)
            for measure in measures
            for variant in variants or (STANDARD,)
        ]


@dataclass(frozen=True)
class Family:
    """Measures that are asked for together.

    `probes` names the probes that a run needs for them, and `obstacle` gives the reason, if any,
    that none of them applies to it.
    """

    name: str
    measures: tuple[Measure, ...]
    probes: Callable[[Facts], tuple[str, ...]]
    compute: Callable[[Record, AnalysisSettings], list[Result]]
    obstacle: Callable[[Facts], str | None] = lambda facts: None


def mean_and_stderr(values: Array) -> tuple[Array, Array]:
    """Over the first axis, of the finite values. NaN where there are too few of them."""
    finite = np.isfinite(values)
    count = finite.sum(0)
    with np.errstate(all="ignore"):
        mean = np.where(finite, values, 0).sum(0, dtype=np.float64) / count
        variance = np.square(np.where(finite, values - mean, 0)).sum(0) / (count - 1)
        return mean, np.sqrt(variance / count)


def join_notes(*notes: str | None) -> str:
    return " ".join(dict.fromkeys(note for note in notes if note))
