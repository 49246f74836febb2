"""The probes of the family `gap`: losses and errors along training, and weights on request."""

import numpy as np
import torch
from torch import Tensor

from ...analysis.arrays import Array
from ...analysis.families.gap import GapSettings, SnapshotSettings, splits_tested
from ..builders.setup import Setup
from ..engine.network import Tensors
from ..engine.stack import Stack
from .base import ArraySpec, ScheduledProbe, spaced_steps

_SETS = ("train", "test")
# The buckets of a sketch, the keys kept of a set, and the input values that a key is made from.
_BUCKETS = _KEYS = _FEATURES = 256
_KEYED_AT_ONCE = 4096


class Gap(ScheduledProbe):
    """Losses and errors on the training and test sets, at a few steps of training.

    SPLIT is `train`, `test` or `clean_test`, and KIND is `loss` or `error`. Each seed has:

        SPLIT_KIND                    (points,) the mean over examples
        SPLIT_loss_deviation          (points,) their standard deviation
        SPLIT_loss_lowest, _highest   (points,) their range, for `train` and `test`
        SPLIT_KIND_sketch             (points, buckets) a unit count sketch of centred test values
        SPLIT_examples                (keys,) the set's smallest keys, a random sample of it
        train_labels                  a hash of the training labels in their order

    The last three tell `analysis/sampling_error.py` how much of their sampling error seeds share.
    An example's key is made from its input, so that seeds which were recorded one by one, on data
    of their own, can still be compared.
    """

    name = "gap"
    version = 2

    def __init__(self, setup: Setup) -> None:
        facts, points = setup.facts, setup.config.probes.of(GapSettings).points
        super().__init__(setup, spaced_steps(facts.steps, points, 3 if facts.stop_loss else 2))
        self.splits = ["train", *splits_tested(facts).values()]
        self.kinds = ["loss"] + (["error"] if facts.task == "classification" else [])

    def array_specs(self) -> dict[str, ArraySpec]:
        facts, points = self.setup.facts, len(self.steps)
        means = [f"{split}_{kind}" for split in self.splits for kind in self.kinds]
        names = [*means, *(f"{split}_loss_deviation" for split in self.splits)]
        names += [f"{split}_loss_{end}" for split in _SETS for end in ("lowest", "highest")]
        specs = dict.fromkeys(names, ArraySpec((points,)))
        for name in means[len(self.kinds) :]:
            specs[f"{name}_sketch"] = ArraySpec((points, _BUCKETS), torch.float16)
        for split, size in zip(_SETS, (facts.n_train, facts.n_test), strict=True):
            specs[f"{split}_examples"] = ArraySpec((min(size, _KEYS),), torch.int64, 0)
        return specs | {"train_labels": ArraySpec((), torch.int64, 0)}

    def start(self) -> None:
        super().start()
        train, test = self.setup.samples.train, self.setup.samples.test
        of_pool, of_test = example_keys(train.pool, test.pool)
        self._test_keys = of_test[test.rows[0].cpu()]
        for name, keys in zip(_SETS, (of_pool[train.rows.cpu()], self._test_keys), strict=True):
            kept = self.arrays[f"{name}_examples"]
            kept[:] = keys.topk(kept.shape[1], largest=False).values
        self.arrays["train_labels"][:] = torch.from_numpy(_hashes(train.labels).view(np.int64))

    def measure(self, stack: Stack) -> Tensors:
        values = {}
        for name in self.splits:
            split = getattr(stack.samples, name)
            if name != "clean_test":  # it has the test set's inputs
                outputs = stack.outputs(split)
            losses = stack.network.losses(outputs, split.labels).double() * split.loss_scale
            values[f"{name}_loss_deviation"] = losses.std(1, correction=0)
            if name in _SETS:
                ends = losses.aminmax(dim=1)
                values[f"{name}_loss_lowest"], values[f"{name}_loss_highest"] = ends
            for kind in self.kinds:
                each = losses if kind == "loss" else (outputs.argmax(2) != split.labels).double()
                values[f"{name}_{kind}"] = each.mean(1)
                if name != "train":
                    values[f"{name}_{kind}_sketch"] = _sketch(each.cpu(), self._test_keys)
        return values


def _sketch(values: Tensor, keys: Tensor) -> Tensor:
    """(seeds, buckets) from (seeds, examples). Two seeds' product estimates their correlation."""
    signs = 1 - 2 * (keys // _BUCKETS % 2)
    signed = (values - values.mean(1, keepdim=True)).mul_(signs)
    sums = values.new_zeros(len(values), _BUCKETS).index_add_(1, keys % _BUCKETS, signed)
    return torch.nn.functional.normalize(sums, eps=1e-300)


def example_keys(*sets: Tensor) -> tuple[Tensor, ...]:
    """A pseudo-random int64 for each example of each set, which depends on its input.

    Equal inputs are still different examples, so they are numbered in the order that they come.
    """
    hashes = np.concatenate([_hashes(part) for x in sets for part in x.split(_KEYED_AT_ONCE)])
    order = hashes.argsort(kind="stable")
    ordered = hashes[order]
    hashes[order] += (np.arange(len(order)) - ordered.searchsorted(ordered)).astype(np.uint64)
    return torch.from_numpy(_mixed(hashes).view(np.int64)).split([len(x) for x in sets])


def _hashes(x: Tensor) -> Array:
    """(rows,) uint64, each from a few hundred of a row's values."""
    flat = x.reshape(len(x), -1)
    stride = (flat.shape[1] // _FEATURES) | 1  # an even one would follow an image's columns
    bits = flat[:, ::stride].float().cpu().contiguous().numpy().view(np.uint32)
    return _mixed(bits.astype(np.uint64) @ _mixed(np.arange(1, bits.shape[1] + 1, dtype=np.uint64)))


def _mixed(bits: Array) -> Array:
    """The finalizer of Steele et al.'s SplitMix64, a bijection that scatters close numbers."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


class Snapshots(ScheduledProbe):
    """The trainable weights along training, for users' own analyses: (seeds, points, ...)."""

    name = "snapshots"

    def __init__(self, setup: Setup) -> None:
        points = setup.config.probes.of(SnapshotSettings).points
        assert points is not None
        super().__init__(setup, spaced_steps(setup.facts.steps, points, None))

    def array_specs(self) -> dict[str, ArraySpec]:
        return {
            f"weights.{name}": ArraySpec((len(self.steps), *shape), torch.float32)
            for name, shape in self.setup.traits.shapes.items()
        }

    def measure(self, stack: Stack) -> Tensors:
        return {f"weights.{name}": value for name, value in stack.weights.items()}
