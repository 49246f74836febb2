"""The optimized PAC-Bayes certificate (Dziugaite and Roy 2017), which reads only training data.

It certifies a stochastic network that is grown from the run's final weights, not the run's own.
"""

from dataclasses import dataclass, replace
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


_SOURCE = "Dziugaite and Roy 2017"
FAMILY = Family(
    "pacbayes",
    (
        Measure(
            "risk_pacbayes",
            "kl⁻¹(Q's training error, (KL + ln(2√n/δ))/n), for an optimized Gaussian Q",
            _SOURCE,
            bounds="risk",
            target="pacbayes_test_error",
            label="PAC-Bayes certificate",
            headline=True,
        ),
        Measure(
            "pacbayes_test_error",
            "the test error of the stochastic network Q",
            _SOURCE,
            held_out=True,
            label="stochastic net's test error",
        ),
        Measure("pacbayes_kl", "KL(Q‖prior around the initial weights), in nats", _SOURCE),
    ),
    probes=lambda facts: ("posterior",),
    compute=compute,
    obstacle=needs_classes,
    probe_settings={"posterior": PosteriorSettings},
)
