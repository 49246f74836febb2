"""Hessian-vector products of the mean loss, in evaluation mode, for a stack of seeds at once.

A vector is (seeds, parameters): the trainable tensors, flattened and joined in the stack's order.
Seeds do not interact, so one backward pass through the sum of their losses serves them all.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..engine.memory import total_memory
from ..engine.network import Tensors
from ..engine.samples import Split
from ..engine.stack import Stack
from .vectors import split_vector

# A pass that is differentiated twice keeps about this many times the values of a plain one.
_GRAPH_FACTOR = 3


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
    leaves = {name: value.detach().requires_grad_() for name, value in stack.weights.items()}
    outputs = stack.network.outputs(leaves, stack.buffers, parts[0].inputs(), False)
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
        [directions[name] for name in curved],
        retain_graph=True,
        allow_unused=True,
    )
    return _present(leaves, found)


def _present(leaves: Tensors, found: tuple[Tensor | None, ...]) -> Tensors:
    return {name: value for name, value in zip(leaves, found, strict=True) if value is not None}
