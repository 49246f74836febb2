"""MERGED: write this module's docstring."""

import json
import time
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from ...analysis.record import Facts
from ..config.measures import PROBE_PREFIX, PluginMeasure, merged_plugins
from ..config.schema import RECORDED, Config, RecordedConfig, RecordedFacts, from_dict
from ..support.files import DamagedFile, digest, read_versioned, state_of, write_json
from .layout import RunFolder

# MERGED: One run as a command asked for it.

# The probe whose output counts each seed's steps.
STEP_COUNTER = "batch_gradients"


@dataclass(frozen=True)
class Job:
    """A resolved config with what planning found out about it.

    `id` names the run's folder in the store, and `probes` gives the key of each probe's output.
    `view` holds what tells apart two jobs of one study that share their training: SGD's virtual
    noise, and swept `probes.` keys. `asked` is a hash of the training keys as they were given,
    before the data filled in their defaults. `commands` has a hash of each command that asked.
    `versions` has short hashes of the user's own data and code, under the names of the columns that
    show them where nothing else tells two runs apart: `data.version`, `model.version` and
    `train.loss.version`. `fingerprints` is what the user's model and loss compute on fixed inputs.
    """

    id: str
    config: Config
    facts: Facts
    probes: dict[str, str]
    view: dict[str, Any]
    asked: str = ""
    commands: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, Any] = field(default_factory=dict)
    # A probe's earlier key, whose output serves the tables until the one in `probes` exists.
    superseded: dict[str, str] = field(default_factory=dict)
    # The ids of the runs that replace this one. It leaves its study once one of them is trained.
    successors: list[str] = field(default_factory=list)
    # Outputs to compute again, by key, with the state that their files had when it was decided.
    retry: dict[str, list[int] | None] = field(default_factory=dict)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.config.store) / self.id)

    @property
    def key(self) -> tuple[str, str]:
        """Jobs with one key are the same entry of a study."""
        return self.id, digest(self.view)

    def output(self, probe: str) -> Path:
        """The file that the tables take a probe's arrays from."""
        path = self.folder.probe(self.probes[probe])
        if probe in self.superseded and not path.exists():
            earlier = self.folder.probe(self.superseded[probe])
            return earlier if earlier.exists() else path
        return path

    def outputs(self) -> list[Path]:
        return [self.output(name) for name in self.probes]

    def missing_probes(self) -> list[str]:
        states = {key: state_of(self.folder.probe(key)) for key in self.probes.values()}
        return [n for n, key in self.probes.items() if states[key] in (None, self.retry.get(key))]

    def may_end_early(self) -> bool:
        recorded = isinstance(self.config, RecordedConfig) and self.facts.steps > 0
        return recorded or self.facts.stop_loss is not None

    def is_trained(self) -> bool:
        """Whether the record tells how each seed's training ended. Its weights may be gone."""
        folder = self.folder
        if not folder.manifest.exists() or folder.final.exists():
            return folder.manifest.exists()
        try:
            if "progress" in read_versioned(folder.manifest):
                return True
        except DamagedFile:
            return True  # whoever reads it will name it
        needed = ["gap", *[STEP_COUNTER] * self.may_end_early()]
        return all(name in self.probes and self.output(name).exists() for name in needed)

    def is_done(self) -> bool:
        return self.is_trained() and not self.missing_probes()

    def with_earlier(self, earlier: "Job") -> "Job":
        """This job, with all that an earlier request for the same run and view asked for too."""

        def both(first: list[str], second: list[str]) -> list[str]:
            return list(dict.fromkeys(first + second))

        config = replace(
            self.config,
            measures=both(earlier.config.measures, self.config.measures),
            origins=both(earlier.config.origins, self.config.origins),
            plugins=merged_plugins(earlier.config.plugins, self.config.plugins),
        )
        commands = both(earlier.commands, self.commands)
        plugins = {PluginMeasure.parse(entry).probe for entry in config.plugins}
        probes = {
            name: key
            for name, key in (earlier.probes | self.probes).items()
            if name in plugins or not name.startswith(PROBE_PREFIX)
        }
        served = {name: earlier.output(name).stem for name in probes if name in earlier.probes}
        superseded = {name: key for name, key in served.items() if key != probes[name]}
        return replace(self, config=config, probes=probes, commands=commands, superseded=superseded)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Job":
        job = from_dict(cls, values)
        if job.config.data.name != RECORDED:
            return job
        config = from_dict(RecordedConfig, values["config"])
        return replace(job, config=config, facts=from_dict(RecordedFacts, values["facts"]))


# MERGED: A run's `status.json`: what the last holder of its lock had to say.


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    # The study's tables have results that the record no longer has. No status file says this.
    MISSING = "missing"


@dataclass(frozen=True)
class FailedWork:
    """`lacking` is the work that was left. It tells apart the jobs that share a run's folder."""

    reason: str
    traceback: str
    lacking: list[str]

    def concerns(self, job: Job) -> bool:
        """Whether all that is still left of the failed work is the job's to do."""
        folder, trained = job.folder, job.is_trained()
        left = {key for key in self.lacking if not folder.probe(key).exists()}
        left -= {_TRAINING} if trained else set()
        return bool(left) and left <= set(lacking(job))


@dataclass(frozen=True)
class StatusFile:
    """`running` stays here if the process dies, so only the lock says whether it is true."""

    state: str = JobState.PENDING
    stage: str = ""
    fraction: float = 0.0
    job: str | None = None
    note: str = ""
    updated: float = 0.0
    failures: list[FailedWork] = field(default_factory=list)

    def failure_of(self, job: Job) -> FailedWork | None:
        return next((each for each in reversed(self.failures) if each.concerns(job)), None)


_TRAINING = "training"


def lacking(job: Job) -> list[str]:
    """The keys of the probes that the job lacks, and `training` if it has no record."""
    keys = [job.probes[name] for name in job.missing_probes()]
    return keys if job.is_trained() else [*keys, _TRAINING]


def read_status(folder: RunFolder) -> StatusFile:
    """A missing or damaged file reads as a run that has not started: no result depends on it."""
    try:
        values = json.loads(folder.status.read_bytes())
        return StatusFile(
            **values | {"failures": [FailedWork(**each) for each in values["failures"]]}
        )
    except (OSError, ValueError, TypeError, KeyError):
        return StatusFile()


def write_status(folder: RunFolder, status: StatusFile) -> None:
    """Only the holder of the run's lock may call this."""
    write_json(folder.status, asdict(replace(status, updated=time.time())), durable=False)
