"""MERGED: write this module's docstring."""

import ast
import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from hashlib import file_digest, sha256
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from .files import STUDY_INDEX, digest

# MERGED: The environment variables and files that a user's source names and reads.
# MERGED: Their values may matter only late in training, where no trial reaches, so they are compared too.

# These differ between two launches, or between the launching machine and a cluster's node.
_OF_THE_MACHINE = ("SLURM", "SUBMITIT_", "CUDA_", "OMP_", "MKL_", "PYTORCH_", "XDG_", "SSH_")
_OF_THE_PROCESS = {"HOME", "HOSTNAME", "PATH", "PWD", "TMPDIR", "USER", "RANK", "LOCAL_RANK"}
_READERS = ("load", "read_", "genfromtxt", "fromfile")
_WRITERS = ("save", "dump", "to_")


def outside_inputs(text: bytes, path: str) -> tuple[tuple[str, str], ...]:
    """A hash for each variable that is set, as `$NAME`, and for each file that exists."""
    variables, files = _named(text)
    found = {
        f"${name}": digest(os.environ[name])
        for name in variables - _OF_THE_PROCESS
        if name in os.environ and not name.startswith(_OF_THE_MACHINE)
    }
    for name in files:
        for file in (Path(folder, name) for folder in (Path(path).parent, Path.cwd())):
            exists = os.path.isfile(file)  # noqa: PTH113 (Path's method raises for a long text)
            # A study's own tables change with every command.
            if exists and not any((each / STUDY_INDEX).exists() for each in file.parents):
                state = file.stat()
                found[name] = _contents(file, state.st_size, state.st_ctime_ns)
    return tuple(sorted(found.items()))


@lru_cache(maxsize=256)
def _contents(file: Path, size: int, changed: int) -> str:
    """The size and the time only key the cache."""
    with file.open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()


@lru_cache(maxsize=1024)
def _named(text: bytes) -> tuple[frozenset[str], frozenset[str]]:
    """The variables and the files, where a literal or a module's constant names them."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # importing it reports this, with the line
        return frozenset(), frozenset()
    body = [
        n for n in tree.body if not (isinstance(n, ast.If) and "__name__" in ast.unparse(n.test))
    ]
    constants = {
        target.id: node.value
        for node in body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def strings(expression: ast.AST, deep: bool = True) -> Iterator[str]:
        for node in ast.walk(expression):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif deep and isinstance(node, ast.Name) and node.id in constants:
                yield from strings(constants[node.id], deep=False)

    variables: set[str] = set()
    files: dict[bool, set[str]] = {False: set(), True: set()}
    for node in (each for statement in body for each in ast.walk(statement)):
        if (variable := _variable_in(node)) is not None:
            variables.update(strings(variable))
        elif isinstance(node, ast.Call):
            for path, written in _files_in(node):
                files[written].update(strings(path))
    # A file that the source also writes is its cache or its log.
    return frozenset(variables), frozenset(files[False] - files[True])


def _variable_in(node: ast.AST) -> ast.AST | None:
    """The name in `environ[NAME]`, `environ.get(NAME)`, `getenv(NAME)` or `NAME in environ`."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.slice if _last_name(node.value) == "environ" else None
    if isinstance(node, ast.Compare) and _last_name(node.comparators[0]) == "environ":
        return node.left
    if isinstance(node, ast.Call) and node.args:
        owner = _last_name(getattr(node.func, "value", None))
        if _last_name(node.func) == "getenv" or (owner, _last_name(node.func)) == (
            "environ",
            "get",
        ):
            return node.args[0]
    return None


def _files_in(call: ast.Call) -> Iterator[tuple[ast.AST, bool]]:
    """The paths in `open(PATH)`, `torch.load(PATH)` and their like, and whether each is written."""
    name = _last_name(call.func)
    owner = [call.func.value] if isinstance(call.func, ast.Attribute) else []
    if name == "open":
        path, *rest = [*owner, *call.args] or [call]
        modes = [*rest[:1], *(each.value for each in call.keywords if each.arg == "mode")]
        yield path, any(str(getattr(mode, "value", "r")).strip("rbt") for mode in modes)
    elif name in ("read_text", "read_bytes", "write_text", "write_bytes"):
        yield from ((path, name.startswith("write")) for path in owner)
    elif name.startswith((*_READERS, *_WRITERS)):
        yield from ((path, name.startswith(_WRITERS)) for path in call.args[:2])


def _last_name(node: ast.AST | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


# MERGED: Finding the source of a user's module and of everything that it imports, without running it.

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
