"""Stochastic Lanczos quadrature for ½ log det(I + A), with A positive semi-definite.

For a Rademacher vector z, zᵀ f(A) z is unbiased for tr f(A) (Hutchinson). Lanczos steps bracket it
for f = log(1 + x): the Gauss rule lies above, and the Gauss-Radau rule with a node at the
spectrum's lower end lies below (Golub and Meurant). The known tr A is a control variate: f's chord
up to the top eigenvalue is summed exactly, and only the rest is left to chance. A multiple of A has
the same weights and that multiple of the nodes, so one pass serves for all multiples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MOST_STEPS = 128
_FIRST_CHECK = 4
# Just below zero, where no eigenvalue is, so that the Radau rule exists for a singular A.
_LOWER_END = -0.01


@dataclass(frozen=True)
class Bracket:
    """An upper estimate, how far below it the vector's exact value may lie, and a bound on the
    standard deviation over vectors."""

    upper: Tensor
    width: Tensor
    deviation: Tensor

    def anchored(self, known: Tensor, exact: Tensor) -> "Bracket":
        """These (seeds, factors, groups) estimates, given the `exact` values at one factor.

        The (seeds, factors) mask `known` marks that factor. The same vectors serve all factors, so
        the error there is a control variate for the rest.
        """
        known = known[..., None].expand_as(self.upper)
        place = known.int().argmax(1, keepdim=True)
        upper, width, deviation = (each.gather(1, place) for each in vars(self).values())
        # The quadrature's bias is taken off first, so that it is not mistaken for chance.
        bias = ((upper - exact) / width).nan_to_num(0).clamp(0, 1)
        chance = ((upper - exact - bias * width) / deviation).nan_to_num(0).clamp(-3, 3)
        upper = (self.upper - bias * self.width - chance * self.deviation).clamp(min=0)
        upper = exact.where(known, upper)
        return Bracket(
            upper, self.width.masked_fill(known, 0), self.deviation.masked_fill(known, 0)
        )


def half_logdet_bracket(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    traces: Tensor,
    groups: Tensor,
    tolerance: float,
    factors: Tensor,
) -> Bracket:
    """(seeds, factors, groups) estimates from the vectors `start`, (seeds, matrices, size).

    `multiply` applies each matrix to its vector, `traces` is (seeds, matrices), and the zero-one
    (matrices, groups) says whose log-dets are added up. The matrices are multiplied by each of the
    (seeds, factors) `factors`. A seed ends once the widths at its first factor are within
    `tolerance` of the estimates, whatever the other seeds still need.
    """
    squared_norm = start.square().sum(2).double()
    basis = (start / start.norm(dim=2, keepdim=True))[:, :, None]
    alphas: list[Tensor] = []
    betas: list[Tensor] = []
    result = squared_norm.new_full((3, *factors.shape, groups.shape[1]), torch.nan)
    unsettled = torch.ones(len(start), dtype=torch.bool, device=start.device)
    last = min(MOST_STEPS, start.shape[2])
    for step in range(1, last + 1):
        image = multiply(basis[:, :, -1])[:, :, None]
        overlaps = image @ basis.mT
        residual = image - overlaps @ basis
        beta = residual.norm(dim=3, keepdim=True)
        # Once the Krylov space is exhausted, what remains is rounding.
        beta = beta.where(beta > 1e-5 * image.norm(dim=3, keepdim=True), 0)
        alphas.append(overlaps[:, :, 0, -1].double())
        betas.append(beta[:, :, 0, 0].double())
        if step == last or (step >= _FIRST_CHECK and step % (1 + step // 16) == 0):
            tridiagonal = torch.stack(alphas, 2), torch.stack(betas, 2)
            found = _estimate(*tridiagonal, squared_norm, traces, factors)
            found = found @ groups.to(found)
            result[:, unsettled] = found[:, unsettled]
            unsettled &= (found[1, :, 0] > tolerance * found[0, :, 0]).any(1)
            if not unsettled.any():
                break
        residual -= (residual @ basis.mT) @ basis
        basis = torch.cat([basis, (residual / beta).where(beta > 0, 0)], 2)
    return Bracket(*result)


def _estimate(
    alphas: Tensor, betas: Tensor, squared_norm: Tensor, traces: Tensor, factors: Tensor
) -> Tensor:
    """A `Bracket`'s fields, (3, seeds, factors, matrices). NaN where the inputs are not finite."""
    alphas, betas, squared_norm = alphas[:, None], betas[:, None], squared_norm[:, None]
    finite = (alphas + betas).isfinite().all(-1, keepdim=True)
    alphas, betas = alphas.where(finite, 0), betas.where(finite, 0)
    nodes, weights, ends = _gauss(alphas, betas[..., :-1])
    corner = _LOWER_END + betas[..., -1:].square() * (ends / (nodes - _LOWER_END)).sum(-1, True)
    radau_nodes, radau_weights, _ = _gauss(torch.cat([alphas, corner], -1), betas)
    nodes, radau_nodes = (each * factors[..., None, None] for each in (nodes, radau_nodes))
    logs = nodes.log1p()
    width = (weights * logs).sum(-1) - (radau_weights * radau_nodes.log1p()).sum(-1)

    top = nodes[..., -1:].clamp(min=1e-300)
    slope = top.log1p() / top
    rest = logs - slope * nodes
    mean = (weights * rest).sum(-1)
    upper = squared_norm * mean + slope[..., 0] * traces[:, None] * factors[..., None]
    # Each node stands for an eigenvalue at least, even if this vector nearly missed it.
    counts = (squared_norm[..., None] * weights).clamp(min=1)
    variance = 2 * (counts * (rest - mean[..., None]).square()).sum(-1)
    fields = torch.stack([upper, squared_norm * width.clamp(min=0), variance.sqrt()]) / 2
    return fields.where(finite[..., 0], torch.nan)


def _gauss(diagonal: Tensor, beside: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes of a tridiagonal matrix, and its eigenvectors' first and last squared entries."""
    nodes, vectors = torch.linalg.eigh(diagonal.diag_embed() + beside.diag_embed(-1))
    return nodes.clamp(min=0), vectors[..., 0, :].square(), vectors[..., -1, :].square()
