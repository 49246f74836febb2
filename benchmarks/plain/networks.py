"""Quantities of one network in ordinary PyTorch. The norms suit only nets without batch norm."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from backpack import backpack
from backpack.extensions import Variance
from gapscope.analysis.arrays import Array
from gapscope.analysis.estimators.pac_bayes import EPSILON, search_sigma
from gapscope.pipeline.reference.curvature import hessian_product
from gapscope.pipeline.reference.gradients import diagonal_half_logdet, half_logdet
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.autograd import grad
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

_EVALUATION_BATCH = 500
_LANCZOS_STEPS = 16

# From (examples, size) gradients and a scale c to ½ log det(I + cC) of their covariance C.
HalfLogdet = Callable[[Tensor, float], Tensor | float]


@torch.no_grad()
def outputs(module: nn.Module, x: Tensor) -> Tensor:
    """Returned on the CPU, so that a GPU has finished by the time a stopwatch stops."""
    return torch.cat([module(part) for part in x.split(_EVALUATION_BATCH)]).cpu()


def losses(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits, y.to(logits.device), reduction="none")


def loss_and_error(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = outputs(module, x)
    return torch.stack([losses(logits, y), logits.argmax(1) != y.cpu()]).mean(1)


def whole_half_logdet(gradients: list[Tensor], logdet: HalfLogdet, scale: float) -> float:
    """Of all tensors' per-example gradients together."""
    return float(logdet(torch.cat(gradients, 1), scale))


def block_half_logdets(gradients: list[Tensor], logdet: HalfLogdet, scale: float) -> list[float]:
    """With one block of the covariance for each tensor, and with its diagonal alone."""
    by_tensor = sum(logdet(each, scale) for each in gradients)
    return [float(by_tensor), float(diagonal_half_logdet(gradients, scale))]


def smaller_half_logdet(gradients: Tensor, scale: float) -> Tensor:
    """From the smaller of the Gram matrix and the covariance, which gapscope forms in float64."""
    if len(gradients) <= gradients.shape[1]:
        return half_logdet(gradients, scale)
    covariance = torch.cov(gradients.double().T)
    return torch.eye(gradients.shape[1]).add(covariance, alpha=scale).slogdet()[1] / 2


def stored_half_logdet(gradients: Tensor, scale: float) -> float:
    """A `HalfLogdet` by Lanczos quadrature."""
    return _quadrature(lambda vector: gradients @ (vector @ gradients), gradients[:, 0], scale)


def half_logdets_by_passes(module: nn.Module, x: Tensor, y: Tensor, scale: float) -> list[float]:
    """By Lanczos quadrature, of all tensors together and then of each.

    Each product takes two passes through the net, and forms no example's gradient.
    """
    each, weights = losses(module(x), y), list(module.parameters())
    shares = torch.ones_like(each, requires_grad=True)
    # These are linear in `shares`, so a pass back through them multiplies by the Jacobian.
    sums = grad(each, weights, shares, create_graph=True)

    def multiply(part: slice, vector: Tensor) -> Tensor:
        combined = grad(each, weights[part], vector, retain_graph=True)
        return grad(sums[part], shares, combined, retain_graph=True)[0]

    parts = [slice(None), *(slice(place, place + 1) for place in range(len(weights)))]
    return [_quadrature(partial(multiply, part), each, scale) for part in parts]


def _quadrature(gram_times: Callable[[Tensor], Tensor], like: Tensor, scale: float) -> float:
    """With one random vector shaped as `like`. `gram_times` multiplies by the Gram matrix."""
    count = len(like)
    basis, images = like.new_zeros(_LANCZOS_STEPS + 1, count), like.new_empty(_LANCZOS_STEPS, count)
    basis[0] = torch.randn(count, generator=torch.Generator().manual_seed(0)).sign() / count**0.5
    for step in range(_LANCZOS_STEPS):
        image = gram_times(basis[step] - basis[step].mean())
        images[step] = rest = (image - image.mean()) * (scale / (count - 1))
        for _ in range(2):  # once leaves too much rounding behind
            rest = rest - basis @ rest @ basis
        basis[step + 1] = rest / rest.norm().clamp(min=1e-30)
    nodes, vectors = torch.linalg.eigh(basis[:-1] @ images.T)
    return float(count * (vectors[0].square() * nodes.clamp(min=0).log1p()).sum() / 2)


def variances(module: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    with backpack(Variance()):
        losses(module(x), y).mean().backward()
    return [weight.variance.cpu() for weight in module.parameters()]


def margins(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = outputs(module, x)
    return logits[torch.arange(len(y)), y] - logits.scatter(1, y[:, None], -torch.inf).amax(1)


def data_norms(x: Tensor, layer: nn.Module | None) -> list[Tensor]:
    """Of the inputs and of a first linear layer's output, in float64 as gapscope takes them."""
    found = []
    for part in map(Tensor.double, x.split(500)):
        found += [part.norm(dim=1), part.abs().amax(1)]
        found += [] if layer is None else [layer(part).relu().norm(dim=1)]
    return [each.cpu() for each in found]


def layer_norms(weight: Tensor, image: torch.Size) -> list[float]:
    """The norms of one layer's weight, with its operator norm first."""
    weight = weight.double()
    matrix = weight.flatten(1)
    found = [torch.linalg.matrix_norm(matrix, kind) for kind in (2, "fro", torch.inf)]
    if weight.dim() == 4:
        size = [max(sides) for sides in zip(image, weight.shape[2:], strict=True)]
        transform = torch.fft.rfft2(weight, size).permute(2, 3, 0, 1)
        found.insert(0, torch.linalg.matrix_norm(transform, 2).max())
    return [float(each) for each in (*found, matrix.norm(dim=1).sum())]


def path_norm(module: nn.Module, x: Tensor) -> float:
    squared = copy.deepcopy(module).double()
    for weight in squared.parameters():
        weight.square_()
    return float(squared(torch.ones_like(x[:1], dtype=torch.float64)).sum())


@torch.no_grad()
def perturbation_sigma(module: nn.Module, x: Tensor, y: Tensor, draws: int, aware: bool) -> float:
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


def top_eigenvalue(module: nn.Module, x: Tensor, y: Tensor, tolerance: float) -> float:
    """The Hessian's, by ARPACK's Lanczos. PyHessian's power iteration has no bound on its error."""
    weights, product = list(module.parameters()), hessian_product(module, losses, x, y)
    sizes = [weight.numel() for weight in weights]

    def flat_product(vector: Array) -> Array:
        parts = map(Tensor.view_as, weights[0].new_tensor(vector).split(sizes), weights)
        return torch.cat([each.flatten() for each in product(list(parts))]).cpu().numpy()

    hessian = LinearOperator((sum(sizes), sum(sizes)), flat_product, dtype="float32")
    return float(eigsh(hessian, 1, which="LA", ncv=10, tol=tolerance, return_eigenvectors=False)[0])


def hutchinson_draw(module: nn.Module, x: Tensor, y: Tensor) -> float:
    """vᵀHv for one vector v of random signs. Unlike PyHessian, it needs no copy of the module."""
    signs = [torch.randint_like(weight, 2) * 2 - 1 for weight in module.parameters()]
    images = hessian_product(module, functional.cross_entropy, x, y)(signs)
    return sum(float((image * sign).sum()) for image, sign in zip(images, signs, strict=True))


def spectrum(weight: Tensor) -> Array:
    slices = weight.double().reshape(*weight.shape[:2], -1).permute(2, 0, 1)
    return torch.linalg.svdvals(slices).square().flatten().cpu().numpy()


def read_iterate(module: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return parameters_to_vector(module.parameters()), losses(outputs(module, x), y)
