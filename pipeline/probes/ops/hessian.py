"""The Hessian H of the mean loss, in evaluation mode, for a stack of seeds at once.

H is never formed. Its product with a vector comes from a second backward pass,

    Hv = ∇(∇L · v),

and the quadratic form vᵀHv and the top eigenvalue come from such products. Seeds do not interact,
so one pass through the sum of their losses serves them all. A vector is (seeds, parameters): the
trainable tensors, flattened and joined in the stack's order.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ...engine.hardware import HESSIAN_GRAPH_BUDGET
from ...engine.network import Tensors
from ...engine.out_of_memory import raise_if_out_of_memory
from ...engine.sampling import Split
from ...engine.stack import Stack
from ...support.importing import explain
from .weights import in_float64

# A pass that is differentiated twice keeps about this many times the values of a plain one.
_GRAPH_FACTOR = 3
_WRONG_DERIVATIVE = (
    "Autograd's second derivative of the model or the loss is not the change of its gradient, as "
    "with detach() or a backward hook."
)
_ATTENTIONS = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
# Of the Lanczos iteration.
_MOST_STEPS = 200
# A top eigenvalue under this share of the operator's norm is judged against that share.
_NEGLIGIBLE = 1e-3


def join_vector(tensors: Iterable[Tensor]) -> Tensor:
    """Tensors of (seeds, ...) as one vector, (seeds, parameters)."""
    return torch.cat([value.reshape(len(value), -1) for value in tensors], 1)


def split_vector(vector: Tensor, like: Tensors) -> Tensors:
    """Views of `vector` with the names and shapes in `like`."""
    parts = vector.split([value[0].numel() for value in like.values()], 1)
    return {name: part.view(like[name].shape) for name, part in zip(like, parts, strict=True)}


def hessian_product(stack: Stack, split: Split) -> Callable[[Tensor], Tensor]:
    """The map v ↦ Hv on `split`. It keeps the gradient's graph between calls if memory allows."""
    traits = stack.network.traits
    parts = len(list(_parts(stack, split)))
    values = _GRAPH_FACTOR * traits.activations * len(split) + parts * traits.size
    # The budget is small, since up to eight workers may each hold a graph.
    fits = len(stack.seeds) * values < HESSIAN_GRAPH_BUDGET.values(stack.device)
    kept = list(_graphs(stack, split)) if fits else None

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


def top_eigenvalues(
    product: Callable[[Tensor], Tensor], start: Tensor, tolerance: float
) -> Tensors:
    """The largest eigenvalue of each seed's symmetric operator `product`, by Lanczos steps.

    They begin at `start`, (seeds, parameters), and end when the residual is `tolerance` times the
    value. Each seed keeps the value of the step at which it converged, whatever the others need.
    Lost orthogonality only repeats converged values (Paige 1980), so no basis is kept.

    Each result is (seeds,). `value` is the top Ritz value θ, or NaN on overflow. An eigenvalue lies
    within the `residual` ‖Hy − θy‖ of it, y being its Ritz vector. `products` counts the steps.
    """
    seeds = len(start)
    tridiagonal = torch.zeros(seeds, _MOST_STEPS + 1, _MOST_STEPS + 1, dtype=torch.float64)
    value, residual = torch.full((2, seeds), torch.nan, dtype=torch.float64)
    products = torch.zeros(seeds, dtype=torch.int64)
    converged, running = torch.zeros(seeds, dtype=torch.bool), torch.ones(seeds, dtype=torch.bool)
    vector, carried = start / start.norm(dim=1, keepdim=True), torch.zeros_like(start)
    for step in range(_MOST_STEPS):
        image = product(vector) - carried
        alpha = (image * vector).sum(1, keepdim=True)
        image -= alpha * vector
        beta = image.square().sum(1, keepdim=True).sqrt()
        vector, carried = (image / beta).nan_to_num_(0, 0, 0), beta * vector

        entries = torch.cat([alpha, beta], 1).to("cpu", torch.float64)
        overflowed = running & ~entries.isfinite().all(1)
        value[overflowed] = torch.nan
        running &= ~overflowed
        tridiagonal[running, step : step + 2, step] = entries[running]
        values, vectors = torch.linalg.eigh(tridiagonal[running, : step + 1, : step + 1])
        value[running] = values[:, -1]
        residual[running] = entries[running, 1] * vectors[:, -1, -1].abs()
        products[running] = step + 1
        scale = torch.maximum(values[:, -1].abs(), _NEGLIGIBLE * values[:, 0].abs())
        converged[running] = residual[running] <= tolerance * scale
        running &= ~converged
        if not running.any():
            break
    return {"value": value, "residual": residual, "products": products, "converged": converged}


def second_derivative_fault(stack: Stack) -> str | None:
    """Why autograd cannot give the Hessian on the stack's training set, or None if it can.

    A layer may lack a second derivative and still raise no error. So Hv is compared with
    (∇L(w + εv) − ∇L(w − εv))/2ε, in float64 where the module allows that.
    """
    stack, direction = off_the_kinks(stack)
    moved, split = stack.weights, stack.samples.train
    try:
        hessian_product(stack, split)(direction)
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"The model or the loss has no second derivative: {explain(error)}"

    def gradient(weights: Tensors) -> Tensor:
        found = _gradients(replace(precise, weights=weights), [split], len(split))[1][0]
        parts = (found.get(n, 0 * w).detach().reshape(w.shape) for n, w in weights.items())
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
    except Exception as error:  # it works in float32 only, where a difference is too rough
        raise_if_out_of_memory(error)
        return None
    return None if agrees else _WRONG_DERIVATIVE


def off_the_kinks(stack: Stack) -> tuple[Stack, Tensor]:
    """A stack near this one, whose zero weights may lie on ReLUs' kinks, and a random vector."""
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator).to(like)

    moved = {
        n: w + 0.02 * (w.square().mean().sqrt() + 0.1) * noise(w) for n, w in stack.weights.items()
    }
    return replace(stack, weights=moved), noise(join_vector(moved.values()))


class _Unfused(TorchFunctionMode):
    """Computes weight norm, w = g · v/‖v‖, and attention by plain operations.

    The second derivative of torch's kernel for weight norm takes ‖v‖ for a constant, which is
    wrong. The fused kernels for attention, which a model may ask for by name, have none.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._weight_norm:
            direction, length, *axis = args
            return direction * (length / torch.norm_except_dim(direction, 2, *axis))
        with sdpa_kernel(SDPBackend.MATH) if func in _ATTENTIONS else nullcontext():
            return func(*args, **(kwargs or {}))


def _parts(stack: Stack, split: Split) -> Iterator[Split]:
    return stack.chunks(split, _GRAPH_FACTOR * stack.network.traits.activations)


def _graphs(stack: Stack, split: Split) -> Iterator[tuple[Tensors, Tensors]]:
    """For each chunk of `split`: the weights as leaves, and its share of the gradient."""
    for part in _parts(stack, split):
        leaves, (gradient,) = _gradients(stack, [part], len(split))
        yield leaves, gradient


@torch.enable_grad()
def _gradients(stack: Stack, parts: list[Split], count: int) -> tuple[Tensors, list[Tensors]]:
    """The weights as leaves, and the differentiable gradient of Σ loss / `count` for each part."""
    stack.seed_randomness("evaluation", stack.step)
    with _Unfused():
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
    """Hv by tensor, with v the `directions`. Tensors where it is identically zero are left out."""
    curved = [name for name, value in gradient.items() if value.requires_grad]
    if not curved:
        return {}
    # Given the directions as `grad_outputs`, torch would import sympy to check their shapes.
    with torch.enable_grad():
        terms = [(gradient[n] * directions[n].reshape(gradient[n].shape)).sum() for n in curved]
    found = torch.autograd.grad(terms, list(leaves.values()), retain_graph=True, allow_unused=True)
    return {n: v.reshape(directions[n].shape) for n, v in _present(leaves, found).items()}


def _present(leaves: Tensors, found: tuple[Tensor | None, ...]) -> Tensors:
    return {name: value for name, value in zip(leaves, found, strict=True) if value is not None}
