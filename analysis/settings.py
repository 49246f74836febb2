"""The `analysis.` keys. Changing one never touches a model."""

from dataclasses import dataclass


@dataclass
class AnalysisSettings:
    """How records become tables. Each family's docs page describes its keys."""

    kernel_percentile: float = 15.0
    renyi_order: float = 1.0
    shuffles: int = 200
    published_widths: str | None = None
    hurst_method: str = "whittle"
    zeta: float | None = None
    beta: float | None = None
    tau: float = 0.05
    margin_level: float = 0.1
    conv_spectral_norm: str = "fft"
    lifetime_power: float = 1.0
    bootstrap: int = 200
    gap: str = "auto"
    delta: float = 0.05
