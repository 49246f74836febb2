"""Sparing Python's garbage collector the objects of libraries, which last as long as the process.

torch, pandas and matplotlib make half a million of them. Searching those for cycles, while they
load and again at exit, would take a tenth of a default run.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_owns_process = False


def own_process() -> None:
    """Say that this process is a gapscope command. A caller's collector is otherwise left alone."""
    global _owns_process
    _owns_process = True
    atexit.register(gc.freeze)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """A block of imports. No collection runs in it, and no later one looks at what it made."""
    if not _owns_process:
        yield
        return
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
