"""How long report.html takes to make and to open for a large study, whose results are made up."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gapscope.analysis import rank_measures
from gapscope.analysis.families import MEASURES
from gapscope.analysis.paired import paired_table
from gapscope.analysis.report.content import Content
from gapscope.analysis.report.page import page
from gapscope.analysis.tables import Tables

_GRID = {
    "data.label_noise": [0.0, 0.1, 0.2, 0.3, 0.4],
    "data.n_train": [250, 500, 1000, 2000, 4000],
    "model.width": [16, 32, 64, 128, 256],
    "optimizer.lr": [0.01, 0.02, 0.05, 0.1],
    "train.batch_size": [25, 50],
}
_FIRST = ["test_error", "error_gap", "loss_gap", "risk_holdout", "bound_logdet"]
_SEEDS = 3
# Resolves once the page's scripts have run and the browser has drawn a frame after them.
_DRAWN = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"


def made_up_study(measures: int, curves: int, points: int) -> Content:
    """1,000 runs on a grid of five keys. The first `curves` measures have so many `points`."""
    rng = np.random.default_rng(0)
    runs = pd.DataFrame(itertools.product(*_GRID.values()), columns=list(_GRID))
    ids = [f"r{number:012x}" for number in rng.integers(2**48, size=len(runs))]
    runs = pd.DataFrame({"run": ids, "data": "digits", "model": "mlp", "optimizer": "sgd"}).join(
        runs
    )
    gap = ((0.5 + 4 * runs["data.label_noise"]) / np.sqrt(runs["data.n_train"])).to_numpy()
    error = 0.03 + 0.8 * runs["data.label_noise"].to_numpy() + gap
    names = list(dict.fromkeys([*_FIRST, *MEASURES]))[:measures]
    levels = gap[:, None] ** rng.normal(0, 1, len(names)) * rng.lognormal(0, 0.2, (len(runs), 1))
    levels[:, :5] = np.stack([error, gap, 4 * gap, error + 0.04, 300 * gap], 1)
    values = levels[..., None] * rng.normal(1, 0.02, (*levels.shape, _SEEDS))
    rows = runs.merge(pd.DataFrame({"measure": names, "variant": "standard"}), how="cross")
    rows = rows.assign(status="ok", note="")
    kinds = rows["measure"].map({name: MEASURES[name].bounds or "" for name in names})
    mean, stderr = values.mean(2).ravel(), values.std(2, ddof=1).ravel() / _SEEDS**0.5
    summary = rows.assign(mean=mean, stderr=stderr, stderr_seeds=stderr, seeds=_SEEDS)
    summary = summary.assign(null=np.nan, p_value=np.nan, vacuous=(kinds != "") & (mean > 1))
    # As in a real study, some notes hold a number and so differ from run to run.
    noted = rows["measure"].isin(names[3::10])
    summary.loc[noted, "note"] = [f"A remark of some length on {x:.4g}. " * 3 for x in mean[noted]]
    held_out = rows["measure"].map({name: MEASURES[name].held_out for name in names})
    seeds = rows.assign(bounds=kinds, held_out=held_out, reached_stop=True, train_set=0, test_set=0)
    seeds = seeds.merge(pd.DataFrame({"seed": range(_SEEDS)}), how="cross")
    seeds["value"] = values.ravel()
    steps = pd.DataFrame({"step": 10 * np.arange(1, points + 1), "epoch": np.arange(1, points + 1)})
    along = summary[summary["measure"].isin(names[:curves])]
    along = along[["run", "measure", "variant", "mean", "stderr", "status"]].merge(
        steps, how="cross"
    )
    along["mean"] *= np.sqrt(along["epoch"] / points)
    tables, runs = Tables(summary, seeds, along), runs.astype(object)
    ranking = rank_measures(seeds[seeds["measure"].isin(names[:12])], bootstrap=0)
    missing = pd.DataFrame(columns=["run", "state", "reason"], dtype=object)
    paired = paired_table(runs, tables)
    return Content("large", runs, tables, ranking, missing, MEASURES, [], {"delta": 0.05}, paired)


@contextmanager
def chromium() -> Iterator[Any]:
    """A headless Chromium under selenium. It logs its console and its requests."""
    from selenium import webdriver

    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (browser and (driver := shutil.which("chromedriver"))):
        raise FileNotFoundError("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in [*flags.split(), "disable-component-update", "disable-sync"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--window-size=1280,900")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def compare(repeats: int) -> None:
    content = made_up_study(measures=100, curves=30, points=20)
    started = time.perf_counter()
    html = page(content)
    making, opening = time.perf_counter() - started, []
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for repeat in range(repeats):  # a new file each time, so that nothing is cached
            (path := Path(folder, f"{repeat}.html")).write_text(html, encoding="utf-8")
            browser.get(path.as_uri())
            opening.append(browser.execute_async_script(_DRAWN) / 1000)
        size = path.stat().st_size
    summary, curves = content.tables.summary, content.tables.curves
    print(f"{len(content.runs):,} runs, {len(summary):,} values and {len(curves):,} curve points.")
    print(f"The page has {size / 1e6:.1f} MB, and is made in {making:.1f} s.")
    print(f"It opens in {statistics.median(opening):.2f} s, and at worst in {max(opening):.2f} s.")
