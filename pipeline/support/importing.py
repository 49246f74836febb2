"""Importing the model, the loss or the plugin that a config names, with errors for its author.

`sources.py` finds the text of that code, and `reloading.py` sees that this text is what runs. In
these functions, `key` is the config key that named the code, and is used in errors.
"""

import importlib
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .default_device import kept_defaults
from .errors import UserError, nearest
from .reloading import forget_sources, use_sources
from .sources import Code, is_installed, read_code

_OUR_PACKAGES = ("gapscope.analysis", "gapscope.models", "gapscope.pipeline")
# The working folder that was last put on `sys.path`.
_added_folder: str | None = None


def refresh() -> None:
    """Have the next call read the files again. Between refreshes nothing is checked on disk."""
    _load.cache_clear()
    _locate.cache_clear()
    forget_sources()


def user_object(target: str, key: str) -> Any:
    """The class or function that a dotted name such as `my_nets.Net` stands for."""
    return _locate(target, key)[0]


def user_code(target: str, key: str) -> Code:
    """The source behind `target`, with all the local source that it imports."""
    return _locate(target, key)[1]


def user_module(name: str, key: str) -> ModuleType:
    return _load(name, key)[0]


def explain(error: BaseException) -> str:
    """An exception of the user's code in one sentence, with the last line of theirs that ran."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")[:400]
    standard_library = Path(traceback.__file__).parent
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(frame.f_code.co_filename)
        ours = str(frame.f_globals.get("__name__")).startswith(_OUR_PACKAGES)
        library = ours or is_installed(str(path)) or path.is_relative_to(standard_library)
        if path.is_file() and not library:
            return f"{text} ({path.name}, line {line})."
    return f"{text}."


@cache
def _locate(target: str, key: str) -> tuple[Any, Code]:
    """The object, and the code of the innermost module on the way to it."""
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
    global _added_folder
    folder = str(Path.cwd())
    if _added_folder != folder and _added_folder in sys.path:
        sys.path.remove(_added_folder)
    if folder not in sys.path:
        sys.path.append(folder)
        _added_folder = folder
    importlib.invalidate_caches()


@kept_defaults()
def _import(name: str, code: Code, key: str) -> ModuleType:
    use_sources(name, code.sources)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            beside = (path.stem for path in Path.cwd().glob("*.py"))
            hint = nearest(name, beside, "Run the command from the folder that has it.")
            raise UserError(
                f"{key} names the module {name}, which is neither in the working folder "
                f"{Path.cwd()} nor installed. {hint}"
            ) from error
        raise UserError(
            f"Importing {name} for {key} raised {explain(error)} Fix that, and put anything that "
            "should run only as a script under `if __name__ == '__main__':`."
        ) from error
