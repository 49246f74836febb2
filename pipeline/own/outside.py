"""The environment variables and files that a user's source names and reads.

Their values may matter only late in training, where no trial reaches, so they are compared too.
"""

import ast
import os
from collections.abc import Iterator
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path

from ..store.files import digest
from ..store.layout import StudyFolder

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
            if exists and not any(StudyFolder(each).index.exists() for each in file.parents):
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
