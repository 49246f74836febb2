"""Telling a lack of memory from a fault of the model.

Much code tries something and concludes from an error that the model does not allow it. Running out
of memory shows nothing of the kind, so such code passes that error on.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Only torch's GPU allocator has a class for the error. These are the words of the CUDA runtime, of
# cuBLAS, cuSOLVER and cuDNN, and of torch's CPU allocator.
_WORDS = re.compile(r"out of memory|STATUS_\w*ALLOC\w*_FAILED|can't allocate memory")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or one that it was raised from, says that memory ran out."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if isinstance(error, RuntimeError) and _WORDS.search(str(error)):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: BaseException) -> None:
    if is_out_of_memory(error):
        raise error


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for a lack of memory."""
    try:
        yield
    except kinds as error:
        raise_if_out_of_memory(error)
