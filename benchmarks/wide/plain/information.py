"""The family `information` for SGLD, beyond the batch log-dets of the BackPACK loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from backpack import backpack
from backpack.extensions import Variance
from gapscope.pipeline.reference.gradients import backpack_gradients, extended, half_logdet
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from ..case import Stopwatch
from .lanczos import half_logdets_by_passes, stored_half_logdet
from .run import Run, losses

_SAMPLED_VALUES = 2**25
_TEST_EXAMPLES = 1000


def information(run: Run, watch: Stopwatch) -> dict[str, float]:
    """A whole set's log-dets are exact where gapscope's are, and otherwise by Lanczos quadrature.

    That runs on stored per-example gradients or by passes through the net, whichever is faster.
    """
    facts, bins = run.setup.facts, len(run.probe("batch_gradients")["edges"]) - 1
    scale = run.config.optimizer.lr**2 / facts.noise_var
    points = np.isfinite(run.probe("covariance")["trace"]).sum()
    exact = min(facts.n_train, facts.parameters) <= run.config.probes.covariance.exact_up_to
    # All but the exact log-dets take time in proportion to the examples.
    sampled = facts.n_train if exact else min(facts.n_train, _SAMPLED_VALUES // facts.parameters)
    tested, stored, passes = min(facts.n_test, _TEST_EXAMPLES), Stopwatch(), Stopwatch()
    with _example_gradients(run) as gradients_of:
        if not run.uses_backpack:
            count = run.seeds * facts.steps
            watch.times(count, lambda: _whole(gradients_of(facts.batch_size), half_logdet, scale))
        watch.times(run.seeds * bins, _finer, gradients_of(facts.batch_size), half_logdet, scale)
        gradients = stored.times((facts.n_train + tested) / sampled, gradients_of, sampled)
    moments, scale = stored.seconds, scale / facts.batch_size
    logdet = half_logdet if exact else stored_half_logdet
    for statistic in (_whole, _finer):
        stored.times(facts.n_train / sampled, statistic, gradients, logdet, scale)
    if not exact:
        module, x, y = run.module(), run.x[:_TEST_EXAMPLES], run.y[:_TEST_EXAMPLES]
        passes.times(facts.n_train / len(x), half_logdets_by_passes, module, x, y, scale)
        if run.uses_backpack:
            with extended(module) as module:
                passes.times((facts.n_train + tested) / len(x), _variances, module, x, y)
        else:
            passes.seconds += moments
    watch.seconds += points * (stored.seconds if exact else min(stored.seconds, passes.seconds))
    return {}


@contextmanager
def _example_gradients(run: Run) -> Iterator[Callable[[int], list[Tensor]]]:
    """A function from a number of training examples to each tensor's (examples, size) gradients."""
    module = run.module().train()
    if run.uses_backpack:
        with extended(module) as module:
            yield lambda count: backpack_gradients(module, losses, run.x[:count], run.y[:count])
        return

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return losses(functional_call(module, weights, x[None]), y[None])[0]

    weights = {name: value.detach() for name, value in module.named_parameters()}
    of = partial(vmap(grad(loss), (None, 0, 0)), weights)
    yield lambda count: [each.flatten(1) for each in of(run.x[:count], run.y[:count]).values()]


def _whole(gradients: list[Tensor], logdet: Callable[..., Tensor], scale: float) -> float:
    return float(logdet(torch.cat(gradients, 1), scale))


def _finer(
    gradients: list[Tensor], logdet: Callable[..., Tensor], scale: float
) -> tuple[float, float]:
    """By tensor, and of the diagonal."""
    variances = torch.cat([(each - each.mean(0)).square_().mean(0) for each in gradients])
    by_tensor = sum(logdet(each, scale) for each in gradients)
    return float(by_tensor), float((scale * variances).log1p().sum() / 2)


def _variances(module: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    with backpack(Variance()):
        losses(module(x), y).mean().backward()
    return [weight.variance.cpu() for weight in module.parameters()]
