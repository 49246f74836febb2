"""A module's weight matrices, and what kind of net they make.

The norm measures hold only for some nets, such as a chain of layers with ReLUs between them. The
module's classes cannot tell which it is, since `forward` may do anything. So one pass is traced:
each torch function that is applied to the input becomes an operation, and `anatomy_of` finds the
layers, their batch norms and the net's properties among those operations.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...engine.attributes import copy_module, is_scripted
from ...engine.out_of_memory import raise_if_out_of_memory
from ...engine.rng import GENERATOR_LOCK, kept_randomness
from ...support.importing import explain

# The source of the module's input, where other values have the index of an operation.
_INPUT = -1
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_LAYERS = {"linear", *_CONVOLUTIONS}
# The names of the positional arguments, for the functions whose arguments are looked at.
_CONV_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_SIGNATURES = dict.fromkeys(_CONVOLUTIONS, _CONV_ARGUMENTS) | {
    "linear": ("input", "weight", "bias"),
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training"),
    "layer_norm": ("input", "normalized_shape", "weight", "bias"),
    "rms_norm": ("input", "normalized_shape", "weight"),
}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_RESHAPES = _DROPOUTS | {"flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"}
_RESHAPES |= {"contiguous", "clone"}
# These have f(cx) = c·f(x) for c > 0, as the bounds and the path norm need.
_HOMOGENEOUS = _RESHAPES | {"relu", "leaky_relu", "mean", "amax", "pad", "permute", "transpose"}
_HOMOGENEOUS |= {"getitem"} | {
    f"{adaptive}{kind}_pool{dimensions}d"
    for adaptive in ("", "adaptive_")
    for kind in ("max", "avg")
    for dimensions in (1, 2, 3)
}
# These may stand in a chain, but not in a ReLU net. Casts are among them, since they would undo the
# path norm's pass in float64.
_POINTWISE = {"tanh", "sigmoid", "gelu", "silu", "elu", "selu", "celu", "mish", "softplus"}
_POINTWISE |= {"hardtanh", "relu6", "hardswish", "log_softmax", "float", "to"}
_JOINS = {"add", "iadd", "cat", "concat"}

_Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class BatchNorm:
    """x ↦ shift + scale · (x − mean)/√(variance + eps), by the names of its tensors."""

    mean: str
    variance: str
    scale: str | None
    shift: str | None
    eps: float


@dataclass(frozen=True)
class Layer:
    """A linear map, a convolution or another weight matrix, by the names of its tensors.

    shape: the weight's, (out, in) or (out, in / groups, *kernel). That of another matrix is (its
        first axis of a length above 1, the rest).
    size: the image that a convolution reads, without padding, and () for a linear map.
    """

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    size: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    norm: BatchNorm | None = None  # the batch norm that folds into it
    # False for a matrix that is used in another way: an embedding, or a part of an attention or a
    # recurrent layer.
    plain: bool = True


@dataclass(frozen=True)
class Anatomy:
    """The plain layers in call order, and then the other weight matrices.

    `obstacles` says why the net lacks a property, or holds "".

    - `layers`: its layers' weights are its own parameters, and not computed from them.
    - `chain`: each layer feeds the next and nothing else, through activations and pooling.
    - `relu`: besides the layers there are only ReLUs, pooling, sums and concatenations.
    - `two_layers`: the net is W₂ relu(W₁x + b₁) + b₂.
    """

    layers: tuple[Layer, ...]
    obstacles: dict[str, str]


def anatomy_of(module: nn.Module, x: Tensor) -> Anatomy:
    """The anatomy of `module`, from one pass over a few examples `x`, (batch, ...)."""
    if is_scripted(module):
        return _unknown("TorchScript hides the net's layers. Give the module without scripting it.")
    try:
        flow = _Dataflow(module, x)
    except Exception as error:
        raise_if_out_of_memory(error)
        return _unknown(f"Tracing the net's layers raised {explain(error)}")
    shapes = {name: tuple(value.shape) for name, value in module.named_parameters()}
    calls, others = _layer_calls(flow, shapes)
    # A weight that is used twice counts once, with its first call.
    layers: dict[str, Layer] = {}
    for layer in calls.values():
        layers.setdefault(layer.weight, layer)
    matrices = _other_matrices(flow, shapes, layers)
    obstacles = {
        "layers": _layers_obstacle(flow, matrices, len(layers)),
        "chain": _chain_obstacle(flow, others, len(calls) > len(layers)),
        "relu": _relu_obstacle(others),
        "two_layers": _two_layers_obstacle(flow, calls, others),
    }
    return Anatomy((*layers.values(), *([] if obstacles["layers"] else matrices)), obstacles)


@dataclass(frozen=True)
class _Operation:
    """One call of a torch function on values that depend on the input.

    sources: for each of those values, the index of the operation that made it, or `_INPUT`.
    shape: the first value's.
    arguments: by name. A tensor of the module appears as its name, and any other tensor as `...`.
    """

    function: str
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    arguments: dict[str, Any]


class _Dataflow(TorchFunctionMode):
    """One pass over `x` (batch, ...), by a copy of `module` in evaluation mode.

    `operations` are in call order, and `output` is the index of the one that made the output.
    `uses` counts the calls that read each of the module's tensors. `computes_weights` says whether
    some layer's weight is computed from the parameters.
    """

    def __init__(self, module: nn.Module, x: Tensor) -> None:
        super().__init__()
        module, x = copy_module(module), x.clone()
        module.train(False)
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        self.names = {id(value): name for name, value in tensors.items()}
        self.operations: list[_Operation] = []
        self.uses: Counter[str] = Counter()
        self.parameters = set(map(id, module.parameters()))
        self.computed: set[int] = set()
        self.computes_weights = False
        self.producers = {id(x): _INPUT}
        self.alive = [x]  # so that no id is used twice
        with GENERATOR_LOCK, kept_randomness(x.device), torch.no_grad(), self:
            self.output = self.producers.get(id(module(x)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        function = getattr(func, "__name__", str(func)).strip("_")
        made = list(_tensors(args[0] if function == "setitem" else output))
        if not made:
            return output
        given = list(_tensors([args, list(kwargs.values())]))
        self.uses.update(self.names[id(value)] for value in given if id(value) in self.names)
        flowing = [value for value in given if id(value) in self.producers]
        if not flowing:
            self._note_computed(given, made)
        else:
            named = dict(zip(_SIGNATURES.get(function, ()), args, strict=False)) | kwargs
            arguments = {
                key: self.names.get(id(value), ...) if isinstance(value, Tensor) else value
                for key, value in named.items()
            }
            if function in _LAYERS and isinstance(weight := named.get("weight"), Tensor):
                self.computes_weights |= id(weight) in self.computed
            sources = tuple(self.producers[id(value)] for value in flowing)
            self.producers |= {id(value): len(self.operations) for value in made}
            shape = tuple(flowing[0].shape)
            self.operations.append(_Operation(function, sources, shape, arguments))
            self.alive += made
        return output

    def _note_computed(self, given: list[Tensor], made: list[Tensor]) -> None:
        """Keep track of what is computed from the parameters alone. A view of one is not."""
        roots = {id(value if value._base is None else value._base) for value in given}
        if not roots.isdisjoint(self.parameters | self.computed):
            fresh = [v for v in made if self.parameters.isdisjoint({id(v), id(v._base)})]
            self.computed.update(map(id, fresh))
            self.alive += fresh


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _layer_calls(flow: _Dataflow, shapes: _Shapes) -> tuple[dict[int, Layer], list[_Operation]]:
    """The layers by their operation's index, and the operations that are no part of a layer."""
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


def _is_layer(operation: _Operation, shapes: _Shapes) -> bool:
    weight, bias = (operation.arguments.get(key) for key in ("weight", "bias"))
    if operation.function not in _LAYERS:
        return False
    return weight in shapes and len(shapes[weight]) > 1 and bias is not ...


def _layer(operation: _Operation, flow: _Dataflow, shapes: _Shapes) -> Layer:
    arguments, source = operation.arguments, operation.sources[0]
    layer = Layer(arguments["weight"], arguments.get("bias"), shapes[arguments["weight"]])
    if operation.function == "linear":
        return layer
    dimensions = len(layer.shape) - 2
    # Circular and reflected padding are separate calls, and no part of the image.
    padded = source != _INPUT and flow.operations[source].function == "pad"
    size = (flow.operations[source] if padded else operation).shape[-dimensions:]
    dilation = arguments.get("dilation", 1)
    dilation = (dilation,) if isinstance(dilation, int) else tuple(dilation)
    dilation *= dimensions // len(dilation)
    return replace(layer, size=size, dilation=dilation, groups=arguments.get("groups", 1))


def _folds(operation: _Operation, layer: Layer, flow: _Dataflow) -> bool:
    """Whether it is a batch norm with fixed statistics on the channels that `layer` writes."""
    arguments = operation.arguments
    if operation.function != "batch_norm" or arguments.get("training"):
        return False
    names = [arguments.get(key) for key in ("running_mean", "running_var", "weight", "bias")]
    unshared = all(flow.uses[name] == 1 for name in (*names, layer.weight, layer.bias) if name)
    return unshared and len(operation.shape) == len(layer.shape)


def _batch_norm(operation: _Operation) -> BatchNorm:
    arguments = operation.arguments
    statistics = arguments["running_mean"], arguments["running_var"]
    affine = arguments.get("weight"), arguments.get("bias")
    return BatchNorm(*statistics, *affine, arguments.get("eps", 1e-5))


def _unknown(reason: str) -> Anatomy:
    return Anatomy((), dict.fromkeys(("layers", "chain", "relu", "two_layers"), reason))


def _other_matrices(flow: _Dataflow, shapes: _Shapes, layers: dict[str, Layer]) -> list[Layer]:
    """The parameters in use that have two long axes, and are neither a layer's nor a norm's."""
    norms = [each for each in flow.operations if each.function in ("layer_norm", "rms_norm")]
    taken = {each.arguments.get(key) for each in norms for key in ("weight", "bias")} | {*layers}
    axes = {name: [size for size in shapes.get(name, ()) if size > 1] for name in flow.uses}
    return [
        Layer(name, None, (sizes[0], math.prod(sizes[1:])), plain=False)
        for name, sizes in axes.items()
        if len(sizes) > 1 and name not in taken
    ]


def _layers_obstacle(flow: _Dataflow, matrices: list[Layer], depth: int) -> str:
    if flow.computes_weights:
        return (
            "A layer's weight is computed from other tensors, as under weight norm, so the net's "
            "parameters are not its weight matrices."
        )
    return "" if matrices or depth else "The net has no weight matrix."


def _chain_obstacle(flow: _Dataflow, others: list[_Operation], shared: bool) -> str:
    if any(len(operation.sources) > 1 for operation in flow.operations):
        return "The net has skip connections or branches, so it is not a chain of layers."
    if shared:
        return "The net uses a weight twice, so it is not a chain of layers."
    for operation in others:
        if not _is_homogeneous(operation) and operation.function not in _POINTWISE:
            return f"The net applies '{operation.function}', so it is not a plain chain of layers."
    sources = [operation.sources[0] for operation in flow.operations]
    if [*sources, flow.output] != list(range(_INPUT, len(sources))):
        return "The net has a branch that does not reach its output."
    return ""


def _relu_obstacle(others: list[_Operation]) -> str:
    # A cast is named last, since it may be the one that unpacks a dict of inputs.
    for operation in sorted(others, key=lambda each: each.function == "to"):
        joins = operation.function in _JOINS and len(operation.sources) > 1
        if not joins and not _is_homogeneous(operation):
            return f"It is defined for ReLU nets, and this one applies '{operation.function}'."
    return ""


def _is_homogeneous(operation: _Operation) -> bool:
    """Whether it commutes with a positive factor, and draws no random numbers."""
    random = operation.function in _DROPOUTS and operation.arguments.get("training")
    return operation.function in _HOMOGENEOUS and not random


def _two_layers_obstacle(flow: _Dataflow, calls: dict[int, Layer], others: list[_Operation]) -> str:
    if len(calls) != 2:
        return f"It is defined for nets of two layers, and this one has {len(calls)}."
    first, second = calls
    between = [operation.function for operation in flow.operations[first:second]]
    functions = [operation.function for operation in others if operation.function not in _RESHAPES]
    if flow.operations[-1].function == "pad":  # it sets a constant beside a single output
        functions.pop()
    dense = all(
        not layer.size and math.prod(flow.operations[place].shape[1:]) == layer.shape[1]
        for place, layer in calls.items()
    )
    if dense and functions == ["relu"] and "relu" in between:
        return ""
    return "It is defined for two fully connected layers with a ReLU between them."
