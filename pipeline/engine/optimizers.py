"""Update rules on stacked weights.

SGD, Adam and AdamW match `torch.optim`'s. SGLD is SGD's step followed by Gaussian noise, of the
variance `noise_var` in each coordinate.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..config.schema import OptimizerConfig
from .network import Gradients, Tensors
from .per_example import Factored, add_product
from .rng import GaussianNoise
from .state import StateAllocator, as_stored

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


class Optimizer:
    """Updates a stack's (seeds, ...) `weights` and their `moments` in place.

    `purpose` and `seeds` key the streams of SGLD's noise.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        weights: Tensors,
        moments: Tensors,
        purpose: str,
        seeds: Sequence[int],
    ) -> None:
        self._config, self._weights, self._moments = config, weights, moments
        self._flat = [as_stored(weight) for weight in weights.values()]
        self._noise: GaussianNoise | None = None
        if config.name == "sgld":
            size = sum(part.shape[1] for part in self._flat)
            self._noise = GaussianNoise(purpose, seeds, size, self._flat[0].device)

    def step(self, number: int, lr: float, gradients: Gradients) -> None:
        """Make the update `number`, counted from 0."""
        self._follow(gradients, lr)
        if self._noise is not None:
            self._noise.add(number, self._flat, math.sqrt(self._config.noise_var))

    def _follow(self, gradients: Gradients, lr: float) -> None:
        config, weights, moments = self._config, self._weights, self._moments
        if gradients.unused:
            weights = {name: v for name, v in weights.items() if name not in gradients.unused}
            for name in (f"skipped.{name}" for name in gradients.unused):
                if name in moments:
                    moments[name] += 1
        batch, decay = gradients.losses.shape[1], config.weight_decay
        values = list(weights.values())
        if decay and (config.name == "adamw" or not moments_of(config)):
            torch._foreach_mul_(values, 1 - lr * decay)
        if not moments_of(config):
            _descend(weights, gradients, -lr / batch)
            return
        means = torch._foreach_div([gradients.sum(name) for name in weights], batch)
        if decay and config.name != "adamw":
            torch._foreach_add_(means, values, alpha=decay)
        if "count" in moments:
            moments["count"] += 1
            pairs = zip(weights, means, strict=True)
            directions = [_adam_direction(mean, name, moments) for name, mean in pairs]
        else:
            directions = [moments[f"velocity.{name}"] for name in weights]
            torch._foreach_mul_(directions, config.momentum)
            torch._foreach_add_(directions, means)
        torch._foreach_add_(values, directions, alpha=-lr)


def learning_rate(config: OptimizerConfig, step: int, steps: int, steps_per_epoch: int) -> float:
    """The rate of update `step`, counted from 0, of `steps`."""
    warmup = round(config.warmup * steps_per_epoch)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "cosine":
        return config.lr * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
    if config.schedule == "step":
        return config.lr * 0.1 ** ((step >= steps / 2) + (step >= steps * 3 / 4))
    return config.lr


def moments_of(config: OptimizerConfig) -> tuple[str, ...]:
    """The running averages that the optimizer keeps for each weight."""
    if config.name in ("adam", "adamw"):
        return "mean", "square"
    return ("velocity",) if config.momentum else ()


def initial_moments(
    config: OptimizerConfig, weights: Tensors, allocator: StateAllocator, may_skip: bool = False
) -> Tensors:
    """The optimizer's state before the first step, under names such as `velocity.0.bias`.

    With `may_skip`, Adam also counts the steps in which each tensor went unused.
    """
    moments = {
        f"{moment}.{name}": allocator.zeros(tuple(value.shape), value.dtype)
        for moment in moments_of(config)
        for name, value in weights.items()
    }
    if "mean" in moments_of(config):
        # For each seed, since further steps go on from where each one stopped.
        moments["count"] = allocator.zeros((len(next(iter(weights.values()))),), torch.float64)
        for name in weights if may_skip else ():
            moments[f"skipped.{name}"] = allocator.keep(moments["count"])
    return moments


def _descend(weights: Tensors, gradients: Gradients, alpha: float) -> None:
    """Add `alpha` times the gradients. A factored one is multiplied straight into its weight."""
    targets, sums = [], []
    for name, weight in weights.items():
        if isinstance(total := gradients.sums[name], Factored):
            add_product(weight.mT, total.inputs.mT, total.outputs.values, alpha)
        else:
            targets.append(weight)
            sums.append(total)
    if targets:
        torch._foreach_add_(targets, sums, alpha=alpha)


def _adam_direction(gradient: Tensor, name: str, moments: Tensors) -> Tensor:
    mean = moments[f"mean.{name}"].lerp_(gradient, 1 - _BETAS[0])
    square = moments[f"square.{name}"].lerp_(gradient.square_(), 1 - _BETAS[1])
    count = moments["count"]
    if (skipped := moments.get(f"skipped.{name}")) is not None:
        count = count - skipped
    count = count.view(-1, *[1] * (gradient.dim() - 1))
    first, second = ((1 - beta**count).to(gradient.dtype) for beta in _BETAS)
    return mean / (square / second).sqrt_().add_(_EPSILON).mul_(first)
