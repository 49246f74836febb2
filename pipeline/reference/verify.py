"""`gapscope verify`: the record of a short run beside the reference's numbers.

Two seeds of the user's config train for two short epochs through the real pipeline. The second is
checked, so that a mix-up between the seeds of a stack shows too.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...analysis.arrays import Array
from ...analysis.estimators.geometry import enclosing_ball
from ...analysis.estimators.hurst import hurst
from ...analysis.families import ProbeSettings, family
from ...analysis.record import SHARED
from ..builders.batches import seed_batch
from ..builders.setup import Setup, choose_device
from ..config.compose import Sweep
from ..config.schema import FULL_BATCH, Config, from_dict
from ..engine.hardware import numerics
from ..engine.optimizers import learning_rate
from ..engine.regularizers import WHOLE_SET, Batch
from ..engine.rng import GaussianNoise
from ..engine.sampling import epoch_order
from ..engine.state import State
from ..jobs.execute import Unattended, complete
from ..jobs.plan import plan_sweep
from ..probes.trajectory import SECOND
from ..store.arrays import read_arrays
from ..store.job import Job
from ..store.tensors import read_tensors
from . import curvature, gradients, trajectory

# The short run's sizes.
_STEPS_PER_EPOCH = 8
_EXAMPLES = 500
_HURST_SERIES = 32
_HESSIAN_VECTORS = 64
_NOISE_DRAWS = 2
# No check reads these probes of the families that the short run measures.
_SKIPPED_PROBES = ("perturbation", "frozen_series")
# The most per-example gradient entries that the reference holds at once.
_MOST_DENSE_VALUES = 3e8
_RANDOM_MASKS = "The model draws random masks, which a reference cannot repeat."


@dataclass(frozen=True)
class Check:
    """The worst pair of values of a comparison, or why it was skipped."""

    name: str
    library: str
    ours: float = np.nan
    reference: float = np.nan
    allowed: float = np.nan
    skipped: str = ""

    @property
    def passed(self) -> bool:
        return abs(self.ours - self.reference) <= self.allowed


def verify(config: Config) -> list[Check]:
    """Every check of a short run of `config`, with those that do not apply marked as skipped."""
    with tempfile.TemporaryDirectory() as store:
        exact, lanczos = _short_jobs(config, Path(store))
        seed = _CheckedSeed(exact)
        with numerics(torch.device("cpu"), seed.setup.network.module, exact=True):
            return [
                *_gradient_checks(seed, lanczos),
                *_curvature_checks(seed),
                *_series_checks(seed),
                *_ball_checks(seed),
            ]


def _short_jobs(config: Config, store: Path) -> list[Job]:
    """Two finished jobs of one run: with the training set's exact log-dets, and with Lanczos's."""

    def planned(config: Config) -> Job:
        job = plan_sweep(Sweep([config], {})).jobs[0]
        kept = {name: key for name, key in job.probes.items() if name not in _SKIPPED_PROBES}
        return replace(job, probes=kept)

    config = replace(config, store=str(store), seeds=2, plugins=[], launcher=Config().launcher)
    data, batch = planned(replace(config, measures=[])).config.data, config.train.batch_size
    assert data.n_train and data.n_test
    batch = _EXAMPLES if batch == FULL_BATCH else batch
    n_train = min(data.n_train, _STEPS_PER_EPOCH * batch, max(_EXAMPLES, batch))
    config = replace(
        config,
        data=replace(data, n_train=n_train, n_test=min(data.n_test, _EXAMPLES)),
        train=replace(config.train, epochs=2, stop_loss=None),
        measures=["information", "trajectory", "flatness"],
    )
    probes = {
        "snapshots": {"points": 2 * _STEPS_PER_EPOCH + 1},
        "gradient_series": {"steps": 128, "series": _HURST_SERIES, "keep": True},
        "hessian": {"vectors": _HESSIAN_VECTORS},
        "noised_losses": {"points": 2, "draws": _NOISE_DRAWS, "examples": max(n_train, _EXAMPLES)},
    }
    sides = [probes | {"covariance": {"exact_up_to": side}} for side in (20_000, 0)]
    jobs = [planned(replace(config, probes=from_dict(ProbeSettings, each))) for each in sides]
    for job in jobs:
        complete(job, Unattended())
    return jobs


class _CheckedSeed:
    """The second seed of a finished job, on the CPU."""

    def __init__(self, job: Job) -> None:
        self.job, self.setup = job, Setup.of(job.config, torch.device("cpu"))
        samples = self.setup.samples.of_seeds(slice(1, 2))
        self.train = samples.train.inputs()[0], samples.train.labels[0]
        self.test = samples.test.inputs()[0], samples.test.labels[0]
        self.number = job.config.first_seed + 1
        # A user's augmentation draws other numbers on another device.
        self._on_device = Setup.of(job.config, choose_device(job.config.device), self.setup.surveys)

    def batch(self, purpose: str, step: int, positions: Tensor | slice) -> Batch:
        """Some of the training examples as the regularizers gave them to a pass, in float64."""
        train = self._on_device.samples.train.of_seeds(slice(1, 2))
        part = train.part(positions if isinstance(positions, slice) else positions[None])
        return seed_batch(self._on_device, 1, part, purpose, step).map(lambda v: _double(v.cpu()))

    def probe(self, name: str, job: Job | None = None) -> dict[str, Array]:
        job = job or self.job
        arrays = read_arrays(job.folder.probe(job.probes[name]))
        return {name: v if name.startswith(SHARED) else v[1] for name, v in arrays.items()}

    def module(self, step: int | None = None) -> nn.Module:
        """The seed's network as it was before `step`, or at the end of training."""
        tensors = State.from_flat(read_tensors(self.job.folder.final)).model_tensors(1)
        if step is not None:
            snapshots = {name: torch.tensor(v) for name, v in self.probe("snapshots").items()}
            tensors |= State.from_flat(snapshots).model_tensors(step)
        return self.setup.network.module_with(tensors)


def _gradient_checks(seed: _CheckedSeed, lanczos: Job) -> Iterator[Check]:
    """The gradient covariance's statistics, of each step's batch and of the training set."""
    setup, facts = seed.setup, seed.setup.facts
    reason = family("information").obstacle(facts)
    if setup.traits.stochastic:
        reason = _RANDOM_MASKS
    if facts.n_train * facts.parameters > _MOST_DENSE_VALUES:
        reason = "The model is too large for dense float64 gradients. Lower its width."
    if reason:
        yield Check("gradient statistics", "BackPACK", skipped=reason)
        return
    loss, phase = setup.network.loss, setup.training
    by_backpack = _backpack_handles(seed)
    library = "BackPACK" if by_backpack else "autograd loop"

    def per_example(step: int, positions: Tensor | slice) -> list[Tensor]:
        purpose = WHOLE_SET if isinstance(positions, slice) else phase.name
        module, batch = seed.module(step).double(), seed.batch(purpose, step, positions)
        if not by_backpack:
            return gradients.looped_gradients(module, loss, batch.x, batch.y, batch.masks)
        with gradients.extended(gradients.masked(module, batch.masks)) as module:
            return gradients.backpack_gradients(module, loss, batch.x, batch.y)

    def statistics(step: int, positions: Tensor | slice, divisor: int) -> dict[str, float]:
        found = per_example(step, positions)
        last = min(step, facts.steps - 1)
        lr = learning_rate(setup.config.optimizer, last, facts.steps, facts.steps_per_epoch)
        return gradients.covariance_statistics(found, lr**2 / facts.noise_var / divisor)

    each_step = []
    for step in range(facts.steps):
        epoch, place = divmod(step, facts.steps_per_epoch)
        order = epoch_order(phase.name, phase.sampling, [seed.number], epoch, facts.n_train)
        each_step.append(statistics(step, order[0].split(facts.batch_size)[place], 1))
    steps = [0, facts.steps // 2, facts.steps]
    whole = [statistics(step, slice(None), facts.batch_size) for step in steps]
    batch, exact = seed.probe("batch_gradients"), seed.probe("covariance")
    estimated = seed.probe("covariance", lanczos)
    for name in each_step[0]:
        ours = batch[name] if name in batch else batch[f"first_{name}"]
        expected = [each[name] for each in each_step]
        yield _compare(f"each step's batch: {name}", library, ours, expected, 1e-4)
    for name in each_step[0]:
        expected = [each[name] for each in whole]
        yield _compare(f"training set: {name}", library, exact[name][steps], expected, 1e-4)
    for name in ("logdet", "layers"):
        # Each point has its own random vectors, so the deviations add in quadrature.
        deviation = np.linalg.norm(estimated[f"{name}_deviation"][steps])
        allowed = 4 * deviation + estimated[f"{name}_width"][steps].sum()
        total = sum(each[name] for each in whole)
        ours = estimated[name][steps].sum()
        yield Check(f"training set: {name}, Lanczos", library, ours, total, allowed + 1e-4 * total)
    if "first_scale" in exact:
        yield from _scale_checks(exact, per_example(facts.steps, slice(None)), library)
    if "noised_losses" in seed.job.probes:
        yield _rise_check(seed)


def _scale_checks(probe: dict[str, Array], last: list[Tensor], library: str) -> Iterator[Check]:
    """The final log-dets at two other noise variances σ².

    The probe stores ½ log det(I + cV) on a grid of c = η²/σ² whose points double. These two points
    make c·tr V about 1/16 and 1.
    """
    octaves = [6, 10]
    scales = [float(probe["first_scale"][-1]) * 2**octave for octave in octaves]
    expected = [gradients.covariance_statistics(last, scale) for scale in scales]
    for name in ("logdet", "layers", "diagonal"):
        ours, exact = probe[f"{name}_by_scale"][-1, octaves], [each[name] for each in expected]
        # The probe may have scaled one exact value along the grid by a rough Lanczos estimate.
        estimated = f"{name}_width" in probe and probe[f"{name}_width_by_scale"][-1].any()
        allowed = 0.15 if estimated else 1e-3
        yield _compare(f"training set: {name}, other σ²", library, ours, exact, allowed)


def _rise_check(seed: _CheckedSeed) -> Check:
    """The rise in training loss when SGD's virtual noise is added to the final weights.

    The reference takes the same draws of the noise as the probe.
    """
    setup, probe, name = seed.setup, seed.probe("noised_losses"), "rise in loss under noise"
    measured = np.flatnonzero(np.isfinite(probe["train_rise"][-1]))
    if not len(measured):
        return Check(name, "plain loop", skipped="The noised losses are not finite.")
    module, loss, (x, y) = seed.module().double(), setup.network.loss, map(_double, seed.train)
    source = GaussianNoise("virtual", [seed.number], setup.traits.size, torch.device("cpu"))
    draws = torch.stack([source.at(number)[0].double() for number in range(_NOISE_DRAWS)])
    with torch.no_grad():
        plain = float(loss(module(x), y).mean())
    expected = [
        float(gradients.noised_losses(module, loss, x, y, deviation * draws).mean()) - plain
        for deviation in np.sqrt(setup.facts.steps * probe["shared.noise_vars"][measured]).tolist()
    ]
    ours = probe["train_rise"][-1, measured]
    return _compare(name, "plain loop", ours, expected, 1e-3, 1e-5 * abs(plain) + 1e-9)


def _backpack_handles(seed: _CheckedSeed) -> bool:
    """Whether BackPACK handles the model. It fails on some layers, and is wrong on shared ones."""
    module, loss = seed.module().double(), seed.setup.network.loss
    batch = seed.batch(WHOLE_SET, 0, slice(2))
    try:
        with gradients.extended(gradients.masked(module, batch.masks)) as copy:
            found = gradients.backpack_gradients(copy, loss, batch.x, batch.y)
    except Exception:
        return False
    looped = gradients.looped_gradients(module, loss, batch.x, batch.y, batch.masks)
    return all(torch.allclose(a, b, 1e-3, 1e-5) for a, b in zip(found, looped, strict=True))


def _curvature_checks(seed: _CheckedSeed) -> Iterator[Check]:
    module, loss = seed.module(), seed.setup.network.loss
    draws = seed.probe("hessian")["test"]
    mean, stderr = curvature.hessian_trace(module, loss, *seed.test, _HESSIAN_VECTORS)
    allowed = 4 * np.hypot(stderr, draws.std(ddof=1) / np.sqrt(len(draws)))
    yield Check("Hessian trace", "PyHessian", draws.mean(), mean, allowed)
    top = curvature.top_eigenvalue(module, loss, *seed.train)
    yield _compare("top eigenvalue", "PyHessian", seed.probe("top_eigenvalue")["value"], top, 0.01)


def _noise_check(seed: _CheckedSeed) -> Check:
    """The gradient noise (g − g′)/√2 of the first two batches after training."""
    setup, probe, name = seed.setup, seed.probe("noise_series"), "gradient noise"
    if setup.traits.stochastic or not probe["measured"]:
        reason = _RANDOM_MASKS if setup.traits.stochastic else "The seed diverged."
        return Check(name, "autograd", skipped=reason)
    phase, module, loss = setup.further_steps(1), seed.module().double(), setup.network.loss

    def gradient(purpose: str) -> Tensor:
        order = epoch_order(purpose, "iid", [seed.number], 0, setup.facts.n_train)
        batch = seed.batch(purpose, 0, order[0, : phase.batch_size])
        return gradients.batch_gradient(
            gradients.masked(module, batch.masks), loss, batch.x, batch.y
        )

    first, second = gradient(phase.name), gradient(SECOND)
    noise = (first - second).numpy() / np.sqrt(2)
    # A deep net's rounding is relative to its largest entries, and TF32 may be on for batch norm.
    allowed = (1e-2 if setup.traits.coupled else 1e-4) * np.abs(noise).max() + 1e-9
    return _compare(name, "autograd", probe["series"][0], noise[probe["coordinates"]], 0, allowed)


def _series_checks(seed: _CheckedSeed) -> Iterator[Check]:
    if seed.setup.facts.full_batch:
        yield Check("gradient noise", "autograd", skipped="A full batch has none.")
        return
    yield _noise_check(seed)
    series = seed.probe("noise_series")["series"][:, :_HURST_SERIES]
    for kind in ("increments", "path"):
        name, ours = f"rescaled range of {kind}", hurst(series, kind, "rescaled_range")
        if ours.ok.any():
            expected = trajectory.rescaled_range(series[:, ours.ok], kind)
            yield _compare(name, "hurst", ours.value[ours.ok], expected, 0, 1e-6)
        else:
            yield Check(name, "hurst", skipped=str(ours.reason[0]))


def _ball_checks(seed: _CheckedSeed) -> Iterator[Check]:
    points = seed.probe("loss_vectors")["losses"]
    if not np.isfinite(points).all():
        yield Check("enclosing ball", "cyminiball", skipped="The seed diverged.")
    elif (radius := trajectory.ball_radius(points)) is None:
        reason = "cyminiball is not installed. `make` installs it where there is a C++ compiler."
        yield Check("enclosing ball", "cyminiball", skipped=reason)
    else:
        yield _compare("enclosing ball", "cyminiball", enclosing_ball(points).radius, radius, 1e-6)


def _compare(
    name: str,
    library: str,
    ours: object,
    reference: object,
    relative: float,
    absolute: float = 1e-9,
) -> Check:
    """The pair of values that uses up most of its tolerance."""
    found, expected = np.ravel(np.asarray(ours)), np.ravel(np.asarray(reference))
    allowed = absolute + relative * np.abs(expected)
    worst = np.argmax(np.abs(found - expected) / allowed)
    return Check(name, library, float(found[worst]), float(expected[worst]), float(allowed[worst]))


def _double(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values
