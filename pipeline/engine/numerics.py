"""The torch settings that the engine works under."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..own.randomness import kept_randomness


@contextmanager
def numerics(device: torch.device, module: nn.Module, exact: bool) -> Iterator[None]:
    """Choose kernels that vmap and second derivatives support, and restore the caller's state.

    `exact` turns TF32 convolutions off, since they move a log-det by up to 0.6%.
    """
    recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
    with ExitStack() as stack:
        stack.enter_context(kept_randomness(device))
        # vmap loops over an operation that it has no rule for. The rest of the pass is still
        # mapped, and the warning's advice is for torch's developers.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")
        if "torch._dynamo" in sys.modules:  # as it is once anything has used torch.compile
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        if device.type == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            stack.enter_context(
                torch.backends.cudnn.flags(
                    enabled=not recurrent, deterministic=True, allow_tf32=not exact
                )
            )
        yield
