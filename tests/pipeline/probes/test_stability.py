import numpy as np
import pytest
import torch
from gapscope.analysis.estimators.fbm import trajectory_bound
from gapscope.pipeline import load
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.builders.twins import fresh_examples
from gapscope.pipeline.engine.sampling import epoch_order
from tiny_runs import TINY, example_losses, summary_of
from torch.nn.utils import parameters_to_vector

KEYS = [*TINY, "train.epochs=2", "optimizer.lr=0.2", "seeds=2", "data.label_noise=0.3"]


@pytest.mark.parametrize("whole_pool", [False, True])
def test_stability_equals_that_of_two_plain_loops(whole_pool):
    rng = np.random.default_rng(0)
    np.savez("small", x=rng.standard_normal((200, 5)), y=np.arange(200) % 4)
    own = ["data=npz", "data.path=small.npz", "data.test_fraction=0.5"] if whole_pool else []
    summary_of([*KEYS, *own, "measures=[stability]"])
    study = load("o")
    job, data = study.index.jobs[0], study.data(study.runs[0], 1)
    fresh = fresh_examples(Setup.of(job.config, torch.device("cpu"))).of_seeds([1])
    x, y = torch.cat([data.x_train, fresh.inputs()[0]]), torch.cat([data.y_train, fresh.labels[0]])
    assert len(x.unique(dim=0)) == 101
    batches = torch.cat([epoch_order("training", "shuffle", [1], e, 100) for e in range(2)])

    def path(first):
        model, losses = study.model(job.id, 1, initial=True), []
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for batch in batches.where(batches > 0, first).view(-1, 20):
            optimizer.zero_grad()
            example_losses(model(x[batch]), y[batch]).mean().backward()
            optimizer.step()
            losses.append(example_losses(model(x), y))
        return torch.stack(losses).detach(), parameters_to_vector(model.parameters()).detach()

    (losses, weights), (other_losses, other_weights) = path(0), path(100)
    found = study.seeds[study.seeds.seed == 1].set_index("measure")
    change, distance = (losses - other_losses).abs().max(), (weights - other_weights).norm()
    assert found.value["stability_loss"] == pytest.approx(float(change), rel=1e-3)
    assert found.value["stability_distance"] == pytest.approx(float(distance), rel=1e-3)
    assert found.held_out["stability_loss"] == whole_pool


def test_theorem_13_takes_the_measured_beta_unless_one_is_given():
    series = [f"probes.{name}_series.series=16" for name in ("gradient", "frozen")]
    series += [f"probes.{name}_series.steps=128" for name in ("gradient", "frozen")]
    keys = [*KEYS, *series, "measures=[trajectory,stability]", "analysis.zeta=50"]
    for out, given in (("measured", None), ("given", 0.5)):
        summary_of([*keys, f"out={out}", *([f"analysis.beta={given}"] if given else [])])
        seeds = load(out).seeds.query("variant == 'standard'")
        values = seeds.pivot(index="seed", columns="measure", values="value")
        beta = given or values.stability_loss.max()
        expected = trajectory_bound(values.diameter, 100, values.hurst, 50, beta)
        assert values.bound_fbm.to_numpy() == pytest.approx(expected)
