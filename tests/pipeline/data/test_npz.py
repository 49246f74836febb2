import numpy as np
import pytest
import torch
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data.loading import identity, load_dataset, resolve
from gapscope.pipeline.support.errors import UserError

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(3, 2, (40, 5)), np.arange(40) % 4
IMAGES = RANDOM.integers(0, 256, (40, 3, 6, 7), dtype=np.uint8)


@pytest.fixture
def load(tmp_path):
    def load(keys=None, **arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return load_dataset(DataConfig("npz", path=str(tmp_path / "a.npz"), **keys or {}))

    return load


def test_a_given_test_set_has_no_part_in_training_or_standardizing(load):
    data = load(x=X[:32], y=Y[:32], x_test=X[30:], y_test=Y[30:])
    assert "2 training examples left out" in data.description
    expected = (X - X[:30].mean(0)) / X[:30].std(0)
    np.testing.assert_allclose(torch.cat([data.x, data.x_test]), expected, atol=1e-6)


def test_tokens_keep_their_type_and_values(load):
    tokens = RANDOM.integers(0, 50_000, (40, 9), dtype=np.int32)
    data = load(x=tokens[:30], y=Y[:30], x_test=tokens[30:], y_test=Y[30:])
    assert data.x.dtype == torch.int64
    np.testing.assert_array_equal(data.x, tokens[:30])


def test_integers_are_numbers_when_standardized(load):
    data = load({"standardize": True}, x=np.arange(80).reshape(40, 2), y=Y)
    np.testing.assert_allclose(data.x.std(0, correction=0), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "expected"),
    [(IMAGES, IMAGES), (IMAGES.transpose(0, 2, 3, 1), IMAGES), (IMAGES[:, 0], IMAGES[:, :1])],
)
def test_bytes_are_images_with_channels_first(load, x, expected):
    data = load(
        {"standardize": False}, X_train=x[:30], y_train=Y[:30], X_test=x[30:], y_test=Y[30:]
    )
    assert data.x.dtype == torch.float32 and data.x.is_contiguous()
    np.testing.assert_array_equal(data.x, expected[:30])


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y % 2 * 2 - 1, ("-1", "1")),
        (Y[:, None] + 1.0, ("1", "2", "3", "4")),
        (np.eye(4)[Y], ("0", "1", "2", "3")),
        (np.array(["a", "B", "c", "D"])[Y], ("a", "B", "c", "D")),
    ],
)
def test_labels_of_any_spelling_count_from_zero(load, y, classes):
    data = load(x=X[:30], y=y[:30], x_test=X[30:], y_test=y[30:])
    assert data.classes == classes
    assert data.y.tolist() == (Y[:30] % len(classes)).tolist()


def test_regression_targets_are_standardized_and_say_so(load):
    data = load(x=X, y=X[:, :2] * 1000 + 1e9)
    assert (data.task, data.num_outputs, data.y.dtype) == ("regression", 2, torch.float32)
    np.testing.assert_allclose(data.y, data.x[:, :2], atol=1e-5)
    assert "targets standardized" in data.description


def test_a_constant_feature_becomes_zero(load):
    data = load(x=np.column_stack([X, np.full(40, 0.1)]), y=Y)
    assert (data.x[:, -1] == 0).all() and data.raw_scale[-1] == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "labels": Y}, "named y, and holds x, labels"),
        ({"x": X, "y": Y, "x_test": X}, "named y_test"),
        ({"x": X, "y": Y[1:]}, "40 rows but y has 39"),
        ({"x": np.where(X[7, 2] == X, np.nan, X), "y": Y}, r"nan at index \(7, 2\)"),
        ({"x": X.astype(object), "y": Y}, "Python objects"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y}, "nothing to train on"),
        ({"x": X, "y": Y, "x_test": X[:, 1:], "y_test": Y}, "one type and shape"),
        ({"x": X, "y": Y * 0}, "nothing to learn"),
        ({"x": X, "y": Y, "keys": {"resize": 4}}, "applies to images"),
    ],
)
def test_bad_archives_are_explained(load, arrays, message):
    with pytest.raises(UserError, match=message):
        load(**arrays)


def test_a_file_that_is_no_archive_is_explained(tmp_path):
    np.save(tmp_path / "a.npy", X)
    with pytest.raises(UserError, match="savez"):
        resolve(DataConfig("npz", path=str(tmp_path / "a.npy")))


def test_nearly_constant_columns_stay_small_in_the_pool_and_in_the_test_set(load):
    x = np.zeros((1200, 6))
    x[:, 0], x[:, 1] = RANDOM.normal(size=1200), RANDOM.normal(7, 1e-6, 1200)
    x[0, 2:4], x[:100, 4] = (255, 1), 1
    x[-1, 1:] = 255
    y = np.arange(1200) % 2
    data = load(x=x[:1000], y=y[:1000], x_test=x[1000:], y_test=y[1000:])
    np.testing.assert_allclose(data.x[0, 2:], [5, 5, 3, 0], rtol=1e-6)
    np.testing.assert_allclose(data.x_test[-1, 1:], [50, 5, 5, 10, 0], rtol=1e-6)
    np.testing.assert_allclose(data.x[:, :2].std(0, correction=0), 1, rtol=1e-5)
    assert "5 columns nearly constant" in data.description


def test_limits_enter_the_identity_only_where_they_act(tmp_path):
    def keys(lit, **options):
        x, path = np.column_stack([X, np.zeros(40)]), tmp_path / f"{lit}.npz"
        x[-1, -1] = lit
        np.savez(path, x=x[:30], y=Y[:30], x_test=x[30:], y_test=Y[30:])
        return set(identity(DataConfig("npz", path=str(path), **options)))

    plain = {"name", "n_train", "n_test", "standardize", "label_noise", "contents"}
    assert keys(0) == keys(9, standardize=False) == plain
    assert keys(9) == plain | {"limited"}


def test_a_copy_of_the_target_gets_a_notice(load):
    assert "read off x[:, 5] alone" in load(x=np.column_stack([X, 3 - Y]), y=Y).description


def test_a_one_hot_copy_of_the_target_gets_a_notice(load):
    y = np.arange(len(X)) % 3
    assert "one-hot copy" in load(x=np.column_stack([X, 2 * np.eye(3)[y] - 1]), y=y).description
