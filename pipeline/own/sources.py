"""Finding the source of a user's module and of everything that it imports, without running it."""

import ast
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from hashlib import sha256
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from ..store.files import digest
from .outside import outside_inputs

# As for the built-in models, a record states these versions and its id does not depend on them.
_PLATFORM = frozenset({"gapscope", "torch", "numpy", "__main__", *sys.stdlib_module_names})


@dataclass(frozen=True)
class Source:
    """A local module's file as it was read, with the `outside_inputs` that it then had.

    `folders` is a package's `__path__`.
    """

    path: str
    text: bytes
    folders: tuple[str, ...] | None = None
    inputs: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Code:
    """Local modules by name, and the versions of the installed packages that they import."""

    sources: dict[str, Source] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def digest(self) -> str:
        """It leaves out the paths, so that a project can move."""
        texts = {name: sha256(source.text).hexdigest() for name, source in self.sources.items()}
        return digest([texts, self.versions])

    def inputs(self) -> dict[str, str]:
        return {name: value for source in self.sources.values() for name, value in source.inputs}


def read_code(*modules: str) -> Code:
    """`modules`, their parent packages, and all that these import, inside functions too."""
    code = Code()
    specs: dict[str, ModuleSpec | None] = {}

    def visit(name: str) -> ModuleSpec | None:
        if name not in specs:
            parent = name.rpartition(".")[0]
            above = visit(parent) if parent else None
            if name not in specs:  # the parent may have imported it
                specs[name] = spec = _local_spec(name, above, code)
                if spec is not None and spec.origin is not None:
                    folders = spec.submodule_search_locations
                    text = Path(spec.origin).read_bytes()
                    inputs = outside_inputs(text, spec.origin)
                    package = None if folders is None else tuple(folders)
                    code.sources[name] = Source(spec.origin, text, package, inputs)
                    waiting.extend(imports_of(code.sources[name], spec.parent or ""))
        return specs[name]

    waiting = list(modules)
    while waiting:
        package, _, leaf = (name := waiting.pop()).rpartition(".")
        if leaf != "*":
            visit(name)
        elif spec := visit(package):
            found = pkgutil.iter_modules(spec.submodule_search_locations or [])
            waiting.extend(f"{package}.{each.name}" for each in found)
    return code


def imports_of(source: Source, package: str) -> Iterator[str]:
    """The dotted names that a file may import. `a.*` stands for every module in the package a."""
    for node in _import_nodes(source.text):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")):
            if package or not node.level:
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call):
            yield from _computed_imports(node.args[0], source, package)


@lru_cache(maxsize=1024)
def _import_nodes(text: bytes) -> tuple[ast.AST, ...]:
    """Kept, since each seed of a user's loop reads the same files."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # importing it reports this, with the line
        return ()
    return tuple(
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        or (isinstance(node, ast.Call) and node.args and _is_import(node.func))
    )


def _is_import(function: ast.expr) -> bool:
    name = getattr(function, "attr", None) or getattr(function, "id", None)
    return name in ("import_module", "__import__")


def _computed_imports(argument: ast.expr, source: Source, package: str) -> Iterator[str]:
    """What `import_module(argument)` may load. If in doubt, every module beside the caller."""
    start = argument.values[0] if isinstance(argument, ast.JoinedStr) else argument
    start = start.left if isinstance(start, ast.BinOp) else start
    text = str(start.value) if isinstance(start, ast.Constant) else "."
    if not text.startswith(".") and start is argument:
        yield text
    elif not text.startswith(".") and "." in text:
        yield f"{text.rpartition('.')[0]}.*"
    elif package:
        yield f"{package}.*"
    else:
        yield from (each.name for each in pkgutil.iter_modules([str(Path(source.path).parent)]))


def _local_spec(name: str, parent: ModuleSpec | None, code: Code) -> ModuleSpec | None:
    """Where a local module is. An installed package is noted in `code.versions` instead."""
    if "." in name:
        folders = None if parent is None else parent.submodule_search_locations
        return _in_folders(name, list(folders)) if folders else None
    if name in _PLATFORM or not name:
        return None
    spec = PathFinder.find_spec(name, [str(Path.cwd())])
    # The working folder comes first, but cannot displace a package that is already in use.
    if spec is None or spec.origin is None or is_installed(_file_of(name)):
        finders = (each for each in sys.meta_path if not hasattr(each, "gapscope_sources"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if spec is None or (spec.origin is not None and not spec.has_location):
        return None
    if is_installed(spec.origin or next(iter(spec.submodule_search_locations or []), None)):
        code.versions[name] = _version(name)
        return None
    return spec


def _in_folders(name: str, folders: list[str]) -> ModuleSpec | None:
    # By its last part, since a folder without `__init__.py` would look for its imported parent.
    spec = PathFinder.find_spec(leaf := name.rpartition(".")[2], folders)
    if spec is not None:
        spec.name = name
        if spec.origin is None:
            spec.submodule_search_locations = [str(Path(folder, leaf)) for folder in folders]
    return spec


def _file_of(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__file__", None)


def is_installed(path: str | None) -> bool:
    return path is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


@cache
def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # such as sklearn, which scikit-learn installs
        names = metadata.packages_distributions().get(package, [])
        return " ".join(metadata.version(name) for name in sorted(set(names)))
