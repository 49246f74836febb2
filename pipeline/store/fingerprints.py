"""A record's `fingerprints.json`, and comparing fingerprints. `own/fingerprints.py` takes them."""

from typing import Any

import numpy as np

from .files import FORMAT, read_versioned, write_json
from .layout import RunFolder

# By part, such as "model outputs": a hash, or a norm followed by some projections.
Fingerprints = dict[str, Any]

# Room for another machine's rounding, as a share of the norm.
_TOLERANCE = 2e-4


def read_fingerprints(folder: RunFolder) -> Fingerprints:
    """Empty for a record that has none."""
    if not folder.fingerprints.exists():
        return {}
    return read_versioned(folder.fingerprints).get("fingerprints", {})


def write_fingerprints(folder: RunFolder, fingerprints: Fingerprints) -> None:
    if fingerprints and not folder.fingerprints.exists():
        write_json(folder.fingerprints, {"format": FORMAT, "fingerprints": fingerprints})


def mismatch(now: Fingerprints, recorded: Fingerprints) -> str:
    """The first part that both have and that differs, or ""."""
    return next((p for p in now if p in recorded and not agree(now[p], recorded[p])), "")


def agree(first: str | list[float], second: str | list[float]) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return bool(np.allclose(first, second, 0, _TOLERANCE * first[0]))
