"""Working under a user's `torch.set_default_device`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Make new tensors on the CPU unless they name a device, as all of gapscope expects.

    A device context slows every call of torch, so there is none unless the user has set one.
    """
    torch = sys.modules.get("torch")  # a script that has not imported it has set nothing
    elsewhere = torch is not None and torch.get_default_device().type != "cpu"
    with torch.device("cpu") if torch and elsewhere else nullcontext():
        yield
