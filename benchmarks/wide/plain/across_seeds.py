"""The families `kernel` and `supersample`, in which each seed is one sample."""

import numpy as np
import torch
from gapscope.analysis.arrays import Array
from scipy.special import entr
from torch.nn import functional

from ..case import Stopwatch
from . import estimators
from .run import Run, outputs

# Ten jackknife groups each repeat four steps and the final weights.
_REPEATED = 10 * 5


def kernel(run: Run, watch: Stopwatch) -> dict[str, float]:
    """Random rows stand in for the seeds' weights. Keeping them until all seeds end is free."""
    facts, points = run.setup.facts, len(run.probe("seed_distances")["steps"])
    weights = np.random.default_rng(0).standard_normal((run.seeds, facts.parameters))

    def embedding(count: int) -> Array:
        one_hot = functional.one_hot(run.y[:count], facts.num_outputs).float()
        return (one_hot.T @ run.x[:count].flatten(1) / count).flatten().cpu().numpy()

    watch.times(run.seeds, embedding, facts.n_train)
    data = np.tile(watch.times(run.seeds * points, embedding, facts.batch_size), (run.seeds, 1))
    watch.times(points + 1, estimators.kernel, data + weights[:, :1])
    of_weights = watch.times(2 * points + 1, estimators.kernel, weights)
    # At a point the standard variant takes six entropies and the published one five. A shuffle
    # changes nine and five.
    entropies = 11 * (points + _REPEATED) + 14 * run.config.analysis.shuffles
    watch.times(entropies, estimators.entropy, of_weights)
    return {}


def supersample(run: Run, watch: Stopwatch) -> dict[str, float]:
    probe, module = run.probe("pair_predictions"), run.module()
    watch.times(2 * run.seeds, lambda: torch.argmax(outputs(module, run.x), 1))
    predictions, membership = probe["predictions"], probe["membership"]
    first, second = np.moveaxis(predictions != probe["labels"], 2, 0).astype(int)
    variables = {
        "bound_fcmi": predictions @ [run.setup.facts.num_outputs, 1],
        "bound_ecmi": 2 * first + second,
        "bound_loss_difference": second - first + 1,
    }
    count = 1 + run.config.analysis.shuffles
    for single in (first, second):
        watch.times(count, _pair_information, single, membership)
    return {
        name: np.sqrt(2 * watch.times(count, _pair_information, values, membership)).mean()
        for name, values in variables.items()
    }


def _pair_information(values: Array, membership: Array) -> Array:
    """(pairs,) from a table of counts for each pair. Both arguments are (seeds, pairs)."""
    (seeds, pairs), span = values.shape, values.max() + 1
    cells = (2 * values + membership) * pairs + np.arange(pairs)
    counts = np.bincount(cells.ravel(), minlength=2 * span * pairs).reshape(span, 2, pairs)
    terms = entr(np.arange(seeds + 1) / seeds)
    apart = terms[counts.sum(0)].sum(0) + terms[counts.sum(1)].sum(0)
    return np.maximum(apart - terms[counts].sum((0, 1)), 0)
