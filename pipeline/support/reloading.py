"""Keeping `sys.modules` true to the text of the user's files that a run's id was made from.

Local modules are compiled from that text, never from a bytecode cache, which misses an edit within
the same second. A module that is out of date is dropped, along with those that import it. One that
the user imported stays in place while it is up to date, so that the classes which train are theirs.
"""

import importlib
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from .sources import Source

PLAIN = (str, bytes, int, float, complex, type(None))
# What Python notes on modules and classes as they are loaded and used.
_BOOKKEEPING = frozenset(
    ("__builtins__", "__cached__", "__loader__", "__path__", "__spec__", "__warningregistry__")
) | {"__annotations__", "__slotnames__"}


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self.source = source
        self.outdated = False  # a module that it imports was reloaded after it

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source.text, self.source.path)


class _Finder:
    """Has Python import the modules in `gapscope_sources` from their text."""

    def __init__(self) -> None:
        self.gapscope_sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Only `importlib.reload` gives a target.
        source = self.gapscope_sources.get(name) if target is None else _reread(name)
        if source is None:
            return None
        return spec_from_file_location(name, source.path, loader=_Loader(name, source))


_finder = _Finder()


def use_sources(name: str, sources: dict[str, Source]) -> None:
    """Make the next import of `name` give what `sources` define. They are all that it imports."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    # Compiled extensions are left to Python.
    sources = {each: source for each, source in sources.items() if source.path.endswith(".py")}
    _finder.gapscope_sources.update(sources)
    _adopt(sources)
    _drop_stale(name, sources)


def forget_sources() -> None:
    """Later imports read the files again. Modules that are imported already stay."""
    _finder.gapscope_sources.clear()


def _loaders() -> dict[str, _Loader]:
    """The loaders of the modules that `_finder` imported or `_adopt` accepted, by name."""
    return {
        each: loader
        for each, module in list(sys.modules.items())
        if type(module) is ModuleType
        and isinstance(loader := vars(module).get("__loader__"), _Loader)
    }


def _reread(name: str) -> Source | None:
    """The file as it is now, for the user's `importlib.reload`. An edit outdates its importers."""
    loaders = _loaders()
    if name not in loaders or not Path(loaders[name].path).exists():
        return None
    earlier = loaders[name].source
    source = Source.read(earlier.path, earlier.package)
    if source != earlier:
        for loader in loaders.values():
            for imported in loader.source.imports():
                by_wildcard = imported.endswith("*") and name.startswith(imported[:-1])
                loader.outdated |= by_wildcard or f"{imported}.".startswith(f"{name}.")
    return source


def _adopt(sources: dict[str, Source]) -> None:
    """Give a `_Loader` to each module that the user imported, if it is up to date."""
    theirs = {
        each: module
        for each in sorted(sources.keys() - _loaders().keys())
        if type(module := sys.modules.get(each)) is ModuleType
        and vars(module).get("__file__") == sources[each].path
        and module.__spec__ is not None
    }
    if theirs and not all(_is_untouched(*each) for each in sources.items()):
        # Python keeps no module's text, so only importing them again tells whether it changed.
        again = _import_copies(theirs, sources)
        theirs = {
            each: theirs[each] for each in again if _define_the_same(theirs[each], again[each])
        }
    for each, module in theirs.items():
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = _Loader(each, sources[each])


def _is_untouched(name: str, source: Source) -> bool:
    """Whether the file is older than this process, and its bytecode cache matches its text."""
    if source.inputs:  # they may have changed since the module was imported
        return False
    process = psutil.Process()
    command = process.as_dict(["cmdline"])
    # A fork inherits its parent's modules, so the age that counts is that of the first process.
    while (parent := process.parent()) and parent.as_dict(["cmdline"]) == command:
        process = parent
    if Path(source.path).stat().st_ctime >= process.create_time():
        return False
    cached = SourceFileLoader(name, source.path).get_code(name)
    return cached == _Loader(name, source).get_code(name)


def _import_copies(names: Iterable[str], sources: dict[str, Source]) -> dict[str, ModuleType]:
    """New copies of modules, which leave those in use as they are. Empty if importing fails."""
    hidden = _with_packages(sources)
    in_use = {each: sys.modules.pop(each) for each in hidden if each in sys.modules}
    try:
        return {each: importlib.import_module(each) for each in names}
    except (Exception, SystemExit):  # the real import reports it
        return {}
    finally:
        for each in hidden:
            sys.modules.pop(each, None)
        sys.modules.update(in_use)


def _drop_stale(name: str, sources: dict[str, Source]) -> None:
    """Remove from `sys.modules` what is out of date, and what may hold on to its objects."""
    loaders = _loaders()
    loaded = {each: loader.source for each, loader in loaders.items()}
    watched = (sources.keys() | (loaded.keys() & {name})) & sys.modules.keys()
    stale = {each for each in watched if loaded.get(each) != sources.get(each)}
    stale |= {each for each in watched & loaders.keys() if loaders[each].outdated}
    stale |= {each for each, source in loaded.items() if not Path(source.path).exists()}
    known = sources | loaded
    # A package holds on to its submodules, so it goes as a whole.
    packages: set[str] = set()
    while more := _top_packages(stale) - packages:
        packages |= more
        stale = {
            each
            for each, source in known.items()
            if _top_packages([each, *source.imports()]) & packages
        }
    for each in _with_packages(stale):
        sys.modules.pop(each, None)


def _top_packages(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _with_packages(names: Iterable[str]) -> set[str]:
    """The names and all their parents. Even a folder without `__init__.py` holds its submodules."""
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}


def _define_the_same(first: ModuleType, second: ModuleType) -> bool:
    """Whether two imports of a module defined the same things.

    Functions are compared by their code, and classes and other objects by their contents.
    """
    # A submodule becomes an attribute of its package only once it is imported.
    left, right = (
        {
            name: value
            for name, value in _names(module).items()
            if not (isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}")
        }
        for module in (first, second)
    )
    waiting: list[tuple[Any, Any]] = [(left, right)]
    seen = {}
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = a, b  # kept alive, so that Python cannot reuse their ids
        if type(a) in PLAIN or type(b) in PLAIN:
            if repr(a) != repr(b):
                return False
        elif isinstance(a, CodeType):
            if a != b:
                return False
        else:
            parts = [type(a), *contents_of(a)], [type(b), *contents_of(b)]
            if len(parts[0]) != len(parts[1]):
                return False
            waiting.extend(zip(*parts, strict=True))
    return True


def _names(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def contents_of(value: Any) -> list[Any]:
    """The parts that make `value` what it is, to be compared or hashed in turn."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return [value.__qualname__, value.__bases__, _names(value)]
    if isinstance(value, FunctionType):
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, defaults, value.__closure__, vars(value)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    try:
        if isinstance(value, CellType):
            return [value.cell_contents]
        if hasattr(value, "tobytes") or hasattr(value, "numpy"):
            array = value.numpy(force=True) if hasattr(value, "numpy") else value
            return [array.shape, array.tobytes()]
        return [value.__reduce_ex__(4), getattr(value, "__wrapped__", None)]
    except Exception:  # such as a lock or an open file
        return [re.sub(r"0x[0-9a-f]+", "", repr(value))]
