"""The fastest peer: a ReLU perceptron trained in JAX, by `jit` over `scan` over `vmap`.

It only trains. It evaluates nothing, measures nothing and writes nothing, and neither its start-up
nor its compilation is timed. It imports nothing of gapscope or torch, so that it can run in a
process where no other library's threads compete with it.
"""

import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

# Each layer's (..., inputs, outputs) weight and (..., outputs) bias.
Layers = list[tuple[Array, Array]]

_STACKS = (2, 5, 10, 25, 50, 100)
_GENERATORS = ("threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg")
# The steps of one call: few enough that a call's batches are small, and enough to hide its cost.
_STEPS_A_CALL = 100


@dataclass(frozen=True)
class Problem:
    """All seeds' training. `rows` index the `pool` of inputs, and `labels` go with them."""

    layers: list[tuple[np.ndarray, np.ndarray]]  # with the seeds as their first axis
    pool: np.ndarray  # (examples, features)
    rows: np.ndarray  # (seeds, n)
    labels: np.ndarray  # (seeds, n)
    steps: int
    batch_size: int
    lr: float
    noise_var: float  # 0 for SGD


@dataclass(frozen=True)
class Way:
    """Seeds in a stack, Python threads that each feed stacks to JAX, and JAX's generator."""

    stack: int
    threads: int
    generator: str

    def __str__(self) -> str:
        return f"stacks of {self.stack}, {self.threads} at a time, {self.generator}"


def _loss(layers: Layers, x: Array, y: Array) -> Array:
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, logits.shape[1])).sum(1).mean()


@partial(jax.jit, static_argnames=("lr", "noise_var"), donate_argnames="layers")
def take_steps(
    layers: Layers, pool: Array, rows: Array, labels: Array, key: Array, lr: float, noise_var: float
) -> Layers:
    """A stack's steps on the (steps, seeds, batch) `rows` of `pool`, with their `labels`."""

    def step(layers: Layers, batch: tuple[Array, Array, Array]) -> tuple[Layers, None]:
        rows, y, key = batch
        x = pool.at[rows].get(mode="promise_in_bounds")
        gradients = jax.vmap(jax.grad(_loss))(layers, x, y)
        layers = jax.tree.map(lambda value, gradient: value - lr * gradient, layers, gradients)
        if noise_var:
            values, tree = jax.tree.flatten(layers)
            pairs = zip(values, jax.random.split(key, len(values)), strict=True)
            noised = [v + math.sqrt(noise_var) * jax.random.normal(k, v.shape) for v, k in pairs]
            layers = jax.tree.unflatten(tree, noised)
        return layers, None

    return lax.scan(step, layers, (rows, labels, jax.random.split(key, len(rows))))[0]


def _trainer(problem: Problem, way: Way, seeds: int, steps: int) -> Callable[[], float]:
    """A function that takes `steps` steps of the first `seeds` seeds, and returns its seconds.

    The batches are drawn and put on the device beforehand.
    """
    pool, generator = jnp.asarray(problem.pool), np.random.default_rng(0)
    length = min(steps, _STEPS_A_CALL)
    shape = (-(-steps // length), length, way.stack, problem.batch_size)

    def prepare(first: int) -> tuple[Layers, list[tuple[Array, ...]]]:
        own = slice(first, first + way.stack)
        places = np.arange(way.stack)[:, None], generator.integers(len(problem.rows.T), size=shape)
        rows, labels = (
            each[own].astype(np.int32)[places] for each in (problem.rows, problem.labels)
        )
        keys = jax.random.split(jax.random.key(first, impl=way.generator), len(rows))
        calls = [tuple(map(jnp.asarray, call)) for call in zip(rows, labels, keys, strict=True)]
        return jax.tree.map(lambda value: jnp.array(value[own]), problem.layers), calls

    def train(stack: tuple[Layers, list[tuple[Array, ...]]]) -> Layers:
        layers, calls = stack
        for call in calls:
            layers = take_steps(layers, pool, *call, problem.lr, problem.noise_var)
        return jax.block_until_ready(layers)

    def run() -> float:
        stacks = jax.block_until_ready([prepare(first) for first in range(0, seeds, way.stack)])
        with ThreadPoolExecutor(way.threads) as threads:
            started = time.perf_counter()
            list(threads.map(train, stacks))
            return (time.perf_counter() - started) * steps / (shape[0] * length)

    return run


def seconds(problem: Problem, way: Way, sample: int | None = None) -> float:
    """The whole training's time, or that scaled up from about `sample` steps of single seeds."""
    total, at_once = len(problem.rows), way.stack * way.threads
    seeds, steps = total, problem.steps
    if sample is not None:
        seeds, steps = (
            at_once,
            min(steps, max(1, sample // at_once // _STEPS_A_CALL) * _STEPS_A_CALL),
        )
    _trainer(problem, way, way.stack, min(steps, _STEPS_A_CALL))()  # compiles
    return _trainer(problem, way, seeds, steps)() * total * problem.steps / (seeds * steps)


def search(problem: Problem, cores: int, sample: int) -> dict[Way, float]:
    """The sampled seconds of each way that was tried, the fastest first.

    It finds the best generator at one size of stack, and then the best stacks for that generator.
    """
    seeds, found = len(problem.rows), dict[Way, float]()
    sizes = [size for size in _STACKS if seeds % size == 0] or [seeds]

    def best_of(ways: list[Way]) -> Way:
        for way in ways:
            if way not in found and way.stack * way.threads <= seeds:
                found[way] = seconds(problem, way, sample)
        return min(found, key=found.__getitem__)

    generators = _GENERATORS if problem.noise_var else _GENERATORS[:1]
    size = sizes[(len(sizes) - 1) // 2]
    best = best_of([Way(size, min(cores, seeds // size), generator) for generator in generators])
    best_of([Way(*each, best.generator) for each in itertools.product(sizes, {1, cores})])
    return dict(sorted(found.items(), key=lambda item: item[1]))
