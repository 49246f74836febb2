"""What a step does to its examples before the pass: augmentation, mixup, smoothing and dropout.

Every draw is a function of a purpose, a seed, a step and the example's place in its batch, and
never of the data. So seeds stack, a run resumes exactly, and a twin's examples get the run's draws.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..support.errors import UserError
from ..support.importing import explain
from .network import Mask, Tensors
from .rng import GENERATOR_LOCK, beta_draws, keyed_bits, seed_generators

# A crop shifts an image by up to this share of its side: the usual 4 pixels of 32.
_CROP_DIVISOR = 8
_CPU = torch.device("cpu")
# The purposes in the random streams of the whole sets' gradients.
WHOLE_SET, TEST_SET = "whole set", "test set"


@dataclass(frozen=True)
class Batch:
    """Examples as a training pass takes them. Every tensor is (seeds, batch, ...).

    Under classification a float `y` holds soft labels, (seeds, batch, classes). `masks` are those
    of the built-in dropout layers, by the names of their buffers. `draws` made `x` and `y`.
    """

    x: Tensor
    y: Tensor
    masks: Tensors = field(default_factory=dict)
    draws: Tensors = field(default_factory=dict)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """With `function` applied to each tensor."""
        groups = self.masks, self.draws
        masks, draws = ({name: function(v) for name, v in each.items()} for each in groups)
        return Batch(function(self.x), function(self.y), masks, draws)


@dataclass(frozen=True)
class Key:
    """Whose draws: those of `count` examples of each seed's step, from the example `first` on."""

    purpose: str
    seeds: tuple[int, ...]
    step: int
    first: int
    count: int
    device: torch.device

    def bits(self, name: str, words: int = 1) -> Tensor:
        """(seeds, count, words) of 64 random bits each, from the stream of the regularizer."""
        span = range(self.first * words, (self.first + self.count) * words)
        bits = keyed_bits(f"{self.purpose} {name}", self.seeds, self.step, span, self.device)
        return bits.view(len(self.seeds), self.count, words)


@dataclass(frozen=True)
class UserAugmentation:
    """A user's function from one seed's batch (x, y) to another. `classes` is 0 for regression.

    `unpacked` turns the engine's inputs into the user's, which may be a dict, and `packed` back.
    """

    name: str
    function: Callable[[Any, Tensor], Any]
    classes: int
    unpacked: Callable[[Tensor], Any]
    packed: Callable[[Any], Any]

    def __call__(self, x: Tensor, y: Tensor, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The results for (calls, batch, ...) tensors. Each call has its seed of the generators."""
        # The function gets copies, and its results are copied before its next call can reuse them.
        inputs, labels = torch.empty_like(x, memory_format=torch.contiguous_format), []
        with GENERATOR_LOCK:
            for own_x, own_y, seed, out in zip(x.clone(), y.clone(), seeds, inputs, strict=True):
                seed_generators(seed, y.device)
                new_x, new_y = self._call(own_x, own_y)
                out.copy_(self._checked(new_x, out.shape, x.is_floating_point(), "inputs"))
                labels.append(self._labels(new_y, y))
        if any(each.is_floating_point() for each in labels):
            labels = [_soft(each, self.classes) for each in labels]
        return inputs, torch.stack(labels)

    def _call(self, x: Tensor, y: Tensor) -> tuple[Any, Any]:
        try:
            result = self.function(self.unpacked(x), y)
        except Exception as error:
            raise UserError(
                f"train.augment={self.name} raised {explain(error)} It must take a batch's inputs "
                "and targets (x, y), and return them both."
            ) from error
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
            raise UserError(
                f"train.augment={self.name} returns {found}. Return the pair (x, y), with soft "
                "labels of shape (batch, classes) if it mixes labels."
            )
        try:
            return self.packed(result[0]), result[1]
        except (ValueError, AttributeError) as error:
            raise UserError(
                f"train.augment={self.name} returns other inputs than it takes: {error}. Return a "
                "dict of tensors with the same keys, shapes and types."
            ) from error

    def _labels(self, found: Any, y: Tensor) -> Tensor:
        """One call's targets, as a new tensor. `y` holds the given ones of all calls."""
        if not (self.classes and isinstance(found, Tensor) and found.is_floating_point()):
            return self._checked(found, y.shape[1:], not self.classes, "targets").to(y, copy=True)
        if self.classes == 2 and found.shape in (y.shape[1:], (y.shape[1], 1)):
            found = torch.stack([1 - found.flatten(), found.flatten()], 1)  # as for one logit
        found = self._checked(found, (y.shape[1], self.classes), True, "targets")
        return found.to(y.device, torch.float32, copy=True)

    def _checked(self, found: Any, shape: tuple[int, ...], floats: bool, what: str) -> Tensor:
        if not isinstance(found, Tensor):
            shown = f"{what} of the type {type(found).__name__}"
        elif found.shape != shape or found.is_floating_point() != floats:
            shown = f"{found.dtype} {what} of shape {tuple(found.shape)}"
        else:
            return found.detach() if found.requires_grad else found
        raise UserError(
            f"train.augment={self.name} returns {shown}. They must be a tensor of "
            f"{'floats' if floats else 'integers'} with the shape {tuple(shape)}."
        )


@dataclass(frozen=True)
class Regularizers:
    """A run's changes to its batches: each of `augment` in turn, then mixup, then smoothing.

    `fill` is what a crop pads with, (channels, 1, 1) on the device. `classes` is 0 for regression.
    """

    augment: tuple[str | UserAugmentation, ...] = ()
    mixup: float = 0.0
    label_smoothing: float = 0.0
    classes: int = 0
    batch_size: int = 1
    fill: Tensor | None = None

    @property
    def has_function(self) -> bool:
        return any(isinstance(each, UserAugmentation) for each in self.augment)

    def apply(self, x: Tensor, y: Tensor, masks: dict[str, Mask], key: Key) -> Batch:
        """(seeds, count, ...) examples, regularized. A user's function needs whole batches."""
        draws = {}
        for each in self.augment:
            if isinstance(each, UserAugmentation):
                x, y, draws["function_seeds"] = self._by_function(each, x, y, key)
            elif each == "crop":
                assert self.fill is not None
                draws["shifts"] = draw_shifts(key, x.shape[-2:])
                x = shifted(x, draws["shifts"], self.fill)
            else:
                draws["flips"] = key.bits("flip")[..., 0] < 0
                # With weights of 0 and 1 it is exact, and on a CPU much faster than `where`.
                x = x.lerp(x.flip(-1), draws["flips"].to(x.dtype)[..., None, None, None])
        if self.mixup:
            purpose = f"{key.purpose} mixup"
            share = beta_draws(purpose, key.seeds, key.step, self.mixup, key.device)
            draws["partners"] = key.bits("partners")[..., 0].argsort(1)
            draws["shares"] = share[:, None].expand(-1, key.count)
            x, y = (_mixed(each, draws["partners"], share) for each in (x, _soft(y, self.classes)))
        if smoothing := self.label_smoothing:
            y = (_soft(y, self.classes) * (1 - smoothing)).add_(smoothing / self.classes)
        drawn = {name: draw_mask(key, name, mask) for name, mask in masks.items()}
        return Batch(x, y, drawn, draws)

    def _by_function(
        self, function: UserAugmentation, x: Tensor, y: Tensor, key: Key
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new x and y, and on the CPU the seed that each example's call had."""
        size, examples = self.batch_size, y.shape[:2]
        calls = replace(key, first=key.first // size, count=key.count // size, device=_CPU)
        seeds = calls.bits("augment")[..., 0]
        if key.purpose in (WHOLE_SET, TEST_SET):
            # A call may draw once for its whole batch. The information bounds then hold given that
            # draw, so both sets must be seen under the same one.
            once = replace(calls, purpose=WHOLE_SET, first=0, count=1)
            seeds = once.bits("augment")[..., 0].expand_as(seeds)
        seeds = seeds.bitwise_and(2**63 - 1)
        x, y = (each.reshape(-1, size, *each.shape[2:]) for each in (x, y))
        found = function(x, y, seeds.flatten().tolist())
        x, y = (each.view(*examples, *each.shape[2:]) for each in found)
        return x, y, seeds.repeat_interleave(size, 1)


def _soft(y: Tensor, classes: int) -> Tensor:
    """Labels as (..., classes) shares. Soft labels and regression targets stay as they are."""
    return y if y.is_floating_point() else functional.one_hot(y, classes).float()


def _largest_shift(side: int) -> int:
    return max(side // _CROP_DIVISOR, min(side - 1, 1))


def draw_shifts(key: Key, sides: Sequence[int]) -> Tensor:
    """(seeds, count, 2): how far down and to the right of the image each crop starts."""
    # The remainder of 64 bits is uniform to within 2⁻⁵⁰.
    pairs = zip(key.bits("crop", 2).unbind(2), map(_largest_shift, sides), strict=True)
    return torch.stack([bits.remainder(2 * most + 1).sub_(most) for bits, most in pairs], 2)


def shifted(images: Tensor, shifts: Tensor, fill: Tensor) -> Tensor:
    """Crops of (seeds, count, channels, rows, columns) images that are padded with `fill`."""
    rows, columns = images.shape[-2:]
    top, left = _largest_shift(rows), _largest_shift(columns)
    height, width = rows + 2 * top, columns + 2 * left
    padded = fill.expand(*images.shape[:3], height, width).clone(
        memory_format=torch.contiguous_format
    )
    padded[..., top : top + rows, left : left + columns] = images
    # A crop's row is one run in memory, and whole runs are copied much faster than single values.
    lines = torch.arange(0, padded.numel(), width, device=images.device).view(padded.shape[:-1])
    corners = (shifts[..., 0] * width).add_(shifts[..., 1]).add_(left)
    starts = lines[..., top : top + rows] + corners[..., None, None]
    runs = padded.view(-1).unfold(0, columns, 1)
    return runs.index_select(0, starts.flatten()).view(images.shape)


def _mixed(values: Tensor, partners: Tensor, share: Tensor) -> Tensor:
    """share·own + (1 − share)·partner's (Zhang et al. 2018), with a (seeds,) `share`."""
    seeds, count = partners.shape
    rows = partners + torch.arange(0, seeds * count, count, device=partners.device)[:, None]
    others = values.flatten(0, 1).index_select(0, rows.flatten()).view(values.shape)
    return others.lerp_(values, share.view(-1, *[1] * (values.dim() - 1)))


def draw_mask(key: Key, name: str, mask: Mask) -> Tensor:
    """(seeds, count, *shape): 0 with probability `rate`, and else 1/(1 − rate).

    A unit takes 16 bits, so the probability is the rate rounded down to a multiple of 2⁻¹⁶.
    """
    size = mask.shape.numel()
    levels = key.bits(name, -(-size // 4)).view(torch.int16)[..., :size].float()
    # Whole numbers at or above the threshold become 1, faster than by a comparison and a cast.
    kept = levels.sub_(int(mask.rate * 2**16) - 2**15 - 1).clamp_(0, 1)
    return kept.mul_(1 / (1 - mask.rate)).unflatten(2, mask.shape)
