"""Where a loop's model lies, where it is measured, and where its code makes new tensors.

The probes need float64, which Apple's GPU lacks, and they know only the CPU and CUDA. So a model
on any other device is measured on the CPU. It is not enough to move a copy there, since the user's
code may name the device in a closure or a global variable. `_OnCpu` redirects all of these.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engine.attributes import copy_module, has_hooks, is_library, is_scripted
from ..support.default_device import plain_tensors
from ..support.errors import UserError

_CPU = torch.device("cpu")
# The functions that ask about a tensor, and read none of its values.
_QUESTIONS = frozenset(
    {"__get__", "__len__", "data_ptr", "dim", "is_complex", "is_floating_point", "numel", "size"}
)
_redirects = ContextVar("redirects", default=True)


class _OnCpu(TorchFunctionMode):
    """Gives each call of torch the CPU for devices of one `kind`, and copies of their tensors."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _QUESTIONS or not _redirects.get():
            return func(*args, **kwargs)
        if name == "__deepcopy__":  # its memo would keep the id of a temporary copy
            if (tensor := args[0]).device.type != self._kind:
                return func(*args, **kwargs)
            kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor.requires_grad_
            return kind(self._moved(tensor), tensor.requires_grad)
        args = [self._moved(each, names_device=name == "to") for each in args]
        return func(*args, **{k: self._moved(v, k == "device") for k, v in kwargs.items()})

    def _moved(self, value: Any, names_device: bool = False) -> Any:
        if isinstance(value, Tensor):
            return value.detach().cpu() if value.device.type == self._kind else value
        if isinstance(value, torch.device) or (names_device and isinstance(value, str)):
            return _CPU if str(value).partition(":")[0] == self._kind else value
        return type(value)(map(self._moved, value)) if type(value) in (list, tuple) else value


@dataclass(frozen=True)
class Devices:
    """`live` is the device of the user's model. `default` and `dtype` are torch's in the loop."""

    live: torch.device
    default: torch.device
    dtype: torch.dtype

    @classmethod
    def of(cls, model: nn.Module) -> "Devices":
        live = next((weight.device for weight in model.parameters()), _CPU)
        if live.type == "meta":
            raise UserError(
                f"{type(model).__name__} is on the meta device, so it has no weights. Make the "
                "Recorder after they are initialized."
            )
        return cls(live, torch.get_default_device(), torch.get_default_dtype())

    @property
    def measuring(self) -> torch.device:
        return self.live if self.live.type == "cuda" else _CPU

    @property
    def moves(self) -> bool:
        """Whether the model is measured on another device than its own."""
        return self.live.type != self.measuring.type

    @contextmanager
    def working(self) -> Iterator[None]:
        """The block for all of the Recorder's own work."""
        with plain_tensors(), _OnCpu(self.live.type) if self.moves else nullcontext():
            yield

    @contextmanager
    def as_in_loop(self) -> Iterator[None]:
        """A part of `working` in which the user's code finds torch as the loop has it."""
        token, dtype = _redirects.set(False), torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with nullcontext() if self.default == _CPU else self.default:
                yield
        finally:
            torch.set_default_dtype(dtype)
            _redirects.reset(token)

    def kept_generator(self) -> AbstractContextManager[Any]:
        """Puts back the generator of a device that `engine.rng.fixed_seed` does not know."""
        if self.moves and hasattr(torch, self.live.type):
            return torch.random.fork_rng([self.live], device_type=self.live.type)
        return nullcontext()

    def random_state(self) -> list[Tensor]:
        """Of the CPU, since a model may draw there on any device, and of the model's device."""
        if self.live.type == "cpu" or not hasattr(torch, self.live.type):
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), getattr(torch, self.live.type).get_rng_state(self.live)]

    def set_random_state(self, states: Sequence[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for state in states[1:]:
            getattr(torch, self.live.type).set_rng_state(state, self.live)

    def copy(self, model: nn.Module) -> nn.Module:
        """A copy whose passes stay on `measuring`, in any thread. Call it within `working`."""
        module = copy_module(model)
        is_own = has_hooks(module) or not all(is_library(type(each)) for each in module.modules())
        if self._adapts and is_own and not is_scripted(module) and "forward" not in vars(module):
            module.forward = MethodType(self._adapted(type(module).forward), module)
        return module

    def loss(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As `copy`, for a loss."""
        if not self._adapts or (inspect.isfunction(function) and is_library(function)):
            return function
        return self.copy(function) if isinstance(function, nn.Module) else self._adapted(function)

    @property
    def _adapts(self) -> bool:
        """Whether the user's code may make tensors elsewhere than on `measuring`."""
        return self.moves or self.default.type == self.live.type == "cuda"

    def _adapted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def adapted(*arguments: Any, **keywords: Any) -> Any:
            # The probes' threads have neither the caller's modes nor its default device.
            context: AbstractContextManager[Any] = (
                _OnCpu(self.live.type) if self.moves else self.live
            )
            with context:
                return function(*arguments, **keywords)

        return adapted
