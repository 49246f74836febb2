"""How exactly torch multiplies float32 numbers, whatever the user's script has chosen.

torch has two sets of switches. The newer `fp32_precision` is a tree, in which a setting of "none"
takes its parent's value. The older `allow_tf32` and `set_float32_matmul_precision` write into that
tree, and their getters raise an error for any state that they cannot express.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The public attributes call these. That for ("mkldnn", "all") sets another node than it reads.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_CUDNN_OPERATIONS = ("conv", "rnn")


@contextmanager
def float32_precision(cudnn: str | None) -> Iterator[None]:
    """Full float32 for a block, and afterwards every switch reads as it did.

    cuDNN alone gets the precision `cudnn`: "ieee", "tf32", or None to leave it alone. The older
    switches are kept in step with the tree, since a user's model may read them, as it does through
    `torch.backends.cudnn.flags`.
    """
    with ExitStack() as stack:

        def switch(backend: str, operation: str, precision: str) -> None:
            stack.callback(_set, backend, operation, _get(backend, operation))
            _set(backend, operation, precision)

        has_parent = _get("cuda", "all") != "none"
        # A getter shows a node's own value only while those above it are "none".
        for parent in ("generic", "cuda", "mkldnn"):
            switch(parent, "all", "none")
        switch("cuda", "matmul", "ieee")
        for operation in ("matmul", "conv", "rnn"):
            switch("mkldnn", operation, "ieee")
        # The older getter works now.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if cudnn is not None:
            stack.enter_context(_cudnn_tf32(cudnn == "tf32", has_parent))
        yield


@contextmanager
def _cudnn_tf32(allowed: bool, has_parent: bool) -> Iterator[None]:
    """Set both of cuDNN's switches. `has_parent` is whether the user gave a node above a value.

    cuDNN's nodes start in a state that no setter brings back: TF32, unless a parent has a value. So
    they are written only if they must be, and come back as the one of these two that applied.
    """
    if _allows_tf32() == allowed:
        yield
        return
    own = {}
    for operation in _CUDNN_OPERATIONS:
        alone = _get("cuda", operation)
        _set("cuda", "all", "ieee")
        follows = _get("cuda", operation) != alone
        _set("cuda", "all", "none")
        own[operation] = "none" if follows and has_parent else alone
    for operation in _CUDNN_OPERATIONS:
        _set("cuda", operation, "tf32")
    older = bool(_allows_tf32())  # against that tree, the getter fails if and only if it is off
    torch._C._set_cudnn_allow_tf32(allowed)
    try:
        yield
    finally:
        torch._C._set_cudnn_allow_tf32(older)
        for operation, precision in own.items():
            _set("cuda", operation, precision)


def _allows_tf32() -> bool | None:
    """cuDNN's older switch, or None if it disagrees with the tree."""
    try:
        return torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return None
