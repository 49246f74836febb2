"""Checks of the `data.*` keys that need no data."""

from ..errors import UserError, nearest
from .config import BUILT_IN, OWN, DataConfig

MAX_RESIZE = 4096
TABLE_KEYS = (
    *("header", "separator", "decimal", "sheet", "missing"),
    *("target", "drop", "keep", "categorical"),
)
SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
DECIMALS = {"point": ".", "comma": ","}

_DEFAULTS = DataConfig()
_APPLIES_TO = {
    "path": OWN,
    "test_fraction": OWN,
    "resize": tuple(name for name in BUILT_IN + OWN if name not in ("synthetic", "table")),
} | dict.fromkeys(TABLE_KEYS, ("table",))
_CHOICES = {
    "name": BUILT_IN + OWN,
    "task": ("auto", "classification", "regression"),
    "missing": ("fill", "drop", "error"),
    "separator": tuple(SEPARATORS),
    "decimal": tuple(DECIMALS),
}
_SYMBOLS = {"separator": SEPARATORS.values(), "decimal": DECIMALS.values()}


def check_keys(config: DataConfig) -> None:
    for key, choices in _CHOICES.items():
        value = getattr(config, key)
        if value is not None and value not in choices and value not in _SYMBOLS.get(key, ()):
            raise UserError(f"data.{key}={value} is not known. {nearest(value, choices)}")
    for key, names in _APPLIES_TO.items():
        if config.name not in names and getattr(config, key) != getattr(_DEFAULTS, key):
            raise UserError(
                f"data.{key} does not apply to data={config.name}. Remove it, or choose data that "
                f"takes it: {', '.join(f'data={name}' for name in names)}."
            )
    if config.name in OWN and not config.path:
        what = "FOLDER" if config.name == "folder" else "FILE"
        raise UserError(f"data={config.name} reads your own data. Add data.path={what}.")
    for key in ("n_train", "n_test"):
        value = getattr(config, key)
        if value is not None and value < 1:
            raise UserError(f"data.{key}={value} is a number of examples. Set it to 1 or more.")
    if not 0 <= config.label_noise <= 1:
        raise UserError(
            f"data.label_noise={config.label_noise} is a probability. Set it between 0 and 1."
        )
    if not 0 < config.test_fraction < 1:
        raise UserError(
            f"data.test_fraction={config.test_fraction} is a share of the examples. "
            "Set it above 0 and below 1."
        )
    if config.resize is not None and not 1 <= config.resize <= MAX_RESIZE:
        raise UserError(
            f"data.resize={config.resize} is the side of an image in pixels. "
            f"Set it between 1 and {MAX_RESIZE:,}."
        )
