"""Twins: a run's seeds, trained again on data that differs in a chosen way.

A twin is coupled to its run. It has the same initial weights, batch order, noise and dropout masks,
since all of those are functions of the seed and the step. Only its `Samples` differ.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..engine.rng import stream
from ..engine.sampling import Samples, Split
from .model import trial_rows
from .samples import with_label_noise
from .setup import Setup


@dataclass(frozen=True)
class Fold:
    """The examples that each seed's twin never sees. Seeds with fewer of them are padded.

    `counted` is (seeds, 2, examples). It marks the fold's examples, and among them the first of
    each distinct input.
    """

    examples: Split
    counted: Tensor


def without_fold(setup: Setup, size: int) -> tuple[Setup, Fold]:
    """A twin for which `size` distinct inputs are replaced by copies of other training examples.

    Nothing of the twin may depend on its fold, and the run's standardization, filled cells and mean
    class weight all come from the whole pool. So every seed takes its fold from the same
    candidates, about twice as many as it needs, and the twin gets those three from the other rows.
    Which rows are taken depends on their places and on which inputs are equal, and on nothing else.
    """
    config, train = setup.config, setup.samples.train
    first_copy, pool = setup.dataset.first_copies, len(setup.dataset.x)
    candidate = stream("fold candidates").permutation(pool) < pool * min(2 * size / len(train), 0.5)
    candidate[first_copy[trial_rows(pool)]] = False
    candidate = candidate[first_copy]

    sources = np.tile(np.arange(len(train)), (config.seeds, 1))
    in_fold, first = np.zeros((2, *sources.shape), bool)
    for row, inputs in enumerate(first_copy[train.rows.cpu().numpy()]):
        first[row, np.unique(inputs, return_index=True)[1]] = True
        # The training set is in random order. Half of its inputs stay, whatever the size.
        chosen = inputs[first[row] & candidate[inputs]][: min(size, first[row].sum() // 2)]
        in_fold[row] = np.isin(inputs, chosen)
        others = stream("fold copies", config.seed_numbers[row]).permutation(
            np.flatnonzero(~in_fold[row])
        )
        sources[row, in_fold[row]] = np.resize(others, in_fold[row].sum())

    twin = setup.fitted_on(~candidate)
    train = replace(train, pool=twin.dataset.x.to(setup.device))
    test = replace(setup.samples.test, pool=twin.dataset.x_test.to(setup.device))
    samples = Samples(train.part(torch.from_numpy(sources)), test, test)

    places = np.argsort(~in_fold, 1, kind="stable")[:, : max(1, in_fold.sum(1).max())]
    counted = np.stack([np.take_along_axis(m, places, 1) for m in (in_fold, in_fold & first)], 1)
    fold = Fold(train.part(torch.from_numpy(places)), torch.from_numpy(counted))
    return replace(twin, given_samples=samples), fold


def fresh_from_test(setup: Setup) -> bool:
    """Whether the training set is the whole pool, so that a fresh example must be a test one."""
    return setup.facts.n_train == len(setup.dataset.x)


def fresh_examples(setup: Setup) -> Split:
    """For each seed one example that it does not train on, with label noise at the run's rate."""
    config, dataset, samples = setup.config, setup.dataset, setup.samples
    generators = [stream("fresh example", seed) for seed in config.seed_numbers]
    if fresh_from_test(setup):
        places = [[each.integers(len(samples.test))] for each in generators]
        return samples.test.part(torch.tensor(places))
    rows = torch.tensor(
        [
            [each.choice(np.delete(np.arange(len(dataset.x)), taken))]
            for each, taken in zip(generators, samples.train.rows.cpu().numpy(), strict=True)
        ]
    )
    labels = with_label_noise(
        dataset.y[rows], config, dataset, "fresh label noise", config.seed_numbers
    )
    return Split(samples.train.pool, rows.to(setup.device), labels.to(setup.device))


def with_swap(setup: Setup) -> Setup:
    """A twin whose first training example, which is a random one, is swapped for a fresh one."""
    train, fresh = setup.samples.train, fresh_examples(setup)
    pool, rows, labels = train.pool, train.rows.clone(), train.labels.clone()
    rows[:, :1], labels[:, :1] = fresh.rows, fresh.labels
    if fresh_from_test(setup):
        rows[:, 0] = len(pool) + torch.arange(len(rows), device=rows.device)
        pool = torch.cat([pool, fresh.inputs()[:, 0]])
    return replace(setup, given_samples=replace(setup.samples, train=Split(pool, rows, labels)))
