"""Saving all that a torch optimizer holds, without pickle.

`state_dict` is not enough: it leaves out plain attributes, and an optimizer that wraps another
rarely includes the inner one. So `Snapshot` walks the object itself, and writes what it finds as a
JSON tree beside the tensors. `restore` pours that into a newly built instance. It imports nothing
and calls nothing that the saved bytes name.

A node of the tree is a JSON scalar, or a list whose first item is its kind.
"""

import json
import logging
import math
import random
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from functools import partial, reduce
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..support.errors import UserError
from .network import Tensors

# Each tensor starts at a multiple of this many bytes, as its type may need.
_ALIGNMENT = 16
_LENGTH_BYTES = 8
_CONTAINERS: dict[str, Any] = {
    each.__name__: each for each in (list, deque, set, dict, OrderedDict, defaultdict, Counter)
}
_DTYPES = {str(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (dict, list, int, float)}
# Values that are no state. A new instance has them where the saved one had.
_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, partial),
    *(weakref.ref, logging.Logger, PurePath, np.dtype),
)


class Unsavable(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The optimizer's state cannot be checkpointed: {what}. Keep its state in tensors, "
            "arrays, numbers, strings and random generators, or in lists, dicts and plain objects "
            "of them."
        )


class Snapshot:
    """The state of `root`, which updates the `parameters`. It refers to the tensors, uncopied."""

    def __init__(self, root: Any, parameters: Mapping[str, Tensor]) -> None:
        self._names = {id(value): name for name, value in parameters.items()}
        self._tensors: list[tuple[int, Tensor]] = []
        self.nbytes = 0
        # What can change in place is written once, so that two references to it stay one object.
        self._seen: dict[int, tuple[int, Any]] = {}
        own = [self._node(vars(value), name) for name, value in parameters.items()]
        self._tree = [next(iter(parameters.values())).is_cpu, own, self._node(root, "self")]

    def packed(self) -> Tensor:
        """Bytes: the tensors, then the tree, then the tree's length."""
        text = json.dumps(self._tree).encode()
        end = bytearray(text + len(text).to_bytes(_LENGTH_BYTES, "little"))
        packed = torch.zeros(self.nbytes + len(end), dtype=torch.uint8)
        for start, value in self._tensors:
            packed[start : start + value.nbytes].view(value.dtype).view(value.shape).copy_(value)
        packed[self.nbytes :] = torch.frombuffer(end, dtype=torch.uint8)
        return packed

    def _node(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is int and value in self._names:
            return ["id", self._names[value]]  # some optimizers key their state by `id(parameter)`
        if value is None or kind in (bool, int, float, str):
            return value
        if id(value) in self._names:
            return ["parameter", self._names[id(value)]]
        if isinstance(value, Enum):
            return ["code", f"{_name(kind)}.{value.name}"]
        if isinstance(value, tuple):
            return ["tuple", _name(kind), self._nodes(value, path)]
        if isinstance(value, np.number | np.bool_):
            return ["number", value.dtype.name, value.item()]
        if kind in (torch.dtype, torch.device):
            return [kind.__name__, str(value)]
        if kind is types.MethodType:
            return ["method", value.__name__, self._node(value.__self__, path)]
        if isinstance(value, _CODE):
            return ["code", _name(value)]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return self._mutable(value, path)

    def _mutable(self, value: Any, path: str) -> list[Any]:
        kind = type(value)
        if kind in (Tensor, nn.Parameter) and value.layout is torch.strided:
            strides = None if value.is_contiguous() else torch.empty_like(value).stride()
            return ["tensor", self._keep(value), value.is_cpu, strides, value.requires_grad]
        if kind is np.ndarray and value.dtype.kind in "biuf":
            return ["array", self._keep(torch.from_numpy(value.copy()))]
        if kind is torch.Generator:
            return ["torch_generator", self._keep(value.get_state()), value.device.type == "cpu"]
        if kind is np.random.Generator:
            return ["numpy_generator", self._node(value.bit_generator.state, path)]
        if kind is np.random.RandomState:
            return ["random_state", self._node(value.get_state(), path)]
        if kind is random.Random:
            return ["python_generator", self._node(value.getstate(), path)]
        if kind in (list, deque, set):
            longest = getattr(value, "maxlen", None)
            return ["sequence", kind.__name__, longest, self._nodes(value, path)]
        if kind in _CONTAINERS.values():
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            items = [
                [self._node(key, path), self._node(item, f"{path}[{self._shown(key)}]")]
                for key, item in value.items()
            ]
            return ["mapping", kind.__name__, factory, items]
        plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
        if (plain and hasattr(value, "__dict__")) or kind is types.SimpleNamespace:
            fields = {key: self._node(item, f"{path}.{key}") for key, item in vars(value).items()}
            return ["object", _name(kind), fields]
        what = "sparse tensor" if kind is Tensor else kind.__name__
        raise Unsavable(f"{path} is a {what}")

    def _nodes(self, values: Any, path: str) -> list[Any]:
        return [self._node(each, f"{path}[{place}]") for place, each in enumerate(values)]

    def _keep(self, value: Tensor) -> list[Any]:
        """Where its bytes will start, its type and its shape."""
        self._tensors.append((start := self.nbytes, value.detach()))
        self.nbytes += value.nbytes + -value.nbytes % _ALIGNMENT
        return [start, str(value.dtype), value.shape]

    def _shown(self, key: Any) -> str:
        return self._names.get(id(key)) or (repr(key) if isinstance(key, str | int) else "...")


def restore(root: Any, parameters: Tensors, packed: Tensor, packages: tuple[str, ...]) -> None:
    """Give a newly built `root` the state of a `Snapshot`, on the device of its `parameters`.

    An object that `root` lacks is made only if its class is from one of the `packages`.
    """
    body, length = packed.split([len(packed) - _LENGTH_BYTES, _LENGTH_BYTES])
    text = body[-int.from_bytes(length.numpy().tobytes(), "little") :].numpy().tobytes()
    was_on_cpu, own, tree = json.loads(text)
    reader = _Reader(parameters, body, packages, was_on_cpu)
    for node, value in zip(own, parameters.values(), strict=True):
        reader.value(node, vars(value))
    reader.value(tree, root)


class _Reader:
    """Each method reads the nodes of its name. `old` is what the new instance has in that place.

    It is changed in place where possible, so that views of it, and closures over it, stay valid.
    """

    def __init__(
        self, parameters: Tensors, body: Tensor, packages: tuple[str, ...], was_on_cpu: bool
    ) -> None:
        self._parameters, self._body, self._packages = parameters, body, packages
        self._device, self._was_on_cpu = next(iter(parameters.values())).device, was_on_cpu
        self._made: list[Any] = []
        self._addresses = {value.data_ptr() for value in parameters.values()}
        self._taken = set(map(id, parameters.values()))

    def value(self, node: Any, old: Any = None) -> Any:
        if not isinstance(node, list):
            return node
        kind, *content = node
        return getattr(self, f"_read_{kind}")(None if id(old) in self._taken else old, *content)

    def _read_id(self, old: Any, name: str) -> int:
        return id(self._parameters[name])

    def _read_parameter(self, old: Any, name: str) -> Tensor:
        return self._parameters[name]

    def _read_again(self, old: Any, place: int) -> Any:
        return self._made[place]

    def _read_number(self, old: Any, kind: str, value: float) -> Any:
        return np.dtype(kind).type(value)

    def _read_dtype(self, old: Any, name: str) -> torch.dtype:
        return _DTYPES[name]

    def _read_device(self, old: Any, name: str) -> torch.device:
        return old if isinstance(old, torch.device) else self._place(name == "cpu")

    def _read_method(self, old: Any, name: str, owner: Any) -> Any:
        return getattr(self.value(owner, getattr(old, "__self__", None)), name)

    def _read_code(self, old: Any, name: str) -> Any:
        if isinstance(old, Enum) and name.rpartition(".")[0] == _name(type(old)):
            return type(old)[name.rpartition(".")[2]]
        return old if _name(old) == name else self._find(name)

    def _read_tuple(self, old: Any, name: str, nodes: list[Any]) -> Any:
        items = self._values(nodes, old)
        if name in (_name(tuple), _name(torch.Size)):
            return tuple(items) if name == _name(tuple) else torch.Size(items)
        return tuple.__new__(self._class(old, name), items)

    def _read_tensor(
        self, old: Any, key: list[Any], on_cpu: bool, strides: Any, leaf: bool
    ) -> Tensor:
        saved = self._tensor(*key)
        fits = isinstance(old, Tensor) and (old.shape, old.dtype) == (saved.shape, saved.dtype)
        # It may have begun as a view of a parameter, and have been replaced since.
        if not fits or (old.data_ptr() in self._addresses and not old.cpu().equal(saved)):
            # Counters, such as Adam's, stay on the CPU.
            device = saved.device if on_cpu and not saved.dim() else self._place(on_cpu)
            strides = strides or saved.stride()
            old = torch.empty_strided(saved.shape, strides, dtype=saved.dtype, device=device)
            old.requires_grad_(leaf)
        old.detach().copy_(saved)
        return self._note(old)

    def _read_array(self, old: Any, key: list[Any]) -> Any:
        return self._note(self._tensor(*key).numpy())

    def _read_torch_generator(self, old: Any, key: list[Any], on_cpu: bool) -> Any:
        if not isinstance(old, torch.Generator):
            old = torch.Generator("cpu" if on_cpu else self._device)
        return self._note(old.set_state(self._tensor(*key)))

    def _read_numpy_generator(self, old: Any, state: Any) -> Any:
        made = self._note(old if type(old) is np.random.Generator else np.random.default_rng())
        made.bit_generator.state = self.value(state)
        return made

    def _read_random_state(self, old: Any, state: Any) -> Any:
        made = self._note(old if type(old) is np.random.RandomState else np.random.RandomState())
        made.set_state(self.value(state))
        return made

    def _read_python_generator(self, old: Any, state: Any) -> Any:
        made = self._note(old if type(old) is random.Random else random.Random())
        made.setstate(self.value(state))
        return made

    def _read_sequence(self, old: Any, name: str, longest: int | None, nodes: list[Any]) -> Any:
        kind = _CONTAINERS[name]
        if type(old) is not kind or getattr(old, "maxlen", None) != longest:
            old = deque(maxlen=longest) if kind is deque else kind()
        items = self._values(nodes, self._note(old))
        old.clear()
        (old.update if kind is set else old.extend)(items)
        return old

    def _read_mapping(self, old: Any, name: str, factory: str | None, items: list[Any]) -> Any:
        if type(old) is not (kind := _CONTAINERS[name]):
            if factory and factory not in _FACTORIES:
                raise Unsavable(f"a step makes a defaultdict of {factory}")
            old = kind(_FACTORIES[factory]) if factory else kind()
        before = dict(self._note(old))
        old.clear()
        for node, item in items:
            key = self.value(node)
            old[key] = self.value(item, before.get(key))
        return old

    def _read_object(self, old: Any, name: str, fields: dict[str, Any]) -> Any:
        if _name(type(old)) != name:
            is_namespace = name == _name(types.SimpleNamespace)
            old = (
                types.SimpleNamespace() if is_namespace else object.__new__(self._class(old, name))
            )
        attributes = vars(self._note(old))
        found = {key: self.value(node, attributes.get(key)) for key, node in fields.items()}
        attributes.clear()
        attributes.update(found)
        return old

    def _tensor(self, start: int, dtype: str, shape: list[int]) -> Tensor:
        size = math.prod(shape) * _DTYPES[dtype].itemsize
        return self._body[start : start + size].clone().view(_DTYPES[dtype]).view(shape)

    def _values(self, nodes: list[Any], old: Any) -> list[Any]:
        before = dict(enumerate(old)) if isinstance(old, list | tuple | deque) else {}
        return [self.value(node, before.get(place)) for place, node in enumerate(nodes)]

    def _note(self, made: Any) -> Any:
        self._made.append(made)
        self._taken.add(id(made))
        return made

    def _place(self, on_cpu: bool) -> torch.device:
        """What lay with the parameters goes where they are now."""
        return self._device if on_cpu == self._was_on_cpu else torch.device("cpu")

    def _class(self, old: Any, name: str) -> Any:
        return type(old) if _name(type(old)) == name else self._find(name)

    def _find(self, name: str) -> Any:
        """A class or function that one of the packages defines. It must be imported already."""
        module, _, path = name.partition(":")
        if f"{module}.".startswith(tuple(f"{package}." for package in self._packages)):
            start: Any = sys.modules.get(module)
            found = reduce(lambda owner, key: getattr(owner, key, None), path.split("."), start)
            if getattr(found, "__module__", None) == module:
                return found
        raise Unsavable(f"a step stores {module}.{path}, which its constructor does not make")


def _name(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
