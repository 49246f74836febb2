"""The `probes.` keys: each probe's schedule and size. Each family's docs page has its own."""

from dataclasses import dataclass, field
from typing import Annotated

from ...analysis.ranges import Count, Fraction, Range, Several


@dataclass
class GapSettings:
    points: Several = 11


@dataclass
class BatchGradientSettings:
    bins: Several = 200


@dataclass
class CovarianceSettings:
    points: Several = 20
    seeds_per_point: Several = 6
    exact_up_to: Annotated[int, Range(0, 20_000)] = 512
    tolerance: Fraction = 0.01


@dataclass
class NoisedLossSettings:
    # By default 4, or all of the covariance's if `optimizer.noise_var` is given.
    points: Several | None = None
    draws: Several = 4
    examples: Several = 256


@dataclass
class HessianSettings:
    vectors: Several = 64


@dataclass
class SeedDistanceSettings:
    points: Several = 100


@dataclass
class LossVectorSettings:
    points: Several = 24


@dataclass
class SnapshotSettings:
    points: Several | None = None


@dataclass
class GradientSeriesSettings:
    steps: Several = 1024
    series: Several = 4096


@dataclass
class NoiseSeriesSettings:
    # By default a quarter of `gradient_series.series`, whose steps it shares.
    series: Several | None = None


@dataclass
class FrozenSeriesSettings:
    steps: Several = 1000
    series: Several = 4096


@dataclass
class ProjectionSettings:
    steps: Several = 1024
    directions: Several = 10


@dataclass
class IterateSettings:
    steps: Several = 1000
    examples: Several | None = None
    dimensions: Several = 32768


@dataclass
class PerturbationSettings:
    draws: Count = 10
    examples: Several = 5000


@dataclass
class EigenvalueSettings:
    examples: Several = 5000
    tolerance: Fraction = 0.001


@dataclass
class ProbeSettings:
    """One field for each probe that has settings, under the probe's name."""

    gap: GapSettings = field(default_factory=GapSettings)
    batch_gradients: BatchGradientSettings = field(default_factory=BatchGradientSettings)
    covariance: CovarianceSettings = field(default_factory=CovarianceSettings)
    noised_losses: NoisedLossSettings = field(default_factory=NoisedLossSettings)
    hessian: HessianSettings = field(default_factory=HessianSettings)
    seed_distances: SeedDistanceSettings = field(default_factory=SeedDistanceSettings)
    loss_vectors: LossVectorSettings = field(default_factory=LossVectorSettings)
    snapshots: SnapshotSettings = field(default_factory=SnapshotSettings)
    gradient_series: GradientSeriesSettings = field(default_factory=GradientSeriesSettings)
    noise_series: NoiseSeriesSettings = field(default_factory=NoiseSeriesSettings)
    frozen_series: FrozenSeriesSettings = field(default_factory=FrozenSeriesSettings)
    projections: ProjectionSettings = field(default_factory=ProjectionSettings)
    iterates: IterateSettings = field(default_factory=IterateSettings)
    perturbation: PerturbationSettings = field(default_factory=PerturbationSettings)
    top_eigenvalue: EigenvalueSettings = field(default_factory=EigenvalueSettings)
