import numpy as np
import pytest
import torch
from gapscope.analysis import kernel_cmi, kernel_mi
from gapscope.analysis.estimators.kernel import shuffle_test
from gapscope.analysis.families.kernel import PublishedRecipe, percentile_widths
from gapscope.pipeline import load
from gapscope.pipeline.engine.sampling import epoch_order
from scipy.spatial.distance import cdist, pdist
from tiny_runs import summary_of

SMALL = ["data.n_train=40", "data.n_test=50", "model.width=4", "train.batch_size=20"]
SMALL += ["measures=[kernel]", "out=o"]


def by_name(overrides):
    return summary_of([*SMALL, *overrides]).set_index(["measure", "variant"])


def entropy(parts, widths):
    kernel = np.exp(
        -sum(cdist(p, p, "sqeuclidean") / 2 / w for p, w in zip(parts, widths, strict=True))
    )
    spectrum = np.linalg.eigvalsh(kernel / len(kernel)).clip(1e-300)
    return -(spectrum * np.log(spectrum)).sum() / np.prod(np.sqrt(np.pi * np.array(widths)))


def information(x, y, of_x, of_y):
    return entropy(x, of_x) + entropy(y, of_y) - entropy(x + y, of_x + of_y)


def by_percentile(parts):
    return [np.percentile(pdist(part), 15) ** 2 for part in parts]


@pytest.mark.parametrize("widths", ["synthetic", "null"])
def test_both_variants_equal_a_computation_from_the_stored_weights(widths):
    summary = summary_of(
        [
            *("data=synthetic", *SMALL, "optimizer=sgld", "optimizer.lr=0.001", "train.epochs=2"),
            *("seeds=12", "probes.snapshots.points=5", f"analysis.published_widths={widths}"),
        ]
    )
    mean = summary.set_index(["measure", "variant"])["mean"]
    study = load("o")
    snapshots = study.probe(study.runs[0], "snapshots")
    names = [name for name, _ in study.model(study.runs[0], 0).named_parameters()]
    tensors = [[snapshots[f"weights.{n}"][:, t].reshape(12, -1) for n in names] for t in range(5)]
    weights = [np.concatenate(parts, 1).astype(float) for parts in tensors]
    data = [study.data(study.runs[0], seed) for seed in range(12)]
    x, y = (
        torch.stack([getattr(d, part) for d in data]).double() for part in ("x_train", "y_train")
    )
    order = torch.cat(
        [epoch_order("training", "shuffle", list(range(12)), e, 40) for e in (0, 1)], 1
    )
    rows = torch.arange(12)[:, None]
    batches = [(x[rows, places], y[rows, places]) for places in order.split(20, 1)]

    assert mean["info_kernel_weights", "standard"] == pytest.approx(
        kernel_mi(weights[4], (x * y).mean(1)).value, rel=1e-4
    )
    steps = [
        kernel_cmi(weights[t + 1] - weights[t], (bx * by).mean(1), weights[t]).value
        for t, (bx, by) in enumerate(batches)
    ]
    assert mean["info_kernel_steps", "standard"] == pytest.approx(sum(steps), rel=1e-4)

    whole, *batches = ([part.flatten(1).numpy() for part in each] for each in [(x, y), *batches])
    of_weights, of_batch, of_set = [28, 0.1, 16, 0.03], [3000, 15000], [30000, 150000]
    if widths == "null":
        of_weights, of_batch, of_set = map(by_percentile, (tensors[4], batches[0], whole))
    total = sum(
        information(tensors[t] + tensors[t + 1], batch, of_weights * 2, of_batch)
        for t, batch in enumerate(batches)
    )
    final = information(tensors[4], whole, of_weights, of_set)
    seen = study.probe(study.runs[0], "loss_range")
    r = np.mean(seen["highest"][..., 1].max(1) - seen["lowest"][..., 1].min(1)) / 2
    for name, expected in (("kernel_steps", total), ("kernel_weights", final)):
        assert mean[f"info_{name}", "published"] == pytest.approx(expected, rel=1e-4)
        bound = np.sqrt(2 * r**2 * expected / 40)
        assert mean[f"bound_{name}", "published"] == pytest.approx(bound, rel=1e-4)
        assert np.isnan(mean[f"bound_{name}", "standard"])


def test_only_a_shared_start_lets_the_weights_show_their_data():
    summary = summary_of(
        [*SMALL, "model.width=32", "train.epochs=10", "seeds=40", "train.shared_init=false,true"]
    )
    rows = summary.query("measure == 'info_kernel_weights' and variant == 'standard'")
    rows = rows.set_index("train.shared_init")
    assert rows.status.to_dict() == {False: "at_null", True: "ok"}
    assert rows.p_value[True] <= 0.01 < rows.p_value[False]
    assert rows["null"][True] < rows["mean"][True] < np.log(40)
    assert rows.note.str.contains("estimator's floor").all() and (rows.stderr > 0).all()
    bounds = summary[summary.measure.str.startswith("bound_") & (summary.variant == "standard")]
    assert len(bounds) == 4 and set(bounds.status) == {"not_applicable"}


@pytest.mark.parametrize("unit", [1, 1e8])
def test_the_published_p_value_does_not_depend_on_the_unit_of_the_data(unit):
    x = np.random.default_rng(0).standard_normal((30, 2))
    squared = cdist(x, x, "sqeuclidean")

    def distances(name, *place):
        return squared[None] if name == "final" else np.stack([unit**2 * squared] * 3)

    recipe = PublishedRecipe(distances, percentile_widths(distances, 15))
    assert shuffle_test(recipe.weights("final"), 99, 0)[1] == 0.01


def test_the_published_recipe_takes_any_model_and_only_its_own_named_widths():
    deep = ["model=nin", "model.depth=1", "train.epochs=1", "train.shared_init=true"]
    rows = by_name(deep).xs("published", level="variant")
    assert len(rows) == 4 and (rows["mean"] > 0).all() and np.isfinite(rows.stderr).all()
    assert rows.p_value.between(0, 1).all()
    named = by_name([*deep, "analysis.published_widths=mnist"])
    assert "other layers" in named.note["bound_kernel_steps", "published"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [(["seeds=9"], "at least 10 seeds"), (["data.n_train=1297"], "share one training set")],
)
def test_it_says_why_it_does_not_apply(overrides, reason):
    summary = summary_of([*SMALL, "train.epochs=1", *overrides]).set_index("measure")
    assert summary.status["bound_kernel_steps"] == "not_applicable"
    assert reason in summary.note["bound_kernel_steps"]


def test_momentum_rules_out_the_bound_by_steps_only():
    rows = by_name(["train.epochs=1", "optimizer.momentum=0.9"]).xs("published", level="variant")
    assert rows.status["bound_kernel_steps"] == "not_applicable"
    assert rows["mean"]["bound_kernel_weights"] > 0


def test_seeds_that_stop_at_different_epochs_still_give_numbers():
    summary = summary_of([*SMALL, "optimizer.lr=0.1", "train.epochs=200", "train.stop_loss=1.0"])
    rows = summary[summary.measure.str.contains("info_kernel")]
    assert summary.set_index("measure").stderr["epochs_trained"] > 0
    assert (rows["mean"] > 0).all() and np.isfinite(rows.stderr).all()
