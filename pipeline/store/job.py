"""A job: one record as a command asked for it, with the outputs that it needs."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...analysis.record import Facts
from ..config.measures import ALONG_SUFFIX, PROBE_PREFIX, PluginMeasure, merged_plugins
from ..config.schema import RECORDED, Config, RecordedConfig, RecordedFacts, from_dict
from ..support.files import DamagedFile, digest, read_versioned, state_of
from .layout import RunFolder

# The probe that counts each seed's steps in a record of 0.2.0, whose manifest has no progress.
STEP_COUNTER = "batch_gradients"
# The probe that compares all the seeds of a run. One of the run's records holds its output.
ALL_SEEDS_PROBE = "seed_distances"


@dataclass(frozen=True)
class Job:
    """A resolved config with what planning found out about it.

    `id` names the record's folder in the store, and `probes` gives the key of each probe's output.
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
    # The seeds that the study takes from the record, if it takes only some.
    taken: list[int] = field(default_factory=list)
    # As `asked`, but whatever the seeds.
    asked_setting: str = ""
    # The `probes.` keys that `gapscope extend` set, which outlast a repeat of an earlier command.
    extended: dict[str, Any] = field(default_factory=dict)
    # The ids that a Recorder's run had before more seeds joined it.
    former_ids: list[str] = field(default_factory=list)
    # Its name among the runs of its study, for the messages of the command that launches it.
    title: str = field(default="", compare=False)

    @property
    def seeds(self) -> list[int]:
        """The seeds that the study takes from the record."""
        return self.taken or list(self.config.seed_numbers)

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
        # A manifest of release 0.2.0 has no progress, so the probes must tell.
        needed = ["gap", STEP_COUNTER] if self.may_end_early() else ["gap"]
        return all(name in self.probes and self.output(name).exists() for name in needed)

    def is_done(self) -> bool:
        return self.is_trained() and not self.missing_probes()

    def with_earlier(self, earlier: "Job") -> "Job":
        """This job, with all that an earlier request for the same run and view asked for too."""

        def both(first: list[str], second: list[str]) -> list[str]:
            return list(dict.fromkeys(first + second))

        # The probes that only the earlier request has keep its settings.
        left = earlier.probes.keys() - self.probes.keys()
        settings = {k: v for k, v in vars(earlier.config.probes).items() if k in left}
        if self.config.probes.along_training is None and any(ALONG_SUFFIX in k for k in left):
            settings |= {k: v for k, v in vars(earlier.config.probes).items() if "along_" in k}
        compared = (earlier if ALL_SEEDS_PROBE in left else self).config.compared_seeds
        config = replace(
            self.config,
            probes=replace(self.config.probes, **settings),
            compared_seeds=compared,
            measures=both(earlier.config.measures, self.config.measures),
            origins=both(earlier.config.origins, self.config.origins),
            plugins=merged_plugins(earlier.config.plugins, self.config.plugins),
        )
        commands = both(earlier.commands, self.commands)
        plugins = {PluginMeasure.parse(entry).probe for entry in config.plugins}
        # An earlier curve would not end at the value of a probe that has changed.
        changed = {name for name, key in self.probes.items() if earlier.probes.get(name) != key}
        stale = {name + ALONG_SUFFIX for name in changed - {"gap"}} - self.probes.keys()
        probes = {
            name: key
            for name, key in (earlier.probes | self.probes).items()
            if name.removesuffix(ALONG_SUFFIX) in plugins or not name.startswith(PROBE_PREFIX)
            if name not in stale
        }
        served = {name: earlier.output(name).stem for name in probes if name in earlier.probes}
        superseded = {name: key for name, key in served.items() if key != probes[name]}
        taken = sorted({*self.taken, *earlier.taken}) if self.taken and earlier.taken else []
        return replace(
            self,
            config=config,
            probes=probes,
            commands=commands,
            superseded=superseded,
            taken=taken,
            former_ids=both(earlier.former_ids, self.former_ids),
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Job":
        job = from_dict(cls, values)
        if job.config.data.name != RECORDED:
            return job
        config = from_dict(RecordedConfig, values["config"])
        return replace(job, config=config, facts=from_dict(RecordedFacts, values["facts"]))
