"""The kinds of bound, which are the values of `Measure.bounds`.

The statuses, the ranking, the terminal, the figures and the page all read this table.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class BoundKind:
    """What a kind of bound bounds, and when it says nothing.

    Attributes:
        target: the measure that such a bound is compared with, and shown beside.
        words: the bounded quantity in a sentence.
        unit: the target's unit on an axis, or None for the unit of the run's loss.
        vacuous_above: a number, or the measure whose value before training is the limit, or None
            for the error of a guess among the classes.
        vacuous_words: that limit in a sentence.
        squared: whether it bounds the mean square of the target. The limit is then squared too,
            and the bound shares no axis with the target.
    """

    target: str
    words: str
    unit: str | None
    vacuous_above: float | str | None
    vacuous_words: str
    squared: bool = False


RISK = "risk"
BOUND_KINDS = {
    RISK: BoundKind("test_error", "test error", "share of examples", None, "the error of a guess"),
    "loss": BoundKind("loss_gap", "loss gap", None, "test_loss", "the untrained test loss"),
    "error": BoundKind("error_gap", "error gap", "share of examples", 1.0, "1"),
    "squared_loss": BoundKind(
        "loss_gap",
        "mean squared loss gap",
        None,
        "test_loss",
        "the square of the untrained test loss",
        squared=True,
    ),
}
