"""A training step's pass as a CUDA graph.

A small net's kernels take less time than Python needs to launch them. A graph launches them all at
once, but always on the same memory, so each step's inputs are copied there first.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor, nn

from .attributes import has_hooks
from .hardware import step_values, total_memory
from .network import Gradients, Loss, Network, Tensors, Traits
from .per_example import Block, Dense

log = logging.getLogger("gapscope")
warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")

# Capturing costs about this many passes, so shapes that have come up less often do without.
_PLAIN_PASSES = 30
# Each keeps a pass's memory. A run's stacks come in two sizes at a time.
_MOST_GRAPHS = 2

Replay = Callable[[Tensors, Tensors, Tensor, Tensor], Gradients]


def can_be_graphed(network: Network) -> bool:
    """A graph skips Python, so the module and its loss must have no code of the user's."""
    package = __name__.removesuffix(".pipeline.engine.cuda_graphs")
    known = ("torch.nn.modules.", f"{package}.models.")
    plain = all(type(layer).__module__.startswith(known) for layer in network.module.modules())
    # A built-in loss is a function. A user's is wrapped in an object.
    plain &= isfunction(network.loss) and network.loss.__module__.startswith(f"{package}.pipeline.")
    return network.traits.stackable and plain and not has_hooks(network.module)


class GraphedNetwork(Network):
    def __init__(self, module: nn.Module, loss: Loss, traits: Traits) -> None:
        super().__init__(module, loss, traits)
        self._passes: Counter[Any] = Counter()
        self._replays: dict[Any, Replay] = {}

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        plain, key = partial(super().gradients, examples=examples), (x.shape, examples)
        self._passes[key] += 1
        if self._passes[key] == _PLAIN_PASSES + 1 and self._is_small(x):
            if len(self._replays) == _MOST_GRAPHS:
                oldest = next(iter(self._replays))
                del self._replays[oldest], self._passes[oldest]
            try:
                self._replays[key] = _graph(plain, weights, buffers, x, y)
            except RuntimeError as error:  # a layer that waits for the GPU, or too little memory
                log.info("Steps run without a CUDA graph: %s", error)
        return self._replays.get(key, plain)(weights, buffers, x, y)

    def _is_small(self, x: Tensor) -> bool:
        """A larger pass keeps the GPU busy anyway, and its graph would take the probes' memory."""
        return len(x) * step_values(self.traits, x.shape[1]) < total_memory(x.device) // 64


def _graph(plain: Replay, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> Replay:
    own_weights, own_buffers = (
        {name: value.clone() for name, value in tensors.items()} for tensors in (weights, buffers)
    )
    own_x, own_y = x.clone(), y.clone()
    result, launch = capture(partial(plain, own_weights, own_buffers, own_x, own_y), x.device)

    def replay(weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> Gradients:
        _copy(own_weights, weights)
        _copy(own_buffers, buffers)
        own_x.copy_(x)
        own_y.copy_(y)
        launch()
        _copy(buffers, own_buffers)
        blocks = None if result.examples is None else _without_grams(result.examples)
        return replace(result, losses=result.losses.clone(), examples=blocks)

    return replay


def capture(
    work: Callable[[], Gradients], device: torch.device
) -> tuple[Gradients, Callable[[], None]]:
    """`work`'s result, and a function that repeats its kernels and so overwrites that result."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        # A rehearsal sets the stream's libraries up, and meets any wait while it is still harmless.
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            stream.synchronize()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work()
    return result, graph.replay


def _copy(targets: Tensors, sources: Tensors) -> None:
    if targets:
        torch._foreach_copy_(list(targets.values()), [sources[name] for name in targets])


def _without_grams(blocks: dict[str, Block]) -> dict[str, Block]:
    """New blocks on the same memory, since a block remembers its Gram matrix."""
    made: dict[int, Dense] = {}

    def anew(block: Dense) -> Dense:
        return made.setdefault(id(block), Dense(block.values))

    return {
        name: anew(block)
        if isinstance(block, Dense)
        else replace(block, outputs=anew(block.outputs))
        for name, block in blocks.items()
    }
