"""Telling a learning rate that follows the step's own batch from a schedule.

A rate that stands before the loop first touches the batch cannot depend on it. One that is set
later may still be a schedule, which is smooth between a few breaks, or repeats its values.
"""

from collections import deque
from itertools import pairwise

import torch
from torch.optim import Optimizer

from .optimizer import current_rate

# So many changes of curvature, within so many new rates, are no schedule's.
_TURNS, _WINDOW = 5, 12
_MOST_REMEMBERED = 4096


class RateCheck:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._early: float | None = None
        self._step = self._size = 0
        # The latest steps' rates and batch sizes, and whether each rate was late and new.
        self._latest: deque[tuple[float, int, bool]] = deque(maxlen=4)
        self._seen: set[str] = set()
        self._new: deque[float] = deque(maxlen=_WINDOW)
        # The product of rate and gradient norm, with the first rate and the count that gave it.
        self._length, self._first, self._count = 0.0, 0.0, 0

    def at_batch(self) -> None:
        """The loop shows a batch to its model or to the Recorder."""
        if self._early is None:
            self._early = current_rate(self._optimizer)

    def at_step(self, number: int, size: int) -> None:
        self._step, self._size = number, size
        self.at_batch()

    def after_update(self) -> str:
        """What shows that the rate follows the batch, if anything does."""
        rate, early, self._early = current_rate(self._optimizer), self._early, None
        is_new = rate != early and f"{rate:.9g}" not in self._seen
        self._latest.append((rate, self._size, is_new))
        if is_new:
            self._new.append(rate)
            if len(self._seen) < _MOST_REMEMBERED:
                self._seen.add(f"{rate:.9g}")
        if is_new and self._fixes_the_length(rate):
            how = "was inverse to the gradient's norm, which is clipping"
        elif (is_new and self._is_jagged()) or self._has_dipped():
            how = "jumped as no schedule does, so it may follow the batch's gradient or loss"
        else:
            return ""
        return (
            f"Up to step {self._step + 1:,} the learning rate was set after the loop had its "
            f"batch, and {how}."
        )

    def _fixes_the_length(self, rate: float) -> bool:
        weights = (weight for group in self._optimizer.param_groups for weight in group["params"])
        norms = [weight.grad.norm().float() for weight in weights if weight.grad is not None]
        length = rate * float(torch.stack(norms).norm()) if norms else 0.0
        if not abs(length - self._length) < 1e-4 * length:
            self._length, self._first, self._count = length, rate, 0
        self._count += 1
        return self._count > 2 and abs(rate - self._first) > 0.1 * rate

    def _is_jagged(self) -> bool:
        slopes = [after - before for before, after in pairwise(self._new)]
        bends = [after - before for before, after in pairwise(slopes)]
        signs = [bend > 0 for bend in bends if abs(bend) > 1e-6 * max(self._new)]
        return sum(before != after for before, after in pairwise(signs)) >= _TURNS

    def _has_dipped(self) -> bool:
        """Whether a steady rate fell for one step, and not because its batch had another size."""
        if len(self._latest) < 4:
            return False
        (first, _, _), (before, usual, _), (low, size, is_new), (after, _, _) = self._latest
        steady = 4 * max(abs(before - first), abs(after - before)) < before - low
        return is_new and size == usual and steady
