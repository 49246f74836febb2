"""Some seeds of a run, on the device, that take their steps together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .hardware import pass_values
from .network import Network, Tensors
from .regularizers import Batch, Key
from .rng import seed_generators, torch_seed
from .sampling import Samples, Split
from .state import State, as_slice, in_layout
from .survey import mixes_examples

Item = TypeVar("Item")
Result = TypeVar("Result")
# Maps a function over items in other threads, each with a network of its own.
Helpers = Callable[[Callable[[Network, Any], Any], Sequence[Any]], list[Any]]


@dataclass
class Stack:
    """`rows` are the seeds' places in the run, and `step` counts the updates made so far."""

    rows: Tensor
    seeds: list[int]
    step: int
    weights: Tensors
    buffers: Tensors
    samples: Samples
    network: Network
    helpers: Helpers | None = None

    @classmethod
    def of(
        cls, state: State, rows: Tensor, seeds: Sequence[int], samples: Samples, network: Network
    ) -> "Stack":
        """A copy of some `rows` of a run's state, on the device of the run's `samples`."""
        device, place = samples.train.pool.device, as_slice(rows)
        weights = {
            name: in_layout(name, value[place].to(device), network.traits)
            for name, value in state.weights.items()
        }
        buffers = {name: value[rows].to(device) for name, value in state.buffers.items()}
        numbers, step = [seeds[row] for row in rows.tolist()], int(state.step[rows[0]])
        return cls(rows, numbers, step, weights, buffers, samples.of_seeds(place), network)

    @property
    def device(self) -> torch.device:
        return self.samples.train.pool.device

    def select(self, places: list[int]) -> "Stack":
        """A copy of some seeds, by their places in this stack."""
        index = torch.tensor(places)
        return replace(
            self,
            rows=self.rows[index],
            seeds=[self.seeds[place] for place in places],
            weights={name: value[index] for name, value in self.weights.items()},
            buffers={name: value[index] for name, value in self.buffers.items()},
            samples=self.samples.of_seeds(index),
        )

    def spread(self, work: Callable[["Stack", Item], Result], items: list[Item]) -> list[Result]:
        """`work` on each item, shared among the helpers if there are any."""
        if self.helpers is None or len(items) < 2:
            return [work(self, item) for item in items]
        return self.helpers(
            lambda network, item: work(replace(self, network=network, helpers=None), item), items
        )

    def in_groups(self, work: Callable[["Stack"], None], places: list[int], values: int) -> None:
        """`work` on stacks of the seeds at `places`, small enough to keep `values` values each."""
        size = max(1, pass_values(self.device) // values)
        groups = [places[start : start + size] for start in range(0, len(places), size)]
        self.spread(lambda stack, group: work(stack.select(group)), groups)

    def chunks(self, split: Split, values: int | None = None) -> Iterator[Split]:
        """`split` in parts small enough for a pass that keeps `values` values an example."""
        values = (values or self.network.traits.activations) * len(self.seeds)
        size = max(16, pass_values(self.device) // values)
        for start in range(0, len(split), size):
            yield split.part(slice(start, start + size))

    def training_batch(self, split: Split, purpose: str, span: range | None = None) -> Batch:
        """The examples as a training pass at this step takes them, with the draws of `purpose`.

        `span` selects some of `split`. Without mixup, an example's draws do not depend on it.
        """
        regularizers, span = self.samples.regularizers, span or range(len(split))
        start, stop = span.start, span.stop
        if regularizers.has_function:  # it gets whole batches, as in training
            size = regularizers.batch_size
            start, stop = start - start % size, stop + -stop % size
        if stop > len(split):
            split = split.part((torch.arange(start, stop) % len(split)).expand(len(self.seeds), -1))
        elif stop - start < len(split):
            split = split.part(slice(start, stop))
        key = Key(purpose, tuple(self.seeds), self.step, start, stop - start, self.device)
        batch = regularizers.apply(split.inputs(), split.labels, self.network.traits.masks, key)
        if len(split) == len(span):
            return batch
        return batch.map(lambda values: values[:, span.start - start : span.stop - start])

    @torch.no_grad()
    def outputs(self, split: Split) -> Tensor:
        """(seeds, examples, outputs) in evaluation mode."""
        self.seed_randomness("evaluation", self.step)
        # Nothing is kept for a backward pass, so a large net may take more examples at a time.
        values = self.network.traits.activations
        values = max(1 + values // 4, min(values, pass_values(self.device) // 64))

        def of_part(stack: Stack, part: Split) -> Tensor:
            return stack.network.outputs(self.weights, self.buffers, part.inputs(), False)

        return torch.cat(self.spread(of_part, list(self.chunks(split, values))), 1)

    def losses(self, split: Split) -> Tensor:
        """(seeds, examples) in evaluation mode."""
        return self.network.losses(self.outputs(split), split.labels)

    def module(self, place: int) -> nn.Module:
        """One seed as an ordinary module in evaluation mode. It shares nothing with the stack."""
        tensors = {name: value[place] for name, value in (self.weights | self.buffers).items()}
        return self.network.module_with(tensors)

    @torch.no_grad()
    def mixes_examples(self, batch: Split, training: bool = True) -> bool:
        """Whether the first seed's pass on its batch mixes the examples."""
        weights = {name: value[:1] for name, value in self.weights.items()}

        def outputs(x: Tensor) -> Tensor:
            self.seed_randomness("mixing", self.step)
            buffers = {name: value[:1].clone() for name, value in self.buffers.items()}
            return self.network.outputs(weights, buffers, x[None], training)[0]

        x = batch.of_seeds(slice(1)).inputs()[0]
        return mixes_examples(outputs, x, outputs(x))

    def seed_randomness(self, purpose: str, *place: int) -> None:
        """Fix the draws of the next pass, if the module makes any. Its stacks have one seed."""
        if self.network.traits.draws:
            seed_generators(torch_seed(f"{purpose} dropout", self.seeds[0], *place), self.device)
