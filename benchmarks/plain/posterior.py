"""A PAC-Bayes posterior the plain way: Bayes by backprop (Blundell et al. 2015), a seed at a time.

It takes gapscope's steps and batches, and draws whole weights. For a perceptron it certifies with
a twentieth of gapscope's draws, and so gives a looser bound.
"""

import torch
from gapscope.analysis.families.pacbayes import PosteriorSettings
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional

from ..timing import Stopwatch
from .families import Run

_BATCH, _PRIOR_SCALE = 250, 0.03
# On the training and the test set together, and the examples that share a draw.
_DRAWS, _EXAMPLES_A_DRAW = 12_500, 8


def pacbayes(run: Run, watch: Stopwatch) -> None:
    module, prior = run.module(), run.module(initial=True).state_dict()
    means = dict(module.named_parameters())
    scales = {name: torch.full_like(mean, -4.0, requires_grad=True) for name, mean in means.items()}
    optimizer = torch.optim.Adam([*means.values(), *scales.values()])

    def drawn(count: int) -> tuple[Tensor, Tensor]:
        weights = {k: mean + scales[k].exp() * torch.randn_like(mean) for k, mean in means.items()}
        rows = torch.randint(len(run.x), (count,))
        return functional_call(module, weights, (run.x[rows],)), run.y[rows]

    def divergence(name: str) -> Tensor:
        shift, ratio = (means[name] - prior[name]) / _PRIOR_SCALE, scales[name].exp() / _PRIOR_SCALE
        return ((shift.square() + ratio.square() - 1) / 2 - ratio.log()).sum()

    def step() -> None:
        optimizer.zero_grad()
        kl = sum(map(divergence, means))
        (functional.cross_entropy(*drawn(_BATCH)) + kl / len(run.x)).backward()
        optimizer.step()

    @torch.no_grad()
    def errors() -> int:
        outputs, labels = drawn(_EXAMPLES_A_DRAW)
        return int((outputs.argmax(1) != labels).sum())

    watch.add(run.seeds * run.config.probes.of(PosteriorSettings).steps, step)
    watch.add(run.seeds * _DRAWS, errors)
