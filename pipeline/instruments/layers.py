"""The linear and convolutional layers among a module's operations, with their batch norms."""

from collections import Counter
from dataclasses import dataclass, replace

from .dataflow import INPUT, Dataflow, Operation

Shapes = dict[str, tuple[int, ...]]

_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}


@dataclass(frozen=True)
class BatchNorm:
    """The names of its tensors."""

    mean: str
    variance: str
    scale: str | None
    shift: str | None
    eps: float


@dataclass(frozen=True)
class Layer:
    """A weight, by name. `size` is the image that a convolution reads, and () for a linear map."""

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    size: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    norm: BatchNorm | None = None  # the batch norm that folds into it


def layer_calls(flow: Dataflow, shapes: Shapes) -> tuple[dict[int, Layer], list[Operation]]:
    """The layers by their operation's place, and the operations that are no part of a layer."""
    calls = {
        place: _layer(operation, flow, shapes)
        for place, operation in enumerate(flow.operations)
        if _is_layer(operation, shapes)
    }
    readers = Counter(source for operation in flow.operations for source in operation.sources)
    others = []
    for place, operation in enumerate(flow.operations):
        source = operation.sources[0]
        if source in calls and readers[source] == 1 and _folds(operation, calls[source], flow):
            calls[source] = replace(calls[source], norm=_batch_norm(operation))
        elif place not in calls:
            others.append(operation)
    return calls, others


def _is_layer(operation: Operation, shapes: Shapes) -> bool:
    weight, bias = (operation.arguments.get(key) for key in ("weight", "bias"))
    if operation.function not in {"linear", *_CONVOLUTIONS}:
        return False
    return weight in shapes and len(shapes[weight]) > 1 and bias is not ...


def _layer(operation: Operation, flow: Dataflow, shapes: Shapes) -> Layer:
    arguments, source = operation.arguments, operation.sources[0]
    layer = Layer(arguments["weight"], arguments.get("bias"), shapes[arguments["weight"]])
    if operation.function == "linear":
        return layer
    dimensions = len(layer.shape) - 2
    # Circular and reflected padding are separate calls, and no part of the image.
    padded = source != INPUT and flow.operations[source].function == "pad"
    size = (flow.operations[source] if padded else operation).shape[-dimensions:]
    dilation = arguments.get("dilation", 1)
    dilation = (dilation,) if isinstance(dilation, int) else tuple(dilation)
    dilation *= dimensions // len(dilation)
    return replace(layer, size=size, dilation=dilation, groups=arguments.get("groups", 1))


def _folds(operation: Operation, layer: Layer, flow: Dataflow) -> bool:
    """Whether it is a batch norm with fixed statistics on the channels that `layer` writes."""
    arguments = operation.arguments
    if operation.function != "batch_norm" or arguments.get("training"):
        return False
    names = [arguments.get(key) for key in ("running_mean", "running_var", "weight", "bias")]
    unshared = all(flow.uses.get(name) == 1 for name in (*names, layer.weight, layer.bias) if name)
    return unshared and len(operation.shape) == len(layer.shape)


def _batch_norm(operation: Operation) -> BatchNorm:
    arguments = operation.arguments
    statistics = arguments["running_mean"], arguments["running_var"]
    affine = arguments.get("weight"), arguments.get("bias")
    return BatchNorm(*statistics, *affine, arguments.get("eps", 1e-5))
