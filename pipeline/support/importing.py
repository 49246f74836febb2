"""MERGED: write this module's docstring."""

import importlib
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from .errors import UserError, nearest
from .sources import Code, Source, imports_of, is_installed, outside_inputs, read_code

# MERGED: Whether two imports of a module defined the same things.

_PLAIN = (str, bytes, int, float, complex, type(None))
# What Python notes on modules and classes as they are loaded and used.
_BOOKKEEPING = frozenset(
    ("__builtins__", "__cached__", "__loader__", "__path__", "__spec__", "__warningregistry__")
) | {"__annotations__", "__slotnames__"}


def define_the_same(first: ModuleType, second: ModuleType) -> bool:
    """Functions are compared by their code, and classes and other objects by their contents."""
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
        seen[id(a), id(b)] = a, b  # held, so that no id is used again
        if type(a) in _PLAIN or type(b) in _PLAIN:
            if repr(a) != repr(b):
                return False
        elif isinstance(a, CodeType):
            if a != b:
                return False
        else:
            parts = [type(a), *_contents(a)], [type(b), *_contents(b)]
            if len(parts[0]) != len(parts[1]):
                return False
            waiting.extend(zip(*parts, strict=True))
    return True


def _names(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def _contents(value: Any) -> list[Any]:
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


# MERGED: Importing a user's code so that what runs is exactly what the run's id was made from.
# MERGED: Local modules are compiled from the text that was hashed, never from a bytecode cache, which misses
# MERGED: an edit within the same second. A module that the user has imported stays in place if it is up to
# MERGED: date, so that their classes are the ones that train.


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, source.path)
        self.source = source
        self.outdated = False  # a module that it imports was reloaded after it

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.source.text, self.source.path)


class _Finder:
    def __init__(self) -> None:
        self.gapscope_sources: dict[str, Source] = {}
        self.folder: str | None = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self.gapscope_sources.get(name) if target is None else _reloading(name)
        if source is None or not source.path.endswith(".py"):
            return None
        return spec_from_file_location(name, source.path, loader=_Loader(name, source))


_finder = _Finder()


def refresh() -> None:
    """Have the next call read the files again. Between refreshes nothing is checked on disk."""
    _load.cache_clear()
    _locate.cache_clear()
    _finder.gapscope_sources.clear()


def own_module(name: str, key: str) -> ModuleType:
    """The module `name`. `key` is the config key that named it, for errors."""
    return _load(name, key)[0]


def own_object(target: str, key: str) -> Any:
    """The class or function that a dotted name such as `my_nets.Net` stands for."""
    return _locate(target, key)[0]


def own_digest(target: str, key: str) -> str:
    """A hash of the source behind `target`, and of all the local source that it imports."""
    return _locate(target, key)[1].digest()


def own_inputs(target: str, key: str) -> dict[str, str]:
    """A hash of each environment variable and file that this source names and reads."""
    return _locate(target, key)[1].inputs()


def explain(error: BaseException) -> str:
    """An exception of the user's code in one sentence, with the last line of theirs that ran."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")[:400]
    ours = Path(__file__).parents[2]
    libraries = ours / "pipeline", ours / "models", Path(traceback.__file__).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        foreign = is_installed(frame.filename) or any(map(path.is_relative_to, libraries))
        if path.is_file() and not foreign:
            return f"{text} ({path.name}, line {frame.lineno})."
    return f"{text}."


@cache
def _locate(target: str, key: str) -> tuple[Any, Code]:
    parts = target.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts) or "py" in parts[1:]:
        raise UserError(
            f"{key}={target} is not of the form MODULE.NAME. For Net in the file my_nets.py of the "
            "working folder, write my_nets.Net; for Net in models/small.py, models.small.Net."
        )
    name = parts.pop(0)
    module, code = _load(name, key)
    while len(parts) > 1 and _has_submodule(module, parts[0]):
        name = f"{name}.{parts.pop(0)}"
        module, code = _load(name, key)
    found: Any = module
    for part in parts:
        if not hasattr(found, part):
            names = [each for each in dir(found) if callable(getattr(found, each, None))]
            names = [each for each in names if not each.startswith("_")]
            hint = nearest(part, names) if names else "Check the name."
            raise UserError(f"{key}={target}: {name} has no '{part}'. {hint}")
        found, name = getattr(found, part), f"{name}.{part}"
    if not callable(found):
        raise UserError(f"{key}={target} is neither a class nor a function. Name one.")
    return found, code


def _has_submodule(module: ModuleType, name: str) -> bool:
    folders = getattr(module, "__path__", [])
    return any(Path(each, name + end).exists() for each in folders for end in ("", ".py"))


@cache
def _load(name: str, key: str) -> tuple[ModuleType, Code]:
    if name == "__main__":
        raise UserError(
            f"{key} names __main__, which other processes cannot import. Move the code to a file "
            "of its own, such as my_nets.py, and name that."
        )
    _enter_working_folder()
    code = read_code(name)
    module = _import(name, code, key)
    # A module may extend sys.path as it is imported, and so reach more local files.
    while (later := read_code(name)).sources.keys() - code.sources.keys():
        code = later
        module = _import(name, code, key)
    return module, later if later.sources == code.sources else code


def _enter_working_folder() -> None:
    """Put it last on the path, so that no file of the user's hides a package from gapscope."""
    folder = str(Path.cwd())
    if _finder.folder != folder and _finder.folder in sys.path:
        sys.path.remove(_finder.folder)
    if folder not in sys.path:
        sys.path.append(folder)
        _finder.folder = folder
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    importlib.invalidate_caches()


def _import(name: str, code: Code, key: str) -> ModuleType:
    _finder.gapscope_sources.update(code.sources)
    plain = {each: source for each, source in code.sources.items() if source.path.endswith(".py")}
    _adopt(plain)
    _forget_stale(name, plain)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = nearest(name, [path.stem for path in Path.cwd().glob("*.py")])
            raise UserError(
                f"{key} names the module {name}, which is neither in the working folder "
                f"{Path.cwd()} nor installed. "
                + (hint if hint.endswith("?") else "Run the command from the folder that has it.")
            ) from error
        raise UserError(
            f"Importing {name} for {key} raised {explain(error)} Fix that, and put anything that "
            "should run only as a script under `if __name__ == '__main__':`."
        ) from error


def _loaders() -> dict[str, _Loader]:
    """Those of the imported modules whose text is known."""
    return {
        each: loader
        for each, module in list(sys.modules.items())
        if type(module) is ModuleType
        and isinstance(loader := vars(module).get("__loader__"), _Loader)
    }


def _reloading(name: str) -> Source | None:
    """The text for the user's `importlib.reload`, which is the file's as it is now."""
    loaders = _loaders()
    if name not in loaders or not Path(loaders[name].path).exists():
        return None
    text = Path(path := loaders[name].path).read_bytes()
    source = replace(loaders[name].source, text=text, inputs=outside_inputs(text, path))
    if source != loaders[name].source:
        for each, loader in loaders.items():
            for other in _imported_by(each, loader.source):
                every = other.endswith("*") and name.startswith(other[:-1])
                loader.outdated |= every or f"{other}.".startswith(f"{name}.")
    return source


def _adopt(sources: dict[str, Source]) -> None:
    """Take over those modules that the user imported and that are what `sources` would give."""
    theirs = {
        each: module
        for each in sorted(sources.keys() - _loaders().keys())
        if type(module := sys.modules.get(each)) is ModuleType
        and vars(module).get("__file__") == sources[each].path
        and module.__spec__ is not None
    }
    if theirs and not all(_is_untouched(*each) for each in sources.items()):
        # Python keeps no module's text, so only importing them again tells whether it changed.
        again = _imported_aside(theirs, sources)
        theirs = {
            each: theirs[each] for each in again if define_the_same(theirs[each], again[each])
        }
    for each, module in theirs.items():
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = _Loader(each, sources[each])


def _is_untouched(name: str, source: Source) -> bool:
    """Whether the file is older than this Python, and its bytecode cache is true to it."""
    if source.inputs:  # they may have changed since the module was imported
        return False
    process = psutil.Process()
    # A fork inherits its parent's modules.
    while (parent := process.parent()) and _same_command(parent, process):
        process = parent
    if Path(source.path).stat().st_ctime >= process.create_time():
        return False
    return SourceFileLoader(name, source.path).get_code(name) == _Loader(name, source).get_code(
        name
    )


def _same_command(*processes: psutil.Process) -> bool:
    first, second = (process.as_dict(["cmdline"]) for process in processes)
    return first == second


def _imported_aside(names: Iterable[str], sources: dict[str, Source]) -> dict[str, ModuleType]:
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


def _forget_stale(name: str, sources: dict[str, Source]) -> None:
    """Forget the modules that are out of date, and those that may hold on to their objects."""
    loaders = _loaders()
    loaded = {each: loader.source for each, loader in loaders.items()}
    watched = (sources.keys() | (loaded.keys() & {name})) & sys.modules.keys()
    stale = {each for each in watched if loaded.get(each) != sources.get(each)}
    stale |= {each for each in watched & loaders.keys() if loaders[each].outdated}
    stale |= {each for each, source in loaded.items() if not Path(source.path).exists()}
    known = sources | loaded
    # A package holds on to its submodules, so it goes as a whole.
    packages: set[str] = set()
    while more := _tops(stale) - packages:
        packages |= more
        stale = {
            each
            for each, source in known.items()
            if _tops([each, *_imported_by(each, source)]) & packages
        }
    for each in _with_packages(stale):
        sys.modules.pop(each, None)


def _imported_by(name: str, source: Source) -> Iterable[str]:
    return imports_of(source, name if source.folders else name.rpartition(".")[0])


def _tops(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _with_packages(names: Iterable[str]) -> set[str]:
    """Folders without `__init__.py` too, which keep their submodules as attributes."""
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}
