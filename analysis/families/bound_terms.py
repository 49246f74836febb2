"""What turns information into a bound on the loss gap: R, and for SGD the price of its noise.

SGD has no noise, so its theorem is applied to W + Δ, the weights plus a virtual noise. Then

    gap(W) = gap(W + Δ) + rise of the training loss − rise of the test loss.

Lemma 3 of Dong et al. assumes that the test loss does not fall, and puts a second-order expansion
for the other rise. Here both are measured, and a test loss that does fall is paid for. This holds
for any noise variance σ², so a bound takes the best of those that were measured.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array
from ..estimators.information_bounds import expected_gap_bound, flatness_term, loss_rise_term
from ..record import Record, Unavailable
from ..results import PUBLISHED, STANDARD, mean_and_stderr
from ..status import Status
from .gradient_information import GradientInformation, Sum
from .hessian import hessian_trace_results
from .subgaussian import loss_range, subgaussian_r

_NOT_FINITE = (
    "The losses are not finite once the weights have their virtual noise. Lower "
    "optimizer.noise_var, or leave it out."
)


@dataclass(frozen=True)
class Term:
    """Each seed's own (seeds, points) values, and the (points,) value that the run's bound takes.

    `error` is what the spread between seeds does not show, and `shared_error` is the test set's.
    """

    seeds: Array
    value: Array
    error: Array | float = 0.0
    shared_error: Array | float = 0.0

    @classmethod
    def mean(cls, seeds: Array) -> "Term":
        return cls(seeds, mean_and_stderr(seeds)[0])

    @classmethod
    def largest(cls, seeds: Array) -> "Term":
        """Of values that are maxima themselves, the largest scatters as much as any one does."""
        deviation = mean_and_stderr(seeds)[1] * np.sqrt(np.isfinite(seeds).sum(0))
        return cls(seeds, np.fmax.reduce(seeds), np.nan_to_num(deviation))


@dataclass(frozen=True)
class BoundTerms:
    """The terms of √(2R²·information/n) + flatness, at `steps`."""

    steps: Array
    information: Sum
    r: Term
    flatness: Term | None = None
    # For SGD's standard bounds: σ² at each point, and what a reader must know about the last.
    noise_vars: Array | None = None
    note: str = ""


def r_term(record: Record, steps: Array, variant: str) -> Term:
    """R at the weights that training passed through. The theorem needs one R for all of them."""
    seeds = subgaussian_r(record, steps, variant)
    return Term.mean(seeds) if variant == PUBLISHED else Term.largest(seeds)


def hessian_flatness(record: Record, points: Array) -> Term:
    """The paper's ½·t·σ²·tr H after each seed's (seeds, points) steps, with the last Hessian."""
    traces = {result.variant: result for result in hessian_trace_results(record)}
    found = traces.get(PUBLISHED, traces[STANDARD])
    if found.values is None:
        raise Unavailable(found.status, found.note)
    trace, noise_var = found.values, record.facts.noise_var
    mean = flatness_term(points.mean(0), noise_var, mean_and_stderr(trace)[0])
    return Term(flatness_term(points, noise_var, trace[:, None]), mean)


class VirtualNoise:
    """SGD's terms at each measured σ². Its arrays are (variances, seeds, points)."""

    def __init__(self, record: Record) -> None:
        probe, self.facts = record.probes["noised_losses"], record.facts
        self.steps = probe["shared.steps"][1:]  # there is no noise before the first step
        measured = np.isfinite(probe["train_rise"][:, 1:] + probe["test_rise"][:, 1:])
        if not measured.any(2).all():
            raise Unavailable(Status.NOT_APPLICABLE, _NOT_FINITE)
        used = np.flatnonzero(measured.any((0, 1)))
        self.noise_vars = probe["shared.noise_vars"][used]
        self.searched = len(probe["shared.noise_vars"]) > 1
        # Below a seed's lowest σ² its losses hardly change, and that σ² stands in for the rest.
        places = np.maximum(used, measured.argmax(2)[..., None])
        self.arrays = {
            name: np.take_along_axis(probe[name][:, 1:], places, 2).transpose(2, 0, 1).astype(float)
            for name in probe
            if probe[name].ndim == 3
        }
        lowest, highest = loss_range(record, self.steps, STANDARD)
        highest = np.maximum(highest, self.arrays["highest"])
        self.r = (highest - np.minimum(lowest, self.arrays["lowest"])) / 2
        information = GradientInformation(record, self.noise_vars)
        self.sums = information.with_shift()
        self.points = np.searchsorted(information.steps, self.steps)

    def best(self, name: str) -> BoundTerms:
        """The terms of `bound_NAME`, each point at the σ² that makes the run's bound least."""
        rises = self.arrays["train_rise"].mean(1), self.arrays["test_rise"].mean(1)
        information = mean_and_stderr(self.sums[name].totals[..., self.points].swapaxes(0, 1))[0]
        flatness = loss_rise_term(*rises)
        bounds = expected_gap_bound(information, self.r.max(1), self.facts.n_train) + flatness
        best, points = np.nan_to_num(bounds, nan=np.inf).argmin(0), np.arange(len(self.steps))
        at = {key: each[best, :, points].T for key, each in self.arrays.items()}
        # The spread between seeds holds the draws' error, where there is more than one seed.
        error = at["train_rise_error"][0] if len(at["train_rise"]) == 1 else 0.0
        shared = at["test_rise_deviation"].mean(0) / np.sqrt(self.facts.n_test)
        shared = np.where(rises[1][best, points] < 0, shared, 0)
        own = loss_rise_term(at["train_rise"], at["test_rise"])
        terms = BoundTerms(
            self.steps,
            self.sums[name].at(best, self.points),
            Term.largest(self.r[best, :, points].T),
            Term(own, flatness[best, points], error, shared),
            self.noise_vars[best],
        )
        how = "as optimizer.noise_var gives it"
        if self.searched:
            tried = self.noise_vars[np.isfinite(bounds[:, -1])]
            how = f"the best from {tried.min(initial=np.inf):.2g} to {tried.max(initial=0):.2g}"
        return replace(terms, note=f"At σ² = {self.noise_vars[best[-1]]:.3g}, {how}.")
