"""Hashes that keep the records of different loops apart."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..own.sources import Source, imports_of, read_code
from ..store.files import digest


def loop_code(caller: dict[str, Any], model: nn.Module, loss: Any) -> str:
    """A hash of the layers, and of the local source behind the caller, the model and the loss.

    `caller` holds the globals of the code that runs the loop. A notebook's cells have no file, so
    only what they import counts.
    """
    modules = {type(layer).__module__ for layer in model.modules()}
    modules.add(getattr(loss, "__module__", None) or "")
    script, path = b"", Path(caller.get("__file__") or "")
    if path.is_file():
        script = path.read_bytes()
        modules.update(imports_of(Source(str(path), script), caller.get("__package__") or ""))
    layers = [
        (name, type(layer).__name__, {k: v for k, v in vars(layer).items() if _is_setting(k, v)})
        for name, layer in [*model.named_modules(), *_as_layers(loss)]
    ]
    return digest([hashlib.sha256(script).hexdigest(), read_code(*modules).digest(), repr(layers)])


def _as_layers(loss: Any) -> list[tuple[str, Any]]:
    return list(loss.named_modules()) if isinstance(loss, nn.Module) else []


def _is_setting(name: str, value: Any) -> bool:
    """Such as a dropout rate. A seed kept on the model would split a run into single seeds."""
    parts = value if isinstance(value, tuple) else (value,)
    plain = all(isinstance(part, bool | int | float | str) for part in parts)
    return plain and not name.startswith("_") and name != "training" and "seed" not in name


def contents(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
