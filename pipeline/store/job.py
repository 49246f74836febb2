"""One run as a command asked for it."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...analysis.record import Facts
from ..config.schema import Config, from_dict
from ..own.plugins import merged_plugins
from ..own.recorded import RECORDED, RecordedConfig, RecordedFacts
from .files import digest
from .layout import RunFolder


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

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.config.store) / self.id)

    @property
    def key(self) -> tuple[str, str]:
        """Jobs with one key are the same entry of a study."""
        return self.id, digest(self.view)

    def missing_probes(self) -> list[str]:
        return [name for name, key in self.probes.items() if not self.folder.probe(key).exists()]

    def is_trained(self) -> bool:
        folder = self.folder
        return all(path.exists() for path in (folder.manifest, folder.initial, folder.final))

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
        return replace(self, config=config, probes=earlier.probes | self.probes, commands=commands)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Job":
        job = from_dict(cls, values)
        if job.config.data.name != RECORDED:
            return job
        config = from_dict(RecordedConfig, values["config"])
        return replace(job, config=config, facts=from_dict(RecordedFacts, values["facts"]))
