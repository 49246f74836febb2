"""Estimators, bounds, rankings and figures: arrays and frames in, numbers and plots out."""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
