import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch
from gapscope.pipeline.config.schema import BUILT_IN, USER_DATA, DataConfig
from gapscope.pipeline.data.loading import identity, load_dataset, refresh, resolve
from gapscope.pipeline.support.errors import UserError
from omegaconf import OmegaConf


@pytest.mark.parametrize("name", BUILT_IN + USER_DATA)
def test_each_yaml_file_merges_onto_the_dataclass(name):
    text = (files("gapscope.conf") / "data" / f"{name}.yaml").read_text()
    config = OmegaConf.to_object(OmegaConf.merge(DataConfig, OmegaConf.create(text)))
    assert config == DataConfig(name, n_train=100 if name == "synthetic" else None)


def test_resolving_digits_imports_no_heavy_library():
    code = (
        "import sys; from gapscope.pipeline.config.schema import DataConfig;"
        "from gapscope.pipeline.data.loading import resolve; resolve(DataConfig());"
        "assert not {'torch', 'sklearn', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_digits_are_scikit_learns_with_500_held_out_in_proportion():
    from sklearn.datasets import load_digits

    data, reference = load_dataset(DataConfig(standardize=False)), load_digits()
    assert (data.x.shape, data.x_test.shape) == ((1297, 1, 8, 8), (500, 1, 8, 8))
    x, y = torch.cat([data.x, data.x_test]).flatten(1), torch.cat([data.y, data.y_test])
    assert sorted(zip(x.tolist(), y.tolist(), strict=True)) == sorted(
        zip(reference.data.tolist(), reference.target.tolist(), strict=True)
    )
    assert np.abs(np.bincount(data.y_test) - np.bincount(y) * 500 / 1797).max() < 1


def test_raw_scale_turns_differences_back_into_raw_units():
    data, raw = load_dataset(DataConfig()), load_dataset(DataConfig(standardize=False))
    assert data.x.dtype == torch.float32 and data.x.is_contiguous()
    assert (data.x.mean().item(), data.x.std().item()) == pytest.approx((0, 1), abs=1e-4)
    torch.testing.assert_close((data.x_test - data.x[0]) * data.raw_scale, raw.x_test - raw.x[0])
    assert (raw.raw_scale == 1).all()


def test_synthetic_data_has_the_stated_law():
    data = load_dataset(DataConfig("synthetic"))
    assert (data.y.shape, data.y_test.shape) == ((100_000, 1), (10_000, 1))
    # The mixture's variance is 9 + (4 + 10) / 2, and its third moment is 9 (10 − 4) / 2.
    assert data.x.var().item() == pytest.approx(16, rel=0.01)
    assert (data.x**3).mean().item() == pytest.approx(27, rel=0.05)
    noise = data.y[:, 0] - data.x @ torch.tensor([-3.0, -2, 2, 3, 1, 2, -1, -3, 0, 3])
    assert noise.std().item() == pytest.approx(0.1, rel=0.01)


@pytest.mark.skipif("GAPSCOPE_TEST_DATA" not in os.environ, reason="GAPSCOPE_TEST_DATA is unset")
def test_real_mnist_has_the_published_mean_and_deviation():
    data = load_dataset(DataConfig("mnist", root=os.environ["GAPSCOPE_TEST_DATA"]))
    assert data.raw_scale.item() / 255 == pytest.approx(0.3081, abs=1e-4)
    assert data.x.min().item() == pytest.approx(-0.1307 / 0.3081, abs=1e-3)


def test_resolving_fills_defaults_and_is_idempotent(root):
    config = resolve(DataConfig())
    assert config == DataConfig(
        root=str(root), n_train=648, n_test=500, task="classification", standardize=True
    )
    assert resolve(config) == config
    assert resolve(DataConfig("synthetic")).n_train == 5000


def test_runs_that_differ_in_their_draws_share_one_dataset():
    assert load_dataset(DataConfig()) is load_dataset(
        resolve(DataConfig(n_train=9, label_noise=0.5))
    )


def test_smaller_test_sets_are_nested_and_leave_the_pool_alone():
    small, large = (load_dataset(DataConfig(n_test=n)) for n in (20, 100))
    assert len(small.x_test) == len(small.y_test) == 20
    assert torch.equal(small.x, large.x)
    assert (small.x_test[:, None] == large.x_test).flatten(2).all(2).any(1).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "mnsit"}, "Did you mean 'mnist'"),
        ({"n_train": 1298}, "data.n_train to at most 1297"),
        ({"n_test": 501}, "data.n_test to at most 500"),
        ({"n_train": 0}, "data.n_train=0"),
        ({"label_noise": 1.5}, "at least 0 and at most 1"),
        ({"label_noise": float("nan")}, "at least 0 and at most 1"),
        ({"name": "synthetic", "label_noise": 0.1}, "regression"),
        ({"name": "synthetic", "resize": 4}, "data.resize does not apply"),
        ({"resize": 10**9}, "data.resize="),
        ({"resize": 4096}, "GiB.*data.resize"),
        ({"task": "regression"}, "does not fit"),
        ({"path": "a.csv"}, "data.path does not apply.*data=table"),
        ({"name": "table"}, "data.path=FILE"),
        ({"name": "npz", "path": "nowhere/a.npz"}, "does not exist"),
        ({"name": "table", "path": "."}, "reads a file"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        resolve(DataConfig(**keys))


def test_identity_follows_the_keys_that_change_numbers():
    base = identity(DataConfig())
    assert json.loads(json.dumps(base)) == base == identity(DataConfig(root="/other", resize=8))
    changes = {"n_train": 9, "n_test": 9, "label_noise": 0.1, "resize": 4, "standardize": False}
    for key, value in changes.items():
        assert identity(DataConfig(**{key: value})) != base


def test_an_edit_shows_after_a_refresh_and_a_move_does_not(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("x,y\n1,a\n2,b\n3,a\n4,b\n5,a\n")
    config = resolve(DataConfig("table", path=str(path), target="y"))
    before, data, stat = identity(config), load_dataset(config), path.stat()

    moved = path.rename(tmp_path / "b.csv")
    assert load_dataset(config) is data
    assert identity(replace(config, path=str(moved))) == before

    path.write_text(moved.read_text().replace("5", "6"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns + 1))
    refresh()
    assert identity(config) != before
    assert load_dataset(config) is not data
