"""The gaps and the family `information`, which are taken at points along training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from gapscope.pipeline.reference.gradients import backpack_gradients, extended, half_logdet
from torch import Tensor
from torch.func import functional_call, grad, vmap

from ..case import Stopwatch
from .run import Run, losses, outputs

_LANCZOS_STEPS = 16
_SAMPLED_VALUES = 2**25
_TEST_EXAMPLES = 1000


def gap(run: Run, watch: Stopwatch) -> dict[str, float]:
    module = run.module()

    def loss_and_error(x: Tensor, y: Tensor) -> Tensor:
        logits = outputs(module, x)
        return torch.stack([losses(logits, y), logits.argmax(1) != y.cpu()]).mean(1)

    count = run.seeds * len(run.probe("gap")["steps"])
    train = watch.times(count, loss_and_error, run.x, run.y)
    test = watch.times(count, loss_and_error, run.x_test, run.y_test)
    return dict(zip(("loss_gap", "error_gap"), (test - train).tolist(), strict=True))


def information(run: Run, watch: Stopwatch) -> dict[str, float]:
    """For SGLD, beyond the batch log-dets of the BackPACK loop.

    A whole set's log-dets are exact where gapscope's are, and otherwise by Lanczos quadrature.
    """
    facts, bins = run.setup.facts, len(run.probe("batch_gradients")["edges"]) - 1
    scale = run.config.optimizer.lr**2 / facts.noise_var
    points = np.isfinite(run.probe("covariance")["trace"]).sum()
    exact = min(facts.n_train, facts.parameters) <= run.config.probes.covariance.exact_up_to
    # All but the exact log-dets take time in proportion to the examples.
    sampled = facts.n_train if exact else min(facts.n_train, _SAMPLED_VALUES // facts.parameters)
    share = facts.n_train / sampled
    with _example_gradients(run) as gradients_of:
        if not run.uses_backpack:
            count = run.seeds * facts.steps
            watch.times(count, lambda: _whole(gradients_of(facts.batch_size), half_logdet, scale))
        watch.times(run.seeds * bins, _finer, gradients_of(facts.batch_size), half_logdet, scale)
        tested = min(facts.n_test, _TEST_EXAMPLES) / sampled
        gradients = watch.times(points * (share + tested), gradients_of, sampled)
    for statistic in (_whole, _finer):
        logdet = half_logdet if exact else _lanczos_half_logdet
        watch.times(points * share, statistic, gradients, logdet, scale / facts.batch_size)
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


def _lanczos_half_logdet(gradients: Tensor, scale: float) -> Tensor:
    """`half_logdet` from one Rademacher vector."""
    count, centred = len(gradients), gradients - gradients.mean(0)
    basis = gradients.new_zeros(_LANCZOS_STEPS + 1, count)
    images = torch.empty_like(basis[1:])
    basis[0] = torch.randn(count).sign() / count**0.5
    for step in range(_LANCZOS_STEPS):
        images[step] = centred @ (basis[step] @ centred) * (scale / (count - 1))
        rest = images[step] - basis @ images[step] @ basis
        basis[step + 1] = rest / rest.norm().clamp(min=1e-30)
    nodes, vectors = torch.linalg.eigh(basis[:-1] @ images.T)
    return count * (vectors[0].square() * nodes.clamp(min=0).log1p()).sum() / 2
