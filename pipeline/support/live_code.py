"""A hash of a function that has no file of its own, as in a notebook's cell.

It covers the function's bytecode and all that it reaches by name: helpers, classes, variables and
their contents. An installed package counts by its version alone. So the hash changes with whatever
could change the function's value, and not with the cell's number or with other variables.
"""

import dis
import importlib
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .reloading import PLAIN, contents_of
from .sources import PLATFORM, inputs_of, is_installed, version_of

# Python's notes on where a class was defined, and on its subclasses.
_OF_PLACE = {"__firstlineno__", "_abc_impl", "__dict__", "__weakref__", "__dataclass_fields__"}
# For a hash that a function's own calls led to, as by filling a cache, its version before them.
_VERSIONS: dict[str, str] = {}


def live_version(function: Callable[..., Any]) -> str:
    """`live_digest`, but what the function did to its own variables does not count as an edit."""
    now = live_digest(function)
    return _VERSIONS.get(now, now)


def note_calls(function: Callable[..., Any], version: str) -> bool:
    """Tell `live_version` that this version has been called. Returns whether its hash has moved."""
    _VERSIONS[now := live_digest(function)] = version
    return now != version


def live_digest(function: Callable[..., Any]) -> str:
    """The hash of `function` with its variables as they are now."""
    result, waiting = sha256(), [function]
    seen: dict[int, tuple[int, Any]] = {}  # the objects are kept, so that no id is used twice
    while waiting:
        value: Any = waiting.pop()
        if isinstance(value, bytes):
            result.update(b"%d:%b" % (len(value), value))
        elif type(value) in (*PLAIN, bool):
            result.update(repr(value).encode(errors="backslashreplace") + b",")
        elif id(value) in seen and type(value) is not tuple:  # Python shares tuples at will
            result.update(b"@%d" % seen[id(value)][0])
        else:
            if type(value) is not tuple:
                seen[id(value)] = len(seen), value
            parts = _parts(value)
            result.update(f"{type(value).__name__}({len(parts)})".encode())
            waiting += parts
    return result.hexdigest()[:12]


def is_user_module(module: str | None) -> bool:
    """Whether the module of this name is neither Python's, gapscope's nor an installed one."""
    library = str(module).partition(".")[0] in ("gapscope", *sys.stdlib_module_names)
    return not library and not is_installed(getattr(sys.modules.get(str(module)), "__file__", None))


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and classes inside it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from code_objects(each)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, CodeType):
        sizes = value.co_argcount, value.co_kwonlyargcount
        return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, sizes]
    if isinstance(value, ModuleType):
        return [value.__name__, _version(value.__name__)]
    if isinstance(value, FunctionType):
        is_own = is_user_module(value.__globals__.get("__name__"))
        # A library's decorator keeps the user's function in its closure.
        wraps = "<locals>" in value.__code__.co_qualname
        if is_own or wraps:
            return [*contents_of(value), *(_reached(value) if is_own else ())]
    if isinstance(value, type) and is_user_module(value.__module__):
        members = [(name, each) for name, each in vars(value).items() if name not in _OF_PLACE]
        return [value.__bases__, [each for each in members if each[0] != "__slotnames__"]]
    if isinstance(value, type | FunctionType):
        return [value.__module__, value.__qualname__, _version(value.__module__)]
    if callable(getattr(type(value), "bfloat16", None)) and value.element_size() < 4:
        value = value.detach().float()  # NumPy has no bfloat16
    elif getattr(getattr(value, "dtype", None), "hasobject", False) and hasattr(value, "tolist"):
        return [value.tolist()]  # its bytes are addresses
    return [type(value), *contents_of(value)]


def _reached(function: FunctionType) -> Iterator[Any]:
    """The variables that it names, in its globals and in the user's modules, and its inputs."""
    steps = [step for code in code_objects(function.__code__) for step in dis.Bytecode(code)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    found = {n: function.__globals__[n] for n in sorted(loaded & function.__globals__.keys())}
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        with suppress(Exception):  # the function reports it when it runs
            found[f"import {name}"] = importlib.import_module(name)
    names = {name for code in code_objects(function.__code__) for name in code.co_names}
    modules = [each for each in found.values() if isinstance(each, ModuleType)]
    for module in modules:  # it grows by the submodules
        if is_user_module(module.__name__):
            for name in sorted(names & vars(module).keys()):
                member = found[f"{module.__name__}.{name}"] = vars(module)[name]
                modules += [member] * (isinstance(member, ModuleType) and member not in modules)
    yield found
    with suppress(OSError):  # Python's own prompt keeps no source
        texts = {n: str(v) for n, v in found.items() if isinstance(v, str | os.PathLike)}
        lines = [f"{name} = {text!r}" for name, text in texts.items() if name.isidentifier()]
        source = "\n".join([*lines, textwrap.dedent(inspect.getsource(function.__code__))])
        yield inputs_of(source.encode(), function.__code__.co_filename)


@cache
def _version(module: str | None) -> str:
    package = str(module).partition(".")[0]
    installed = is_installed(getattr(sys.modules.get(package), "__file__", None))
    return version_of(package) if installed and package not in PLATFORM else ""
