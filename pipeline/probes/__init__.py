"""The probes, which measure whatever needs the model or the data.

The module `NAME.py` here holds the probes that the family NAME lists in its `probe_settings`. Each
is a subclass of `Probe` with that `name`.
"""

from importlib import import_module

from ...analysis.families import FAMILIES
from ..config.measures import ALONG_SUFFIX, PROBE_PREFIX
from .base import Probe

_MODULES = {probe: family.name for family in FAMILIES for probe in family.probe_settings}


def probe_class(name: str) -> type[Probe]:
    """The class of a built-in probe or of a plugin's. Only its own family's module is imported."""
    if name.endswith(ALONG_SUFFIX):
        from .along_training import along_probe

        return along_probe(name, probe_class(name.removesuffix(ALONG_SUFFIX)))
    if name.startswith(PROBE_PREFIX):
        from .plugin import plugin_probe

        return plugin_probe(name)
    module = import_module(f"{__name__}.{_MODULES[name]}")
    for each in vars(module).values():
        if isinstance(each, type) and issubclass(each, Probe) and vars(each).get("name") == name:
            return each
    raise LookupError(f"{module.__name__} has no subclass of Probe with name = {name!r}.")
