"""What a user's model and loss compute on fixed inputs.

The text of their source is not all that decides it. They may read the environment, a file or a
global variable. So a record is reused only by a model with the same fingerprints.
"""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from ..engine.attributes import load_tensors, outline
from ..engine.hardware import trial_numerics
from ..engine.network import Loss, tensors_of
from ..engine.rng import fixed_seed
from ..engine.survey import without_zeros
from ..store.record import Fingerprints, agree
from ..support.files import digest
from .model import Build

STRUCTURE = "model structure"
OUTPUTS, TRAINING_OUTPUTS = "model outputs", "model outputs in training"
_PROJECTIONS = 3
# Rounding can flip a ReLU, so gradients get this many times the room that outputs get.
_GRADIENT_SLACK = 50


def model_fingerprints(build: Build, x: Tensor) -> Fingerprints:
    """Those of seed 0's module, on the CPU. `x` (batch, ...) is a few real inputs."""
    modules = [build(0), build(0)]
    shapes = [{name: list(v.shape) for name, v in each.items()} for each in tensors_of(modules[0])]
    built, rebuilt = (outline(each, contents=False) for each in modules)
    structure = digest([shapes, dict(built.items() & rebuilt.items())])  # without time stamps
    # Made-up inputs give one model the same fingerprints in every run of a sweep over the data.
    with fixed_seed(0):
        made_up = torch.randn(x.shape) if x.is_floating_point() else torch.randint(2, x.shape)
    for inputs in (made_up, x):
        with suppress(Exception):  # the model may take only some values, such as a category's
            found = _repeatable(*(_behaviour(module, inputs) for module in modules))
            if all(np.isfinite(numbers).all() for numbers in found.values()):
                return {STRUCTURE: structure} | found
        modules = [build(0), build(0)]
    return {STRUCTURE: structure}


def loss_fingerprints(loss: Loss, shape: tuple[int, ...], y: Tensor) -> Fingerprints:
    """For outputs of one example's `shape`, and a few real labels."""

    def once() -> Fingerprints:
        with fixed_seed(0), torch.no_grad():
            if y.is_floating_point():
                labels = torch.randn(32, *y.shape[1:])
            else:
                labels = torch.randint(shape[-1], (32,))
            scales = torch.logspace(-1, 1, 32).view(-1, *[1] * len(shape))
            outputs = torch.randn(32, *shape) * scales
            return {"loss values": summary([loss(outputs, labels).nan_to_num(0, 0, 0)])}

    try:
        return _repeatable(once(), once())
    except Exception:  # it takes only what the model gives, such as probabilities
        return {}


def short_hash(fingerprints: Fingerprints, owner: str) -> str:
    """A hash of the parts whose `owner` is "model" or "loss", for a table's column."""

    def rounded(value: str | list[float]) -> object:
        if isinstance(value, str):
            return value
        return [f"{value[0]:.3g}", *(round(1e3 * each / (value[0] or 1)) for each in value[1:])]

    return digest([rounded(v) for part, v in sorted(fingerprints.items()) if owner in part], 4)


def _behaviour(module: nn.Module, x: Tensor) -> Fingerprints:
    """Summaries of a new module's weights, outputs and gradients. It changes the module."""
    weights, buffers = tensors_of(module)
    found = {"model weights": summary([*weights.values(), *buffers.values()])}
    load_tensors(module, without_zeros(weights))
    with trial_numerics(x.device, module), fixed_seed(0), torch.enable_grad():
        module.train(False)
        found[OUTPUTS] = summary([module(x.clone())])
        module.train(True)
        outputs = module(x.clone())
        found[TRAINING_OUTPUTS] = summary([outputs])
        (outputs * torch.randn(outputs.shape)).sum().backward()
    norm, *projections = summary(p.grad for p in module.parameters() if p.grad is not None)
    found["model gradients"] = [_GRADIENT_SLACK * norm, *projections]
    return found


def summary(tensors: Iterable[Tensor]) -> list[float]:
    """The norm of all the values, and their projections on a few fixed random directions."""
    generator, totals = np.random.default_rng(0), np.zeros(1 + _PROJECTIONS)
    for tensor in tensors:
        values = tensor.detach().to_dense().double().nan_to_num(np.nan, 0, 0).flatten().numpy()
        # A large tensor is folded, so that it needs few random numbers.
        width = min(len(values), 4093) or 1
        folded = np.pad(values, (0, -len(values) % width)).reshape(-1, width)
        rows = generator.standard_normal((_PROJECTIONS, len(folded)))
        columns = generator.standard_normal((_PROJECTIONS, width))
        totals += [values @ values, *(rows @ folded * columns).sum(1)]
    return [float(totals[0]) ** 0.5, *totals[1:].tolist()]


def _repeatable(first: Fingerprints, second: Fingerprints) -> Fingerprints:
    """Without the parts that depend on a generator that nothing seeds."""
    return {
        part: value
        for part, value in first.items()
        if agree(value, second[part]) or not np.isfinite(value).all()
    }
