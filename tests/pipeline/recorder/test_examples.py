"""A data set is what its loader yields, and what the loop trains on."""

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder, cli
from gapscope.pipeline.recorder.examples import read_examples
from gapscope.pipeline.support.errors import UserError
from torch import nn, optim
from torch.utils import data as loading
from torch.utils.data import DataLoader

NUMBERS = loading.TensorDataset(torch.arange(100.0)[:, None], torch.arange(100) % 2)


class Odd(loading.Sampler):
    """Ten odd rows an epoch, from a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(2 * self.generator.choice(50, 10, replace=False) + 1)


class Stream(loading.IterableDataset):
    def __len__(self):
        return 20

    def __iter__(self):
        return (NUMBERS[row] for row in range(5, 25))


def doubling(pairs):
    x, y = loading.default_collate(pairs)
    return 2 * x, y


def weighted(weights):
    return DataLoader(NUMBERS, 10, sampler=loading.WeightedRandomSampler(weights, 100))


LOADERS = {
    "shuffled": (lambda: DataLoader(NUMBERS, 8, True, drop_last=True), range(100)),
    "subset": (lambda: DataLoader(NUMBERS, 8, sampler=loading.SubsetRandomSampler([3, 9])), [3, 9]),
    "list of batches": (lambda: DataLoader(NUMBERS, batch_sampler=[[1, 2], [7]]), [1, 2, 7]),
    "zero weights": (lambda: weighted([1.0] * 30 + [0.0] * 70), range(30)),
    "own sampler": (lambda: DataLoader(NUMBERS, 5, sampler=Odd()), range(1, 100, 2)),
    "one shard": (
        lambda: DataLoader(NUMBERS, 5, sampler=loading.DistributedSampler(NUMBERS, 4, 1, False)),
        range(1, 100, 4),
    ),
    "batches as indices": (
        lambda: DataLoader(NUMBERS, None, sampler=loading.BatchSampler(range(20), 8, False)),
        range(20),
    ),
    "collate_fn": (lambda: DataLoader(NUMBERS, 8, collate_fn=doubling), range(0, 200, 2)),
    "stream": (lambda: DataLoader(Stream(), 8), range(5, 25)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_stands_for_what_it_yields_and_is_left_as_it_was(kind):
    make, expected = LOADERS[kind]
    loader = make()
    found = read_examples(loader, "training")
    assert sorted(found.x[:, 0].tolist()) == list(expected)
    assert found.batches == len(loader) and not found.uneven and not found.augmented
    epochs = []
    for each in (loader, make()):
        torch.manual_seed(0)
        epochs.append([x.tolist() for x, _ in each])
    assert epochs[0] == epochs[1] and found.batch_size >= max(map(len, epochs[0]))


def test_uneven_draws_keep_the_gap_and_rule_out_the_sums(data, mlp, summary):
    (x, y), test = data
    sampler = loading.WeightedRandomSampler(1 / y.bincount()[y], 40)
    loader, model = DataLoader(loading.TensorDataset(x, y), 10, sampler=sampler), mlp()
    loss, optimizer = nn.CrossEntropyLoss(), optim.SGD(model.parameters(), 0.1)
    options = {"epochs": 1, "measures": ["information"]}
    recorder = Recorder("study", model, loss, loader, test, optimizer, **options)
    for inputs, targets in loader:
        recorder.observe(inputs, targets)
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    recorder.finish()
    table = summary()
    assert table["mean"]["train_loss"] == pytest.approx(loss(model(x), y).item(), 1e-5)
    assert "more often than others" in table.note["bound_logdet"]


def test_training_examples_are_taken_out_of_the_test_set(fit, data, summary):
    train, test = data
    model = fit(data=(train, [torch.cat(pair) for pair in zip(train, test, strict=True)]))
    table, expected = summary(), nn.functional.cross_entropy(model(test[0]), test[1])
    assert table["mean"]["test_loss"] == pytest.approx(expected.item(), 1e-5)
    assert "training set too: 41 test examples" in table.note["test_loss"]
    with pytest.raises(UserError, match="no gap to measure"):
        fit(data=(train, train))


def test_examples_that_coincide_by_chance_stay(fit, summary):
    x = torch.randint(2, (100, 4), generator=torch.Generator().manual_seed(0)).float()
    y = x[:, 0].long()
    model = fit(data=((x[:41], y[:41]), (x[41:], y[41:])))
    expected = nn.functional.cross_entropy(model(x[41:]), y[41:])
    assert summary()["mean"]["test_loss"] == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("reason", ["are test examples", "never trained on", "not in the training"])
def test_a_loop_that_trains_on_other_data_has_no_gap(fit, data, summary, reason):
    train, test = data
    batches = {
        "are test examples": lambda x, y: (test[0][:10], test[1][:10]),
        "never trained on": lambda x, y: (train[0][:10], train[1][:10]),
        "not in the training": lambda x, y: (5 * x + 3, y),
    }
    fit(update=lambda loop, x, y: loop.plain(*batches[reason](x, y)), epochs=4, measures=["norms"])
    table = summary()
    assert set(table.status) == {"not_applicable"} and reason in table.note["loss_gap"]
    if reason == "are test examples":
        assert cli.main(["report", "study"]) == 0
