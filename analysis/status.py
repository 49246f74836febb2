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
