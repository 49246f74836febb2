"""The counts behind the certificates: each network's test errors, and those of its twin."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...analysis.families.certificates import TwinSettings
from ..builders.setup import Setup
from ..builders.twins import Fold, without_fold
from ..engine.network import Tensors
from ..engine.stack import Stack
from .base import ArraySpec, FinalProbe, TwinProbe, require_independent_outputs


class Holdout(FinalProbe):
    """The final network's `predictions` for the test inputs, and its `errors` among `sizes`.

    Those two are (seeds, 2): over all test examples, and over the first of each distinct input.
    `repeats` is `Dataset.repeats`.
    """

    name = "holdout"

    def array_specs(self) -> dict[str, ArraySpec]:
        return _array_specs(self.setup) | {"repeats": ArraySpec((2,), torch.int64, 0)}

    def start(self) -> None:
        super().start()
        distinct = _distinct_test_inputs(self.setup)
        self._counted = torch.stack([torch.ones_like(distinct), distinct])
        self.arrays["repeats"][:] = torch.tensor(self.setup.dataset.repeats)

    def on_seed_end(self, stack: Stack) -> None:
        require_independent_outputs(stack)
        super().on_seed_end(stack)

    def measure(self, stack: Stack) -> Tensors:
        test = stack.samples.test
        predictions = stack.outputs(test).argmax(2)
        counted = self._counted.expand(len(predictions), -1, -1)
        return {"predictions": predictions} | _counts(predictions != test.labels, counted)


class Twin(TwinProbe):
    """The twin's `predictions` for the test inputs, and its `errors` among the `sizes` of its fold.

    `shared.distinct` marks the first of each distinct test input.
    """

    name = "twin"

    @cached_property
    def _twin_and_fold(self) -> tuple[Setup, Fold]:
        size = self.setup.config.probes.of(TwinSettings).fold_size(self.setup.facts.n_train)
        return without_fold(self.setup, size)

    def twin(self) -> Setup:
        return self._twin_and_fold[0]

    def array_specs(self) -> dict[str, ArraySpec]:
        return _array_specs(self.setup)

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"distinct": ArraySpec((self.setup.facts.n_test,), torch.bool, False)}

    def start(self) -> None:
        super().start()
        self.arrays["shared.distinct"][:] = _distinct_test_inputs(self.setup)

    def on_seed_end(self, stack: Stack) -> None:
        fold = self._twin_and_fold[1]
        examples = fold.examples.of_seeds(stack.rows)
        wrong = stack.outputs(examples).argmax(2) != examples.labels
        found = _counts(wrong, fold.counted[stack.rows])
        found["predictions"] = stack.outputs(stack.samples.test).argmax(2)
        for name, values in found.items():
            self.write(name, stack.rows, values)


def _array_specs(setup: Setup) -> dict[str, ArraySpec]:
    facts, counts = setup.facts, ArraySpec((2,), torch.int64, 0)
    labels = torch.uint8 if facts.num_outputs <= 256 else torch.int32
    return {"predictions": ArraySpec((facts.n_test,), labels, 0), "errors": counts, "sizes": counts}


def _distinct_test_inputs(setup: Setup) -> Tensor:
    first_copies = setup.dataset.first_test_copies
    return torch.from_numpy(first_copies == np.arange(len(first_copies)))


def _counts(wrong: Tensor, counted: Tensor) -> Tensors:
    """From `wrong` (seeds, examples), and two masks of the examples (seeds, 2, examples)."""
    return {"errors": (wrong.cpu()[:, None] & counted).sum(2), "sizes": counted.sum(2)}
