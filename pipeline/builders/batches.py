"""One seed's batches, made again outside the loop: for `load`, and for `verify`'s reference."""

from collections.abc import Iterator

import torch

from ..engine.loop import Phase
from ..engine.regularizers import Batch
from ..engine.rng import kept_randomness
from ..engine.sampling import SeedBatch, Split, epoch_order
from ..engine.stack import Stack
from .setup import Setup


def seed_batches(setup: Setup, row: int, phase: Phase) -> Iterator[SeedBatch]:
    """Each step's batch in `phase`, for the seed at `row` of the run."""
    train, seed = setup.samples.train.of_seeds(slice(row, row + 1)), setup.config.seed_numbers[row]
    for step in range(phase.steps):
        epoch, place = divmod(step, len(train) // phase.batch_size)
        if place == 0:
            order = epoch_order(phase.name, phase.sampling, [seed], epoch, len(train))
        positions = order[:, place * phase.batch_size :][:, : phase.batch_size]
        batch = seed_batch(setup, row, train.part(positions), phase.name, step)
        yield SeedBatch(
            positions[0], setup.dataset.unpacked(batch.x), batch.y, batch.masks, batch.draws
        )


def seed_batch(setup: Setup, row: int, split: Split, purpose: str, step: int) -> Batch:
    """`Stack.training_batch` for one seed's `split`, without the axis of seeds."""
    seeds = [setup.config.seed_numbers[row]]
    stack = Stack(torch.tensor([row]), seeds, step, {}, {}, setup.samples, setup.network)
    with kept_randomness(setup.device):
        return stack.training_batch(split, purpose).map(lambda values: values[0])
