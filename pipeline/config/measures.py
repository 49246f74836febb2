"""The families that a config asks for: built-in ones, and one for each of a user's `@measure`s.

A plugin's family is made from its entry in the config, so that a report need not import the plugin.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...analysis.bound_kinds import RISK
from ...analysis.families import ALWAYS, MEASURES, AnalysisSettings, family
from ...analysis.record import Facts, Record, texts_of
from ...analysis.results import Family, Measure, Result, join_notes
from ...analysis.status import Status
from ..support.errors import UserError, nearest
from ..support.importing import user_module, user_object
from ..support.live_code import live_version
from .schema import Config, RecordedConfig

PROBE_PREFIX = "plugin-"
# After a probe's name, it names the same probe at the points of `probes.along_training`.
ALONG_SUFFIX = ".along-training"
# The module of a notebook's cells and of the running script. No other process can import it.
MAIN = "__main__"
# The array that a plugin's probe has if the function used the run's loss.
USED_LOSS = "shared.used_loss"
_MARK = "gapscope_measure"
_HELD_OUT = "held_out"
# The values of `@measure(bounds=...)`, each with its kind of bound.
_BOUNDS = {"error_gap": "error", "loss_gap": "loss", "squared_loss_gap": "squared_loss"}
_BOUNDS |= {"test_error": RISK, "risk": RISK}
_NO_DOCSTRING = "A plugin's measure, for which no docstring was recorded."
_USE_UNKNOWN = (
    "It counts as held-out, since its record does not say whether it read the test set. Repeat "
    "the command to find out."
)


def measure(
    function: Callable[..., Any] | None = None, *, held_out: bool = False, bounds: str | None = None
) -> Any:
    """Mark `function(model, data) -> number` as a measure, for a module in `plugins=[...]`.

    `model` is one seed's trained module and `data` its `MeasureData`. A measure that reads the test
    set of `data` counts as held-out. One that has such data from elsewhere says so with
    `@measure(held_out=True)`. `bounds` declares it an upper bound on `error_gap`, `loss_gap`,
    `squared_loss_gap` or `risk`, which is the true error and may be written `test_error`. The
    function's docstring explains the measure in the report.
    """
    if bounds is not None and bounds not in list(_BOUNDS):
        raise UserError(f"A measure cannot bound {bounds!r}. {nearest(str(bounds), _BOUNDS)}")
    if function is None:
        return partial(measure, held_out=held_out, bounds=bounds)
    if not callable(function):
        raise UserError('@measure takes its options by name, as in @measure(bounds="error_gap").')
    setattr(function, _MARK, {"held_out": bool(held_out), "bounds": _BOUNDS.get(str(bounds), "")})
    return function


@dataclass(frozen=True)
class PluginMeasure:
    """An entry of a resolved config's `plugins`, such as `MODULE:NAME:held_out:bounds=error`.

    `bounds` is its kind of bound, if it has one. `version` is the hash of a function in `MAIN`, as
    it was at the launch: a function may change its own variables as it runs.
    """

    module: str
    name: str
    held_out: bool = False
    bounds: str = ""
    version: str = ""

    @classmethod
    def parse(cls, entry: str) -> "PluginMeasure":
        module, name, *flags = entry.split(":")
        values = dict(flag.split("=") for flag in flags if flag != _HELD_OUT)
        return cls(module, name, _HELD_OUT in flags, **values)

    @property
    def entry(self) -> str:
        flags = [_HELD_OUT] if self.held_out else []
        flags += [f"{key}={value}" for key in ("bounds", "version") if (value := vars(self)[key])]
        return ":".join([self.module, self.name, *flags])

    @property
    def probe(self) -> str:
        return f"{PROBE_PREFIX}{self.module}.{self.name}"

    def function(self) -> Callable[..., Any]:
        if self.module == MAIN:
            return vars(sys.modules[MAIN])[self.name]
        return user_object(f"{self.module}.{self.name}", "plugins")

    def docstring(self) -> str:
        """The function's own, on one line. This imports its module."""
        function = self.function()
        while isinstance(function, partial):  # whose docstring is that of its class
            function = function.func
        return " ".join((function.__doc__ or "").split())

    def measure(self, docstring: str = "") -> Measure:
        kind: Any = self.bounds or None
        source, meaning = f"plugin {self.module}", docstring or _NO_DOCSTRING
        return Measure(self.name, "", source, kind, held_out=self.held_out, meaning=meaning)

    def family(self) -> Family:
        measures = (self.measure(),)
        return Family(
            self.name, measures, lambda facts: (self.probe,), self._compute, self._obstacle
        )

    def _obstacle(self, facts: Facts) -> str | None:
        if self.bounds in ("error", RISK) and facts.task != "classification":
            return "It bounds a share of wrong classes, so it needs a classification task."
        return None

    def _compute(self, record: Record, settings: AnalysisSettings) -> list[Result]:
        probe = record.probes[self.probe]
        reasons = texts_of(probe["reason"])
        note = next(filter(None, reasons), "")
        use_known = "held_out" in probe
        held_out = not use_known or bool(probe["held_out"].any())
        if all(reasons):
            return [Result(self.name, None, status=Status.FAILED, note=note, held_out=held_out)]
        values = probe["value"]
        if self.bounds == RISK:  # the findings quote a certificate's note
            claim = f"True error at most {np.nanmean(values):.1%}, if the plugin's theorem holds."
            note = join_notes(claim, note)
        note = join_notes(note, None if use_known or self.held_out else _USE_UNKNOWN)
        result = Result(self.name, values, note=note, undefined=reasons, held_out=held_out)
        return [replace(result, loss_units=USED_LOSS in probe and not self.bounds)]


def resolve_plugins(modules: Iterable[str]) -> list[str]:
    """Import each module, and list its measures as entries."""
    found: dict[str, PluginMeasure] = {}
    for name in modules:
        if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
            raise UserError(
                f"plugins takes the names of modules, not '{name}'. For the file my_measures.py in "
                "the working folder, write 'plugins=[my_measures]'."
            )
        marked = _measures_in_main() if name == MAIN else _measures_in(name)
        for each in marked:
            if each.name in MEASURES or found.setdefault(each.name, each) != each:
                raise UserError(
                    f"The name of the measure {name}.{each.name} is already taken. Rename the "
                    "function."
                )
    return [each.entry for each in found.values()]


def _marked(variables: dict[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in variables.items() if callable(v) and _MARK in getattr(v, "__dict__", ())
    }


def _measures_in(module: str) -> list[PluginMeasure]:
    if not (functions := _marked(vars(user_module(module, "plugins")))):
        raise UserError(
            f"The plugin {module} has no measure. Put @measure, from gapscope.pipeline, above a "
            "function of (model, data)."
        )
    return [PluginMeasure(module, name, **vars(each)[_MARK]) for name, each in functions.items()]


def _measures_in_main() -> list[PluginMeasure]:
    """Each function once, under its own name: a notebook also keeps it as `_` or in a loop."""
    functions = _marked(vars(sys.modules[MAIN]))
    found = [
        PluginMeasure(MAIN, name, **vars(each)[_MARK], version=live_version(each))
        for name, each in functions.items()
        if (own := getattr(each, "__name__", "")) == name
        or not (name.startswith("_") or functions.get(own) is each)
    ]
    if not found:
        raise UserError(
            f"plugins=[{MAIN}] takes the measures of the notebook or script that calls gapscope, "
            "and this process has none. Run the cell with @measure first, and call gapscope from "
            "that notebook. For the command line, move the function to a file, and name that."
        )
    return found


def needs_this_process(config: Config) -> bool:
    """Whether one of its plugins, resolved or not, is in the calling notebook or script."""
    return any(entry.partition(":")[0] == MAIN for entry in config.plugins)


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
