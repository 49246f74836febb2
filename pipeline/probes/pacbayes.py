"""The search for a stochastic network with a small PAC-Bayes bound, and its Monte Carlo errors."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ...analysis.coverage import all_of
from ...analysis.estimators.certificates import kl_inverse
from ...analysis.families.pacbayes import PosteriorSettings
from ..engine.hardware import pass_values
from ..engine.loop import Obstacle, Phase
from ..engine.network import Tensors
from ..engine.sampling import Split
from ..engine.stack import Stack
from .base import ArraySpec, Cost, FinalProbe, require_independent_outputs
from .ops.posterior import GRID_SIZE, GaussianPosterior

_BATCH = 250
# The default draws of the network, and the examples that share a draw. Each example has its own
# where drawing the layers' outputs is exact.
_OUTPUT_DRAWS, _WEIGHT_DRAWS, _EXAMPLES_A_DRAW = 200_000, 10_000, 8
# The factor on the standardized logits in the surrogate of the error, at the first and last step.
_SHARPNESS = 4.0, 8.0
_STEPS_A_SLOPE = 20
_UNMOVED = (
    "The initial weights equal the final ones, so the prior may have seen the data. Take them "
    "before training."
)
_UNKNOWN = (
    "`initial` lacks {}, which may have been learnt from the data. Add its value before training "
    "to `initial`."
)
_LEARNT_BUFFERS = (
    "The theorem covers trainable weights only, and training also changes {}, as batch norm does. "
    "risk_twin certifies such a network."
)


class Posterior(FinalProbe):
    """For the optimized stochastic network Q of each seed: its `kl` to the prior, and its errors.

    `prior_choice` is the price in nats of the prior's scales. `train_errors` is the mean error of
    `draws` independent draws of Q. It and `sizes` are (seeds, 2): over all training examples, and
    over the first of each distinct input. `repeats` is `Dataset.repeats`.
    """

    name = "posterior"

    def array_specs(self) -> dict[str, ArraySpec]:
        numbers = dict.fromkeys(("kl", "prior_choice", "draws", "test_error"), ArraySpec())
        return numbers | dict.fromkeys(("train_errors", "sizes", "repeats"), ArraySpec((2,)))

    def cost(self) -> Cost:
        settings = self.setup.config.probes.of(PosteriorSettings)
        return Cost(settings.steps * _BATCH + (settings.draws or _WEIGHT_DRAWS) * _EXAMPLES_A_DRAW)

    def obstacle(self) -> str | None:
        setup = self.setup
        unknown = [_UNKNOWN.format(name) for name in setup.unknown_at_start[:1]]
        # Any other buffer that training changes shows only after it.
        statistics = [name for name in setup.template[1] if name.endswith("running_mean")]
        learnt = statistics[:1] if setup.traits.coupled and setup.facts.steps else []
        return all_of(*map(_LEARNT_BUFFERS.format, learnt), *unknown)

    def phase(self) -> Phase:
        return replace(super().phase(), largest_stack=4)

    def on_seed_end(self, stack: Stack) -> None:
        start, initial = self.setup.initial_tensors(stack.rows)
        if all(torch.equal(value, start[name]) for name, value in stack.weights.items()):
            raise Obstacle(_UNMOVED)
        for name, value in stack.buffers.items():
            if not torch.equal(value.nan_to_num(), initial[name].nan_to_num()):
                raise Obstacle(_LEARNT_BUFFERS.format(name))
        require_independent_outputs(stack)
        stack.spread(
            lambda whole, place: self._record(whole.select([place])), list(range(len(stack.seeds)))
        )

    def measure(self, stack: Stack) -> Tensors:
        """`stack` has one seed."""
        settings, train = self.setup.config.probes.of(PosteriorSettings), stack.samples.train
        stack.seed_randomness(self.name)
        # The batch shapes the posterior, so it must not depend on a GPU or on its free memory.
        traits, values = stack.network.traits, pass_values(torch.device("cpu"))
        batch = min(_BATCH, max(32, values // max(1, traits.activations)))
        posterior = GaussianPosterior(stack, self.setup.initial_tensors(stack.rows)[0], batch)
        inputs = self.setup.dataset.first_copies[train.rows[0].cpu().numpy()]
        distinct = train.part(torch.from_numpy(np.unique(inputs, return_index=True)[1])[None])
        if not _optimize(posterior, train, len(distinct), settings.steps, batch):
            return {}
        posterior.round_prior()

        draws = settings.draws or (_OUTPUT_DRAWS if posterior.is_perceptron else _WEIGHT_DRAWS)
        at_once = 4 * batch if posterior.is_perceptron else 1
        if posterior.stacks_draws and not posterior.is_perceptron:
            at_once += values // (4 * traits.size + _EXAMPLES_A_DRAW * traits.activations)
        errors = [_error(posterior, train, draws, at_once)] * 2
        if len(distinct) < len(train):
            errors[1] = _error(posterior, distinct, draws, at_once)
        found = {
            "kl": float(posterior.kl(torch.float64)),
            "prior_choice": len(stack.weights) * math.log(GRID_SIZE),
            "draws": draws,
            "repeats": self.setup.dataset.repeats,
            "train_errors": errors,
            "sizes": [len(train), len(distinct)],
            "test_error": _error(posterior, stack.samples.test, -(-draws // 4), at_once),
        }
        return {name: torch.tensor([value], dtype=torch.float64) for name, value in found.items()}


class _Adam:
    """The steps of `torch.optim.Adam`, whose class takes a second to import."""

    def __init__(self, parameters: list[Tensor], rate: float) -> None:
        self._parameters, self._rate = parameters, rate
        self._moments = [[torch.zeros_like(each) for each in parameters] for _ in range(2)]
        self._counts = [each.new_zeros(()) for each in parameters]

    @torch.no_grad()
    def step(self, share: float) -> None:
        """At a `share` of the rate."""
        gradients = [cast(Tensor, each.grad) for each in self._parameters]
        first, second = self._moments
        adam(
            *(self._parameters, gradients, first, second, [], self._counts),
            fused=True,
            lr=share * self._rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )


@torch.enable_grad()
def _optimize(posterior: GaussianPosterior, train: Split, n: int, steps: int, batch: int) -> bool:
    """Descend kl⁻¹(q, KL/n), with q the training error. Returns whether all stayed finite.

    The gradient of p = kl⁻¹(q, c) is a positive multiple of that of slope·q + c, with
    slope = ln(p(1 − q)/(q(1 − p))). The surrogate of q is 1 − softmax at the label. The logits are
    standardized for it, since their scale changes no prediction.
    """
    groups = [_Adam(parameters, rate) for parameters, rate in posterior.parameter_groups()]
    errors: list[Tensor] = []
    slope = 1.0
    for step, sharpness in enumerate(np.geomspace(*_SHARPNESS, steps)):
        x, y = _random_examples(posterior, train, batch)
        outputs, backward = posterior.training_outputs(x)
        logits = outputs * (sharpness / outputs.std(1).mean().clamp(min=1e-12))
        surrogate = 1 - logits.softmax(1).gather(1, y[:, None]).mean()
        errors.append((outputs.argmax(1) != y).float().mean())
        if step % _STEPS_A_SLOPE == 0:
            q = float(torch.stack(errors).mean().clamp(1e-3, 0.5))
            # Far from a useful bound the slope would grow with the KL, and keep it large.
            p = float(kl_inverse(q, min(float(posterior.kl()) / n, 0.5)))
            slope, errors = math.log(p * (1 - q) / (q * (1 - p))), []
        backward(slope * surrogate, 1 / n)
        for group in groups:
            group.step((1 + math.cos(math.pi * step / steps)) / 2)
    return bool(posterior.kl().isfinite())


@torch.no_grad()
def _error(posterior: GaussianPosterior, split: Split, draws: int, at_once: int) -> float:
    """The mean error of `draws` independent draws of the network, on random examples."""
    each = 1 if posterior.is_perceptron else _EXAMPLES_A_DRAW
    wrong = torch.zeros((), dtype=torch.int64, device=split.pool.device)
    for done in range(0, draws, at_once):
        x, y = _random_examples(posterior, split, each * min(at_once, draws - done))
        if posterior.is_perceptron:
            outputs = posterior.outputs(x)
        else:
            outputs = posterior.outputs_of_draws(x.unflatten(0, (-1, each))).flatten(0, 1)
        wrong += (outputs.argmax(1) != y).sum()
    return int(wrong) / (each * draws)


def _random_examples(
    posterior: GaussianPosterior, split: Split, size: int
) -> tuple[Tensor, Tensor]:
    generator = posterior.generator
    places = torch.randint(len(split), (size,), generator=generator, device=generator.device)
    return split.pool[split.rows[0, places]], split.labels[0, places]
