"""What the page says of where a study came from: the version, the date and the fixed settings."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...analysis.report.content import Content, Origin
from ..config.schema import (
    OPTIMIZERS_THAT_TAKE,
    TABLE_KEYS,
    USER_DATA,
    Config,
    RecordedConfig,
    differing,
)
from ..store.labels import all_settings
from ..store.study import StudyIndex
from .advice import advice, folder_word

# They repeat another key, or change no number.
_UNSTATED = {"run", "data.root", "data.name", "model.name", "optimizer.name"}
# The other keys of these groups hold defaults in a recorded run, whatever its loop did.
_OF_THE_LOOP = ("data.", "train.", "optimizer.schedule", "optimizer.warmup", "optimizer.clip")
_RECORDED = {"data.n_train", "data.n_test", "data.task"}
_RECORDED |= {"train.batch_size", "train.epochs", "train.loss"}


def origin_of(study: StudyIndex, content: Content) -> Origin:
    runs = zip(study.runs, all_settings(study.runs, study.labels), strict=True)
    settings = [_applying(run.config, values) for run, values in runs]
    varying = {*differing(settings), *(key for axis in content.axes for key in axis.keys)}
    fixed = {
        key: value
        for values in settings
        for key, value in values.items()
        if key not in varying and value not in (None, "[]")
    }
    if "data.path" in fixed:  # the page is passed on, and the folders above are the user's own
        fixed["data.path"] = Path(fixed["data.path"]).name
    probes = {key: fixed.pop(key) for key in list(fixed) if key.startswith("probes.")}
    return Origin(
        folder_word(study),
        version("gapscope"),
        f"{datetime.now(UTC):%Y-%m-%d}",
        fixed,
        probes,
        sum(isinstance(run.config, RecordedConfig) for run in study.runs),
        advice(study, content),
    )


def _applying(config: Config, values: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, without the defaults of other data, models and optimizers."""
    data, optimizer, unused = config.data.name, config.optimizer.name, set(_UNSTATED)
    if data != "custom":
        unused |= {f"data.{key}" for key in TABLE_KEYS if data != "table"}
        unused |= {"data.modulus"} if data != "modular" else set()
        unused |= {"data.test_fraction"} if data not in USER_DATA else set()
    if optimizer != "custom":
        unused |= {
            f"optimizer.{k}" for k, of in OPTIMIZERS_THAT_TAKE.items() if optimizer not in of
        }
    if config.model["name"] != "custom":
        unused.add("model._target_")
    if isinstance(config, RecordedConfig):
        unused |= {key for key in values if key.startswith(_OF_THE_LOOP)} - _RECORDED
    return {key: value for key, value in values.items() if key not in unused}
