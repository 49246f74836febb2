"""The probes of the family `norms`, and a base for probes that read a net layer by layer."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from ..builders.setup import Setup
from ..engine.network import Network, Tensors
from ..engine.per_example import product
from ..engine.stack import Stack
from .base import ArraySpec, FinalProbe
from .ops.layers import Anatomy, Layer, anatomy_of
from .ops.weights import Folded, circular_norm, fold, in_float64, joint_norm, spectral_norm

_NORMS = ("frobenius", "spectral_fft", "spectral_reshaped", "largest_row_l1", "row_l2_sum")
_DATA = ("input_rms", "input_max", "input_max_entry", "initial_hidden_rms")
_NO_START = "It needs the initial weights, and the record has none."

# Kept, since a sweep's runs share a few networks.
_ANATOMIES: WeakKeyDictionary[Network, Anatomy] = WeakKeyDictionary()


def _has_start(setup: Setup) -> bool:
    return setup.initial_file is not None and setup.initial_file.exists()


def _obstacle_arrays(setup: Setup, obstacles: dict[str, str]) -> dict[str, Tensor | ArraySpec]:
    """`obstacles` and that of the initial weights, as UTF-8 text."""
    texts = obstacles | {"initial": "" if _has_start(setup) else _NO_START}
    return {
        f"obstacle.{need}": torch.tensor(list(text.encode()), dtype=torch.uint8)
        for need, text in texts.items()
    }


class WeightNorms(FinalProbe):
    """The L2 `norm` of all trainable tensors together, and their `distance` from their start."""

    name = "weight_norms"

    def array_specs(self) -> dict[str, ArraySpec]:
        return dict.fromkeys(("norm", "distance"), ArraySpec())

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return _obstacle_arrays(self.setup, {})

    def measure(self, stack: Stack) -> Tensors:
        values = {"norm": joint_norm(stack.weights.values())}
        if _has_start(self.setup):
            start, _ = self.setup.initial_tensors(stack.rows)
            moves = (value - start[name] for name, value in stack.weights.items())
            values["distance"] = joint_norm(moves)
        return values


class LayeredProbe(FinalProbe):
    """A probe of the net's weight matrices, with batch norm folded into them."""

    @property
    def anatomy(self) -> Anatomy:
        setup = self.setup
        if setup.network not in _ANATOMIES:
            examples = setup.dataset.x[:2].to(setup.device)
            _ANATOMIES[setup.network] = anatomy_of(setup.network.module, examples)
        return _ANATOMIES[setup.network]

    def settings(self) -> dict[str, Any]:
        """An output from before other matrices counted has an obstacle in place of their norms."""
        plain = all(layer.plain for layer in self.anatomy.layers)
        return super().settings() | ({} if plain else {"other_matrices": True})

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        """Each weight's shape as a matrix, and each obstacle as UTF-8 text."""
        shapes = [torch.Size(layer.shape) for layer in self.anatomy.layers]
        arrays: dict[str, Tensor | ArraySpec] = {
            "rows": torch.tensor([shape[0] for shape in shapes], dtype=torch.int64),
            "columns": torch.tensor([shape[1:].numel() for shape in shapes], dtype=torch.int64),
        }
        return arrays | _obstacle_arrays(self.setup, self.anatomy.obstacles)

    def last_and_first(self, stack: Stack) -> tuple[Folded, Folded | None]:
        """The net now and at its start, in float64, each folded with its own statistics."""
        layers = self.anatomy.layers
        last = fold(layers, in_float64(stack.weights), in_float64(stack.buffers))
        if not _has_start(self.setup):
            return last, None
        return last, fold(layers, *map(in_float64, self.setup.initial_tensors(stack.rows)))


class Norms(LayeredProbe):
    """The ingredients of the norm, margin and path measures, in float64.

    An array that the net does not have stays NaN, and `shared.obstacle.NEED` says why.
    """

    name = "norms"
    version = 2

    def array_specs(self) -> dict[str, ArraySpec]:
        facts, by_layer = self.setup.facts, ArraySpec((len(self.anatomy.layers),))
        kinds = ("weight", "change", "augmented.weight", "augmented.change")
        specs = {f"{kind}.{norm}": by_layer for kind in kinds for norm in _NORMS}
        specs |= dict.fromkeys((*_DATA, "path_norm", "parameters"), ArraySpec())
        if facts.task == "classification":
            specs["margins"] = ArraySpec((facts.n_train,), torch.float32)
        return specs

    def measure(self, stack: Stack) -> Tensors:
        train, obstacles = stack.samples.train, self.anatomy.obstacles
        values = {}
        if self.setup.facts.task == "classification":
            values["margins"] = _margins(stack.outputs(train), train.labels)
        if obstacles["layers"]:
            return values
        last, first = self.last_and_first(stack)
        size = sum(value[0].numel() for value in last.parameters.values())
        values["parameters"] = torch.full((len(stack.seeds),), size)
        values |= _by_layer("", _weights, last, first)
        if not obstacles["relu"]:
            values["path_norm"] = _path_norm(stack, last)
            two_layers = not obstacles["chain"] and not obstacles["two_layers"]
            values |= _data_terms(stack, first if two_layers else None)
            if two_layers:
                values |= _by_layer("augmented.", _augmented, last, first)
        return values


def _margins(outputs: Tensor, labels: Tensor) -> Tensor:
    """f(x)[y] − max over j ≠ y of f(x)[j], as (seeds, examples)."""
    labels = labels[..., None]
    return outputs.gather(2, labels)[..., 0] - outputs.scatter(2, labels, -math.inf).amax(2)


def _weights(net: Folded, layer: Layer) -> Tensor:
    return net.parameters[layer.weight].reshape(-1, *layer.shape)


def _augmented(net: Folded, layer: Layer) -> Tensor:
    """[W b] for an input that ends in 1. A hidden layer has one more row, which passes the 1 on."""
    matrix, bias = functional.pad(net.parameters[layer.weight], (0, 1)), net.bias(layer)
    if bias is not None:
        matrix[:, :, -1] = bias
    if layer is not net.layers[-1]:
        matrix = functional.pad(matrix, (0, 0, 0, 1))
        matrix[:, -1, -1] = 1
    return matrix


def _by_layer(
    prefix: str, weight_of: Callable[[Folded, Layer], Tensor], last: Folded, first: Folded | None
) -> Tensors:
    """(seeds, layers) for each norm of the weights and, given `first`, of their change."""
    found: dict[str, list[Tensor]] = {}
    for layer in last.layers:
        weights = {"weight": weight_of(last, layer)}
        if first is not None:
            weights["change"] = weights["weight"] - weight_of(first, layer)
        for kind, weight in weights.items():
            for norm, value in _norms(weight, layer).items():
                found.setdefault(f"{prefix}{kind}.{norm}", []).append(value)
    return {name: torch.stack(values, 1) for name, values in found.items()}


def _norms(weight: Tensor, layer: Layer) -> Tensors:
    matrix = weight.flatten(2)
    reshaped, row_norms = spectral_norm(matrix), matrix.norm(dim=2)
    is_matrix = math.prod(layer.shape[2:]) == 1 and layer.groups == 1
    return {
        "frobenius": row_norms.norm(dim=1),
        "spectral_fft": reshaped if is_matrix else circular_norm(weight, layer),
        "spectral_reshaped": reshaped,
        "largest_row_l1": matrix.abs().sum(2).amax(1),
        "row_l2_sum": row_norms.sum(1),
    }


def _path_norm(stack: Stack, net: Folded) -> Tensor:
    """The sum of the outputs on an all-ones input, with every weight and bias squared."""
    squared = net.tensors({name: value.square() for name, value in net.parameters.items()})
    shape = len(stack.seeds), 1, *stack.samples.train.pool.shape[1:]
    ones = torch.ones(shape, dtype=torch.float64, device=stack.device)
    return stack.network.outputs(squared, {}, ones, False).flatten(1).sum(1)


def _data_terms(stack: Stack, first: Folded | None) -> Tensors:
    """Norms of the training inputs and, given `first`, of the initial hidden layer's output."""
    lengths, entries, hidden = [], [], []
    for part in stack.chunks(stack.samples.train):
        x = part.inputs().reshape(*part.rows.shape, -1)
        entries.append(x.abs().amax(2))
        x = x.double()
        lengths.append(x.norm(dim=2))
        if first is not None:
            layer = first.layers[0]
            units, bias = product(x, first.parameters[layer.weight].mT), first.bias(layer)
            hidden.append((units if bias is None else units + bias[:, None]).relu_().norm(dim=2))
    terms = {
        "input_rms": _root_mean_square(lengths),
        "input_max": torch.cat(lengths, 1).amax(1),
        "input_max_entry": torch.cat(entries, 1).amax(1),
    }
    return terms | ({"initial_hidden_rms": _root_mean_square(hidden)} if hidden else {})


def _root_mean_square(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 1).square().mean(1).sqrt()
