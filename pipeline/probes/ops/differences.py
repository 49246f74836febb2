"""Hessian-vector products from gradients alone, for a model that autograd differentiates only once.

    Hv = (∇L(w + εv) − ∇L(w))/ε,

in float64, with an ε so small that the step seldom crosses a kink such as a ReLU's. One that does
gives a huge difference. So the step is taken to both sides, and the smaller difference is kept.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...engine.network import or_zeros
from ...engine.out_of_memory import raise_if_out_of_memory
from ...engine.sampling import Split
from ...engine.stack import Stack
from .hessian import join_vector, off_the_kinks, split_vector
from .weights import in_float64

# The size of a step, relative to the weights. Rounding then costs about 1e-6 of the product.
_STEP = 1e-10


def difference_product(
    stack: Stack, split: Split, step: float = _STEP
) -> Callable[[Tensor], Tensor]:
    """The map v ↦ Hv on `split`, for (seeds, parameters) vectors."""
    stack, split = _precise(stack, split)
    centre = join_vector(stack.weights.values())
    gradient = _loss_and_gradient(stack, split, centre)[1]

    def product(vector: Tensor) -> Tensor:
        size = step * (_rms(centre) + 0.01) / _rms(vector.double()).clamp(min=1e-30)
        ahead, behind = (
            (_loss_and_gradient(stack, split, centre + each * vector)[1] - gradient) / each
            for each in (size, -size)
        )
        return ahead.where(_rms(ahead) <= _rms(behind), behind).to(vector)

    return product


def differences_hold(stack: Stack) -> bool:
    """Whether `difference_product` is right on the training set of a stack of one seed.

    The model must keep float64 throughout, and autograd's gradient must be that of the loss.
    """
    stack, direction = off_the_kinks(stack)
    stack, split = _precise(stack, stack.samples.train)
    centre, direction = join_vector(stack.weights.values()), direction.double()
    try:
        loss, gradient = _loss_and_gradient(stack, split, centre)
        moved = _loss_and_gradient(stack, split, centre + 1e-9 * direction)[0]
        fine, rough = (difference_product(stack, split, s)(direction) for s in (_STEP, 100 * _STEP))
    except Exception as error:
        raise_if_out_of_memory(error)
        return False
    slope_error = ((moved - loss) / 1e-9 - (gradient * direction).sum(1)).abs()
    return bool(slope_error < 1e-3 * gradient.norm() and (fine - rough).norm() <= fine.norm() / 100)


def _precise(stack: Stack, split: Split) -> tuple[Stack, Split]:
    """The inputs are converted as each part is used, since their pool may be large."""
    stack = replace(stack, weights=in_float64(stack.weights), buffers=in_float64(stack.buffers))
    return stack, replace(split, labels=in_float64({"y": split.labels})["y"])


@torch.enable_grad()
def _loss_and_gradient(stack: Stack, split: Split, vector: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss, (seeds,), and its gradient at the weights `vector`."""
    weights, network = split_vector(vector, stack.weights), stack.network
    loss, gradient = vector.new_zeros(len(vector)), torch.zeros_like(vector)
    for part in stack.chunks(split, 2 * network.traits.activations):
        stack.seed_randomness("evaluation", stack.step)
        x = in_float64({"x": part.inputs()})["x"]
        leaves, outputs = network.differentiable_outputs(weights, stack.buffers, x)
        losses = network.losses(outputs, part.labels).sum(1) / len(split)
        found = torch.autograd.grad(losses.sum(), list(leaves.values()), allow_unused=True)
        parts = or_zeros(found, leaves.values())
        gradient += torch.cat([each.to_dense().reshape(len(vector), -1) for each in parts], 1)
        loss += losses.detach()
    return loss, gradient


def _rms(vector: Tensor) -> Tensor:
    return vector.square().mean(1, keepdim=True).sqrt()
