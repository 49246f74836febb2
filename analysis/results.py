"""What a family of measures declares, and what it returns.

A family is a module of `analysis/families/` with a `FAMILY`. Its `compute` turns a run's `Record`
into one `Result` for each measure and variant.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

from .arrays import Array
from .bound_kinds import BOUND_KINDS
from .ranges import Fraction, OneOf, Range
from .record import Facts, Record, Unavailable
from .status import Status

STANDARD = "standard"
PUBLISHED = "published"
GAPS = ("loss_gap", "error_gap")
LARGEST_GAP = "max_loss_gap"
BASELINE = "baseline_sqrt_n"
DIVERGED = "The loss or the weights blew up in the steps after training. Lower optimizer.lr."


@dataclass
class CommonSettings:
    """The `analysis.` keys that belong to no one family. Changing one never touches a model."""

    shuffles: Annotated[int, Range(100, 100_000)] = 200
    bootstrap: Annotated[int, Range(0, 100_000)] = 200
    gap: Annotated[str, OneOf("auto", "error_gap", "loss_gap")] = "auto"
    # The chance that a certificate or another high-probability bound fails.
    delta: Fraction = 0.05
    # KEY:VALUE, or a list of them: what the paired table compares that key's other values with.
    baseline: str | None = None


@dataclass(frozen=True)
class Measure:
    """A quantity that has rows in the tables. Every output calls it by its `name`.

    `explanations.py` puts `meaning`, the formulas and their symbols together for a reader.
    """

    name: str
    # That of the standard variant, which is empty if only the published one has numbers.
    formula: str
    source: str
    # What it bounds, if it is a bound: a gap, or the true error (risk). See `bound_kinds.py`.
    bounds: Literal["loss", "squared_loss", "error", "risk"] | None = None
    # The measure that it is held against, if that is not the usual one for its kind.
    target: str = ""
    # Whether it reads held-out data, and so can follow the gap by construction.
    held_out: bool = False
    # Whether the default figure shows this bound beside its gap.
    headline: bool = False
    # Whether its unit is that of the loss, as every bound on the loss gap's is. Such a measure is
    # compared only between runs with one kind of loss. See `loss_kinds.py`.
    loss_units: bool = False
    # Whether one estimate stands for many seeds, whose values are then no independent samples.
    pooled: bool = False
    # One sentence in words, with no symbols.
    meaning: str = ""
    # The formula of the published variant, if it has one.
    published: str = ""
    # What its family's own symbols stand for. Those of all families are in `symbols.py`.
    symbols: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.bounds and BOUND_KINDS[self.bounds].unit is None:
            object.__setattr__(self, "loss_units", True)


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
    # Set where only the record shows that a measure is in units of the loss.
    loss_units: bool = False
    # Of the test against `null`.
    p_value: float | None = None
    # The sampling error that all seeds share, as that of their test set. Tables add it to `stderr`.
    shared_error: Array | float | None = None
    # Set by a bound that knows better than the usual limits whether it says nothing.
    vacuous: bool | None = None
    # (seeds,) True where a seed has no value because more training blew up, and the note on that.
    diverged: Array | None = None
    diverged_note: str = DIVERGED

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


def result_or_reason(
    compute: Callable[[], Result], measure: str, variant: str = STANDARD
) -> Result:
    """`where_available` for one row."""
    return where_available(lambda: [compute()], [measure], variant)[0]


@dataclass(frozen=True)
class Family:
    """Measures that are asked for together, as in `measures=[NAME]`."""

    name: str
    measures: tuple[Measure, ...]
    # The names of the probes that a run needs for them. Some may be another family's.
    probes: Callable[[Facts], tuple[str, ...]]
    # From a run's record, and the `analysis.` keys of the type `analysis_settings`.
    compute: Callable[[Record, Any], list[Result]]
    # Every reason, in one note, that none of the measures applies to a run. Its probes then do not
    # run. `coverage.py` words the reasons that lie in the way of training.
    obstacle: Callable[[Facts], str | None] = lambda facts: None
    # Each probe that `pipeline/probes/NAME.py` defines, with the dataclass of its `probes.PROBE.`
    # keys, or None if it has no keys.
    probe_settings: Mapping[str, type | None] = field(default_factory=dict, hash=False)
    # A subclass of `CommonSettings` adds its fields to the `analysis.` keys.
    analysis_settings: type[CommonSettings] = CommonSettings
    # The measures that have no meaning for a run, and so get no row, not even one with a reason.
    omitted: Callable[[Facts], Collection[str]] = lambda facts: ()
    # From a run's facts and the names of its probes: what its measures depend on besides the
    # config's keys. Each becomes a column of the tables if it differs between a study's runs.
    columns: Callable[[Facts, Collection[str]], dict[str, Any]] = lambda facts, probes: {}
    # By measure, why the way of training rules it out where the family's others apply. The launch
    # says so. `compute` gives these measures their reason, and `probes` leaves out what they alone
    # would read.
    uncovered: Callable[[Facts], Mapping[str, str | None]] = lambda facts: {}
    # The terminal shows one measure of each family: the first of these that has a number, or else
    # the first of `measures` that has one.
    main: tuple[str, ...] = ()

    def measure_names(self, facts: Facts) -> list[str]:
        """The measures that get a row with the reason when the family has no numbers for a run."""
        return [each.name for each in self.measures if each.name not in self.omitted(facts)]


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
