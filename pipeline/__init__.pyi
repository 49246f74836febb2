from .api.extend import extend as extend
from .api.study import load as load
from .api.sweep import RunsFailed as RunsFailed
from .api.sweep import run as run
from .config.measures import measure as measure
from .recorder.recorder import Recorder as Recorder
