"""What a user's code consists of, found by parsing it and never by running it.

That is the text of a module and of every local module that it imports, the versions of the
installed packages that they import, and the environment variables and files that they read. A
run's id hashes the first two. The variables and files are compared with a record before it is
reused, since they may matter only late in training, which no trial pass reaches.
"""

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

# These never enter a run's id. A record states their versions instead.
PLATFORM = frozenset({"gapscope", "torch", "numpy", "__main__", *sys.stdlib_module_names})
# Variables that differ between two launches, or between the login node and a compute node.
_MACHINE_PREFIXES = ("SLURM", "SUBMITIT_", "CUDA_", "OMP_", "MKL_", "PYTORCH_", "XDG_", "SSH_")
_PROCESS_VARIABLES = {"HOME", "HOSTNAME", "PATH", "PWD", "TMPDIR", "USER", "RANK", "LOCAL_RANK"}
# How the names of functions start that read or write a file.
_READERS = ("load", "read_", "genfromtxt", "fromfile")
_WRITERS = ("save", "dump", "to_")
# More than a large library has, such as an editable install of transformers. A cache that is
# smaller than the code would lose each file before its next use.
_CACHED_FILES = 20_000


@dataclass(frozen=True)
class Source:
    """A local module's file, as it was when read.

    Its relative imports start from `package`. `inputs` has a hash for each environment variable
    (as `$NAME`) and each file that it reads.
    """

    path: str
    text: bytes
    package: str
    inputs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def read(cls, path: str, package: str) -> "Source":
        text = Path(path).read_bytes()
        return cls(path, text, package, inputs_of(text, path))

    def imports(self) -> Iterator[str]:
        """The dotted names that it may import. `a.*` stands for every module in the package a."""
        for node in _import_nodes(self.text):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Call):
                yield from _computed_imports(node.args[0], self)
            elif not node.level or (self.package and node.level <= len(self.package.split("."))):
                base = resolve_name("." * node.level + (node.module or ""), self.package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


@dataclass(frozen=True)
class Code:
    """Local modules by name, and the versions of the installed packages that they import."""

    sources: dict[str, Source] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    def digest(self) -> str:
        """A hash of the texts and versions. It leaves out the paths, so that a project can move."""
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
            specs[name] = spec = _local_spec(name, visit(parent) if parent else None, code)
            if spec is not None and spec.origin is not None:
                code.sources[name] = Source.read(spec.origin, spec.parent or "")
                waiting.extend(code.sources[name].imports())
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


def is_installed(path: str | None) -> bool:
    return path is not None and not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _local_spec(name: str, parent: ModuleSpec | None, code: Code) -> ModuleSpec | None:
    """Where a local module is. An installed package is noted in `code.versions` instead."""
    if "." in name:
        folders = None if parent is None else parent.submodule_search_locations
        return _in_folders(name, list(folders)) if folders else None
    if name in PLATFORM or not name:
        return None
    spec = PathFinder.find_spec(name, [str(Path.cwd())])
    # The working folder comes first, but cannot displace a package that is already in use.
    in_use = getattr(sys.modules.get(name), "__file__", None)
    if spec is None or spec.origin is None or is_installed(in_use):
        # The finder of reloading.py is skipped, since it answers from what was read earlier.
        finders = (each for each in sys.meta_path if not hasattr(each, "gapscope_sources"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    if spec is None or (spec.origin is not None and not spec.has_location):
        return None
    if is_installed(spec.origin or next(iter(spec.submodule_search_locations or []), None)):
        code.versions[name] = version_of(name)
        return None
    return spec


def _in_folders(name: str, folders: list[str]) -> ModuleSpec | None:
    # Given a dotted name for a folder without `__init__.py`, PathFinder needs the parent imported.
    spec = PathFinder.find_spec(leaf := name.rpartition(".")[2], folders)
    if spec is not None:
        spec.name = name
        if spec.origin is None:
            spec.submodule_search_locations = [str(Path(folder, leaf)) for folder in folders]
    return spec


@cache
def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # such as sklearn, which scikit-learn installs
        names = metadata.packages_distributions().get(package, [])
        return " ".join(metadata.version(name) for name in sorted(set(names)))


@lru_cache(maxsize=1)
def _parse(text: bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # importing it reports this, with the line
        return ast.Module([], [])


@lru_cache(maxsize=_CACHED_FILES)
def _import_nodes(text: bytes) -> tuple[ast.Import | ast.ImportFrom | ast.Call, ...]:
    """Cached, since each seed of a user's loop reads the same files."""
    importers = ("import_module", "__import__")
    return tuple(
        node
        for node in ast.walk(_parse(text))
        if isinstance(node, ast.Import | ast.ImportFrom)
        or (isinstance(node, ast.Call) and node.args and _last_name(node.func) in importers)
    )


def _computed_imports(argument: ast.expr, source: Source) -> Iterator[str]:
    """What `import_module(argument)` may load. If in doubt, every module beside the caller."""
    start = argument.values[0] if isinstance(argument, ast.JoinedStr) else argument
    start = start.left if isinstance(start, ast.BinOp) else start
    text = str(start.value) if isinstance(start, ast.Constant) else "."
    if not text.startswith(".") and start is argument:
        yield text
    elif not text.startswith(".") and "." in text:
        yield f"{text.rpartition('.')[0]}.*"
    elif source.package:
        yield f"{source.package}.*"
    else:
        yield from (each.name for each in pkgutil.iter_modules([str(Path(source.path).parent)]))


def inputs_of(text: bytes, path: str) -> tuple[tuple[str, str], ...]:
    """A hash for each variable that is set, as `$NAME`, and for each file that exists."""
    variables, files = _input_names(text)
    found = {
        f"${name}": digest(os.environ[name])
        for name in variables - _PROCESS_VARIABLES
        if name in os.environ and not name.startswith(_MACHINE_PREFIXES)
    }
    for name in files:
        for file in (Path(folder, name) for folder in (Path(path).parent, Path.cwd())):
            exists = os.path.isfile(file)  # noqa: PTH113 (Path's method raises for a long text)
            # A study's own tables change with every command.
            if exists and not any((each / STUDY_INDEX).exists() for each in file.parents):
                state = file.stat()
                found[name] = _file_hash(file, state.st_size, state.st_ctime_ns)
    return tuple(sorted(found.items()))


@lru_cache(maxsize=256)
def _file_hash(file: Path, size: int, changed: int) -> str:
    """`size` and `changed` are here only so that the cache notices an edit."""
    with file.open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()


@lru_cache(maxsize=_CACHED_FILES)
def _input_names(text: bytes) -> tuple[frozenset[str], frozenset[str]]:
    """The variables and the files that the code reads by a literal name or a module's constant.

    Code under `if __name__ == "__main__"` does not count, since importing does not run it.
    """
    body = [
        node
        for node in _parse(text).body
        if not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test))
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
    read: set[str] = set()
    written: set[str] = set()
    for node in (each for statement in body for each in ast.walk(statement)):
        if (variable := _variable_in(node)) is not None:
            variables.update(strings(variable))
        elif isinstance(node, ast.Call):
            for path, writes in _files_in(node):
                (written if writes else read).update(strings(path))
    # A file that the source also writes is its cache or its log.
    return frozenset(variables), frozenset(read - written)


def _variable_in(node: ast.AST) -> ast.AST | None:
    """The name in `environ[NAME]`, `environ.get(NAME)`, `getenv(NAME)` or `NAME in environ`."""
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return node.slice if _last_name(node.value) == "environ" else None
    if isinstance(node, ast.Compare) and _last_name(node.comparators[0]) == "environ":
        return node.left
    if isinstance(node, ast.Call) and node.args:
        owner, function = _last_name(getattr(node.func, "value", None)), _last_name(node.func)
        if function == "getenv" or (owner == "environ" and function == "get"):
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
    """`b` for the expressions `b` and `a.b`."""
    return getattr(node, "attr", None) or getattr(node, "id", "")
