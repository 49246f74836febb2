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


@contextmanager
def float32_precision(cudnn: str | None) -> Iterator[None]:
    """Full float32 for a block, and afterwards every switch exactly as it was.

    cuDNN alone gets the precision `cudnn`: "ieee", "tf32", or None to leave it alone.
    """
    with ExitStack() as stack:

        def switch(backend: str, operation: str, precision: str) -> None:
            stack.callback(_set, backend, operation, _get(backend, operation))
            _set(backend, operation, precision)

        # A getter shows a node's own value only while those above it are "none".
        for parent in ("generic", "cuda", "mkldnn"):
            switch(parent, "all", "none")
        switch("cuda", "matmul", "ieee")
        for operation in ("matmul", "conv", "rnn"):
            switch("mkldnn", operation, "ieee")
        # The older getter works now. Its switch must agree with the tree, or it would stop working.
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if cudnn is not None:
            # These two start in a state that no setter brings back, and in it follow their parent.
            _set("cuda", "all", cudnn)
            for operation in ("conv", "rnn"):
                if _get("cuda", operation) != cudnn:
                    switch("cuda", operation, cudnn)
        yield
