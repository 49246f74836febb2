"""How a user's module is called, and where its output holds the logits.

The engine and the probes know one kind of module: it takes one tensor and returns one, with a logit
for each class. Two hooks make any other look so, and leave its class and its tensors' names alone.
The first unpacks a mapping of inputs (see `data/fields.py`). The second picks the logits out of a
tuple, a mapping or an object, and sets a constant beside a single output (see `binary.py`).
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...analysis.wording import listed
from ..data.fields import Layout
from ..engine.attributes import Adapter, adapter_of
from ..engine.network import Network
from ..engine.out_of_memory import raise_if_out_of_memory
from ..engine.rng import fixed_seed
from ..support.errors import UserError
from ..support.importing import explain

Shape = tuple[int, ...]
# An index, a key or an attribute's name. None stands for an output that is itself a tensor.
_Place = int | str | None
_Call = Literal["model(**x)", "model(x)", "model(*x.values())"]


@dataclass(frozen=True)
class Binary:
    """A classifier with one output z, of `shape` for an example. It says 1 if z > `threshold`.

    Its loss takes labels of `label_shape`, as floats or as integers.
    """

    shape: Shape
    threshold: float = 0.0
    label_shape: Shape = ()
    float_labels: bool = True


@dataclass(frozen=True)
class Convention(Adapter):
    """The default is that of a module which needs no hooks."""

    layout: Layout | None = None
    call: _Call = "model(x)"
    # Where the logits are, in evaluation and in training, and the length of a tuple that has them.
    places: tuple[_Place, _Place] = (None, None)
    parts: int = 0
    binary: Binary | None = None
    # Whether the user's loss takes the module's whole output, and picks the logits out itself.
    loss_picks: bool = False

    def attach(self, module: nn.Module) -> nn.Module:
        """Change `module` in place, to take packed inputs and return (batch, classes) logits."""
        # Through the base class, since TorchScript hides these methods.
        if self.layout is not None:
            nn.Module.register_forward_pre_hook(
                module, self._unpack, prepend=True, with_kwargs=True
            )
        if self.places != (None, None) or self.binary is not None:
            nn.Module.register_forward_hook(module, self._pick)
        return module

    def output(self, module: nn.Module, x: Tensor) -> Any:
        """What a `module` without the hooks returns for the packed examples `x`."""
        if self.layout is None:
            return module(x.clone())
        args, kwargs = self._unpack(module, (x,), {})
        return module(*args, **kwargs)

    def logits(self, output: Any, training: bool = False) -> Tensor:
        """What the engine sees of the module's `output`."""
        if not isinstance(output, Tensor):
            output = _part(output, self.places[training])
        if self.binary is None:
            return output
        return functional.pad(output.reshape(-1, 1), (1, 0), value=self.binary.threshold)

    def loss_arguments(self, outputs: Tensor, targets: Tensor) -> tuple[Any, Tensor]:
        """The engine's logits and labels as the user's loss takes them."""
        if (binary := self.binary) is not None:
            outputs = outputs[:, 1].reshape(-1, *binary.shape)
            targets = targets.reshape(-1, *binary.label_shape)
            targets = targets.to(outputs.dtype) if binary.float_labels else targets
        if not self.loss_picks:
            return outputs, targets
        if isinstance(place := self.places[True], str):
            return _NamedOutput({place: outputs}), targets
        return tuple(outputs if each == place else None for each in range(self.parts)), targets

    def describe(self) -> str:
        """What was found, in a sentence for each thing that is not the default."""
        found = [f"It is called as {self.call}."] if self.layout else []
        if (place := self.places[True]) is not None:
            found.append(f"Of its output, only {_named(place)} is used.")
        if self.binary is not None:
            found.append(f"Its one output means class 1 above {self.binary.threshold:g}.")
        return " ".join(found)

    def _unpack(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        assert self.layout is not None
        floats = next(module.parameters(), torch.zeros(())).dtype
        batch = self.layout.unpack(args[0], floats if floats.is_floating_point else torch.float32)
        if self.call == "model(**x)":
            return (), batch
        return (batch,) if self.call == "model(x)" else tuple(batch.values()), {}

    def _pick(self, module: nn.Module, args: Any, output: Any) -> Tensor:
        return self.logits(output, module.training)


class _NamedOutput(dict[str, Tensor]):
    """Stands for a mapping or an object, of which only the logits are known."""

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(f"the loss is given only {listed(list(self))}, and not {name}")
        return self[name]


def convention_of(module: nn.Module) -> Convention:
    """The convention that is attached to `module`."""
    return found if isinstance(found := adapter_of(module), Convention) else Convention()


def as_given(module: nn.Module) -> nn.Module:
    """Change `module` in place, to be called as its author calls it."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if Adapter.owns(hook)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
    return module


def given_loss(network: Network) -> Callable[[Any, Tensor], Tensor]:
    """The (examples,) losses, from the output of an `as_given` module and its labels."""
    convention = convention_of(network.module)

    def losses(output: Any, y: Tensor) -> Tensor:
        # The caller may have put the module in either mode.
        logits = convention.logits(output, training=convention.places[False] is None)
        return network.loss(logits, y if convention.binary is None else y.reshape(-1).long())

    return losses


def find_convention(
    module: nn.Module, x: Tensor, layout: Layout | None, wanted: Collection[Shape], name: str
) -> tuple[Convention, Tensor | None]:
    """From passes on the packed examples `x`, which may change `module`.

    Among several tensors in an output, the logits are the one whose examples have a `wanted`
    shape. Returns them too, unless a pass fails: `trial_outputs` reports such a fault.
    """
    convention = Convention() if layout is None else find_call(module, x, layout, name)
    places: list[_Place] = [None, None]
    with fixed_seed(0, x.device), torch.enable_grad():
        for training in (False, True):
            try:
                module.train(training)
                output = convention.output(module, x)
            except Exception as error:
                raise_if_out_of_memory(error)
                return replace(convention, places=(places[0], places[0])), None
            places[module.training] = _place_of_logits(output, len(x), wanted, name)
    parts = len(output) if isinstance(output, tuple | list) else 0
    convention = replace(convention, places=(places[0], places[1]), parts=parts)
    return convention, convention.logits(output, module.training)


def find_call(module: nn.Module, x: Tensor, layout: Layout, name: str) -> Convention:
    """The first way to pass the fields that `module` takes. It is left in evaluation mode."""
    calls: list[_Call] = ["model(**x)", "model(x)", "model(*x.values())"]
    faults = []
    module.train(False)
    # Several fields have no order, so they are never passed by position.
    for call in calls[: 3 if len(layout.fields) == 1 else 2]:
        try:
            with fixed_seed(0, x.device), torch.enable_grad():
                Convention(layout, call).output(module, x)
            return Convention(layout, call)
        except Exception as error:
            raise_if_out_of_memory(error)
            faults.append(f"{call} raised {explain(error)}")
    raise UserError(
        f"{name} does not take the inputs x = {layout}. {' '.join(faults)} Give its forward pass "
        "an argument for each of these keys, or one for the mapping. It is never given the labels."
    )


def _place_of_logits(output: Any, batch: int, wanted: Collection[Shape], name: str) -> _Place:
    if isinstance(output, Tensor):
        return None
    parts: Mapping[Any, Any]
    if isinstance(output, Mapping):
        parts = output
    elif isinstance(getattr(output, "logits", None), Tensor):
        return "logits"
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        slots = getattr(output, "__slots__", ())
        parts = getattr(output, "__dict__", {key: getattr(output, key, None) for key in slots})
    if isinstance(parts.get("logits"), Tensor):
        return "logits"
    shapes = {
        place: tuple(value.shape)
        for place, value in parts.items()
        if isinstance(value, Tensor) and value.is_floating_point()
        if value.shape[:1] == (batch,) and place != "loss"
    }
    fitting = [place for place, shape in shapes.items() if len(shapes) == 1 or shape[1:] in wanted]
    if len(fitting) == 1:
        return fitting[0]
    found = listed([f"{_named(place)} of shape {shapes[place]}" for place in fitting or shapes])
    raise UserError(
        f"{name} returns a {type(output).__name__} in which the logits or predictions for {batch} "
        f"examples {f'may be any of {found}' if shapes else 'are not found'}. Return them alone, "
        "or in a dict or an object under the name `logits`."
    )


def _part(output: Any, place: _Place) -> Tensor:
    is_attribute = isinstance(place, str) and not isinstance(output, Mapping)
    return getattr(output, str(place)) if is_attribute else output[place]


def _named(place: _Place) -> str:
    return f"item {place}" if isinstance(place, int) else f"`{place}`"
