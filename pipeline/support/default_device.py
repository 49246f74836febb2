"""Working under the default device, the default type and the modes that a user's code has set.

Nothing here imports torch: a script that has not imported it has set nothing.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Make new tensors in float32 on the CPU unless they say otherwise, as all of gapscope expects.

    A device context slows every call of torch, so there is none unless the user has set one.
    """
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            if (dtype := torch.get_default_dtype()) != torch.float32:
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """`plain_tensors`, outside the caller's autocast and inference mode, as in a new process."""
    with plain_tensors(), ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
        yield


@contextmanager
def kept_defaults() -> Iterator[None]:
    """Put back the default type and device, which a user's module may set as it is imported."""
    before = sys.modules.get("torch")
    dtype = before.get_default_dtype() if before else None
    device = str(before.get_default_device()) if before else "cpu"
    try:
        yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.set_default_dtype(dtype or torch.float32)
            if str(torch.get_default_device()) != device:
                torch.set_default_device(None if device == "cpu" else device)
