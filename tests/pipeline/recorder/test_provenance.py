"""Examples are recognized through augmentation, repeats and samplers that change."""

import pytest
import torch
from gapscope.pipeline.recorder.examples import read_examples
from gapscope.pipeline.recorder.provenance import Provenance, Tally, in_both, without_copies
from gapscope.pipeline.support.errors import UserError
from torch.nn.functional import pad
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

X = torch.randn(200, 12, 12, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0, 0] > 0).long()
TRAIN, TEST = slice(100), slice(100, 200)


def cropped(x):
    top, left = torch.randint(3, (2,))
    return pad(x, (1, 1, 1, 1))[top : top + 12, left : left + 12]


CHANGES = {
    "noise": lambda x: x + 0.2 * torch.randn_like(x),
    "flips": lambda x: x.flip(1) if torch.rand(()) < 0.5 else x,
    "rare noise": lambda x: x + 0.2 * torch.randn_like(x) * (torch.rand(()) < 0.3),
    "crops": cropped,
    "loud noise": lambda x: x + 2 * torch.randn_like(x),
}
MILD = ["noise", "flips", "rare noise"]


class Augmented(Dataset):
    def __init__(self, rows, change, stored=False):
        self.x, self.y, self.change = X[rows] if stored else [*X[rows]], Y[rows], CHANGES[change]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.change(self.x[row]), self.y[row]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(source):
    return read_examples(
        (X[source], Y[source]) if isinstance(source, slice) else source, "training"
    )


def tallied(train, *epochs):
    tally = Tally(train, read(TEST), 20)
    for dataset in epochs:
        for x, y in DataLoader(dataset, 20):
            tally.add(x, y)
    return tally.provenance(complete=True)


@pytest.mark.parametrize("change", CHANGES)
def test_honest_augmentation_raises_no_alarm(change):
    dataset = Augmented(TRAIN, change)
    train = read(dataset)
    for test in (read(TEST), read(Augmented(TEST, change))):
        assert not in_both(train, test).any() and len(without_copies(train, test)) == 100
    assert tallied(train, *[dataset] * 5) == Provenance()


@pytest.mark.parametrize("change", MILD)
def test_augmented_training_examples_are_found_in_the_test_set(change):
    found = in_both(read(Augmented(TRAIN, change)), read(slice(70, 200)))
    assert found.tolist() == [True] * 30 + [False] * 100


@pytest.mark.parametrize("change", ["flips", "loud noise"])
def test_the_stored_inputs_show_an_overlap_and_repeats_under_any_augmentation(change):
    dataset = Augmented([*range(100)] * 2, change, stored=True)
    dataset.__dict__ = {"unrelated": X.flip(0)} | vars(dataset)
    train = without_copies(read(dataset), read(TEST))
    assert len(train) == 100 and not in_both(train, read(TEST)).any()
    assert in_both(train, read(slice(70, 200))).tolist() == [True] * 30 + [False] * 100


def test_an_overlap_that_augmentation_hides_is_refused_unless_the_indices_show_it():
    with pytest.raises(UserError, match="hides which"):
        in_both(read(Augmented(TRAIN, "crops")), read(slice(200)))
    whole = Augmented(slice(200), "loud noise")
    found = in_both(read(Subset(whole, range(100))), read(Subset(whole, range(98, 200))))
    assert found.tolist() == [True] * 2 + [False] * 100


@pytest.mark.parametrize("change", MILD)
def test_a_loop_that_turns_to_augmented_test_examples_is_found(change):
    dataset = Augmented(TRAIN, change)
    assert tallied(read(dataset), *[dataset] * 3, Augmented(TEST, change)).leak


@pytest.mark.parametrize("rows", [[*range(50)] * 4, [*range(50)] + [0, 1, 2] * 20])
def test_a_repeated_example_counts_once(rows):
    dataset = TensorDataset(X, Y)
    parts = ConcatDataset([Subset(dataset, rows[:50]), Subset(dataset, rows[50:])])
    for source in (
        DataLoader(dataset, 10, sampler=rows),
        Subset(dataset, rows),
        parts,
        (X[rows], Y[rows]),
    ):
        found = without_copies(read(source), read(TEST))
        assert torch.equal(found.x, X[:50]) and found.uneven == (len(rows) != 200)


@pytest.mark.parametrize("change", ["noise", "flips"])
def test_a_set_joined_with_its_augmentation_counts_once(change):
    both = ConcatDataset([TensorDataset(X[TRAIN], Y[TRAIN]), Augmented(TRAIN, change)])
    found = without_copies(read(both), read(TEST))
    assert torch.equal(found.x, X[TRAIN])
    assert tallied(found, both, both) == Provenance()


def test_examples_that_are_equal_by_chance_all_count():
    coarse = (X[:, 0, :6] > 0).float()
    train, test = (read((coarse[rows], Y[rows])) for rows in (TRAIN, TEST))
    assert len(without_copies(train, test)) == 100


@pytest.mark.parametrize("change", [None, "crops"])
def test_a_sampler_that_grows_is_another_set(change):
    dataset = Augmented(TRAIN, change) if change else TensorDataset(X, Y)
    rows = [*range(20)]
    train = read(DataLoader(dataset, 20, sampler=rows))
    rows += range(20, 100)
    seen = tallied(train, Subset(dataset, range(20)), Subset(dataset, rows))
    assert "80 others by the end" in seen.other_set


def test_a_set_that_grows_without_a_loader_is_another_set():
    x = X.flatten(1)
    tally = Tally(read((x[:10], Y[:10])), read((x[TEST], Y[TEST])), 10)
    for size in (10, 30, 50):
        tally.add(x[:size], Y[:size])
    assert "not in the training set" in tally.provenance(complete=True).other_set
