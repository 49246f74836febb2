"""The families that a config asks for: built-in ones, and one for each of a user's `@measure`s.

A plugin's family is made from its entry in the config, so that a report need not import the plugin.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...analysis.families import ALWAYS, MEASURES, AnalysisSettings, family
from ...analysis.record import Record
from ...analysis.results import Family, Measure, Result, join_notes
from ...analysis.status import Status
from ..support.errors import UserError
from ..support.importing import user_module
from .schema import Config, RecordedConfig

PROBE_PREFIX = "plugin-"
_MARK = "gapscope_held_out"
_HELD_OUT = "held_out"
_USE_UNKNOWN = (
    "It counts as held-out, since its record does not say whether it read the test set. Repeat "
    "the command to find out."
)


def measure(function: Callable[..., Any] | None = None, *, held_out: bool = False) -> Any:
    """Mark `function(model, data) -> number` as a measure, for a module in `plugins=[...]`.

    `model` is one seed's trained module and `data` its `SeedData`. A measure that reads the test
    set of `data` counts as held-out. One that has such data from elsewhere says so with
    `@measure(held_out=True)`.
    """
    if function is None:
        return partial(measure, held_out=held_out)
    setattr(function, _MARK, held_out)
    return function


@dataclass(frozen=True)
class PluginMeasure:
    """An entry of a resolved config's `plugins`: `MODULE:NAME` or `MODULE:NAME:held_out`."""

    module: str
    name: str
    held_out: bool = False

    @classmethod
    def parse(cls, entry: str) -> "PluginMeasure":
        module, name, *flags = entry.split(":")
        return cls(module, name, _HELD_OUT in flags)

    @property
    def entry(self) -> str:
        return f"{self.module}:{self.name}" + (f":{_HELD_OUT}" if self.held_out else "")

    @property
    def probe(self) -> str:
        return f"{PROBE_PREFIX}{self.module}.{self.name}"

    def family(self) -> Family:
        about = Measure(self.name, f"{self.module}.{self.name}", "plugin", held_out=self.held_out)
        return Family(self.name, (about,), lambda facts: (self.probe,), self._compute)

    def _compute(self, record: Record, settings: AnalysisSettings) -> list[Result]:
        probe = record.probes[self.probe]
        reasons = [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in probe["reason"]]
        note = next(filter(None, reasons), "")
        use_known = "held_out" in probe
        held_out = not use_known or bool(probe["held_out"].any())
        if all(reasons):
            return [Result(self.name, None, status=Status.FAILED, note=note, held_out=held_out)]
        note = join_notes(note, None if use_known or self.held_out else _USE_UNKNOWN)
        return [Result(self.name, probe["value"], note=note, undefined=reasons, held_out=held_out)]


def resolve_plugins(modules: Iterable[str]) -> list[str]:
    """Import each module, and list its measures as entries."""
    found: dict[str, PluginMeasure] = {}
    for name in modules:
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise UserError(
                f"plugins takes the names of modules, not '{name}'. For the file my_measures.py in "
                "the working folder, write 'plugins=[my_measures]'."
            )
        marked = [
            PluginMeasure(name, key, vars(value)[_MARK])
            for key, value in vars(user_module(name, "plugins")).items()
            if callable(value) and _MARK in getattr(value, "__dict__", ())
        ]
        if not marked:
            raise UserError(
                f"The plugin {name} has no measure. Put @measure, from gapscope.pipeline, above a "
                "function of (model, data)."
            )
        for each in marked:
            if each.name in MEASURES or found.setdefault(each.name, each) != each:
                raise UserError(
                    f"The name of the measure {name}.{each.name} is already taken. Rename the "
                    "function."
                )
    return [each.entry for each in found.values()]


def merged_plugins(earlier: list[str], later: list[str]) -> list[str]:
    """The later entries, and the earlier ones that share neither a module nor a name with them."""
    new = [PluginMeasure.parse(entry) for entry in later]
    old = [PluginMeasure.parse(entry) for entry in earlier]
    kept = [a for a in old if not any(a.module == b.module or a.name == b.name for b in new)]
    return [each.entry for each in kept + new]


def families_of(config: Config) -> list[Family]:
    """The built-in families, and one for each plugin measure of a resolved config."""
    families = [family(name) for name in dict.fromkeys([ALWAYS, *config.measures])]
    if isinstance(config, RecordedConfig):
        families = [_blocked(each, config.obstacles.get(each.name)) for each in families]
    return families + [PluginMeasure.parse(entry).family() for entry in config.plugins]


def _blocked(found: Family, reason: str | None) -> Family:
    return found if reason is None else replace(found, obstacle=lambda facts: reason)
