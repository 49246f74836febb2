"""A SLURM job's share of a sweep: the runs that it completes in turn, and how far it has come.

A share is one run, unless the cluster has room for fewer jobs than there are runs.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ...store.job import Job
from ...support.files import read_json, write_json

# Jobs that share a run's folder cannot work at once, so they stay together.
Run = list[Job]


@dataclass(frozen=True)
class Share:
    """`report` is the study to analyse at the end, if the queue had no room for an analysis job."""

    runs: list[Run]
    report: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Share":
        values = read_json(path, "Repeat the command.")
        return cls(
            [[Job.from_dict(job) for job in run] for run in values["runs"]], values["report"]
        )

    def write(self, path: Path) -> None:
        write_json(path, asdict(self), durable=False)


@dataclass
class Progress:
    """What a job keeps across its restarts. Only the job writes it.

    `ended` has the ids of the runs that it is through with, however they ended, and `restarts` is
    its restart count when the last one did. `overran` is the run that it last had to kill because
    the time limit came before a checkpoint.
    """

    ended: list[str] = field(default_factory=list)
    restarts: int = 0
    overran: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Progress":
        """A missing or damaged file reads as no progress. The job then skips only finished runs."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def write(self, path: Path) -> None:
        write_json(path, asdict(self), durable=False)


def by_run(jobs: Sequence[Job]) -> list[Run]:
    groups: dict[str, Run] = {}
    for job in jobs:
        groups.setdefault(job.id, []).append(job)
    return list(groups.values())


def deal(runs: Sequence[Run], count: int) -> list[list[Run]]:
    """`count` shares, each with as many large and as many small runs as the others.

    Runs of one size go by their ids, which are hashes, so no share gets all of one slow setting.
    """

    def size(index: int) -> tuple[int, str]:
        job, facts = runs[index][0], runs[index][0].facts
        return -facts.parameters * facts.seeds * facts.steps * facts.batch_size, job.id

    order = sorted(range(len(runs)), key=size)
    # Back and forth, or the first share would get the largest run of each round.
    turns = [*range(count), *reversed(range(count))]
    shares: list[list[int]] = [[] for _ in range(count)]
    for place, index in enumerate(order):
        shares[turns[place % len(turns)]].append(index)
    return [[runs[index] for index in share] for share in sorted(map(sorted, shares))]
