"""Checks of a config's values that need neither the data nor the model."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...analysis import families
from ...analysis.settings import AnalysisSettings
from ..errors import UserError, nearest
from .schema import Config, flatten

MAX_SEEDS = 10_000

Rule = tuple[Callable[[Any], bool], str]


def _whole(least: int, most: float = math.inf) -> Rule:
    text = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    return lambda value: type(value) is int and least <= value <= most, f"a whole number {text}"


_POSITIVE: Rule = (lambda value: 0 < value < math.inf), "a number above 0"
_NOT_NEGATIVE: Rule = (lambda value: 0 <= value < math.inf), "a number of at least 0"
_FRACTION: Rule = (lambda value: 0 < value < 1), "a number between 0 and 1"

_RULES: dict[str, Rule] = {
    "seeds": _whole(1, MAX_SEEDS),
    "first_seed": _whole(0, 2**31),
    "optimizer.lr": _POSITIVE,
    "optimizer.noise_var": _POSITIVE,
    "optimizer.warmup": _NOT_NEGATIVE,
    "optimizer.weight_decay": _NOT_NEGATIVE,
    "optimizer.momentum": ((lambda value: 0 <= value < 1), "at least 0 and below 1"),
    "train.batch_size": _whole(1),
    "train.epochs": _whole(1, 10_000_000),
    "train.stop_loss": _POSITIVE,
    "train.supersample_seeds": _whole(2),
    "analysis.kernel_percentile": ((lambda value: 0 < value <= 100), "above 0 and at most 100"),
    "analysis.renyi_order": _POSITIVE,
    "analysis.shuffles": _whole(100, 100_000),
    "analysis.zeta": _POSITIVE,
    "analysis.beta": _NOT_NEGATIVE,
    "analysis.tau": _FRACTION,
    "analysis.delta": _FRACTION,
    "analysis.margin_level": _FRACTION,
    "analysis.lifetime_power": _POSITIVE,
    "analysis.bootstrap": _whole(0, 100_000),
    "probes.covariance.exact_up_to": _whole(0, 20_000),
}
_BUILT_IN_MODEL_RULES = {"model.width": _whole(1, 100_000), "model.depth": _whole(0, 1_000)}
_CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "optimizer.name": ("sgd", "sgld", "adam", "adamw"),
    "optimizer.schedule": ("constant", "cosine", "step"),
    "train.sampling": ("shuffle", "iid"),
    "analysis.published_widths": ("synthetic", "mnist", "cifar10"),
    "analysis.gap": ("auto", "error_gap", "loss_gap"),
    "analysis.hurst_method": ("whittle", "rescaled_range"),
    "analysis.conv_spectral_norm": ("fft", "reshaped"),
}


def check_values(config: Config) -> None:
    """Raise an error for the first value that is out of range."""
    rules = _RULES | (_BUILT_IN_MODEL_RULES if config.model["name"] != "custom" else {})
    _check(flatten(asdict(config)), rules)
    for name in config.measures:
        if name not in families.NAMES:
            raise UserError(
                f"There is no family of measures '{name}'. {nearest(name, families.NAMES)}"
            )
    optimizer = config.optimizer
    if optimizer.momentum and optimizer.name in ("adam", "adamw"):
        raise UserError(
            f"optimizer.momentum does not apply to {optimizer.name}, which keeps its own averages. "
            "Remove it, or use optimizer=sgd."
        )


def check_analysis(settings: AnalysisSettings) -> None:
    _check(flatten({"analysis": asdict(settings)}), _RULES)


def check_sizes(config: Config, pool: int) -> None:
    """The checks that need `data.n_train` resolved, and the size of the data's pool."""
    size, batch = config.data.n_train, config.train.batch_size
    assert size is not None
    if batch > size:
        raise UserError(
            f"train.batch_size={batch} is larger than the training set of {size:,} examples. Set "
            f"train.batch_size to at most {size}{', or raise data.n_train' * (size < pool)}."
        )
    if config.train.supersample and 2 * size > pool:
        raise UserError(
            f"train.supersample needs 2 × data.n_train = {2 * size:,} examples, and the pool has "
            f"{pool:,}. Set data.n_train to at most {pool // 2}."
        )


def _check(values: dict[str, Any], rules: dict[str, Rule]) -> None:
    for key, value in values.items():
        if value is None and not key.startswith("model."):
            continue
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key} cannot be '{value}'. {nearest(value, _CHOICES[key])}")
        rule = rules.get(key) or _probe_rule(key)
        if rule is not None and not rule[0](value):
            raise UserError(f"{key}={value} is out of range. Set {key} to {rule[1]}.")


def _probe_rule(key: str) -> Rule | None:
    if not key.startswith("probes."):
        return None
    return _FRACTION if key.endswith(".tolerance") else _whole(2, 10_000_000)
