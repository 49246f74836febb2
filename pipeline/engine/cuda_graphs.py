"""A training step's pass as a CUDA graph.

A small net's kernels take less time than Python needs to launch them. A graph launches them all at
once, but always on the same memory, so each step's inputs are copied there first.
"""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor

from ... import models
from .attributes import has_hooks
from .hardware import CUDA_GRAPH_BUDGET, step_values
from .network import Gradients, Network, Tensors, cloned
from .per_example import Block, Dense

log = logging.getLogger("gapscope")

# Capturing costs about this many passes, so shapes that have come up less often do without.
_PLAIN_PASSES = 30
# Each graph keeps a pass's memory, and a run's stacks come in at most two sizes at a time.
_MOST_GRAPHS = 2

Replay = Callable[[Tensors, Tensors, Tensor, Tensor], Gradients]


def can_be_graphed(network: Network) -> bool:
    """A graph skips Python, so the module and its loss must have no code of the user's."""
    module, known = network.module, ("torch.nn.modules.", f"{models.__name__}.")
    return (
        network.traits.stackable
        and all(type(layer).__module__.startswith(known) for layer in module.modules())
        and not has_hooks(module)
        and isfunction(network.loss)  # as the built-in ones are; a user's is wrapped in an object
    )


class GraphedNetwork(Network):
    """Any backend, with its training steps replayed from graphs once their shapes recur."""

    def __init__(self, inner: Network) -> None:
        super().__init__(inner.module, inner.loss, inner.traits)
        self._inner = inner
        self._passes: Counter[Any] = Counter()
        self._replays: dict[Any, Replay] = {}

    def copy(self) -> Network:
        return self._inner.copy()

    def outputs(self, weights: Tensors, buffers: Tensors, x: Tensor, training: bool) -> Tensor:
        return self._inner.outputs(weights, buffers, x, training)

    def _blocks(self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> dict[str, Block]:
        return self._inner._blocks(weights, buffers, x, y)

    def _set_mode(self, training: bool) -> None:
        self._inner._set_mode(training)

    def gradients(
        self, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor, examples: bool
    ) -> Gradients:
        plain = partial(self._inner.gradients, examples=examples)
        key = x.shape, y.shape, examples  # a user's augmentation may soften only some labels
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
        return len(x) * step_values(self.traits, x.shape[1]) < CUDA_GRAPH_BUDGET.values(x.device)


def _graph(plain: Replay, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> Replay:
    static_weights, static_buffers = cloned(weights), cloned(buffers)
    static_x, static_y = x.clone(), y.clone()
    work = partial(plain, static_weights, static_buffers, static_x, static_y)
    result, launch = capture(work, x.device)

    def replay(weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor) -> Gradients:
        _copy(static_weights, weights)
        _copy(static_buffers, buffers)
        static_x.copy_(x)
        static_y.copy_(y)
        launch()
        _copy(buffers, static_buffers)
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
        # A warm-up pass sets up the stream's libraries. It also raises an error if the pass waits
        # for the GPU, which during the capture would leave the stream unusable.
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

    def anew(block: Any) -> Any:
        if isinstance(block, Dense):
            return made.setdefault(id(block), Dense(block.values))
        return replace(block, outputs=anew(block.outputs))

    return {name: anew(block) for name, block in blocks.items()}
