"""The families `trajectory`, `tails` and `topology`, which take more steps after training.

A few steps are timed, and the estimators then read the series in gapscope's record.
"""

from dataclasses import replace

import numpy as np
import torch
from gapscope.analysis.arrays import Array
from gapscope.analysis.estimators.power_law import MIN_EIGENVALUES
from gapscope.analysis.estimators.tail_index import increment_index, iterate_index
from gapscope.pipeline.probes.topology import Iterates
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.reference.trajectory import rescaled_range
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import pdist, squareform
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from ..case import Stopwatch
from . import estimators
from .run import Run, losses, outputs

_SAMPLED_STEPS, _SAMPLED_SERIES, _SAMPLED_COORDINATES = 50, 8, 4096


def trajectory(run: Run, watch: Stopwatch) -> dict[str, float]:
    module, vectors = run.module(), run.probe("loss_vectors")["losses"][0]
    watch.times(run.seeds * len(vectors), lambda: losses(outputs(module, run.x), run.y))
    watch.times(run.seeds, estimators.ball_radius, vectors)
    diameter = watch.times(run.seeds, lambda: pdist(vectors).max())

    further, noise, frozen = (
        run.probe(f"{kind}_series") for kind in ("gradient", "noise", "frozen")
    )
    _steps(run, watch, further["series"].shape[1], run.config.optimizer.name)
    x, y = run.x[: run.config.train.batch_size], run.y[: run.config.train.batch_size]
    weights = list(module.parameters())
    # Each frozen batch takes a pass, and so does the second batch of each further step.
    count = run.seeds * (frozen["series"].shape[1] + noise["series"].shape[1])
    gradient = watch.times(count, lambda: torch.autograd.grad(losses(module(x), y).mean(), weights))
    for probe, estimate in (
        (further, estimators.whittle),
        (noise, estimators.whittle),
        (frozen, lambda series: rescaled_range(series, "path")),
    ):
        _, steps, series = probe["series"].shape
        chosen = torch.from_numpy(probe["coordinates"][0])
        watch.times(run.seeds * steps, lambda at: parameters_to_vector(gradient)[at], chosen)
        count = run.seeds * (1 + probe["shuffled"].shape[1]) * series / _SAMPLED_SERIES
        watch.times(count, estimate, probe["series"][0, :, :_SAMPLED_SERIES])
    return {"diameter": diameter}


@torch.no_grad()
def tails(run: Run, watch: Stopwatch) -> dict[str, float]:
    increments = run.probe("projections")["increments"][0]
    steps, _, count = increments.shape
    _steps(run, watch, steps)
    weights = [weight for weight in run.module().parameters() if weight.dim() > 1]
    directions = [weight.new_empty(count, weight.numel()).normal_() for weight in weights]
    pairs = list(zip(directions, weights, strict=True))
    watch.times(run.seeds * steps, lambda: [onto @ weight.flatten() for onto, weight in pairs])
    for index in (increment_index, iterate_index):
        watch.times(run.seeds, index, np.moveaxis(increments, 0, -1))
    spectra = [watch.times(run.seeds, _spectrum, weight) for weight in weights]
    alphas = [
        watch.times(run.seeds, estimators.power_law_alpha, spectrum)
        for spectrum in spectra
        if len(spectrum) >= MIN_EIGENVALUES
    ]
    return {"pl_alpha": float(np.mean(alphas))} if alphas else {}


def _spectrum(weight: Tensor) -> Array:
    slices = weight.double().reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    return torch.linalg.svdvals(slices).square().flatten().cpu().numpy()


@torch.no_grad()
def topology(run: Run, watch: Stopwatch) -> dict[str, float]:
    probe, module = run.probe("iterates"), run.module()
    sizes, examples = probe["sizes"], Iterates(run.setup).examples
    steps, x, y = int(sizes[-1]), run.x[:examples], run.y[:examples]
    _steps(run, watch, steps)
    watch.times(run.seeds * steps, _read_iterate, module, x, y)

    # Random points stand in for the iterates, in as many dimensions as gapscope keeps.
    points = torch.randn(steps, _SAMPLED_COORDINATES, dtype=torch.float64, device=x.device)
    count = run.seeds * probe["dimensions"].item() / _SAMPLED_COORDINATES
    watch.times(count, lambda: torch.cdist(points, points).cpu())
    watch.times(run.seeds, torch.pdist, torch.randn(steps, examples), 1)
    return {
        f"lifetime_sum_{metric}": watch.times(run.seeds, _lifetime_sums, distances[0], sizes)[-1]
        for metric in ("euclidean", "loss")
        for distances in [probe[f"distances_{metric}"]]
    }


def _read_iterate(module: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return parameters_to_vector(module.parameters()), losses(outputs(module, x), y)


def _lifetime_sums(distances: Array, sizes: Array) -> list[float]:
    square, sums = squareform(distances), []
    for size in sizes:
        chosen = np.sort(np.random.default_rng(size).choice(len(square), size, replace=False))
        subset = squareform(square[chosen][:, chosen], checks=False)
        sums.append(linkage(subset, "single")[:, 2].sum())
    return sums


@torch.enable_grad()
def _steps(run: Run, watch: Stopwatch, steps: int, optimizer: str = "sgd") -> None:
    config, module = replace(run.config.optimizer, name=optimizer), run.module().train()
    shape = _SAMPLED_STEPS, run.config.train.batch_size
    arguments = module, losses, run.x, run.y, config, torch.randint(len(run.x), shape)
    watch.times(run.seeds * steps / _SAMPLED_STEPS, lambda: train(*arguments)[1].item())
