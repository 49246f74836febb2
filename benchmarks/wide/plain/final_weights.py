"""The families `norms` and `flatness`, for nets without batch norm."""

import copy

import torch
from gapscope.analysis.estimators.pac_bayes import EPSILON, search_sigma
from gapscope.pipeline.probes.flatness import part_size
from gapscope.pipeline.reference.curvature import hessian_trace
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..case import Stopwatch
from .run import Run, losses, outputs


@torch.no_grad()
def norms(run: Run, watch: Stopwatch) -> dict[str, float]:
    last, first = run.module(), run.module(initial=True)
    watch.times(run.seeds, _margins, last, run.x, run.y.cpu())
    hidden = copy.deepcopy(first[1]).double() if isinstance(first[1], nn.Linear) else None
    watch.times(run.seeds, _data_norms, run.x.flatten(1), hidden)
    spectral, x = 0.0, run.x[:1]
    for now, then in zip(last, first, strict=True):
        if isinstance(now, nn.Linear | nn.Conv2d):
            watch.times(run.seeds, _layer_norms, now.weight, x.shape[2:])
            change = watch.times(run.seeds, _layer_norms, now.weight - then.weight, x.shape[2:])
            spectral += change[0] ** 2
        x = now(x)
    raw = {"dist_spec_init": spectral, "path_norm": watch.times(run.seeds, _path_norm, last, run.x)}
    return {name: (value / len(run.x)) ** 0.5 for name, value in raw.items()}


def _margins(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = outputs(module, x)
    return logits[torch.arange(len(y)), y] - logits.scatter(1, y[:, None], -torch.inf).amax(1)


def _data_norms(x: Tensor, layer: nn.Module | None) -> list[Tensor]:
    """Of the inputs and of a first linear layer's output, in float64 as gapscope takes them."""
    found = []
    for part in map(Tensor.double, x.split(500)):
        found += [part.norm(dim=1), part.abs().amax(1)]
        found += [] if layer is None else [layer(part).relu().norm(dim=1)]
    return [each.cpu() for each in found]


def _layer_norms(weight: Tensor, image: torch.Size) -> list[float]:
    """The operator norm comes first."""
    weight = weight.double()
    matrix = weight.flatten(1)
    found = [torch.linalg.matrix_norm(matrix, kind) for kind in (2, "fro", torch.inf)]
    if weight.dim() == 4:
        size = [max(sides) for sides in zip(image, weight.shape[2:], strict=True)]
        transform = torch.fft.rfft2(weight, size).permute(2, 3, 0, 1)
        found.insert(0, torch.linalg.matrix_norm(transform, 2).max())
    return [float(each) for each in (*found, matrix.norm(dim=1).sum())]


def _path_norm(module: nn.Module, x: Tensor) -> float:
    squared = copy.deepcopy(module).double()
    for weight in squared.parameters():
        weight.square_()
    return float(squared(torch.ones_like(x[:1], dtype=torch.float64)).sum())


def flatness(run: Run, watch: Stopwatch) -> dict[str, float]:
    settings, module = run.config.probes, run.module()
    x, y = (each[: settings.perturbation.examples] for each in (run.x, run.y))
    for aware in (False, True):
        watch.times(run.seeds, _sigma, module, x, y.cpu(), settings.perturbation.draws, aware)

    # Each vector has its own part of the test set, and so its own gradient.
    size = part_size(len(run.x_test), settings.hessian.vectors)
    x, y = run.x_test[:size], run.y_test[:size]
    watch.times(run.seeds * settings.hessian.vectors, hessian_trace, module, losses, x, y, 1)

    x, y = (each[: settings.top_eigenvalue.examples] for each in (run.x, run.y))
    tolerance = settings.top_eigenvalue.tolerance
    return {"hessian_top_eigenvalue": watch.times(run.seeds, _top, module, x, y, tolerance)}


@torch.no_grad()
def _sigma(module: nn.Module, x: Tensor, y: Tensor, draws: int, aware: bool) -> float:
    """By gapscope's own bisection, so that both evaluate about as many nets."""
    module = copy.deepcopy(module)
    values = parameters_to_vector(module.parameters())
    noise = torch.randn(draws, len(values), device=values.device)

    def accuracy(at: Tensor) -> float:
        vector_to_parameters(at, module.parameters())
        return float((outputs(module, x).argmax(1) == y).float().mean())

    search = search_sigma(accuracy(values), draws)
    sigma, draw = next(search)
    try:
        while True:
            spread = ((sigma * values) ** 2 + EPSILON**2).sqrt() if aware else sigma
            sigma, draw = search.send(accuracy(values + spread * noise[draw]))
    except StopIteration as end:
        return end.value[0]


def _top(module: nn.Module, x: Tensor, y: Tensor, tolerance: float) -> float:
    """By ARPACK's Lanczos. PyHessian's power iteration has no bound on its error."""
    weights = list(module.parameters())
    gradient = torch.autograd.grad(losses(module(x), y).mean(), weights, create_graph=True)
    flat = parameters_to_vector(gradient)

    def product(vector: object) -> object:
        image = torch.autograd.grad(flat, weights, flat.new_tensor(vector), retain_graph=True)
        return torch.cat([each.flatten() for each in image]).cpu().numpy()

    hessian = LinearOperator((len(flat), len(flat)), product, dtype="float32")
    return float(eigsh(hessian, 1, which="LA", ncv=10, tol=tolerance, return_eigenvectors=False)[0])
