"""How far the training set's mean gradient lies from the test set's (Dong et al. 2023, Lemma 8)."""

import math

import torch
from torch import Tensor

from ...engine.network import Tensors
from ...engine.regularizers import TEST_SET
from ...engine.rng import signs, stream
from ...engine.sampling import random_part
from ...engine.stack import Stack
from .logdet import SetGradients, mean_and_diagonal

_TEST_EXAMPLES = 1000


def gradient_shift(stack: Stack, train_mean: Tensor, classification: bool) -> Tensors:
    """‖ḡ_train − ḡ_test‖², less the test set's sampling variance, as (seeds,) arrays.

    `shift` takes off all of that variance, as for independent examples. A stratified test set
    has none between classes, so `squared_shift` takes off only the part within classes. Its
    deviation is that over draws of the whole test set, which all seeds share.
    """
    test = random_part(stack.samples.test, _TEST_EXAMPLES, "dispersion", stack.seeds)
    gradients = SetGradients(stack, test, TEST_SET)
    mean, diagonal = mean_and_diagonal(gradients)
    shift, scatter = train_mean - mean, diagonal.sum(1, dtype=torch.float64)
    within, pairs = scatter, len(test) * max(1, len(test) - 1)
    if classification:
        within = (scatter - _between_classes(gradients, mean)).clamp(min=0)
    square = shift.square().sum(1, dtype=torch.float64)
    spread = gradients.projections(shift).double().std(1, correction=0)
    return {
        "shift": square - scatter / pairs,
        "squared_shift": square - within / pairs,
        "squared_shift_deviation": 2 * spread / math.sqrt(len(stack.samples.test)),
    }


def _between_classes(gradients: SetGradients, mean: Tensor) -> Tensor:
    """An unbiased estimate of Σ_k n_k‖ḡ_k − ḡ‖² over the classes k, from one random sign each."""
    stack, labels = gradients.stack, gradients.split.labels.cpu()
    classes = (labels - labels.amin(1, keepdim=True)).long()
    counts = torch.zeros(len(labels), int(classes.max()) + 1)
    counts.scatter_add_(1, classes, torch.ones(classes.shape))
    generators = [stream("class signs", seed, stack.step) for seed in stack.seeds]
    weights = (signs(generators, counts.shape[1]) / counts.sqrt()).gather(1, classes).to(mean)
    total = gradients.combination(weights) - weights.sum(1, keepdim=True) * mean
    return total.square().sum(1, dtype=torch.float64)
