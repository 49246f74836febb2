"""What kind of net a module's layers make, which decides the measures that apply to it."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from ..engine.attributes import is_scripted
from ..own.importing import explain
from .dataflow import INPUT, Dataflow, Operation, trace_dataflow
from .layers import Layer, layer_calls

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_RESHAPES = _DROPOUTS | {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
_RESHAPES |= {"contiguous", "clone"}
# These commute with a positive factor, as the bounds and the path norm need.
_HOMOGENEOUS = _RESHAPES | {"relu", "leaky_relu", "mean", "amax", "pad", "permute", "transpose"}
_HOMOGENEOUS |= {"getitem"} | {
    f"{adaptive}{kind}_pool{dimensions}d"
    for adaptive in ("", "adaptive_")
    for kind in ("max", "avg")
    for dimensions in (1, 2, 3)
}
# These keep a net a chain. Casts are here since the path norm needs a pass in float64.
_POINTWISE = {"tanh", "sigmoid", "gelu", "silu", "elu", "selu", "celu", "mish", "softplus"}
_POINTWISE |= {"hardtanh", "relu6", "hardswish", "log_softmax", "float", "to"}
_JOINS = {"add", "iadd", "cat", "concat"}


@dataclass(frozen=True)
class Anatomy:
    """The layers in call order. `obstacles` says why the net lacks a property, or holds "".

    - `layers`: every weight matrix belongs to one of the layers.
    - `chain`: each layer feeds the next and nothing else, through activations and pooling.
    - `relu`: besides the layers there are only ReLUs, pooling, sums and concatenations.
    - `two_layers`: the net is W₂ relu(W₁x + b₁) + b₂.
    """

    layers: tuple[Layer, ...]
    obstacles: dict[str, str]


def anatomy_of(module: nn.Module, x: Tensor) -> Anatomy:
    """From one pass over a few examples (batch, ...)."""
    if is_scripted(module):
        return _unknown("TorchScript hides the net's layers. Give the module without scripting it.")
    try:
        flow = trace_dataflow(module, x)
    except Exception as error:
        return _unknown(f"Tracing the net's layers raised {explain(error)}")
    shapes = {name: tuple(value.shape) for name, value in module.named_parameters()}
    calls, others = layer_calls(flow, shapes)
    # A weight that is used twice counts once, with its first call.
    layers: dict[str, Layer] = {}
    for layer in calls.values():
        layers.setdefault(layer.weight, layer)
    stray = [name for name in flow.uses if len(shapes.get(name, ())) > 1 and name not in layers]
    obstacles = {
        "layers": _layers_obstacle(stray, len(layers)),
        "chain": _chain_obstacle(flow, others, len(calls) > len(layers)),
        "relu": _relu_obstacle(others),
        "two_layers": _two_layers_obstacle(flow, calls, others),
    }
    return Anatomy(tuple(layers.values()), obstacles)


def _unknown(reason: str) -> Anatomy:
    return Anatomy((), dict.fromkeys(("layers", "chain", "relu", "two_layers"), reason))


def _layers_obstacle(stray: list[str], depth: int) -> str:
    if stray:
        return f"The weight '{stray[0]}' is not that of a plain linear or convolutional layer."
    return "" if depth else "The net has no linear or convolutional layer."


def _chain_obstacle(flow: Dataflow, others: list[Operation], shared: bool) -> str:
    if any(len(operation.sources) > 1 for operation in flow.operations):
        return "The net has skip connections or branches, so it is not a chain of layers."
    if shared:
        return "The net uses a weight twice, so it is not a chain of layers."
    for operation in others:
        if not _is_homogeneous(operation) and operation.function not in _POINTWISE:
            return f"The net applies '{operation.function}', so it is not a plain chain of layers."
    sources = [operation.sources[0] for operation in flow.operations]
    if [*sources, flow.output] != list(range(INPUT, len(sources))):
        return "The net has a branch that does not reach its output."
    return ""


def _relu_obstacle(others: list[Operation]) -> str:
    for operation in others:
        joins = operation.function in _JOINS and len(operation.sources) > 1
        if not joins and not _is_homogeneous(operation):
            return f"It is defined for ReLU nets, and this one applies '{operation.function}'."
    return ""


def _is_homogeneous(operation: Operation) -> bool:
    random = operation.function in _DROPOUTS and operation.arguments.get("training")
    return operation.function in _HOMOGENEOUS and not random


def _two_layers_obstacle(flow: Dataflow, calls: dict[int, Layer], others: list[Operation]) -> str:
    if len(calls) != 2:
        return f"It is defined for nets of two layers, and this one has {len(calls)}."
    first, second = calls
    between = [operation.function for operation in flow.operations[first:second]]
    functions = [operation.function for operation in others if operation.function not in _RESHAPES]
    dense = all(
        not layer.size and math.prod(flow.operations[place].shape[1:]) == layer.shape[1]
        for place, layer in calls.items()
    )
    if dense and functions == ["relu"] and "relu" in between:
        return ""
    return "It is defined for two fully connected layers with a ReLU between them."
