"""Drawing each seed's training set and label noise from a data set."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..config.schema import Config
from ..data.dataset import Dataset
from ..engine.rng import stream
from ..engine.sampling import Samples, Split, from_arrays


def draw_samples(dataset: Dataset, config: Config, device: torch.device) -> Samples:
    """Draw on the CPU, so that every device trains on the same data."""
    size, seeds, train = config.data.n_train, config.seed_numbers, config.train
    assert size is not None
    draws = list(seeds)
    if train.supersample:
        size *= 2
        draws = [supersample_of(seed, train.supersample_seeds) for seed in seeds]

    def noised(labels: Tensor, purpose: str) -> Tensor:
        return with_label_noise(labels, config, dataset, purpose, draws)

    rows = from_arrays(
        [stream("subset", d).permutation(len(dataset.x))[:size].copy() for d in draws]
    )
    labels = noised(dataset.y[rows], "label noise")
    drawn = Split(dataset.x.to(device), rows.to(device), labels.to(device))

    test_rows = torch.arange(len(dataset.x_test), device=device).expand(len(seeds), -1)
    test_labels = dataset.y_test.expand(len(seeds), *dataset.y_test.shape)
    clean_test = Split(dataset.x_test.to(device), test_rows, test_labels.to(device))
    test = replace(clean_test, labels=noised(test_labels, "test label noise").to(device))
    if not train.supersample:
        return Samples(drawn, test, clean_test)
    member = from_arrays([stream("membership", seed).integers(2, size=size // 2) for seed in seeds])
    first = 2 * torch.arange(size // 2)
    held_out = drawn.part(first + 1 - member)
    return Samples(drawn.part(first + member), test, clean_test, held_out, member.to(device))


def with_label_noise(
    labels: Tensor, config: Config, dataset: Dataset, purpose: str, seeds: Iterable[int]
) -> Tensor:
    """(seeds, examples) labels, each replaced by a random class at the rate `data.label_noise`."""
    if config.data.label_noise == 0:
        return labels
    # Two uniforms an example, so that a larger set or rate extends a smaller one.
    uniform = from_arrays([stream(purpose, seed).random((labels.shape[1], 2)) for seed in seeds])
    classes = (uniform[..., 1] * dataset.num_outputs).long()
    return torch.where(uniform[..., 0] < config.data.label_noise, classes, labels)


def supersample_of(seed: int, seeds_each: int | None) -> int:
    """The number of the supersample that a seed draws its training set from."""
    return 0 if seeds_each is None else seed // seeds_each
