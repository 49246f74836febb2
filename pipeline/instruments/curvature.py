"""Hessian-vector products of the mean loss, in evaluation mode, for a stack of seeds at once.

A vector is (seeds, parameters): the trainable tensors, flattened and joined in the stack's order.
Seeds do not interact, so one backward pass through the sum of their losses serves them all.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..engine.memory import total_memory
from ..engine.network import Tensors
from ..engine.samples import Split
from ..engine.stack import Stack
from ..own.importing import explain
from .folding import in_float64
from .vectors import join_vector, split_vector

# A pass that is differentiated twice keeps about this many times the values of a plain one.
_GRAPH_FACTOR = 3
_WRONG_DERIVATIVE = (
    "Autograd's second derivative of the model or the loss is not the change of its gradient, as "
    "with detach(), a backward hook or a custom Function that is differentiable only once."
)


class _UnfusedWeightNorm(TorchFunctionMode):
    """The second derivative of torch's fused kernel takes the norm for a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._weight_norm:
            return func(*args, **(kwargs or {}))
        direction, length, *axis = args
        return direction * (length / torch.norm_except_dim(direction, 2, *axis))


def second_derivative_fault(stack: Stack) -> str | None:
    """Why autograd cannot give the Hessian on the stack's training set, if it cannot.

    A layer may lack a second derivative and still raise no error. So a product is compared with
    the difference of two gradients, in float64 where the module allows that.
    """
    generator, split = torch.Generator().manual_seed(0), stack.samples.train

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    # Away from the initial weights, whose zeros lie on the kinks of ReLUs.
    moved = {
        n: w + 0.02 * (w.square().mean().sqrt() + 0.1) * noise(w) for n, w in stack.weights.items()
    }
    direction = noise(join_vector(moved.values()))
    try:
        hessian_product(replace(stack, weights=moved), split)(direction)
    except Exception as error:
        return f"The model or the loss has no second derivative: {explain(error)}"

    def gradient(weights: Tensors) -> Tensor:
        found = _gradients(replace(precise, weights=weights), [split], len(split))[1][0]
        parts = (
            found[n].detach().reshape(w.shape) if n in found else 0 * w for n, w in weights.items()
        )
        return join_vector(parts)

    def difference(step: float) -> Tensor:
        ends = (split_vector(centre + sign * step * direction, moved) for sign in (1, -1))
        return torch.sub(*map(gradient, ends)) / (2 * step)

    precise = replace(stack, weights=in_float64(moved), buffers=in_float64(stack.buffers))
    pool, labels = in_float64({"pool": split.pool, "labels": split.labels}).values()
    split = replace(split, pool=pool, labels=labels)
    centre, direction = join_vector(precise.weights.values()), direction.double()
    try:
        found = hessian_product(precise, split)(direction)
        # The small steps cross no kink, and the large one rises above any part's float32 rounding.
        errors = ((difference(step) - found).norm() for step in (1e-7, 1e-9, 1e-5, 1e-3))
        agrees = any(not error > 0.01 * found.norm() + 1e-9 for error in errors)
    except Exception:  # it works in float32 only, where a difference is too rough to judge by
        return None
    return None if agrees else _WRONG_DERIVATIVE


def hessian_product(stack: Stack, split: Split) -> Callable[[Tensor], Tensor]:
    """The map v ↦ Hv. It keeps the gradient's graph between calls, if that fits in memory."""
    traits = stack.network.traits
    parts = len(list(_parts(stack, split)))
    values = len(stack.seeds) * (
        _GRAPH_FACTOR * traits.activations * len(split) + parts * traits.size
    )
    # Up to eight workers may each hold a graph of 4-byte values.
    kept = list(_graphs(stack, split)) if values < total_memory(stack.device) // 128 else None

    def product(vector: Tensor) -> Tensor:
        total = torch.zeros_like(vector)
        directions, sums = split_vector(vector, stack.weights), split_vector(total, stack.weights)
        for leaves, gradient in kept or _graphs(stack, split):
            for name, value in _differentiate(gradient, leaves, directions).items():
                sums[name] += value
        return total

    return product


def quadratic_forms(stack: Stack, splits: list[Split], vector: Tensor) -> Tensor:
    """vᵀHv as (splits, seeds), for splits that differ only in their labels."""
    directions = split_vector(vector, stack.weights)
    forms = torch.zeros(len(splits), len(vector), dtype=torch.float64, device=vector.device)
    for parts in zip(*(_parts(stack, split) for split in splits), strict=True):
        leaves, gradients = _gradients(stack, list(parts), len(splits[0]))
        for form, gradient in zip(forms, gradients, strict=True):
            for name, value in _differentiate(gradient, leaves, directions).items():
                form += (value * directions[name]).reshape(len(vector), -1).sum(1)
    return forms


def _parts(stack: Stack, split: Split) -> Iterator[Split]:
    return stack.chunks(split, _GRAPH_FACTOR * stack.network.traits.activations)


def _graphs(stack: Stack, split: Split) -> Iterator[tuple[Tensors, Tensors]]:
    for part in _parts(stack, split):
        leaves, (gradient,) = _gradients(stack, [part], len(split))
        yield leaves, gradient


@torch.enable_grad()
def _gradients(stack: Stack, parts: list[Split], count: int) -> tuple[Tensors, list[Tensors]]:
    """The weights as leaves, and the differentiable gradient of Σ loss / `count` for each part."""
    stack.seed_randomness("evaluation", stack.step)
    with _UnfusedWeightNorm():
        leaves, outputs = stack.network.differentiable_outputs(
            stack.weights, stack.buffers, parts[0].inputs()
        )
    losses = [stack.network.losses(outputs, part.labels).sum() / count for part in parts]
    found = [
        torch.autograd.grad(loss, list(leaves.values()), create_graph=True, allow_unused=True)
        for loss in losses
    ]
    return leaves, [_present(leaves, each) for each in found]


def _differentiate(gradient: Tensors, leaves: Tensors, directions: Tensors) -> Tensors:
    """Hv by tensor. Tensors in which it is identically zero are left out."""
    curved = [name for name, value in gradient.items() if value.requires_grad]
    if not curved:
        return {}
    found = torch.autograd.grad(
        [gradient[name] for name in curved],
        list(leaves.values()),
        [directions[name].reshape(gradient[name].shape) for name in curved],
        retain_graph=True,
        allow_unused=True,
    )
    return {n: v.reshape(directions[n].shape) for n, v in _present(leaves, found).items()}


def _present(leaves: Tensors, found: tuple[Tensor | None, ...]) -> Tensors:
    return {name: value for name, value in zip(leaves, found, strict=True) if value is not None}
