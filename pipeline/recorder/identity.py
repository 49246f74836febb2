"""Hashes that tell a user's loops apart.

Two loops are seeds of one run if their code is the same in all that can change training. So the
code is compared as syntax trees, less what only chooses seeds, measures, or the values in
`settings`, which are compared as values.
"""

import ast
import hashlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..support.files import digest
from ..support.sources import Source, is_installed, read_code

# The arguments of a Recorder that cannot change training.
_RECORDER_ARGUMENTS = ("seed", "settings", "measures", "overrides")
_SEEDS = re.compile(r"(--)?((n|num|first)[_-])?seeds?([_-]list)?", re.IGNORECASE)
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# A variable's name, with the function that it is local to.
_Variable = tuple[ast.AST | None, str]


def contents(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' bytes."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def layers_of(module: Any) -> str:
    """A hash of the kinds of a module's layers and of their plain attributes."""
    layers = module.named_modules() if isinstance(module, nn.Module) else ()
    return digest(
        [
            (name, type(layer).__name__, repr([*filter(_is_setting, vars(layer).items())]))
            for name, layer in layers
        ]
    )


def loop_code(recorder: type, model: nn.Module, loss: Any) -> str:
    """A hash of the user's files that led to this call, and of all local code behind them.

    A notebook's cells have no file, so they do not count.
    """
    names = frozenset(each.__name__ for each in recorder.__mro__[:-1])
    modules = {type(layer).__module__ for layer in model.modules()} | {recorder.__module__}
    modules.add(getattr(loss, "__module__", None) or "")
    scripts = dict(_callers())
    texts = tuple(path.read_bytes() for path in scripts)
    for (path, package), text in zip(scripts.items(), _essentials(texts, names), strict=True):
        modules.update(Source(str(path), text.encode(), package).imports())
    texts += tuple(source.text for source in read_code(*modules).sources.values())
    return digest(sorted(set(_essentials(tuple(sorted(set(texts))), names)) - {""}))


def _callers() -> Iterator[tuple[Path, str]]:
    """The file and package of each frame of the user's own, up to the main script's."""
    frame = inspect.currentframe()
    while frame is not None:
        scope = frame.f_globals
        name, path = str(scope.get("__name__")), Path(scope.get("__file__") or "")
        library = name.partition(".")[0] in ("gapscope", *sys.stdlib_module_names)
        if path.is_file() and not library and not is_installed(str(path)):
            yield path, scope.get("__package__") or ""
        is_main = name == "__main__" and frame.f_code.co_name == "<module>"
        frame = None if is_main else frame.f_back


def _is_setting(attribute: tuple[str, Any]) -> bool:
    """Whether a layer's attribute is a setting, such as a dropout rate.

    A seed that is kept on the model is not, or it would split a run into single seeds.
    """
    name, value = attribute
    parts = value if isinstance(value, tuple) else (value,)
    plain = all(isinstance(part, bool | int | float | str) for part in parts)
    return plain and not name.startswith("_") and name != "training" and "seed" not in name


@lru_cache(maxsize=16)
def _essentials(texts: tuple[bytes, ...], recorders: frozenset[str]) -> list[str]:
    """Each file's code in one layout, with only what can change training."""
    trees = []
    for text in texts:
        try:
            trees.append(ast.parse(text))
        except (SyntaxError, ValueError):  # edited since it was imported, or never imported
            trees.append(ast.parse(f"unreadable = {hashlib.sha256(text).hexdigest()!r}"))
    _Pruner(trees, recorders).prune()
    return [_text(tree) for tree in trees]


def _text(tree: ast.Module) -> str:
    """The imports come first, sorted and one a line, since formatters rearrange them."""
    imports, rest = set(), []
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in [*node.names]:
                node.names = [alias]
                imports.add(ast.unparse(node))
        elif not isinstance(node, ast.Pass):
            rest.append(ast.unparse(node))
    return "\n".join([*sorted(imports), *rest])


class _Pruner(ast.NodeTransformer):
    """Removes the Recorder's own arguments, then what only fed them, until nothing changes.

    A variable is `free` once its value is known to reach such an argument whole.
    """

    def __init__(self, trees: list[ast.Module], recorders: frozenset[str]) -> None:
        self.trees, self.recorders = trees, set(recorders)
        self.free: set[_Variable] = set()
        self.functions: dict[str, _Function] = {}
        self.scopes: dict[ast.AST, ast.AST] = {}
        for node in self._nodes():  # outer functions come first, so inner ones overrule them
            if isinstance(node, _Function):
                self._enter(node)
        self.first_uses = self.uses = self._uses()

    def prune(self) -> None:
        before = None
        while before != (before := (len(self.free), sum(1 for _ in self._nodes()))):
            for tree in self.trees:
                self.visit(tree)
            self.uses = self._uses()

    def visit(self, node: ast.AST) -> Any:
        if self._is_inert(node):
            return None
        node = super().visit(node)
        if isinstance(body := getattr(node, "body", None), list):
            # `train(0); train(1)` has become one call twice over, and is a list of seeds too.
            kept = [b for a, b in zip([None, *body], body, strict=False) if not self._repeats(a, b)]
            node.body = kept or [ast.Pass()]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _callee(node)
        dropped = {k.arg for k in node.keywords if k.arg and _SEEDS.fullmatch(k.arg)}
        if name in self.recorders:
            dropped.update(_RECORDER_ARGUMENTS)
        if name in ("manual_seed", "manual_seed_all", "seed", "seed_everything"):
            node.args = [each for each in node.args if not isinstance(each, ast.Constant)]
        if function := self.functions.get(name):
            order = [each.arg for each in function.args.posonlyargs + function.args.args]
            order = order[order[:1] == ["self"] :]
            every = order + [each.arg for each in function.args.kwonlyargs]
            dropped.update(each for each in every if self._is_free((function, each)))
            for place, (each, value) in enumerate(zip(order, node.args, strict=False)):
                if each in dropped:
                    node.args[place] = self._freed(value)
        for keyword in node.keywords:
            if keyword.arg in dropped:
                self._freed(keyword.value)
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in dropped]
        return self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        target, values = node.target, node.iter
        if self._binds_free(target):
            node.iter = self._freed(values)
        elif isinstance(target, ast.Tuple) and isinstance(values, ast.Call):
            if _callee(values) in ("product", "zip") and len(values.args) == len(target.elts):
                pairs = zip(target.elts, values.args, strict=True)
                values.args = [self._freed(v) if self._binds_free(t) else v for t, v in pairs]
            elif _callee(values) == "enumerate" and self._binds_free(target.elts[-1]):
                values.args[0] = self._freed(values.args[0])
        return self.generic_visit(node)

    visit_comprehension = visit_For

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [self._freed(value) if _names_seeds(key) else value for key, value in pairs]
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST | None:
        """What is not used goes, as the import of a plugin does."""
        bound = {alias: (alias.asname or alias.name).partition(".")[0] for alias in node.names}
        node.names = [alias for alias, name in bound.items() if name == "*" or self.uses[name]]
        return node if node.names else None

    visit_ImportFrom = visit_Import

    def _is_inert(self, node: ast.AST) -> bool:
        """Whether it is a statement that cannot change training."""
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            option = _callee(call) == "add_argument" and any(map(_names_seeds, call.args))
            return option or _callee(call) == "print"
        if isinstance(node, ast.Expr):
            return isinstance(node.value, ast.Constant)  # a docstring
        if isinstance(node, _Function):
            return self._is_dead(node.name) or "measure" in map(_callee, node.decorator_list)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            calls = {_callee(each) for each in ast.walk(node.value) if isinstance(each, ast.Call)}
            if not calls <= {"range", "list", "tuple", "dict"}:
                return False
            if all(map(self._binds_free, targets)):
                self._freed(node.value)
                return True
            return all(isinstance(each, ast.Name) and self._is_dead(each.id) for each in targets)
        return False

    def _freed(self, value: ast.expr) -> ast.expr:
        """What stands in for a removed value. The variables that it holds whole become free."""
        if isinstance(value, ast.Name):
            self.free.add((self.scopes.get(value), value.id))
        elif isinstance(value, ast.Dict | ast.List | ast.Tuple | ast.Starred | ast.BinOp):
            for part in ast.iter_child_nodes(value):
                if isinstance(part, ast.expr):
                    self._freed(part)
        elif isinstance(value, ast.Call) and _callee(value) == "dict":
            for keyword in value.keywords:
                self._freed(keyword.value)
        return ast.Constant(...)

    def _binds_free(self, target: ast.expr) -> bool:
        if isinstance(target, ast.Tuple):
            return all(map(self._binds_free, target.elts))
        return isinstance(target, ast.Name) and self._is_free((self.scopes.get(target), target.id))

    def _is_free(self, variable: _Variable) -> bool:
        return variable in self.free or bool(_SEEDS.fullmatch(variable[1]))

    def _is_dead(self, name: str) -> bool:
        return bool(self.first_uses[name]) and not self.uses[name]

    def _repeats(self, first: ast.AST | None, second: ast.AST) -> bool:
        if not (isinstance(first, ast.Expr) and isinstance(second, ast.Expr)):
            return False
        function = self.functions.get(_callee(second.value))
        takes_free = any(scope is function for scope, _ in self.free if scope is not None)
        return takes_free and ast.dump(first) == ast.dump(second)

    def _enter(self, function: _Function) -> None:
        self.functions[function.name] = function
        nodes = list(ast.walk(function))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        local.update(node.arg for node in nodes if isinstance(node, ast.arg))
        self.scopes.update({node: function for node in names if node.id in local})
        calls = {_callee(node) for node in nodes if isinstance(node, ast.Call)}
        if function.args.kwarg and calls & self.recorders:  # it passes its keywords on
            self.recorders.add(function.name)

    def _uses(self) -> Counter[str]:
        return Counter(
            node.id if isinstance(node, ast.Name) else node.attr
            for node in self._nodes()
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        )

    def _nodes(self) -> Iterator[ast.AST]:
        return (node for tree in self.trees for node in ast.walk(tree))


def _callee(node: ast.expr) -> str:
    """The last part of the name that a call or a decorator uses."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _names_seeds(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and bool(_SEEDS.fullmatch(str(node.value)))
