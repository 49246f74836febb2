"""The ranking on simulated sweeps: how often its verdicts are wrong or right, and what it costs."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from gapscope.analysis import rank_measures
from gapscope.analysis.arrays import Array

_SIZE, _NOISE, _WIDTH, _RATE = "data.n_train", "data.label_noise", "model.width", "optimizer.lr"
_MEASURES, _SEEDS, _SWEEPS = 90, 10, 10
# Noise is drawn once a run, once a seed, or once for each value of one key or of every key. A coin
# is one key's noise with two outcomes.
KINDS = ("run", "seed", "one key", "coin", "every key")


def _grid(levels: Mapping[str, Sequence[float]]) -> pd.DataFrame:
    return pd.DataFrame(itertools.product(*levels.values()), columns=list(levels))


def _search(rng: np.random.Generator, sizes: Array) -> pd.DataFrame:
    """A random search: a key of three values, one that seldom repeats and one that never does."""
    runs = len(sizes)
    keys = {_NOISE: rng.choice([0, 0.1, 0.2], runs), _WIDTH: rng.integers(32, 257, runs)}
    return pd.DataFrame({**keys, _SIZE: sizes, _RATE: rng.random(runs)})


_LEADERBOARD = _grid(
    {_NOISE: [0, 0.2], _SIZE: [500, 2000], _WIDTH: [64, 128]}
    | {"model.depth": [1, 2], _RATE: [0.02, 0.1], "train.batch_size": [25, 50]}
)
_FOUR_BY_FOUR = _grid({_NOISE: [0, 0.1, 0.2, 0.3], _SIZE: [100, 200, 400, 800]})
# Each gives the settings of a sweep's runs.
DESIGNS: dict[str, Callable[[np.random.Generator], pd.DataFrame]] = {
    "2^6 grid": lambda rng: _LEADERBOARD,
    "2^6 grid with holes": lambda rng: _LEADERBOARD.sample(48, random_state=rng),
    "4 x 4 grid": lambda rng: _FOUR_BY_FOUR,
    "4 x 4 grid with a hole": lambda rng: _FOUR_BY_FOUR.sample(15, random_state=rng),
    "2 x 8 grid, the 2 matter": lambda rng: _grid({_NOISE: [0, 0.2], _RATE: range(8)}),
    "8 x 2 grid, the 8 matter": lambda rng: _grid({_NOISE: np.arange(8) / 20, _RATE: [0, 1]}),
    "8 values of one key": lambda rng: _grid({_NOISE: np.arange(8) / 20}),
    "8 training sizes": lambda rng: _grid({_SIZE: 25 * 2 ** np.arange(8)}),
    "random search, 3 sizes": lambda rng: _search(rng, rng.choice([100, 400, 1600], 60)),
    "random search, any size": lambda rng: _search(rng, rng.integers(100, 1600, 60)),
}


def _baseline(runs: pd.DataFrame) -> Array:
    return np.asarray(runs.get(_SIZE, np.full(len(runs), 500)))[:, None] ** -0.5


def simulated_gap(runs: pd.DataFrame, seeds: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """(runs, seeds) gaps, and a measure that has their expectation and noise of its own.

    As on the leaderboard, label noise and the training size move the gap most, the width a little
    and other keys not at all.
    """
    keys = runs.reindex(columns=[_NOISE, _WIDTH], fill_value=1).to_numpy(dtype=float)
    expected = 2.15 * _baseline(runs) + 1.3 * keys[:, :1] - 0.012 * np.log2(keys[:, 1:])
    gap, measure = expected + 0.006 * rng.normal(size=(2, len(runs), seeds))
    return gap, measure


def luck(runs: pd.DataFrame, kind: str, rng: np.random.Generator) -> Array:
    """(runs, seeds) noise of one of the `KINDS`. Half of one key's noise falls on the first key."""
    if kind in ("run", "seed"):
        return rng.normal(size=(len(runs), _SEEDS if kind == "seed" else 1)) * np.ones(_SEEDS)
    keys = list(runs.columns)
    if kind != "every key":
        keys = [rng.choice([keys[0], rng.choice(keys)])]
    noise = rng.choice([0, 0.01, 1]) * rng.normal(size=(len(runs), _SEEDS))
    for key in keys:
        levels = pd.factorize(runs[key])[0]
        drawn = rng.normal(size=levels.max() + 1)
        noise += (np.sign(drawn) if kind == "coin" else drawn)[levels, None]
    return np.asarray(noise)


def long_table(runs: pd.DataFrame, measures: Mapping[str, Array]) -> pd.DataFrame:
    values = np.stack(list(measures.values()))
    measure, run, seed = np.indices(values.shape).reshape(3, -1)
    names = np.array(list(measures), dtype=object)[measure]
    rows = runs.iloc[run].reset_index(drop=True)
    return rows.assign(run=run, seed=seed, measure=names, value=values.ravel())


def verdicts(design: str, kind: str, seed: int) -> pd.DataFrame:
    """One sweep's ranking, with a `role` for each measure.

    The role `true` follows the gap. `luck` is noise, and `blend` is noise times 1/√n.
    """
    rng = np.random.default_rng([seed, list(DESIGNS).index(design), KINDS.index(kind)])
    runs = DESIGNS[design](rng)
    measures = dict(zip(("error_gap", "true"), simulated_gap(runs, _SEEDS, rng), strict=True))
    for number in range(_MEASURES - 1):
        noise = luck(runs, kind, rng)
        if number % 2 and _SIZE in runs:
            measures[f"blend {number}"] = _baseline(runs) * np.exp(rng.choice([0.01, 1]) * noise)
        else:
            measures[f"luck {number}"] = noise
    table = rank_measures(long_table(runs, measures), bootstrap=50)
    return table.assign(role=table["measure"].str.split().str[0], sweep=seed)


def calibration(designs: Sequence[str] = tuple(DESIGNS)) -> None:
    print(f"  {_SWEEPS} sweeps of {_MEASURES} measures for each design and kind of noise.")
    print("  Shares of the noise with p < 0.05, of the noise with a verdict, and of such sweeps:")
    for design in designs:
        print(f"  {design}")
        true = []
        for kind in KINDS:
            rows = pd.concat(verdicts(design, kind, seed) for seed in range(_SWEEPS))
            true.append(rows[rows["role"] == "true"])
            pure, blended = rows[rows["role"] == "luck"], rows[rows["role"].isin(["luck", "blend"])]
            tracks = _rates(pure, "kendall_p", pure["tracks_gap"].isin(["yes", "against"]))
            beats = _rates(blended, "baseline_p", blended["beats_baseline"] == "yes")
            print(f"    {kind:<10} tracks the gap: {tracks}   beats 1/√n: {beats}")
        tracked, beaten = (pd.concat(true)[["tracks_gap", "beats_baseline"]] == "yes").mean()
        print(f"    The true measure tracks the gap in {tracked:.0%}, beats 1/√n in {beaten:.0%}.")


def _rates(rows: pd.DataFrame, p: str, verdict: "pd.Series[bool]") -> str:
    shares = (rows[p] < 0.05).mean(), verdict.mean(), verdict.groupby(rows["sweep"]).any().mean()
    return " ".join(f"{share:6.1%}" for share in shares)


def cost() -> None:
    shapes: dict[str, Callable[[int], pd.DataFrame]] = {
        "grid 5 x 5 x K": lambda runs: _grid(
            {_NOISE: np.arange(5) / 20, _SIZE: range(100, 600, 100), _RATE: range(runs // 25)}
        ),
        "grid of 6 keys": lambda runs: _grid(
            {_SIZE: 100 * 2 ** np.arange(runs // 375), _NOISE: np.arange(5) / 20}
            | {_WIDTH: range(1, 6), _RATE: range(5), "model.depth": range(3)}
        ),
        "one key": lambda runs: _grid({_SIZE: range(100, 100 + runs)}),
        "random search": lambda runs: _search(rng, rng.integers(100, 1600, runs)),
    }
    rng = np.random.default_rng(0)
    print("  CPU seconds for 750, 1,500 and 3,000 runs:")
    for name, shape in shapes.items():
        for count, seeds, missing in [(20, 5, 0), (90, 10, 0), (90, 10, 0.02)]:
            seconds = [seconds_to_rank(shape(n), count, seeds, missing) for n in (750, 1500, 3000)]
            case = f"{name}, {count} measures, {seeds} seeds, {missing:.0%} of values missing"
            print(f"  {case}: {', '.join(f'{each:.1f}' for each in seconds)}", flush=True)


def seconds_to_rank(runs: pd.DataFrame, count: int, seeds: int, missing: float) -> float:
    """Measures that lack different networks cannot share the work on the gap's side."""
    rng = np.random.default_rng(0)
    measures = {f"m{k}": simulated_gap(runs, seeds, rng)[1] for k in range(count)}
    for values in measures.values():
        values[rng.random(values.shape) < missing] = np.nan
    table = long_table(runs, measures | {"error_gap": simulated_gap(runs, seeds, rng)[0]})
    start = time.process_time()
    rank_measures(table)
    return time.process_time() - start
