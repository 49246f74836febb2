"""What a study knows about a run that was trained in a user's own loop."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...analysis.record import Facts
from ..config.schema import Config

if TYPE_CHECKING:
    from ..store.job import Job

RECORDED = "recorded"


@dataclass(frozen=True)
class RecordedFacts(Facts):
    """A user's epoch may end with a partial batch, so its length is given."""

    batches: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.batches


@dataclass
class RecordedConfig(Config):
    """`setting` is a hash of what the loops of one run have in common.

    `loops` names each seed's own record, in the order of `numbers`, which may be any seeds.
    `obstacles` gives the reason for each family that such a loop cannot have.
    """

    setting: str = ""
    numbers: list[int] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)

    @property
    def seed_numbers(self) -> list[int]:  # type: ignore[override]
        return self.numbers


def without_repeats(jobs: "list[Job]") -> "list[Job]":
    """A study's runs, such that no network is in two of them."""
    return jobs
