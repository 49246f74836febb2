"""Update rules on stacked weights.

SGD, Adam and AdamW match `torch.optim`'s. SGLD is SGD's step followed by Gaussian noise, of the
variance `noise_var` in each coordinate. SAM (Foret et al. 2021, arXiv:2010.01412) is SGD's step
with the batch's gradient at w + ρg/‖g‖ in the place of g, its gradient at w.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..config.schema import OptimizerConfig
from .arithmetic import Arithmetic
from .kernels.compiler import Program
from .network import Gradients, Tensors
from .per_example import Dense, Factored, product
from .rng import GaussianNoise
from .state import StateAllocator, as_stored
from .step import Recurring

# Makes the step's pass again at other weights. See `StepPass.repeat`.
Repeat = Callable[..., Gradients]

# What keeps SAM's ascent and clipping from dividing by a norm of 0. The second is torch's.
_SAM_FLOOR = 1e-12
_CLIP_FLOOR = 1e-6
# Reading and scaling one entry of a gradient takes as long as this many terms of a matrix product.
_ENTRY_COST = 32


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
        # The latest update's gradients, rate and kernels. See `Recurring`.
        self._recorded: tuple[object, float, Program] | None = None
        if config.name == "sgld":
            size = sum(part.shape[1] for part in self._flat)
            self._noise = GaussianNoise(purpose, seeds, size, self._flat[0].device)

    def step(
        self, number: int, lr: float, gradients: Gradients, repeat: Repeat | None = None
    ) -> None:
        """Make the update `number`, counted from 0. Only SAM needs `repeat`."""
        config = self._config
        if config.name == "sam":
            assert repeat is not None
            gradients = repeat(_ascended(self._weights, gradients, config.rho))
        if config.clip is not None:
            gradients = clipped(gradients, config.clip, factored=not moments_of(config))
        if self._noise is not None:
            self._noise.move_to(number)
        if self._recorded and self._recorded[0] is gradients.sums and self._recorded[1] == lr:
            self._recorded[2]()
            return
        arithmetic = Arithmetic.on(self._flat[0])
        self._follow(arithmetic, gradients, lr)
        if self._noise is not None:
            self._noise.add(arithmetic, self._flat, math.sqrt(config.noise_var))
        program = arithmetic.finish()
        recurs = isinstance(gradients, Recurring)
        self._recorded = (gradients.sums, lr, program) if program and recurs else None

    def _follow(self, arithmetic: Arithmetic, gradients: Gradients, lr: float) -> None:
        config, weights, moments = self._config, self._weights, self._moments
        if gradients.unused:
            weights = {name: v for name, v in weights.items() if name not in gradients.unused}
            for name in (f"skipped.{name}" for name in gradients.unused):
                if name in moments:
                    moments[name] += 1
        batch, decay = gradients.losses.shape[1], config.weight_decay
        values, sums = list(weights.values()), [gradients.sums[name] for name in weights]
        if not moments_of(config):
            arithmetic.add(values, sums, -lr / batch, keep=1 - lr * decay)
            return
        if "count" in moments:
            arithmetic.finish()
            means = [_mean(gradients, name) for name in weights]
            if decay and config.name == "adam":
                torch._foreach_add_(means, values, alpha=decay)
            moments["count"] += 1
            shared = _corrections(config, moments["count"])
            for name, mean in zip(weights, means, strict=True):
                skipped = moments.get(f"skipped.{name}")
                own = (
                    shared if skipped is None else _corrections(config, moments["count"] - skipped)
                )
                averages = moments[f"mean.{name}"], moments[f"square.{name}"]
                arithmetic.adam(mean, *averages, own.to(mean.dtype), config.betas, config.eps)
            arithmetic.add(values, means, -lr, 1 - lr * decay if config.name == "adamw" else 1)
            return
        velocities = [moments[f"velocity.{name}"] for name in weights]
        if config.nesterov:  # it needs the gradients twice
            arithmetic.finish()
            sums = [gradients.sum(name) for name in weights]
        arithmetic.add(velocities, sums, 1 / batch, keep=config.momentum)
        if decay:
            arithmetic.add(velocities, values, decay)
        if config.nesterov:
            arithmetic.add(values, sums, -lr / batch, keep=1 - lr * decay)
        arithmetic.add(values, velocities, -lr * (config.momentum if config.nesterov else 1))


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


def clipped(gradients: Gradients, limit: float, factored: bool = False) -> Gradients:
    """Each seed's mean gradient scaled to a norm of at most `limit`, as `clip_grad_norm_` does.

    With `factored`, a linear map's gradient is not multiplied out if its norm is cheaper without.
    """
    sums = {
        name: total if factored and _has_cheap_norm(total) else gradients.sum(name)
        for name, total in gradients.sums.items()
    }
    norms = _norms(list(sums.values())) / gradients.losses.shape[1]
    factors = (limit / (norms + _CLIP_FLOOR)).clamp_(max=1.0)
    for name, total in sums.items():
        if isinstance(total, Factored):
            outputs = total.outputs.values
            scaled = Dense(outputs * _along(factors, outputs))
            sums[name] = Factored(total.inputs, scaled, total.positions)
        elif total is gradients.sums[name]:  # a probe may still hold it
            sums[name] = total * _along(factors, total)
        else:
            total.mul_(_along(factors, total))
    return replace(gradients, sums=sums, examples=None)


def _ascended(weights: Tensors, gradients: Gradients, rho: float) -> Tensors:
    """w + ρg/‖g‖ for each seed, in new tensors."""
    sums = {name: gradients.sum(name) for name in weights}
    factors = rho / (_norms(list(sums.values())) + _SAM_FLOOR * gradients.losses.shape[1])
    return {
        name: torch.addcmul(weight, sums[name], _along(factors, weight))
        for name, weight in weights.items()
    }


def _has_cheap_norm(total: Tensor | Factored) -> bool:
    if not isinstance(total, Factored):
        return False
    rows, width = total.inputs.shape[1:]
    return rows**2 * (width + total.outputs.size) < _ENTRY_COST * total.size


def _norms(sums: Sequence[Tensor | Factored]) -> Tensor:
    """(seeds,) L2 norms over all tensors. For factors, ‖XᵀD‖² is the sum of XXᵀ ∘ DDᵀ."""
    parts = []
    for total in sums:
        if isinstance(total, Factored):
            terms = product(total.inputs, total.inputs.mT).mul_(total.outputs.gram)
            parts.append(terms.sum((1, 2)).clamp_(min=0).sqrt_())
        else:
            in_memory = total.mT if total.dim() == 3 and total.mT.is_contiguous() else total
            parts.append(torch.linalg.vector_norm(in_memory.reshape(len(total), -1), dim=1))
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def _along(values: Tensor, like: Tensor) -> Tensor:
    """(seeds,) values in a shape that broadcasts with the (seeds, ...) tensor `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def _mean(gradients: Gradients, name: str) -> Tensor:
    """A tensor's mean gradient, in new memory."""
    total, batch = gradients.sum(name), gradients.losses.shape[1]
    return total / batch if total is gradients.sums[name] else total.div_(batch)


def _corrections(config: OptimizerConfig, counts: Tensor) -> Tensor:
    """(seeds, 2): what Adam divides its averages by, after each seed's count of updates."""
    return 1 - torch.stack([beta**counts for beta in config.betas], 1)
