"""Everything that needs the model or the data.

The probe NAME is the class `PROBE` of the module `NAME.py`. A family asks for it by that name.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ...analysis.families import ALWAYS, NAMES
from ..config.measures import PROBE_PREFIX

if TYPE_CHECKING:
    from .base import Probe


def probe_class(name: str) -> "type[Probe]":
    if name.startswith(PROBE_PREFIX):
        from .plugin import plugin_probe

        return plugin_probe(name)
    from .base import Probe

    modules = [import_module(f"{__name__}.{each}") for each in (ALWAYS, *NAMES)]
    found = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return next(
        each for each in found if issubclass(each, Probe) and vars(each).get("name") == name
    )
