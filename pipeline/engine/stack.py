"""Some seeds of a run, on the device, that take their steps together."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .memory import pass_values
from .network import Network, Tensors
from .samples import Samples, Split
from .streams import torch_seed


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

    def chunks(self, split: Split, values: int | None = None) -> Iterator[Split]:
        """`split` in parts small enough for a pass that keeps `values` values an example."""
        values = (values or self.network.traits.activations) * len(self.seeds)
        size = max(16, pass_values(self.device) // values)
        for start in range(0, len(split), size):
            yield split.part(slice(start, start + size))

    @torch.no_grad()
    def outputs(self, split: Split, weights: Tensors | None = None) -> Tensor:
        """(seeds, examples, outputs) in evaluation mode, at the stack's own or other weights."""
        self.seed_randomness("evaluation", self.step)
        # Nothing is kept for a backward pass, so a large net may take more examples at a time.
        values = self.network.traits.activations
        values = max(1 + values // 4, min(values, pass_values(self.device) // 64))
        parts = [
            self.network.outputs(weights or self.weights, self.buffers, part.inputs(), False)
            for part in self.chunks(split, values)
        ]
        return torch.cat(parts, 1)

    def losses(self, split: Split) -> Tensor:
        """(seeds, examples) in evaluation mode."""
        return self.network.losses(self.outputs(split), split.labels)

    def module(self, place: int) -> nn.Module:
        """One seed as an ordinary module in evaluation mode. It shares nothing with the stack."""
        tensors = {name: value[place] for name, value in (self.weights | self.buffers).items()}
        return with_tensors(self.network.module, tensors)

    def seed_randomness(self, purpose: str, *place: int) -> None:
        """Fix the draws of the next pass, for a module that makes any. It is never stacked."""
        if self.network.traits.stochastic:
            generator = torch.default_generator
            if self.device.type == "cuda":
                generator = torch.cuda.default_generators[self.device.index]
            generator.manual_seed(torch_seed(f"{purpose} dropout", self.seeds[0], *place))


def with_tensors(template: nn.Module, tensors: Tensors) -> nn.Module:
    """A copy of `template` that holds `tensors`, in evaluation mode."""
    module = copy.deepcopy(template)
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    with torch.no_grad():
        for name, value in tensors.items():
            own[name].copy_(value)
    return module.eval()
