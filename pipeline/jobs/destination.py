"""The folder of a command's study. Finding it needs no torch."""

from pathlib import Path

from ..config.compose import Sweep
from ..config.schema import TRAINING_KEYS, scales_of
from ..store.layout import OUTPUTS
from ..store.merge import settings_digest
from ..support.files import digest


def study_folder(sweep: Sweep) -> Path:
    """`out`, or else a folder named after the experiment, or after the data and the model."""
    first = sweep.configs[0]
    if first.out is not None:
        return Path(first.out).expanduser()
    settings = digest(sorted({settings_digest(config) for config in sweep.configs}), 6)
    scales = scales_of(sweep.configs)
    if not scales:
        return OUTPUTS / f"{first.data.name}-{first.model['name']}-{settings}"
    name = "+".join(scales) + "".join(f"-{s}" for s in set(scales.values()) - {"quick"})
    training = (*TRAINING_KEYS, "task", "stand_in")
    changed = any(key.partition(".")[0] in training and key != "data.root" for key in sweep.typed)
    return OUTPUTS / (f"{name}-{settings}" if changed else name)
