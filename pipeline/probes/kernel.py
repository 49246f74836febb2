"""The probe of the family `kernel`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...analysis.families.kernel import SeedDistanceSettings
from ..builders.setup import Setup
from ..engine.hardware import pass_values
from ..engine.network import Tensors
from ..engine.per_example import product
from ..engine.sampling import Split, epoch_order
from ..engine.state import State, as_stored
from .base import ArraySpec, Probe, spaced_steps
from .replay import Replay, with_seeds


class SeedDistances(Probe):
    """Squared distances between seeds, from which the analysis builds its kernels.

    The last axis holds the pairs, in the order of `numpy.triu_indices(seeds, 1)`. `before`, `after`
    and `final` are between weights, tensor by tensor, and `update` is between a step's changes.
    `batch` and `training_set` have three distances: between the means of x ⊗ y (y one-hot for
    classes), between the raw inputs in order, and between the labels.

    If the config has `compared_seeds`, the pairs are among those, which `seeds` then lists. The
    ones that the record lacks are replayed beside its own.
    """

    name = "seed_distances"
    needs_all_seeds = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        facts, points = setup.facts, setup.config.probes.of(SeedDistanceSettings).points
        # Each is the update from W_step to W_(step + 1).
        self.steps = spaced_steps(facts.steps - 1, points, 3 if facts.stop_loss else 2)
        self._places = {step: place for place, step in enumerate(self.steps)}
        own, compared = list(setup.config.seed_numbers), setup.config.compared_seeds
        self._others = sorted(set(compared).difference(own))
        self._seeds = sorted(own + self._others)
        self._everyone = with_seeds(setup, self._seeds) if self._others else setup
        self._replay: Replay | None = None

    def settings(self) -> dict[str, Any]:
        points = self.setup.config.probes.of(SeedDistanceSettings).points
        compared = self.setup.config.compared_seeds
        return {"points": points} | ({"seeds": compared} if self._others else {})

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        seeds, points = len(self._seeds), len(self.steps)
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
        listed = {"seeds": torch.tensor(self._seeds)} if self._others else {}
        return {"steps": torch.tensor(self.steps), **specs, **listed}

    def start(self) -> None:
        super().start()
        allocator, traits = self._everyone.allocator, self.setup.traits
        for name, shape in traits.shapes.items():
            stacked = (len(self._seeds), *shape)
            self.scratch[name] = allocator.weight_zeros(name, stacked, traits, torch.float32)
        # The latest step at which the seeds were compared.
        self._synced = torch.tensor([-1])
        if self._others:
            self._replay = Replay(with_seeds(self.setup, self._others))
            kept = self._replay.checkpointed() | {"synced": self._synced}
            self.scratch |= {f"replay:{name}": value for name, value in kept.items()}

    def sync_steps(self) -> list[int]:
        return [*self.steps, *(step + 1 for step in self.steps)]

    def on_sync(self, state: State, step: int) -> None:
        if self._replay is not None:
            self._replay.advance(step)
        weights = self._weights(state)
        distances = self._of_weights(weights)
        before = {name: as_stored(self.scratch[name]) for name in weights}
        if (place := self._places.get(step - 1)) is not None:
            updates = [before[name].sub_(value) for name, value in weights.items()]
            self.arrays["shared.after"][place] = distances
            self.arrays["shared.update"][place] = self._between(updates)
            self.arrays["shared.batch"][place] = self._of_data(self._batch(step - 1))
        if (place := self._places.get(step)) is not None:
            self.arrays["shared.before"][place] = distances
            for name, value in weights.items():
                before[name].copy_(value)
        self._synced[:] = step

    def on_run_end(self, state: State) -> None:
        if (replay := self._replay) is not None:
            # The record's own seeds may all have stopped before the others.
            for step in sorted(set(self.sync_steps())):
                if step > self._synced:
                    replay.advance(step)
                    if replay.state.step.max() == step:
                        self.on_sync(state, step)
            replay.advance(self.setup.facts.steps)
            replay.close()
        self.arrays["shared.final"][:] = self._of_weights(self._weights(state))
        self.arrays["shared.training_set"][:] = self._of_data(self._everyone.samples.train)
        self._replay = None

    def _weights(self, state: State) -> Tensors:
        """Each tensor as (seeds, size), in the order of the seeds."""
        weights = {name: as_stored(value) for name, value in state.weights.items()}
        if self._replay is None:
            return weights
        place = self._seeds.index(self.setup.config.first_seed)
        for name, own in weights.items():
            others = as_stored(self._replay.state.weights[name])
            parts = others[:place], own, others[place:]
            weights[name] = torch.cat([part.to(self.scratch[name].device) for part in parts])
        return weights

    def _batch(self, step: int) -> Split:
        setup, phase = self._everyone, self.setup.training
        epoch, place = divmod(step, setup.facts.steps_per_epoch)
        seeds, size = list(setup.config.seed_numbers), setup.facts.n_train
        order = epoch_order(phase.name, phase.sampling, seeds, epoch, size)
        return setup.samples.train.part(order[:, place * phase.batch_size :][:, : phase.batch_size])

    def _of_weights(self, weights: Tensors) -> Tensor:
        return torch.stack([self._between([each]) for each in weights.values()])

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
        seeds, device = len(self._seeds), self.setup.device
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
