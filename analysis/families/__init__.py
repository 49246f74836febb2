"""The registry of families, and the `probes.` and `analysis.` keys that they declare.

To add a family, write `analysis/families/NAME.py` with a `FAMILY`, write its probes in
`pipeline/probes/NAME.py`, and add its name to `NAMES`. Every command that reads a config imports
all the families, so they import SciPy and pandas only inside functions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Annotated, Any, TypeVar, cast

from ..ranges import OneOf, Range
from ..results import CommonSettings, Family

# The family that every run has, and those that `measures=[...]` can ask for.
ALWAYS = "gap"
NAMES = (
    "certificates",
    "pacbayes",
    "information",
    "kernel",
    "trajectory",
    "norms",
    "flatness",
    "tails",
    "topology",
    "supersample",
    "stability",
)

T = TypeVar("T")


def family(name: str) -> Family:
    return import_module(f"{__name__}.{name}").FAMILY


FAMILIES = tuple(map(family, (ALWAYS, *NAMES)))
# Every built-in measure, by name.
MEASURES = {measure.name: measure for each in FAMILIES for measure in each.measures}


def _with_fields(added: Mapping[str, tuple[Any, Any]]) -> Callable[[type[T]], type[T]]:
    """A decorator that gives a class more fields, from each one's name, type and default."""

    def decorate(cls: type[T]) -> type[T]:
        for name, (kind, default) in added.items():
            cls.__annotations__[name] = kind
            setattr(cls, name, default)
        return cls

    return decorate


@dataclass
@_with_fields(
    {
        probe: (kind, field(default_factory=kind))
        for each in FAMILIES
        for probe, kind in each.probe_settings.items()
        if kind is not None
    }
)
class ProbeSettings:
    """The `probes.` keys: a field for each probe that has settings, under the probe's name."""

    # The points of training at which every probe of one set of weights is taken, and their spacing.
    along_training: Annotated[int, Range(2, 1_000)] | None = None
    along_spacing: Annotated[str, OneOf("auto", "linear", "log")] = "auto"

    def of(self, kind: type[T]) -> T:
        """One probe's settings, found by their class so that a type checker knows their fields."""
        return next(each for each in vars(self).values() if type(each) is kind)

    def requested(self) -> list[str]:
        """The probes that no measure needs, and whose settings say that they are `requested`."""
        return [name for name, each in vars(self).items() if getattr(each, "requested", False)]


@dataclass
@_with_fields(
    {key.name: (key.type, key.default) for f in FAMILIES for key in fields(f.analysis_settings)}
)
class AnalysisSettings(CommonSettings):
    """The `analysis.` keys: the common ones and every family's. Its docs page describes them."""

    def of(self, kind: type[T]) -> T:
        """These settings as one family's `analysis_settings`, whose fields a type checker knows."""
        return cast(T, self)
