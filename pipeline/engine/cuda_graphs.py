"""A training step's pass as a CUDA graph.

A small net's kernels take less time than Python needs to launch them. A graph launches them all at
once, but always on the same memory, so each step's inputs are copied there first.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor

from ... import models
from ..support.errors import UserError
from .attributes import has_hooks
from .hardware import CUDA_GRAPH_BUDGET, step_values
from .network import Gradients, Network, Tensors, cloned
from .out_of_memory import is_out_of_memory
from .per_example import Block, Dense

log = logging.getLogger("gapscope")

# Capturing costs about this many passes, so shapes that have come up less often do without.
_PLAIN_PASSES = 30
# Each graph keeps a pass's memory, and a run's stacks come in at most two sizes at a time.
_MOST_GRAPHS = 2
_SWITCH = "GAPSCOPE_CUDA_GRAPHS"

Replay = Callable[[Tensors, Tensors, Tensor, Tensor], Gradients]


def graph_obstacle(network: Network) -> str:
    """Why its steps cannot be graphs, or "". A graph skips Python, and with it the user's code."""
    module, known = network.module, ("torch.nn.modules.", f"{models.__name__}.")
    own = [type(each) for each in module.modules() if not type(each).__module__.startswith(known)]
    if os.environ.get(_SWITCH) == "0":
        return f"{_SWITCH} is 0"
    if own:
        return f"it would skip the code of {own[0].__name__}"
    if has_hooks(module):
        return "it would skip the model's hooks"
    if not isfunction(network.loss):  # as the built-in ones are; a user's is wrapped in an object
        return "it would skip the code of the loss"
    if network.traits.stochastic:
        return "the model draws random numbers"
    return "" if network.traits.mappable else "the model may branch on its data"


def can_be_graphed(network: Network) -> bool:
    return not graph_obstacle(network)


class _WarmUpFailed(RuntimeError):
    """The pass cannot be captured, and no capture was begun."""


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
        if self._passes[key] == _PLAIN_PASSES + 1:
            if why := self._add_graph(key, plain, weights, buffers, x, y):
                log.info("Stacks of %d step without a CUDA graph: %s", len(x), why)
            else:
                log.info("Stacks of %d step from a CUDA graph", len(x))
        return self._replays.get(key, plain)(weights, buffers, x, y)

    def _add_graph(
        self, key: Any, plain: Replay, weights: Tensors, buffers: Tensors, x: Tensor, y: Tensor
    ) -> str:
        """Returns why it made none, or ""."""
        if len(x) * step_values(self.traits, x.shape[1]) >= CUDA_GRAPH_BUDGET.values(x.device):
            return "so large a pass keeps the GPU busy, and its graph would take the probes' memory"
        if len(self._replays) == _MOST_GRAPHS:
            oldest = next(iter(self._replays))
            del self._replays[oldest], self._passes[oldest]
        try:
            self._replays[key] = _graph(plain, weights, buffers, x, y)
        except RuntimeError as error:
            if isinstance(error, _WarmUpFailed) or is_out_of_memory(error):
                return str(error)
            # A capture that broke off can spoil later work in the process, such as random draws.
            raise UserError(
                f"Capturing a CUDA graph failed. Set the environment variable {_SWITCH}=0 to run "
                f"without graphs, and repeat the command. The error was: {error}"
            ) from error
        return ""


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
        except RuntimeError as error:
            raise _WarmUpFailed(str(error.__cause__ or error)) from error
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
