import numpy as np
import pytest
import torch
from gapscope.pipeline.builders.samples import draw_samples
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.data.loading import load_dataset
from gapscope.pipeline.engine.rng import GaussianNoise
from gapscope.pipeline.engine.sampling import epoch_order
from scipy import stats

CPU = torch.device("cpu")


def test_noise_is_standard_normal_and_uncorrelated():
    noise = GaussianNoise("test", [0, 1], 100_001, CPU)
    draws = torch.cat([noise.at(step).clone() for step in range(3)]).double().numpy()
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.001
    assert stats.kurtosis(draws.ravel()) == pytest.approx(0, abs=0.03)
    halves = np.concatenate([draws[:, :50_000], draws[:, 50_001:]])
    for values in (halves, halves**2):
        assert np.abs(np.corrcoef(values) - np.eye(12)).max() < 0.02


@pytest.mark.parametrize("size", [7, 30_000])
def test_noise_depends_on_the_seed_and_the_step_alone(size):
    in_turn = GaussianNoise("test", [3, 4, 5], size, CPU)
    for step in range(5):
        in_turn.at(step)
    assert torch.equal(in_turn.at(5)[1], GaussianNoise("test", [4], size, CPU).at(5)[0])


def test_label_noise_redraws_labels_uniformly_in_both_sets():
    config = compose_sweep(["data.n_train=1000", "data.label_noise=0.4", "seeds=20"]).configs[0]
    dataset = load_dataset(config.data)
    samples = draw_samples(dataset, config, CPU)
    changed = samples.train.labels != dataset.y[samples.train.rows]
    assert changed.double().mean() == pytest.approx(0.4 * 0.9, abs=0.015)
    changed = samples.test.labels != samples.clean_test.labels
    assert changed.double().mean() == pytest.approx(0.4 * 0.9, abs=0.015)
    assert all(len(rows.unique()) == 1000 for rows in samples.train.rows)
    assert len(samples.train.rows.unique(dim=0)) == 20


def test_shuffling_takes_each_example_once_and_iid_repeats_some():
    shuffled, iid = (epoch_order("t", kind, [0], 0, 1000)[0] for kind in ("shuffle", "iid"))
    assert sorted(shuffled.tolist()) == list(range(1000))
    assert len(iid.unique()) == pytest.approx(1000 * (1 - 1 / np.e), abs=40)
