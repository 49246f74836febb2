"""The command line, data, training, probes, the record store and launching."""

from ..analysis.lazy import lazy_names

_MODULES = {
    "run": ".sweeping",
    "RunsFailed": ".sweeping",
    "load": ".loaded",
    "measure": ".own.plugins",
    "Recorder": ".recorder.recorder",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
