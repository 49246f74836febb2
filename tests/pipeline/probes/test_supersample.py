import numpy as np
import pytest
from gapscope.pipeline import load, run


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    sizes = ["data.n_train=100", "model.width=16", "train.epochs=20", "optimizer.lr=0.3", "seeds=8"]
    paired = ["train.supersample=true", "train.supersample_seeds=4", "data.label_noise=0.2"]
    run([*sizes, *paired, "measures=[supersample]", f"out={folder}/out", f"store={folder}/store"])
    return load(folder / "out")


def test_seeds_of_a_supersample_share_pairs_and_differ_in_fair_bits(study):
    found = study.probe(study.runs[0], "pair_predictions")
    assert found["supersample"].tolist() == [0] * 4 + [1] * 4
    assert (found["labels"][:4] == found["labels"][0]).all()
    assert (found["labels"][4] != found["labels"][0]).mean() > 0.5
    assert found["membership"].mean() == pytest.approx(0.5, abs=0.07)
    x = [study.data(study.runs[0], seed).x_train.flatten(1) for seed in (0, 1)]
    same = found["membership"][0] == found["membership"][1]
    assert (x[0] == x[1]).all(1).tolist() == same.tolist() and 0.3 < same.mean() < 0.7


@pytest.mark.parametrize("other", [0, 1, 2])
def test_predictions_are_the_models_on_trained_and_held_out_members(study, other):
    name = study.runs[0]
    found, data = study.probe(name, "pair_predictions"), study.data(name, other)
    members = np.arange(100), found["membership"][other]
    predicted = study.model(name, 0)(data.x_train).argmax(1)
    np.testing.assert_array_equal(found["predictions"][0][members], predicted)
    np.testing.assert_array_equal(found["labels"][0][members], data.y_train)


def test_every_bound_has_a_null_and_is_marked_as_held_out(study):
    bounds = study.summary[study.summary["measure"].str.startswith("bound_")]
    assert len(bounds) == 7 and (bounds["mean"] > bounds["null"]).all()
    assert (bounds["stderr"] > 0).all()
    assert study.seeds[study.seeds["measure"].isin(bounds["measure"])]["held_out"].all()
