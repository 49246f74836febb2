"""The probe of the family `kernel`."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ...analysis.families.kernel import SeedDistanceSettings
from ..builders.setup import Setup
from ..engine.hardware import pass_values
from ..engine.per_example import product
from ..engine.sampling import Split, epoch_order
from ..engine.state import State, as_stored
from .base import ArraySpec, Probe, spaced_steps


class SeedDistances(Probe):
    """Squared distances between seeds, from which the analysis builds its kernels.

    The last axis holds the pairs, in the order of `numpy.triu_indices(seeds, 1)`. `before`, `after`
    and `final` are between weights, tensor by tensor, and `update` is between a step's changes.
    `batch` and `training_set` have three distances: between the means of x ⊗ y (y one-hot for
    classes), between the raw inputs in order, and between the labels.
    """

    name = "seed_distances"
    needs_all_seeds = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, points = setup.facts, setup.config.probes.of(SeedDistanceSettings).points
        # Each is the update from W_step to W_(step + 1).
        self.steps = spaced_steps(facts.steps - 1, points, 3 if facts.stop_loss else 2)
        self._places = {step: place for place, step in enumerate(self.steps)}

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        seeds, points = self.setup.facts.seeds, len(self.steps)
        pairs, tensors = seeds * (seeds - 1) // 2, len(self.setup.traits.shapes)
        shapes = {
            "before": (points, tensors, pairs),
            "after": (points, tensors, pairs),
            "update": (points, pairs),
            "batch": (points, 3, pairs),
            "final": (tensors, pairs),
            "training_set": (3, pairs),
        }
        specs = {name: ArraySpec(shape, torch.float32) for name, shape in shapes.items()}
        return {"steps": torch.tensor(self.steps), **specs}

    def start(self) -> None:
        super().start()
        allocator, traits = self.setup.allocator, self.setup.traits
        for name, shape in traits.shapes.items():
            stacked = (self.setup.facts.seeds, *shape)
            self.scratch[name] = allocator.weight_zeros(name, stacked, traits, torch.float32)

    def sync_steps(self) -> list[int]:
        return [*self.steps, *(step + 1 for step in self.steps)]

    def on_sync(self, state: State, step: int) -> None:
        distances = self._of_weights(state)
        if (place := self._places.get(step - 1)) is not None:
            updates = [self.scratch[name].sub_(value) for name, value in state.weights.items()]
            self.arrays["shared.after"][place] = distances
            self.arrays["shared.update"][place] = self._between(map(as_stored, updates))
            self.arrays["shared.batch"][place] = self._of_data(self._batch(step - 1))
        if (place := self._places.get(step)) is not None:
            self.arrays["shared.before"][place] = distances
            for name, value in state.weights.items():
                self.scratch[name].copy_(value)

    def on_run_end(self, state: State) -> None:
        self.arrays["shared.final"][:] = self._of_weights(state)
        self.arrays["shared.training_set"][:] = self._of_data(self.setup.samples.train)

    def _batch(self, step: int) -> Split:
        setup, phase = self.setup, self.setup.training
        epoch, place = divmod(step, setup.facts.steps_per_epoch)
        seeds, size = list(setup.config.seed_numbers), setup.facts.n_train
        order = epoch_order(phase.name, phase.sampling, seeds, epoch, size)
        return setup.samples.train.part(order[:, place * phase.batch_size :][:, : phase.batch_size])

    def _of_weights(self, state: State) -> Tensor:
        return torch.stack([self._between([as_stored(each)]) for each in state.weights.values()])

    def _of_data(self, split: Split) -> Tensor:
        dataset, device = self.setup.dataset, self.setup.device
        size = max(1, pass_values(device) // (len(split.rows) * split.pool[0].numel()))
        embedding, inputs, labels = torch.zeros((), device=device), [], []
        for start in range(0, len(split), size):
            part = split.part(slice(start, start + size))
            x, y = part.inputs().float(), part.labels
            if not y.is_floating_point():
                y = functional.one_hot(y, dataset.num_outputs).float()
            embedding = embedding + y.mT @ x.reshape(*y.shape[:2], -1) / len(split)
            inputs.append(self._between([x * dataset.raw_scale.to(device)]))
            labels.append(self._between([y]))
        ordered = [torch.stack(parts).sum(0) for parts in (inputs, labels)]
        return torch.stack([self._between([embedding]), *ordered])

    def _between(self, tensors: Iterable[Tensor]) -> Tensor:
        """(pairs,) squared distances between the rows of all `tensors` taken together."""
        seeds, device = self.setup.facts.seeds, self.setup.device
        gram = torch.zeros(seeds, seeds, dtype=torch.float64, device=device)
        for tensor in tensors:
            for part in tensor.reshape(seeds, -1).split(max(1, pass_values(device) // seeds), 1):
                # Measured from the smallest row: equal rows give exactly 0, and a seed that is
                # blowing up spoils only its own distances.
                part = part.to(device)
                sizes = torch.linalg.vector_norm(part, dim=1).nan_to_num(torch.inf)
                centred = part - part[sizes.argmin()]
                gram += product(centred, centred.T)
        rows, columns = torch.triu_indices(seeds, seeds, 1, device=device)
        norms = gram.diagonal()
        return (norms[rows] + norms[columns] - 2 * gram[rows, columns]).clamp_(min=0).cpu()
