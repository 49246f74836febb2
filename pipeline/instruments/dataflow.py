"""The torch functions that a module applies to its input, in call order."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engine.attributes import copy_module
from ..own.randomness import kept_randomness

INPUT = -1

# The functions whose arguments matter by name.
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_SIGNATURES = {f"conv{dimensions}d": _CONVOLUTION for dimensions in (1, 2, 3)} | {
    "linear": ("input", "weight", "bias"),
    "batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training"),
}


@dataclass(frozen=True)
class Operation:
    """One call on values that depend on the input.

    `sources` are the places of the operations that made those values, or `INPUT`, and `shape` is
    the first value's. In `arguments`, a tensor of the module appears as its name, and any other
    tensor as `...`.
    """

    function: str
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Dataflow:
    """`output` is the place of the operation that made the output, if that was seen."""

    operations: list[Operation]
    output: int | None
    uses: dict[str, int]  # how many calls read each of the module's tensors


def trace_dataflow(module: nn.Module, x: Tensor) -> Dataflow:
    """One pass over `x` (batch, ...), by a copy of `module` in evaluation mode."""
    module, x = copy_module(module), x.clone()
    module.train(False)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    with (
        kept_randomness(x.device),
        torch.no_grad(),
        _Tracer({id(value): name for name, value in tensors.items()}, x) as tracer,
    ):
        output = module(x)
    return Dataflow(tracer.operations, tracer.makers.get(id(output)), tracer.uses)


class _Tracer(TorchFunctionMode):
    def __init__(self, names: dict[int, str], x: Tensor) -> None:
        super().__init__()
        self.names = names
        self.operations: list[Operation] = []
        self.uses: dict[str, int] = {}
        self.makers = {id(x): INPUT}
        self.alive = [x]  # so that no id is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        function = getattr(func, "__name__", str(func)).strip("_")
        made = list(_tensors(args[0] if function == "setitem" else output))
        if not made:
            return output
        given = list(_tensors([args, list(kwargs.values())]))
        for name in (self.names[id(value)] for value in given if id(value) in self.names):
            self.uses[name] = self.uses.get(name, 0) + 1
        if flowing := [value for value in given if id(value) in self.makers]:
            named = dict(zip(_SIGNATURES.get(function, ()), args, strict=False)) | kwargs
            arguments = {
                key: self.names.get(id(value), ...) if isinstance(value, Tensor) else value
                for key, value in named.items()
            }
            sources = tuple(self.makers[id(value)] for value in flowing)
            self.makers |= {id(value): len(self.operations) for value in made}
            self.operations.append(Operation(function, sources, tuple(flowing[0].shape), arguments))
            self.alive += made
        return output


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
