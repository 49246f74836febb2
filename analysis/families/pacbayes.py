"""The optimized PAC-Bayes certificate (Dziugaite and Roy 2017), which reads only training data.

It certifies a stochastic network that is grown from the run's final weights, not the run's own.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np

from ..arrays import Array
from ..estimators.certificates import pac_bayes_limit
from ..ranges import Count, Range
from ..record import Record
from ..results import CommonSettings, Family, Measure, Result
from .shared import certificate, needs_classes

_NOT_FINITE = "The search for a stochastic network met outputs that are not finite."


@dataclass
class PosteriorSettings:
    steps: Annotated[int, Range(1, 1_000_000)] = 2000
    # By default 200,000 for a perceptron, whose draws cost little, and otherwise 10,000.
    draws: Count | None = None


def compute(record: Record, settings: CommonSettings) -> list[Result]:
    """`train_errors` and `sizes` are (seeds, 2): over all examples, and over distinct inputs."""
    probe = record.probes["posterior"]
    sizes, test_error = probe["sizes"], probe["test_error"]
    complexity = (probe["kl"] + probe["prior_choice"])[:, None]
    errors, draws = probe["train_errors"], probe["draws"][:, None]

    def limit(delta: Array) -> Array:
        return pac_bayes_limit(errors, draws, complexity, sizes, delta[:, None]).max(1)

    read = "from the training set alone"
    subject = "True error of a stochastic network grown from the trained one"
    risk = certificate(
        "risk_pacbayes", limit, probe["repeats"], test_error, settings.delta, read, subject
    )
    # The test set is shared, so its sampling error does not average out over the seeds.
    mean = np.nanmean(test_error) if np.isfinite(test_error).any() else np.nan
    shared = np.sqrt(mean * (1 - mean) / record.facts.n_test)
    return [
        replace(risk, undefined=_NOT_FINITE),
        Result("pacbayes_test_error", test_error, shared_error=shared, undefined=_NOT_FINITE),
        Result("pacbayes_kl", probe["kl"], undefined=_NOT_FINITE),
    ]


_SYMBOLS = {
    "kl⁻¹": "the largest error rate whose `kl` from the first argument is at most the second",
    "e_train": "the mean training error of `N` draws of `Q`",
    "e_test": "the mean test error of draws of `Q`",
    "N": "the number of draws, probes.posterior.draws",
    "Q": "a Gaussian over the weights, which starts at the trained ones and is then optimized",
    "P": "the prior, a Gaussian around the initial weights",
    "KL": "the Kullback-Leibler divergence, in nats",
    "T": "the number of weight tensors, each of which picks one of 1,024 scales for its prior",
}
_measure = partial(Measure, source="Dziugaite and Roy 2017", symbols=_SYMBOLS)
FAMILY = Family(
    "pacbayes",
    (
        _measure(
            "risk_pacbayes",
            "kl⁻¹(kl⁻¹(e_train, log(1/(0.2·δ))/N), (KL(Q‖P) + T·log 1024 + log(2·√n/(0.8·δ)))/n)",
            bounds="risk",
            target="pacbayes_test_error",
            headline=True,
            meaning=(
                "An upper confidence limit on the true error of a stochastic network grown from "
                "the trained one, from the training set alone."
            ),
        ),
        _measure(
            "pacbayes_test_error",
            "e_test",
            held_out=True,
            meaning="The test error of the stochastic network that risk_pacbayes certifies.",
        ),
        _measure(
            "pacbayes_kl",
            "KL(Q‖P)",
            meaning="How far the stochastic network of risk_pacbayes lies from its prior.",
        ),
    ),
    probes=lambda facts: ("posterior",),
    compute=compute,
    obstacle=needs_classes,
    probe_settings={"posterior": PosteriorSettings},
)
