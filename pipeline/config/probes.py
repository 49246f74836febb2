"""The `probes.` keys: each probe's schedule and size. Each family's docs page has its own."""

from dataclasses import dataclass, field


@dataclass
class GapSettings:
    points: int = 11


@dataclass
class BatchGradientSettings:
    bins: int = 200


@dataclass
class CovarianceSettings:
    points: int = 20
    seeds_per_point: int = 6
    exact_up_to: int = 512
    tolerance: float = 0.01


@dataclass
class NoisedLossSettings:
    # By default 4, or all of the covariance's if `optimizer.noise_var` is given.
    points: int | None = None
    draws: int = 4
    examples: int = 256


@dataclass
class HessianSettings:
    vectors: int = 64


@dataclass
class SeedDistanceSettings:
    points: int = 100


@dataclass
class LossVectorSettings:
    points: int = 24


@dataclass
class SnapshotSettings:
    points: int | None = None


@dataclass
class GradientSeriesSettings:
    steps: int = 1024
    series: int = 4096


@dataclass
class NoiseSeriesSettings:
    # By default a quarter of `gradient_series.series`, whose steps it shares.
    series: int | None = None


@dataclass
class FrozenSeriesSettings:
    steps: int = 1000
    series: int = 4096


@dataclass
class ProjectionSettings:
    steps: int = 1024
    directions: int = 10


@dataclass
class IterateSettings:
    steps: int = 1000
    examples: int | None = None
    dimensions: int = 32768


@dataclass
class PerturbationSettings:
    draws: int = 10
    examples: int = 5000


@dataclass
class EigenvalueSettings:
    examples: int = 5000
    tolerance: float = 0.001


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
