"""The probes of the trajectory, tails and topology families, against plain PyTorch loops."""

import numpy as np
import pytest
import torch
from gapscope.pipeline import load, run
from gapscope.pipeline.config.schema import OptimizerConfig
from gapscope.pipeline.engine import loop
from gapscope.pipeline.engine.hardware import Budget
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.jobs.execute import PhaseRunner
from gapscope.pipeline.probes import topology, trajectory
from gapscope.pipeline.probes.tails import directions
from gapscope.pipeline.reference.gradients import batch_gradient
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.store.tensors import read_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform
from tiny_runs import PauseAfter, example_losses
from torch.nn.functional import cross_entropy

N, BATCH = 40, 10
BASE = [f"data.n_train={N}", f"train.batch_size={BATCH}", "train.epochs=2", "data.n_test=20"]
MLP = ["model.width=60", "seeds=3", "optimizer.lr=0.05"]
STEPS = {"gradient_series": 104, "frozen_series": 100, "projections": 130, "iterates": 110}
FEW_STEPS = [f"probes.{name}.steps=7" for name in STEPS]
ALL = "measures=[trajectory,tails,topology]"
SMALL_NIN = ["model=nin", "model.width=4", "model.depth=1", "seeds=2", *FEW_STEPS]
DROPOUT = """
from torch import nn
def net(): return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))
"""


def study_of(folder, *overrides):
    steps = {f"probes.{name}.steps": value for name, value in STEPS.items()}
    keys = steps | {"probes.gradient_series.series": 64, "device": "cpu"}
    keys |= {f"probes.{name}_series.keep": "true" for name in ("gradient", "frozen")}
    keys |= dict(each.split("=") for each in [*BASE, *overrides])
    keys |= {"out": folder / "out", "store": folder / "store"}
    run([f"{key}={value}" for key, value in keys.items()])
    return load(folder / "out")


def probe(study, name):
    return study.probe(study.runs[0], name)


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors]).numpy()


def plain_loop(study, seed, phase, steps, lr):
    """Each step's gradient, the weights and all losses after it, and a second batch's gradient."""
    model, data = study.model(study.runs[0], seed).double(), study.data(study.runs[0], seed)
    x, y = data.x_train.double(), data.y_train
    sampling = "shuffle" if phase == "frozen steps" else "iid"
    batches, seconds = (
        torch.cat([epoch_order(*how, [seed], epoch, N)[0] for epoch in range(steps)]).split(BATCH)
        for how in ((phase, sampling), ("second", "iid"))
    )
    rows = []
    for batch, second in zip(batches[:steps], seconds, strict=False):
        other = batch_gradient(model, example_losses, x[second], y[second])
        train(model.train(), example_losses, x, y, OptimizerConfig(lr=lr), batch[None])
        losses = cross_entropy(model.eval()(x), y, reduction="none")
        gradient = [p.grad for p in model.parameters()]
        rows.append([flat(each) for each in (gradient, model.parameters(), [losses], [other])])
    return [np.array(column) for column in zip(*rows, strict=True)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return study_of(tmp_path_factory.mktemp("shared"), *MLP, ALL, "probes.snapshots.points=24")


@pytest.fixture(scope="module")
def batch_norm(tmp_path_factory):
    return study_of(tmp_path_factory.mktemp("batch_norm"), *SMALL_NIN, ALL)


def test_loss_vectors_are_those_of_the_snapshots_from_first_to_last(shared):
    name, losses, snapshots = (
        shared.runs[0],
        probe(shared, "loss_vectors"),
        probe(shared, "snapshots"),
    )
    data, model = shared.data(name, 1), shared.model(name, 1)
    assert losses["steps"].tolist() == snapshots["steps"].tolist() == list(range(9))
    for place in range(9):
        weights = {key: snapshots[f"weights.{key}"][1, place] for key in model.state_dict()}
        model.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
        expected = flat([cross_entropy(model(data.x_train), data.y_train, reduction="none")])
        np.testing.assert_allclose(losses["losses"][1, place], expected, atol=1e-5)
        if place in (0, 8):
            recorded = shared.model(name, 1, initial=place == 0)
            np.testing.assert_array_equal(flat(model.parameters()), flat(recorded.parameters()))


@pytest.mark.parametrize(
    ("name", "phase", "lr"),
    [("gradient_series", "further steps", 0.05), ("frozen_series", "frozen steps", 0)],
)
def test_series_are_coordinates_of_a_plain_loops_gradients(shared, batch_norm, name, phase, lr):
    for study, rate in ((shared, lr), (batch_norm, lr / 5)):
        found = probe(study, name)
        gradients = plain_loop(study, 1, phase, found["series"].shape[1], rate)[0]
        expected = gradients[:, found["coordinates"][1]]
        np.testing.assert_allclose(found["series"][1], expected, atol=1e-4)


def test_the_noise_is_the_difference_of_two_batches_at_the_same_weights(shared, batch_norm):
    for study, rate in ((shared, 0.05), (batch_norm, 0.01)):
        found = probe(study, "noise_series")
        first, *_, second = plain_loop(study, 1, "further steps", found["series"].shape[1], rate)
        expected = (first - second)[:, found["coordinates"][1]] / np.sqrt(2)
        np.testing.assert_allclose(found["series"][1], expected, atol=1e-4)


def test_drift_moves_the_gradients_exponent_and_shuffled_epochs_the_published_one(tmp_path):
    fast = ["data.label_noise=0.6", "optimizer.lr=0.3", "probes.gradient_series.steps=512"]
    study = study_of(
        tmp_path, *MLP, *fast, "probes.frozen_series.steps=400", "measures=[trajectory]"
    )
    rows = study.summary.set_index(["measure", "variant"])
    noise, gradient, published = (
        rows.loc[row]
        for row in (("hurst", "standard"), ("hurst_gradient", "standard"), ("hurst", "published"))
    )
    assert noise["mean"] == pytest.approx(0.5, abs=0.05) and noise.status == "at_null"
    assert abs(gradient["mean"] - 0.5) > 0.1
    assert published["mean"] < published["null"] and published.status == "ok"


def test_the_second_batch_leaves_a_net_with_dropout_undisturbed(tmp_path, monkeypatch):
    (tmp_path / "dropped.py").write_text(DROPOUT)
    monkeypatch.chdir(tmp_path)
    words = ["model=custom", "model._target_=dropped.net", "seeds=2", "measures=[trajectory]"]
    both = study_of(tmp_path / "both", *words, *FEW_STEPS)
    monkeypatch.setattr(trajectory._Difference, "take_second_batch", lambda *_: None)
    monkeypatch.setattr(trajectory.NoiseSeries, "on_gradients", lambda *_: None)
    alone = study_of(tmp_path / "alone", *words, *FEW_STEPS)
    np.testing.assert_equal(probe(both, "gradient_series"), probe(alone, "gradient_series"))
    assert probe(both, "noise_series")["series"].std() > 0


@settings(max_examples=30)
@given(st.sampled_from([1, 50, 3000, 10**12]), st.integers(1, 5000), st.integers(1, 5000))
def test_subsets_are_distinct_and_nested_at_any_size(size, first, second):
    counts = sorted(min(size, count) for count in (first, second))
    small, large = (trajectory.nested_subset(np.random.default_rng(0), size, n) for n in counts)
    assert len(set(large)) == counts[1] and 0 <= large.min() <= large.max() < size
    assert small.tolist() == large[: counts[0]].tolist()


def test_only_the_frozen_series_leaves_biases_out(shared):
    parameters = shared.model(shared.runs[0], 0).named_parameters()
    is_bias = flat(torch.full(value.shape, "bias" in name) for name, value in parameters)
    assert not is_bias[probe(shared, "frozen_series")["coordinates"]].any()
    assert is_bias[probe(shared, "gradient_series")["coordinates"]].any()


def test_projections_are_those_of_a_plain_loops_steps(shared, batch_norm):
    for study, lr in ((shared, 0.05), (batch_norm, 0.01)):
        found, model = probe(study, "projections")["increments"][1], study.model(study.runs[0], 1)
        weights = plain_loop(study, 1, "further steps", len(found), lr)[1]
        moves = np.diff(weights, axis=0, prepend=flat(model.parameters())[None])
        parts = torch.from_numpy(moves).split([p.numel() for p in model.parameters()], 1)
        tensors = [
            (m, p.shape) for m, p in zip(parts, model.parameters(), strict=True) if p.dim() > 1
        ]
        for place, (move, shape) in enumerate(tensors):
            onto = directions(place, shape, 10).flatten(1).double()
            np.testing.assert_allclose(onto.norm(dim=1), 1, rtol=1e-5)
            np.testing.assert_allclose(found[:, place], move @ onto.T, atol=2e-6)


def test_distances_and_trees_are_those_of_a_plain_loops_iterates(shared, batch_norm):
    for study, lr in ((shared, 0.05), (batch_norm, 0.01)):
        found = probe(study, "iterates")
        _, weights, losses, _ = plain_loop(study, 1, "further steps", found["sizes"][-1], lr)
        sums = study.seeds.query("seed == 1").set_index("measure")["value"]
        for name, expected in (
            ("euclidean", pdist(weights)),
            ("loss", pdist(losses, "cityblock") / N),
        ):
            np.testing.assert_allclose(found[f"distances_{name}"][1], expected, rtol=2e-3)
            tree = minimum_spanning_tree(squareform(expected)).sum()
            assert sums[f"lifetime_sum_{name}"] == pytest.approx(tree, rel=1e-3)


def test_spectra_are_squared_singular_values_pooled_over_kernel_positions(batch_norm):
    found = probe(batch_norm, "spectra")
    for name, weight in batch_norm.model(batch_norm.runs[0], 1).named_parameters():
        if weight.dim() > 1:
            slices = weight.detach().double().reshape(*weight.shape[:2], -1).unbind(2)
            values = np.sort(flat(map(torch.linalg.svdvals, slices))) ** 2
            expected = values / 2 if weight.dim() > 2 else values
            np.testing.assert_allclose(found[f"eigenvalues.{name}"][1], expected, atol=1e-10)


@pytest.mark.parametrize(("momentum", "expected"), [(0, [9]), (0.9, [7, 9])])
def test_plain_sgd_takes_one_continuation_for_all_probes(tmp_path, monkeypatch, momentum, expected):
    phases, original = [], loop.Loop.run
    monkeypatch.setattr(loop.Loop, "run", lambda self: (phases.append(self.phase), original(self)))
    longer = "probes.iterates.steps=9"
    study_of(tmp_path, *MLP, ALL, *FEW_STEPS, longer, f"optimizer.momentum={momentum}")
    assert sorted(each.steps for each in phases if each.name == "further steps") == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [("trajectory", "gradient_series"), ("tails", "projections"), ("topology", "iterates")],
)
def test_a_probe_gives_the_same_alone_as_shared(shared, tmp_path, family, name):
    alone = study_of(tmp_path, *MLP, f"measures=[{family}]")
    np.testing.assert_equal(probe(alone, name), probe(shared, name))


def test_a_seed_does_not_depend_on_its_neighbours(shared, tmp_path):
    alone = study_of(tmp_path, *MLP, ALL, "seeds=1", "first_seed=2")
    for name, array in (("projections", "increments"), ("iterates", "edges_loss")):
        np.testing.assert_allclose(
            probe(alone, name)[array][0], probe(shared, name)[array][2], atol=1e-5
        )
    fewer = probe(shared, "frozen_series")["series"][2]
    more = probe(alone, "frozen_series")["series"][0]
    assert more.shape[1] > fewer.shape[1]
    np.testing.assert_allclose(more[:, : fewer.shape[1]], fewer, atol=1e-5)


def test_checkpoints_and_files_for_scratch_change_nothing(batch_norm, tmp_path, monkeypatch):
    original, stops = PhaseRunner.run, []

    def run_in_pieces(runner, control):
        while True:
            try:
                return original(runner, PauseAfter(7))
            except InterruptedError:
                stops.append(runner.phase.name)

    monkeypatch.setattr(PhaseRunner, "run", run_in_pieces)
    monkeypatch.setattr(topology, "STATE_BUDGET", Budget(0))
    resumed = study_of(tmp_path, *SMALL_NIN, ALL)
    assert "further steps" in stops
    for name in (*STEPS, "noise_series"):
        np.testing.assert_equal(probe(resumed, name), probe(batch_norm, name))


def test_probes_leave_weights_and_running_statistics_as_they_are(batch_norm, tmp_path):
    without = study_of(tmp_path, *SMALL_NIN, "measures=[]")
    on, off = (read_tensors(study.index.jobs[0].folder.final) for study in (batch_norm, without))
    assert any("running_var" in name for name in on)
    torch.testing.assert_close(on, off, rtol=0, atol=0)


def test_a_sketch_keeps_distances_within_its_stated_error(shared, tmp_path):
    sketched = study_of(tmp_path, *MLP, "measures=[topology]", "probes.iterates.dimensions=512")
    found, exact = (probe(study, "iterates")["distances_euclidean"] for study in (sketched, shared))
    assert 0 < np.sqrt(np.mean((found / exact - 1) ** 2)) < 2 / np.sqrt(2 * 512)


def test_short_distances_survive_a_long_drift():
    moves = (1 + 1e-2 * torch.randn(1000, 30, generator=torch.Generator().manual_seed(0))).float()
    np.testing.assert_allclose(
        topology.path_distances(moves), pdist(moves.double().cumsum(0)), 1e-5
    )


def test_divergence_after_training_is_a_status(tmp_path):
    warming = ["optimizer.lr=1e4", "optimizer.warmup=1e6"]
    status = study_of(tmp_path, *MLP, ALL, *warming).summary.query("variant == 'standard'")
    status = status.set_index("measure")["status"]
    assert set(status[["hurst", "rademacher_fbm", "bg_index", "ph_dim_loss"]]) == {"diverged"}
    assert set(status[["diameter", "pl_alpha"]]) == {"ok"}


@pytest.mark.parametrize("model", ["nin", "resnet18", "vgg16"])
def test_convolutional_models_are_measured_end_to_end(tmp_path, model):
    small = [f"model={model}", "model.width=4", "seeds=1", "probes.frozen_series.series=64"]
    summary = study_of(tmp_path, *small, "measures=[trajectory]").summary
    rows = summary[summary["measure"].isin(["diameter", "hurst", "rademacher_fbm"])]
    assert len(rows) == 6 and (rows["mean"] > 0).all()
    assert set(rows["status"]) <= {"ok", "at_null"}
