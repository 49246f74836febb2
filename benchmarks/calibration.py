"""Whether `stderr` matches how a loss or a gap scatters when the same run gets other data."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from .training import tables_of

# From a draw's number to its x, x_test, y and y_test.
Draw = Callable[[int], Sequence[np.ndarray]]
_MEASURES = ["loss_gap", "error_gap", "test_loss", "test_error", "train_loss", "train_error"]
_MEASURES += ["info_logdet", "info_variance", "bound_logdet", "path_norm", "fro_dist"]


def digits_split(number: int) -> Sequence[np.ndarray]:
    """A pool of 1,297 digits and a test set of 500."""
    x, y = load_digits(return_X_y=True)
    images = x.reshape(-1, 1, 8, 8).astype(np.uint8)
    return train_test_split(images, y, test_size=500, stratify=y, random_state=number)


def fresh_classes(number: int) -> Sequence[np.ndarray]:
    """New examples of four overlapping Gaussians: 200 in the pool, and 2,000 for testing."""
    random = np.random.default_rng(number)
    y = random.integers(4, size=2200)
    x = 2.5 * np.eye(20)[y] + random.standard_normal((len(y), 20))
    return x[:200], x[200:], y[:200], y[200:]


def fresh_regression(number: int) -> Sequence[np.ndarray]:
    """New examples of a noisy curve: 300 in the pool, and 300 for testing."""
    random = np.random.default_rng(number)
    x = random.standard_normal((600, 5))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * random.standard_normal(len(x))
    return x[:300], x[300:], y[:300], y[300:]


_FITTED = "optimizer.lr=0.2 train.epochs=100"
CASES: dict[str, tuple[Draw, str]] = {
    "digits, half the pool": (digits_split, "data.n_train=648"),
    "digits, the whole pool": (digits_split, "data.n_train=1297"),
    "digits, one seed": (digits_split, "data.n_train=648 seeds=1"),
    "digits, label noise": (digits_split, "data.n_train=648 data.label_noise=0.4"),
    "digits, a supersample": (digits_split, "data.n_train=200 train.supersample=true"),
    "digits, other measures": (
        digits_split,
        "data.n_train=648 optimizer=sgld measures=[information,norms]",
    ),
    "fresh classes, the whole pool": (fresh_classes, "data.n_train=200"),
    "fresh classes, the whole pool memorized": (fresh_classes, f"data.n_train=200 {_FITTED}"),
    "fresh classes, half the pool memorized": (fresh_classes, f"data.n_train=100 {_FITTED}"),
    "fresh regression": (
        fresh_regression,
        "data.n_train=300 data.standardize=false optimizer.lr=0.05",
    ),
}


def summaries(draw: Draw, overrides: Sequence[str], draws: int) -> pd.DataFrame:
    """The summary of the same run on each of `draws` data sets, with other seeds on each."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.npz") for number in range(draws)]
        for number, path in enumerate(paths):
            x, x_test, y, y_test = draw(number)
            np.savez(path, x=x, y=y, x_test=x_test, y_test=y_test)
        files = ",".join(json.dumps(str(path)) for path in paths)
        words = ["data=npz", f"data.path={files}", f"store={json.dumps(folder)}", "measures=[]"]
        sweep = compose_sweep([*words, *overrides])
        for number, config in enumerate(sweep.configs):
            config.first_seed = number * config.seeds
        return tables_of(plan_sweep(sweep).jobs, folder).summary


def calibration(summary: pd.DataFrame) -> pd.DataFrame:
    """For each measure: the `scatter` of its means, its typical errors, and the intervals that
    `hold` the overall mean."""
    rows = summary[summary.measure.isin(_MEASURES)]
    names = [rows.measure, rows.variant]
    miss = rows["mean"] - rows["mean"].groupby(names).transform("mean")
    found = rows[["stderr", "stderr_seeds"]].pow(2).groupby(names).mean().pow(0.5)
    found.insert(0, "scatter", rows["mean"].groupby(names).std())
    return found.assign(hold=(miss.abs() <= 1.96 * rows.stderr).groupby(names).sum())


def compare(only: str | None = None, draws: int = 40) -> None:
    print(f"  `hold` counts the {draws} intervals mean ± 1.96 stderr that hold the overall mean.")
    for name, (draw, overrides) in CASES.items():
        if only is None or only in name:
            table = calibration(summaries(draw, overrides.split(), draws))
            print(f"\n  {name}: {overrides}\n{table.to_string(float_format='%.4f')}", flush=True)
