"""The measures of the family `information`, with their words, formulas and symbols."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ..results import Measure
from .shared import HESSIAN_TRACE

_PAPER = "Dong et al. 2023"
_SYMBOLS = {
    "Σ_t": (
        "the sum over the training steps, in nats. Under train.stop_loss, all but info_shift gain "
        "the log of train.epochs, for what the stopping time reveals"
    ),
    "Σ_j": "the sum over the parameters",
    "Σ_k": "the sum over the parameter tensors",
    "c": "`η²/σ²`",
    "η": "the step's learning rate",
    "σ": (
        "the standard deviation of the noise that a step adds to each weight, the root of "
        "optimizer.noise_var. SGD adds none, and is analysed as if it did"
    ),
    "Id": "the identity matrix",
    "b": "the batch size",
    "V": "`C/b`, the covariance of a batch's mean gradient",
    "V_k": "the block of `V` for one tensor",
    "V_jj": "the diagonal entry of `V` for one parameter",
    "C": "the covariance of single examples' gradients over the whole training set",
    "B": "the covariance of single examples' gradients within the step's own batch",
    "B_k": "the block of `B` for one tensor",
    "B_jj": "the diagonal entry of `B` for one parameter",
    "L": "the largest squared norm of any example's gradient in training",
    "s": (
        "the shift: the squared distance between the mean gradients of the training set and the "
        "test set, less the test set's sampling variance"
    ),
    "R": "half the range of single examples' losses, held-out ones too, at its largest over seeds",
    "F": (
        "0 for SGLD, and `flatness_term` for SGD. Unless optimizer.noise_var is given, an SGD "
        "bound takes all its terms at the `σ` that makes it least"
    ),
    "F_hessian": "0 for SGLD, and `½·T·σ²·max(hessian_trace, 0)` for SGD",
    "T": "the number of training steps",
    "rise_train": (
        "how much the mean training loss rises once each weight gets Gaussian noise of variance "
        "`T·σ²`, at the `σ` of bound_logdet"
    ),
    "rise_test": "the same rise of the mean test loss",
}
_measure = partial(Measure, symbols=_SYMBOLS)


class Term(NamedTuple):
    """One way to bound what a step reveals. It gives `info_NAME` and `bound_NAME`."""

    read_from: str  # in words
    standard: str
    published: str
    source: str
    # The information in the standard bound, if that is not `_SHIFTED`.
    in_bound: str = ""


_SHIFTED = "min({} + info_shift, info_dispersion)"
TERMS = {
    "logdet": Term(
        "the whole covariance of the gradients",
        "½ log det(Id + c·V)",
        "½ log det(Id + c·B)",
        f"{_PAPER}, Theorems 2 and 3",
    ),
    "logdet_layers": Term(
        "the covariance of the gradients within each tensor",
        "Σ_k ½ log det(Id + c·V_k)",
        "Σ_k ½ log det(Id + c·B_k)",
        f"{_PAPER}, Proposition 5",
    ),
    "logdet_diagonal": Term(
        "the variance of each parameter's gradient",
        "Σ_j ½ log(1 + c·V_jj)",
        "Σ_j ½ log(1 + c·B_jj)",
        f"{_PAPER}, Remark 3",
    ),
    "variance": Term(
        "the total variance of the gradients",
        "(d/2) log(1 + c·tr V/d)",
        "(d/2) log(1 + c·tr B/d)",
        f"{_PAPER}, Lemma 3",
        "info_dispersion",
    ),
    "trace": Term(
        "the total variance of the gradients, with no logarithm to damp large steps",
        "c·tr V/2",
        "c·tr B/2",
        f"{_PAPER}, Lemma 2",
        "(info_trace + Σ_t c·s/2)",
    ),
    "lipschitz": Term(
        "the largest gradient of any example",
        "(d/2) log(1 + c·L/d)",
        "(d/2) log(1 + c·L/d)",
        f"{_PAPER}, Lemma 1",
        "info_lipschitz",
    ),
    "dispersion": Term(
        "how far the gradients stray from those of held-out data",
        "(d/2) log(1 + c·(tr V + s)/d)",
        "(d/2) log(1 + c·(tr B + s)/d)",
        "Wang and Mao 2021",
        "info_dispersion",
    ),
}
_THEOREM, _LEMMA = f"{_PAPER}, Theorem 1", f"{_PAPER}, Lemma 3"


def measures() -> Iterator[Measure]:
    yield from _parts()
    for name, term in TERMS.items():
        info, held_out = f"info_{name}", name == "dispersion"
        yield _measure(
            info,
            f"Σ_t {term.standard}",
            term.source,
            held_out=held_out,
            meaning=f"How much training can have revealed of its data, from {term.read_from}.",
            published=f"Σ_t {term.published}",
        )
        yield _measure(
            f"bound_{name}",
            f"√(2·R²·{term.in_bound or _SHIFTED.format(info)}/n) + F",
            _THEOREM,
            "loss",
            held_out=held_out,
            headline=name in ("logdet", "variance"),
            meaning=f"An estimated upper bound on the expected loss gap, from {term.read_from}.",
            published=f"√(2·R_batch²·{info}/n) + F_hessian",
        )
    yield _measure(
        "info_shift",
        "Σ_t (d/2) log(1 + c·s/d)",
        f"{_PAPER}, Lemma 8",
        held_out=True,
        meaning="What overfitting adds to the information, as training and test gradients part.",
    )
    yield _measure(
        "info_total",
        f"{_SHIFTED.format('info_logdet')}, at the σ of bound_logdet",
        f"{_PAPER}, Theorems 2 and 3",
        held_out=True,
        meaning="The information that enters bound_logdet, with the part from overfitting.",
    )
    yield from _of_langevin()


def _parts() -> Iterator[Measure]:
    yield _measure(
        "subgaussian_r",
        "R",
        _THEOREM,
        loss_units=True,
        meaning="How widely the loss ranges, which turns information into a bound on the loss gap.",
        published="R_batch",
    )
    yield HESSIAN_TRACE
    yield _measure(
        "flatness_term",
        "max(rise_train, 0) + max(−rise_test, 0)",
        _LEMMA,
        held_out=True,
        loss_units=True,
        meaning="What SGD's bounds pay for treating it as noisy, which is less at a flat minimum.",
        published="½·T·σ²·max(hessian_trace, 0)",
    )
    yield _measure(
        "virtual_noise_var",
        "σ² of bound_logdet",
        _LEMMA,
        held_out=True,
        meaning="The noise that SGD is treated as having: the best one tried, or the one given.",
    )


def _of_langevin() -> Iterator[Measure]:
    yield _measure(
        "bound_second_moment",
        "4·R²·(info_total + log 3)/n",
        _THEOREM,
        "squared_loss",
        meaning="An estimated upper bound on the mean of the squared loss gap, for SGLD.",
        published="4·R_batch²·(info_logdet + log 3)/n",
    )
    yield _measure(
        "bound_high_probability",
        "√(bound_second_moment/δ)",
        f"{_PAPER}, Remark 1",
        "loss",
        meaning="An estimated limit that a single SGLD network's loss gap seldom exceeds.",
        published="√(bound_second_moment/δ)",
    )
    yield _measure(
        "bound_error",
        "√(info_total/(2·n))",
        _THEOREM,
        "error",
        headline=True,
        meaning="An estimated upper bound on the expected error gap, for SGLD.",
        published="√(info_logdet/(2·n))",
    )
