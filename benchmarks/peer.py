"""Timing the JAX baseline of `jax_training.py` on a run's own weights and data."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.engine.backends import perceptron_layers

if TYPE_CHECKING:
    from .jax_training import Problem

# The steps of single seeds on which a way is tried, and on which a slower way is then timed.
_TRIAL, _SAMPLE = 5_000, 30_000


def problem_of(setup: Setup) -> "Problem":
    """The training of a perceptron by plain SGD or SGLD."""
    from .jax_training import Problem

    weights, train, facts = setup.initial_state().weights, setup.samples.train, setup.facts
    layers = [
        (weights[f"{name}.weight"].mT.contiguous().numpy(), weights[f"{name}.bias"].numpy())
        for name in perceptron_layers(setup.network.module)
    ]
    data = train.pool.flatten(1).numpy(), train.rows.numpy(), train.labels.numpy()
    optimizer = setup.config.optimizer
    noise_var = optimizer.noise_var if optimizer.name == "sgld" else 0.0
    return Problem(layers, *data, facts.steps, facts.batch_size, optimizer.lr, noise_var)


class Jax:
    """Finds JAX's fastest way to train a run, and its fastest way from one Python thread."""

    def __init__(self, setup: Setup) -> None:
        from .jax_training import search

        self._problem = problem_of(setup)
        tried = _apart(search, self._problem, torch.get_num_threads(), _TRIAL)
        for way, seconds in tried.items():
            print(f"    trial of JAX with {way}: {seconds:.1f} s", flush=True)
        self._best = next(iter(tried))
        self._serial = next(way for way in tried if way.threads == 1)

    def seconds(self) -> dict[str, float]:
        """The fastest way runs at full length. The other is scaled up from a few seconds."""
        from .jax_training import seconds

        best, serial = self._best, self._serial
        found = {f"JAX, only training ({best})": _apart(seconds, self._problem, best)}
        if serial != best:
            name = f"JAX, only training, scaled up ({serial})"
            found[name] = _apart(seconds, self._problem, serial, _SAMPLE)
        return found


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    """Call it in a new process, whose threads are gone before anything else is timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
