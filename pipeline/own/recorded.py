"""What a study knows about a run that was trained in a user's own loop."""

from dataclasses import dataclass, field

from ...analysis.record import Facts
from ..config.schema import Config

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
    """`setting` is a hash of how a loop trains: its code, sizes and optimizer.

    `loops` names each seed's own record, in the order of `numbers`, which may be any seeds.
    `seeds_of` has, for each setting, the seeds that it is known to train as they were recorded.
    `obstacles` gives the reason for each family that such a loop cannot have.
    """

    setting: str = ""
    numbers: list[int] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    seeds_of: dict[str, list[int]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)

    @property
    def seed_numbers(self) -> list[int]:  # type: ignore[override]
        return self.numbers
