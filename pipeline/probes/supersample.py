"""The probe of the family `supersample`."""

import torch
from torch import Tensor

from ..builders.samples import supersample_of
from ..engine.network import Tensors
from ..engine.stack import Stack
from .base import ArraySpec, FinalProbe


class PairPredictions(FinalProbe):
    """The predicted and true labels of both members of each pair, (seeds, pairs, 2).

    `membership` is the member that a seed trained on, and `supersample` numbers its supersample.
    """

    name = "pair_predictions"
    needs_supersample = True

    def array_specs(self) -> dict[str, ArraySpec]:
        pairs = self.setup.facts.n_train
        return {
            "predictions": ArraySpec((pairs, 2), torch.int32, -1),
            "labels": ArraySpec((pairs, 2), torch.int32, -1),
            "membership": ArraySpec((pairs,), torch.int8, -1),
            "supersample": ArraySpec((), torch.int64, -1),
        }

    def measure(self, stack: Stack) -> Tensors:
        samples = stack.samples
        train, held_out, member = samples.train, samples.held_out, samples.membership
        assert held_out is not None and member is not None
        swapped = member[..., None] == 1

        def by_member(trained: Tensor, other: Tensor) -> Tensor:
            both = torch.stack([trained, other], 2)
            return torch.where(swapped, both.flip(2), both)

        each = self.setup.config.train.supersample_seeds
        return {
            "predictions": by_member(*(stack.outputs(s).argmax(2) for s in (train, held_out))),
            "labels": by_member(train.labels, held_out.labels),
            "membership": member,
            "supersample": torch.tensor([supersample_of(seed, each) for seed in stack.seeds]),
        }
