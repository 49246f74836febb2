"""How far a number can be trusted."""

from enum import StrEnum


class Status(StrEnum):
    """The `status` of a number, from best to worst. All but `OK` come with a reason."""

    OK = "ok"
    AT_NULL = "at_null"
    VIOLATED = "violated"
    NOT_APPLICABLE = "not_applicable"
    DIVERGED = "diverged"
    FAILED = "failed"


# The statuses that come with a number.
NUMBERED = (Status.OK, Status.AT_NULL, Status.VIOLATED)
# What tables and figures put after a number.
VACUOUS_MARK, NULL_MARK, VIOLATED_MARK = "*", "°", "!"
PARTIAL_MARK = "†"  # some of the run's seeds have no value
STATUS_MARKS: dict[str, str] = {Status.AT_NULL: NULL_MARK, Status.VIOLATED: VIOLATED_MARK}
# The one meaning of each mark, in every output.
MARKS = {
    VIOLATED_MARK: "violated (clearly below what it should bound)",
    VACUOUS_MARK: "vacuous (too large to say anything)",
    NULL_MARK: "at its null (no more than chance)",
    PARTIAL_MARK: "some of the run's seeds have no value",
}


def legend_of(marks: str) -> str:
    """What each of the marks in `marks` means, as a sentence. It is empty if there are none."""
    found = [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in marks]
    return f"{'; '.join(found)}." if found else ""
