"""What each family's numbers cost the plain way, seed after seed.

A family's function takes a finished run, whose record gives it the schedules and sample sizes. It
times each plain computation once, and adds to a stopwatch what all seeds would take. It returns the
first seed's values of the measures that it finds in full, so that a test can compare them with
gapscope's. The training itself is `Run.training_seconds`.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from gapscope.analysis.arrays import Array
from gapscope.analysis.estimators.power_law import MIN_EIGENVALUES
from gapscope.analysis.estimators.tail_index import increment_index, iterate_index
from gapscope.pipeline.api.study import Study
from gapscope.pipeline.builders.model import is_custom
from gapscope.pipeline.builders.setup import Setup, Surveys, choose_device
from gapscope.pipeline.config.compose import Sweep
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.probes.flatness import part_size
from gapscope.pipeline.probes.topology import Iterates
from gapscope.pipeline.reference.curvature import hessian_trace
from gapscope.pipeline.reference.gradients import (
    backpack_gradients,
    extended,
    half_logdet,
    vmap_gradients,
)
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.reference.trajectory import rescaled_range
from gapscope.pipeline.store.layout import StudyFolder
from gapscope.pipeline.store.study import StudyIndex
from scipy.spatial.distance import pdist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from ..timing import Stopwatch
from ..training import baseline_seconds
from . import estimators, networks
from .networks import losses, outputs

AFTER_TRAINING = ("norms", "flatness", "tails", "topology", "supersample")
_SAMPLED_VALUES = 2**25
_TEST_EXAMPLES = 1000
_SAMPLED_STEPS, _SAMPLED_SERIES, _SAMPLED_COORDINATES = 50, 8, 4096
# For `kernel`: each of ten jackknife groups repeats four steps and the final weights.
_JACKKNIFE_POINTS = 10 * 5


@dataclass(frozen=True)
class Run:
    """A trained run, with its first seed as an ordinary module and tensors."""

    study: Study
    setup: Setup
    surveys: Surveys
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor

    @classmethod
    def stored(cls, config: Config, store: str) -> "Run":
        job = plan_sweep(Sweep([replace(config, store=store)], {})).jobs[0]
        study = Study(StudyIndex(StudyFolder(Path(store)), [job]))
        surveys: Surveys = {}
        setup = Setup.of(job.config, choose_device(config.device), surveys)
        data = vars(study.data(study.runs[0], 0))
        return cls(study, setup, surveys, *(tensor.to(setup.device) for tensor in data.values()))

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def seeds(self) -> int:
        return self.config.seeds

    @property
    def uses_backpack(self) -> bool:
        """BackPACK has no rules for the custom model's layers."""
        return "information" in self.config.measures and not is_custom(self.config)

    def module(self, initial: bool = False) -> nn.Module:
        return self.study.model(self.study.runs[0], 0, initial).to(self.setup.device)

    def probe(self, name: str) -> dict[str, Array]:
        return self.study.probe(self.study.runs[0], name)

    def training_seconds(self) -> float:
        return baseline_seconds(self.setup, self.uses_backpack, 0.5)


def gap(run: Run, watch: Stopwatch) -> dict[str, float]:
    module = run.module()

    count = run.seeds * len(run.probe("gap")["steps"])
    train = watch.add(count, networks.loss_and_error, module, run.x, run.y)
    test = watch.add(count, networks.loss_and_error, module, run.x_test, run.y_test)
    return dict(zip(("loss_gap", "error_gap"), (test - train).tolist(), strict=True))


def information(run: Run, watch: Stopwatch) -> dict[str, float]:
    """For SGLD, beyond the batch log-dets that the BackPACK loop takes in training.

    A whole set's log-dets are exact where gapscope's are, and otherwise by Lanczos quadrature.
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
            watch.add(
                count,
                lambda: networks.whole_half_logdet(
                    gradients_of(facts.batch_size), half_logdet, scale
                ),
            )
        watch.add(
            run.seeds * bins,
            networks.block_half_logdets,
            gradients_of(facts.batch_size),
            half_logdet,
            scale,
        )
        gradients = stored.add((facts.n_train + tested) / sampled, gradients_of, sampled)
    moments, scale = stored.seconds, scale / facts.batch_size
    logdet = half_logdet if exact else networks.stored_half_logdet
    for statistic in (networks.whole_half_logdet, networks.block_half_logdets):
        stored.add(facts.n_train / sampled, statistic, gradients, logdet, scale)
    if not exact:
        module, x, y = run.module(), run.x[:_TEST_EXAMPLES], run.y[:_TEST_EXAMPLES]
        passes.add(facts.n_train / len(x), networks.half_logdets_by_passes, module, x, y, scale)
        if run.uses_backpack:
            with extended(module) as module:
                passes.add((facts.n_train + tested) / len(x), networks.variances, module, x, y)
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
    gradients_of = vmap_gradients(module, losses)
    yield lambda count: gradients_of(run.x[:count], run.y[:count])


def kernel(run: Run, watch: Stopwatch) -> dict[str, float]:
    """Random rows stand in for the seeds' weights. Keeping them until all seeds end is free."""
    facts, points = run.setup.facts, len(run.probe("seed_distances")["steps"])
    weights = np.random.default_rng(0).standard_normal((run.seeds, facts.parameters))

    def embedding(count: int) -> Array:
        one_hot = functional.one_hot(run.y[:count], facts.num_outputs).float()
        return (one_hot.T @ run.x[:count].flatten(1) / count).flatten().cpu().numpy()

    watch.add(run.seeds, embedding, facts.n_train)
    data = np.tile(watch.add(run.seeds * points, embedding, facts.batch_size), (run.seeds, 1))
    watch.add(points + 1, estimators.kernel, data + weights[:, :1])
    of_weights = watch.add(2 * points + 1, estimators.kernel, weights)
    # At a point the standard variant takes six entropies and the published one five. A shuffle
    # changes nine and five.
    entropies = 11 * (points + _JACKKNIFE_POINTS) + 14 * run.config.analysis.shuffles
    watch.add(entropies, estimators.entropy, of_weights)
    return {}


def trajectory(run: Run, watch: Stopwatch) -> dict[str, float]:
    module, vectors = run.module(), run.probe("loss_vectors")["losses"][0]
    watch.add(run.seeds * len(vectors), lambda: losses(outputs(module, run.x), run.y))
    watch.add(run.seeds, estimators.ball_radius, vectors)
    diameter = watch.add(run.seeds, lambda: pdist(vectors).max())

    further, noise, frozen = (
        run.probe(f"{kind}_series") for kind in ("gradient", "noise", "frozen")
    )
    _further_steps(run, watch, further["orders"].shape[2], run.config.optimizer.name)
    x, y = run.x[: run.config.train.batch_size], run.y[: run.config.train.batch_size]
    weights = list(module.parameters())
    # Each frozen batch takes a pass, and so does the second batch of each further step.
    count = run.seeds * (frozen["orders"].shape[2] + noise["signs"].shape[2])
    gradient = watch.add(count, lambda: torch.autograd.grad(losses(module(x), y).mean(), weights))
    for probe, estimate in (
        (further, estimators.whittle),
        (noise, estimators.whittle),
        (frozen, lambda series: rescaled_range(series, "path")),
    ):
        steps = probe["signs" if probe is noise else "orders"].shape[2]
        series = probe["coordinates"].shape[1]
        chosen = torch.from_numpy(probe["coordinates"][0])
        watch.add(run.seeds * steps, lambda at: parameters_to_vector(gradient)[at], chosen)
        count = run.seeds * (1 + probe["shuffled"].shape[1]) * series / _SAMPLED_SERIES
        # The record keeps no series, and the time does not depend on their values.
        sample = np.random.default_rng(0).standard_normal((steps, _SAMPLED_SERIES), np.float32)
        watch.add(count, estimate, sample)
    return {"diameter": diameter}


@torch.no_grad()
def norms(run: Run, watch: Stopwatch) -> dict[str, float]:
    last, first = run.module(), run.module(initial=True)
    watch.add(run.seeds, networks.margins, last, run.x, run.y.cpu())
    hidden = copy.deepcopy(first[1]).double() if isinstance(first[1], nn.Linear) else None
    watch.add(run.seeds, networks.data_norms, run.x.flatten(1), hidden)
    spectral, x = 0.0, run.x[:1]
    for now, then in zip(last, first, strict=True):
        if isinstance(now, nn.Linear | nn.Conv2d):
            watch.add(run.seeds, networks.layer_norms, now.weight, x.shape[2:])
            change = watch.add(
                run.seeds, networks.layer_norms, now.weight - then.weight, x.shape[2:]
            )
            spectral += change[0] ** 2
        x = now(x)
    raw = {
        "dist_spec_init": spectral,
        "path_norm": watch.add(run.seeds, networks.path_norm, last, run.x),
    }
    return {name: (value / len(run.x)) ** 0.5 for name, value in raw.items()}


def flatness(run: Run, watch: Stopwatch) -> dict[str, float]:
    settings, module = run.config.probes, run.module()
    x, y = (each[: settings.perturbation.examples] for each in (run.x, run.y))
    for aware in (False, True):
        watch.add(
            run.seeds,
            networks.perturbation_sigma,
            module,
            x,
            y.cpu(),
            settings.perturbation.draws,
            aware,
        )

    # Each vector has its own part of the test set, and so its own gradient.
    size = part_size(len(run.x_test), settings.hessian.vectors)
    x, y = run.x_test[:size], run.y_test[:size]
    watch.add(run.seeds * settings.hessian.vectors, hessian_trace, module, losses, x, y, 1)

    x, y = (each[: settings.top_eigenvalue.examples] for each in (run.x, run.y))
    tolerance = settings.top_eigenvalue.tolerance
    return {
        "hessian_top_eigenvalue": watch.add(
            run.seeds, networks.top_eigenvalue, module, x, y, tolerance
        )
    }


@torch.no_grad()
def tails(run: Run, watch: Stopwatch) -> dict[str, float]:
    increments = run.probe("projections")["increments"][0]
    steps, _, count = increments.shape
    _further_steps(run, watch, steps)
    weights = [weight for weight in run.module().parameters() if weight.dim() > 1]
    directions = [weight.new_empty(count, weight.numel()).normal_() for weight in weights]
    pairs = list(zip(directions, weights, strict=True))
    watch.add(run.seeds * steps, lambda: [onto @ weight.flatten() for onto, weight in pairs])
    for index in (increment_index, iterate_index):
        watch.add(run.seeds, index, np.moveaxis(increments, 0, -1))
    spectra = [watch.add(run.seeds, networks.spectrum, weight) for weight in weights]
    alphas = [
        watch.add(run.seeds, estimators.power_law_alpha, spectrum)
        for spectrum in spectra
        if len(spectrum) >= MIN_EIGENVALUES
    ]
    return {"pl_alpha": float(np.mean(alphas))} if alphas else {}


@torch.no_grad()
def topology(run: Run, watch: Stopwatch) -> dict[str, float]:
    probe, module = run.probe("iterates"), run.module()
    sizes, examples = probe["sizes"], Iterates(run.setup).examples
    steps, x, y = int(sizes[-1]), run.x[:examples], run.y[:examples]
    _further_steps(run, watch, steps)
    watch.add(run.seeds * steps, networks.read_iterate, module, x, y)

    # Random points stand in for the iterates, in as many dimensions as gapscope keeps.
    points = torch.randn(steps, _SAMPLED_COORDINATES, dtype=torch.float64, device=x.device)
    count = run.seeds * probe["dimensions"].item() / _SAMPLED_COORDINATES
    watch.add(count, lambda: torch.cdist(points, points).cpu())
    watch.add(run.seeds, torch.pdist, torch.randn(steps, examples), 1)
    return {
        f"lifetime_sum_{metric}": watch.add(
            run.seeds, estimators.lifetime_sums, distances[0], sizes
        )[-1]
        for metric in ("euclidean", "loss")
        for distances in [probe[f"distances_{metric}"]]
    }


@torch.enable_grad()
def _further_steps(run: Run, watch: Stopwatch, steps: int, optimizer: str = "sgd") -> None:
    """Time a few steps after training. The estimators read the series in gapscope's record."""
    config, module = replace(run.config.optimizer, name=optimizer), run.module().train()
    shape = _SAMPLED_STEPS, run.config.train.batch_size
    arguments = module, losses, run.x, run.y, config, torch.randint(len(run.x), shape)
    watch.add(run.seeds * steps / _SAMPLED_STEPS, lambda: train(*arguments)[1].item())


def supersample(run: Run, watch: Stopwatch) -> dict[str, float]:
    probe, module = run.probe("pair_predictions"), run.module()
    watch.add(2 * run.seeds, lambda: torch.argmax(outputs(module, run.x), 1))
    predictions, membership = probe["predictions"], probe["membership"]
    first, second = np.moveaxis(predictions != probe["labels"], 2, 0).astype(int)
    variables = {
        "bound_fcmi": predictions @ [run.setup.facts.num_outputs, 1],
        "bound_ecmi": 2 * first + second,
        "bound_loss_difference": second - first + 1,
    }
    count = 1 + run.config.analysis.shuffles
    for single in (first, second):
        watch.add(count, estimators.pair_information, single, membership)
    return {
        name: np.sqrt(2 * watch.add(count, estimators.pair_information, values, membership)).mean()
        for name, values in variables.items()
    }


WAYS: dict[str, Callable[[Run, Stopwatch], dict[str, float]]] = {
    way.__name__: way
    for way in (gap, information, kernel, trajectory, norms, flatness, tails, topology, supersample)
}
