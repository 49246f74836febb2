"""`gapscope extend`: adding measures, plugins or seeds to every run of a study."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.checks import check_config, check_launcher
from ..config.compose import compose_sweep, parse_axes
from ..store.guards import check_folder
from ..store.study import EXTEND, open_study
from ..support.default_device import cpu_by_default
from ..support.errors import UserError, nearest
from .sweep import carry_out, summary_of

if TYPE_CHECKING:
    import pandas as pd

    from ..reporting.write import Report

# The keys and groups that `extend` takes. The last two say where the same data now lies.
_KEYS = (
    *("measures", "plugins", "seeds", "first_seed", "probes", "analysis"),
    *("launcher", "site", "device", "store", "data.root", "data.path"),
)
_TRAINING = ("data", "model", "optimizer", "train", "experiment", "task", "scale", "stand_in")


def extend(
    out: str | Path | None = None, overrides: Sequence[str] = (), config_dir: str | None = None
) -> "pd.DataFrame":
    """Do what `gapscope extend OUT OVERRIDES` would. It returns and raises as `run` does."""
    if isinstance(overrides, str):
        overrides = shlex.split(overrides)
    return summary_of(extend_study(out, overrides, config_dir))


@cpu_by_default()
def extend_study(
    out: str | Path | None, overrides: Sequence[str], config_dir: str | None
) -> "Report | None":
    """There is no report yet if the work was left to a cluster."""
    study = open_study(out)
    _check_keys(overrides, study.folder.path)
    sweep = compose_sweep(overrides, False, config_dir)
    (given,) = sweep.configs
    check_config(given)
    check_launcher(given.launcher, sweep.typed)
    if "store" in sweep.typed:
        check_folder("store", given.store)
    # These import torch, which a mistyped key should not wait for.
    from ..jobs.extension import plan_extension
    from ..reporting.read import with_versions

    flags = ["--config-dir", config_dir] if config_dir else []
    command = EXTEND + shlex.join([str(study.folder.path), *flags, *overrides])
    return carry_out(plan_extension(with_versions(study), sweep, command), sweep, command)


def _check_keys(overrides: Sequence[str], out: Path) -> None:
    for key, axis in parse_axes(overrides).items():
        group = key.partition(".")[0]
        if key not in _KEYS and group in _TRAINING:
            raise UserError(
                f"'{axis.text}' would change how the runs train, and extend only adds to them. For "
                f"new settings in this study, give it to `gapscope run` with "
                f"{shlex.quote(f'out={out}')}."
            )
        if key not in _KEYS and group not in _KEYS:
            raise UserError(f"extend does not take '{key}'. {nearest(key, _KEYS)}")
        if len(axis.values) > 1:
            raise UserError(
                f"'{axis.text}' gives {key} several values, and extend takes one. A list is "
                "written as in 'measures=[norms,flatness]'."
            )
