"""Estimators, bounds, rankings and figures: arrays and frames in, numbers and plots out."""

from .lazy import lazy_names

_MODULES = {
    "kernel_entropy": ".estimators.kernel_information",
    "kernel_mi": ".estimators.kernel_information",
    "kernel_cmi": ".estimators.kernel_information",
    "hurst": ".estimators.hurst_exponent",
    "fractional_noise": ".estimators.fbm",
    "fractional_brownian_motion": ".estimators.fbm",
    "diameter": ".estimators.diameter",
    "enclosing_ball": ".estimators.ball",
    "rank_measures": ".ranking.table",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
