"""Each vectorized statistic, on the sweep and on a resample of it, against plain loops."""

import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from gapscope.analysis.ranking import correlation, independence, sign_error
from gapscope.analysis.ranking.correlation import interval, seed_weights
from gapscope.analysis.ranking.inputs import read_sweeps
from gapscope.analysis.ranking.table import rank_measures
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

KEYS = ["data.n_train", "model.width", "optimizer.lr"]
MEASURES = ["close", "holed", "per_run"]
sweeps = given(seed=st.integers(0, 10**6))
quick = settings(max_examples=6, deadline=None, derandomize=True, database=None)


def close(value, tolerance=1e-9):
    return approx(value, abs=tolerance, nan_ok=True)


def networks(frame, measure, copies=None):
    """{config: [(seed, c, g), ...]}, with each seed written out `copies[seed]` times."""
    wide = frame.pivot(index=[*KEYS, "seed"], columns="measure", values="value")
    found = defaultdict(list)
    for (*config, seed), c, g in wide[[measure, "error_gap"]].dropna().itertuples():
        for _ in range(1 if copies is None else int(copies[seed])):
            found[tuple(config)].append((seed, c, g))
    return found


def mean(values):
    return sum(values) / len(values) if values else math.nan


def sign(x):
    return int(x > 0) - int(x < 0)


def differing(a, b):
    return [axis for axis in range(3) if a[axis] != b[axis]]


def loop_correlations(runs):
    c = {config: mean([n[1] for n in nets]) for config, nets in runs.items()}
    g = {config: mean([n[2] for n in nets]) for config, nets in runs.items()}
    x, y = list(c.values()), list(g.values())
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr, "kendall": stats.kendalltau}
    found = {name: test(x, y).statistic for name, test in tests.items()}
    for axis, key in enumerate(KEYS):
        taus = []
        for context in {a[:axis] + a[axis + 1 :] for a in runs}:
            group = [a for a in runs if a[:axis] + a[axis + 1 :] == context]
            x, y = [c[a] for a in group], [g[a] for a in group]
            if len(set(y)) > 1:
                taus.append(stats.kendalltau(x, y).statistic if len(set(x)) > 1 else 0)
        found[f"kendall[{key}]"] = mean(taus)
    by_axis = [found[f"kendall[{key}]"] for key in KEYS]
    found["granulated_kendall"] = mean([psi for psi in by_axis if not math.isnan(psi)])
    found["baseline_kendall"] = stats.kendalltau([-a[0] for a in g], list(g.values())).statistic
    lead = {
        (a, b): (sign(c[a] - c[b]) - sign(b[0] - a[0])) * sign(g[a] - g[b])
        for a, b in itertools.combinations(runs, 2)
        if g[a] != g[b]
    }
    found["baseline_margin"] = mean(list(lead.values()))
    found["baseline_margin_along_n"] = mean([v for k, v in lead.items() if differing(*k) == [0]])
    return found


def entropy(items):
    return -sum(n / len(items) * math.log(n / len(items)) for n in Counter(items).values())


def loop_independence(runs):
    nets = [(config, *net) for config, found in runs.items() for net in found]
    scores = []
    for subset in itertools.chain(*(itertools.combinations(range(3), k) for k in range(3))):
        cells = defaultdict(list)
        for a, b in itertools.permutations(nets, 2):
            if a[:2] != b[:2]:
                cell = tuple((a[0][axis], b[0][axis]) for axis in subset)
                cells[cell].append((sign(a[2] - b[2]), sign(a[3] - b[3])))
        information = total = 0
        for pairs in cells.values():
            c, g = zip(*pairs, strict=True)
            information += len(pairs) * (entropy(c) + entropy(g) - entropy(pairs))
            total += len(pairs) * entropy(g)
        if total:
            scores.append(information / total)
    return min(scores)


def loop_environments(runs):
    """{(config, config): (error, effective pairs)} where any pair has weight."""
    found = {}
    for a, b in itertools.combinations(runs, 2):
        if len(differing(a, b)) == 1:
            kappa, loss = [], []
            for (_, c1, g1), (_, c2, g2) in itertools.product(runs[a], runs[b]):
                chi = max(0, 1 - 2 * math.exp(-10_000 * (g1 - g2) ** 2 / 2)) ** 2
                kappa.append(max(0, chi - 0.5))
                loss.append((1 - sign(c1 - c2) * sign(g1 - g2)) / 2)
            if sum(kappa):
                effective = sum(kappa) ** 2 / np.dot(kappa, kappa)
                found[a, b] = np.dot(kappa, loss) / sum(kappa), effective
    return found


def kept_errors(runs):
    return {pair: e for pair, (e, n) in loop_environments(runs).items() if n >= 12 - 1e-6}


@quick
@sweeps
def test_every_estimate_equals_its_loop(rough, seed):
    frame = rough(seed)
    found = rank_measures(frame, bootstrap=0).set_index("measure")
    for measure in MEASURES:
        runs = networks(frame, measure)
        errors = kept_errors(runs)
        expected = loop_correlations(runs) | {
            "conditional_independence": loop_independence(runs),
            "sign_error": max(errors.values()),
            "sign_error_mean": mean(list(errors.values())),
            "sign_error_p90": np.percentile(list(errors.values()), 90),
            "environments_kept": len(errors),
            "runs": len(runs),
            "seeds_dropped": 50 - sum(map(len, runs.values())),
        }
        for axis, key in enumerate(KEYS):
            along = [error for pair, error in errors.items() if differing(*pair) == [axis]]
            expected[f"sign_error[{key}]"] = max(along, default=math.nan)
            expected[f"environments_kept[{key}]"] = len(along)
        assert found.loc[measure, list(expected)].to_dict() == close(expected)


@quick
@sweeps
def test_a_resample_equals_the_loops_on_repeated_seeds(rough, seed):
    frame, rng = rough(seed), np.random.default_rng(seed)
    (sweep,) = read_sweeps(frame, "auto")
    weights = seed_weights(sweep.seed_ids, 2, rng)
    assert (weights == weights[:, :1]).all() and (weights.sum(axis=2) == 5).all()
    environments = np.concatenate([axis.pairs(1_000, rng) for axis in sweep.axes])
    errors = sign_error.environment_errors(sweep, environments)
    maxima = sign_error.resampled_maximum(sweep, environments, errors, weights)
    scores = independence.resampled_scores(sweep, weights, rng)
    draws = correlation.agreement(sweep, weights)
    for measure in MEASURES:
        at = 2, list(sweep.measures.measure).index(measure)
        runs = networks(frame, measure, copies=weights[2, 0])
        expected = loop_correlations(runs)
        assert {name: values[at] for name, values in draws.items()} == close(expected)
        assert scores[at] == close(loop_independence(runs), 1e-5)
        kept = kept_errors(networks(frame, measure))
        worst = max(e for pair, (e, _) in loop_environments(runs).items() if pair in kept)
        assert maxima[at] == close(worst, 1e-5)


def test_block_sizes_do_not_change_the_table(rough, monkeypatch):
    expected = rank_measures(rough(0), bootstrap=10).select_dtypes("number")
    for module in (correlation, independence, sign_error):
        monkeypatch.setattr(module, "_BLOCK", 1)
    monkeypatch.setattr(independence, "_TABLE_BUDGET", 1)
    found = rank_measures(rough(0), bootstrap=10).select_dtypes("number")
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_sampled_pairs_give_nearly_the_score_of_all_pairs(rough):
    (sweep,) = read_sweeps(rough(0, seeds=40), "auto")
    rng = np.random.default_rng(0)
    sampled = independence.resampled_scores(sweep, seed_weights(sweep.seed_ids, 0, rng), rng)
    assert sampled[0] == close(independence.independence_score(sweep, rng), 0.03)


@pytest.mark.parametrize(
    ("shift", "ends"), [(0, [0.405, 0.595]), (-0.3, [0.105, 0.595]), (0.2, [0.405, 0.795])]
)
def test_interval_spans_the_percentile_interval_and_its_copy_on_the_estimate(shift, ends):
    draws = np.array([0.5, np.nan, *np.linspace(0.4, 0.6, 41) + shift])[:, None]
    assert interval(draws, -1, 1)[:, 0] == approx(ends)
    assert interval(draws, 0.45, 0.55)[:, 0] == approx([0.45, 0.55])
