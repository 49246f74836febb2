"""`data=custom`: the items that users' Datasets have, and what is refused."""

import numpy as np
import pytest
import torch
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.data import items, loading
from gapscope.pipeline.data.fields import Layout
from gapscope.pipeline.support import importing
from gapscope.pipeline.support.errors import UserError
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

SOURCE = """
import itertools
import random

import numpy as np
import torch
from PIL import Image
from torch.utils.data import *

X = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 3
WHOLE, OWN, calls = TensorDataset(X, Y), random.Random(), []


class Items(Dataset):
    def __init__(self, item, length=40):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        return self.item(row)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def load(shift=0, path=None):
    calls.append(shift)
    return {}
"""


@pytest.fixture
def read(write):
    def read(result, *keys):
        write("mine.py", SOURCE.format(result))
        importing.refresh()
        loading.refresh(call_again=True)
        config = compose_sweep(["data=custom", "data._target_=mine.load", *keys]).configs[0].data
        return loading.load_dataset(config), loading.identity(config)

    return read


def test_the_same_examples_are_the_same_data_in_any_form(read):
    dataset, identity = read("TensorDataset(X[:30], Y[:30]), Subset(WHOLE, range(30, 40))")
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    assert torch.equal(dataset.x, x[:30]) and torch.equal(dataset.x_test, x[30:])
    assert dataset.y.tolist() == [0, 1, 2] * 10
    for result in (
        "Items(lambda i: (X[i].double().numpy(), int(Y[i])), 30), (X[30:], Y[30:])",
        "Stream(lambda: zip(X[:30].tolist(), Y)), [WHOLE[i] for i in range(30, 40)]",
        "dict(train=Subset(WHOLE, range(9)) + Subset(WHOLE, range(9, 30)), test=(X[30:], Y[30:]))",
    ):
        assert read(result)[1] == identity
    assert read("(X[:30], Y[:30]), (X[30:] + 1, Y[30:])")[1] != identity


@pytest.mark.parametrize(
    "result", ["random_split(WHOLE, [30, 10])", "Stream(lambda: OWN.sample(list(WHOLE), 40))"]
)
def test_a_random_split_or_order_is_the_same_at_each_reading(read, result):
    state = torch.get_rng_state()
    assert read(result)[1] == read(result)[1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_tensor_dataset_is_not_read_item_by_item(read, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    assert len(read("Subset(WHOLE, torch.arange(20))")[0].x) == 16


def test_only_images_that_no_transform_has_seen_are_standardized(read):
    image = "Image.fromarray(np.full((4, 5, 3), 5 * i, np.uint8))"
    dataset, _ = read(f"Items(lambda i: ({image}, 'ab'[i % 2]))")
    assert (dataset.input_shape, dataset.classes) == ((3, 4, 5), ("a", "b"))
    assert dataset.x.mean().item() == pytest.approx(0, abs=1e-5)
    assert read("X + 9, Y")[0].x.mean() > 8


def test_standardizing_a_dict_leaves_its_integers(read):
    dataset, _ = read("dict(a=X + 9, ids=torch.arange(40)), Y", "data.standardize=true")
    x = dataset.unpacked(torch.cat([dataset.x, dataset.x_test]))
    assert sorted(x["ids"].tolist()) == [*range(40)] and x["a"].mean().abs() < 0.5


@pytest.mark.parametrize(
    ("targets", "outputs", "task"),
    [
        ("2 * Y", 5, "classification"),
        ("(Y > 0).float()", 2, "classification"),
        ("1.0 * Y", 1, "regression"),
    ],
)
def test_targets_mean_what_they_do_in_a_loop(read, targets, outputs, task):
    dataset, _ = read(f"X, {targets}")
    assert (dataset.num_outputs, dataset.task) == (outputs, task)


def test_leaks_are_found_as_in_other_data(read):
    dataset, _ = read("WHOLE, Subset(WHOLE, range(5))")
    assert len(dataset.x) == 35 and "5 training examples left out" in dataset.description
    assert "off copy[0] alone" in read("dict(x=X, copy=Y), Y")[0].description


def test_a_sweep_calls_the_function_once_for_each_of_its_arguments(read, train, write):
    read("X + shift, Y")
    keys = "data=custom", "data._target_=mine.load", "data.shift=1,2", "data.label_noise=0,0.5"
    study = train(*keys, "data.path=not/a/file", "model.width=2")
    run, x = study.runs[0], study.data(study.runs[0], 0).x_test
    assert importing.user_module("mine", "").calls == [0, 1, 2]
    assert set(study.summary["data.shift"]) == {1, 2}
    write("mine.py", SOURCE.format("X + shift, Y  # only a remark"))
    assert torch.equal(study.data(run, 0).x_test, x)
    write("mine.py", SOURCE.format("X - shift, Y"))
    with pytest.raises(UserError, match="has changed"):
        study.data(run, 0)


@pytest.mark.parametrize(
    ("result", "keys", "message"),
    [
        ("Items(lambda i: (X[i] + torch.rand(3), Y[i]))", [], "random transform.*train.augment"),
        ("Items(lambda i: (X[i] * OWN.choice([-1, 1]), Y[i]))", [], "train.augment"),
        ("Items(lambda i: (X[0] * i * (random.random() < 0.99), i % 2), 999)", [], "train.augment"),
        ("Stream(lambda: zip(X + torch.rand(3), Y))", [], "train.augment"),
        ("Stream(lambda: itertools.cycle(WHOLE))", [], "End the stream"),
        ("Items(lambda i: (torch.zeros(1000), 0), 10**9)", [], "GiB.*Subset"),
        ("Items(lambda i: (X[i, : 1 + i % 2], Y[i]))", [], "example 1. .*pad sequences"),
        ("TensorDataset(X, X, Y)", [], "3 parts"),
        ("Items(lambda i: dict(x=X[i], kind=Y[i]))", [], "'labels'"),
        ("dict(x=X, id=Y + 2**24), Y", [], "id holds 16,777,218"),
        ("(X, Y), (X[:, :2], Y)", [], "same transform"),
        ("X / 0, Y", [], "no finite"),
        ("X, Y * 10**6", [], "data.task=regression"),
        ("DataLoader(WHOLE)", [], "return its dataset"),
        ("None", [], "NoneType"),
        ("Items(lambda i: 1 / 0)", [], r"ZeroDivisionError.*mine.py, line \d+"),
        ("WHOLE", ["data.shfit=1"], "Did you mean 'shift'"),
        ("WHOLE", ["data._target_=null"], "Add data._target_"),
    ],
)
def test_a_fault_names_its_remedy(read, monkeypatch, result, keys, message):
    monkeypatch.setattr(items, "MOST_STREAMED", 1000)
    with pytest.raises(UserError, match=message):
        read(result, *keys)


_TYPES = st.sampled_from([torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(1, 3), max_size=3), _TYPES), min_size=1, max_size=4))
def test_packing_loses_nothing(fields):
    generator = np.random.default_rng(0)
    largest = 2**24 if any(dtype.is_floating_point for _, dtype in fields) else 2**62
    batch = {
        f"key{place}": torch.tensor(generator.integers(-largest, largest, (4, *shape))).to(dtype)
        for place, (shape, dtype) in enumerate(fields)
    }
    layout = Layout.of(batch)
    torch.testing.assert_close(layout.unpack(layout.pack(batch)), batch, rtol=0, atol=0)
