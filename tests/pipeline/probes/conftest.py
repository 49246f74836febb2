"""The real probes and families, on modules whose weights a test sets."""

import numpy as np
import pytest
import torch
from gapscope.analysis.record import Record
from gapscope.pipeline.builders.loss import build_loss
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.data.dataset import Dataset
from gapscope.pipeline.engine.hardware import numerics
from gapscope.pipeline.engine.network import Network, Traits
from gapscope.pipeline.engine.stack import Stack
from gapscope.pipeline.engine.survey import tensors_of
from gapscope.pipeline.probes import probe_class
from gapscope.pipeline.store.tensors import write_tensors
from torch import nn


def stacked(modules):
    groups = zip(*map(tensors_of, modules), strict=True)
    return [{name: torch.stack([one[name] for one in each]) for name in each[0]} for each in groups]


class Bench:
    """One seed for each of `modules`, all on the examples `x` and `y`."""

    def __init__(self, file, modules, x, y, initial=None, first_seed=0):
        self.config = config = Config(seeds=len(modules), first_seed=first_seed)
        config.model = {"name": "mlp"}
        config.data.n_train = len(x)
        config.data.task = "regression" if y.is_floating_point() else "classification"
        outputs = modules[0].eval()(x).shape[1]
        dataset = Dataset(x, y, x, y, config.data.task, outputs, (), torch.ones(()), "test")
        weights, buffers = stacked(modules)
        traits = Traits({k: tuple(v.shape[1:]) for k, v in weights.items()}, activations=100)
        network = Network(modules[0], build_loss(config), traits)
        if initial:
            groups = zip(("weights", "buffers"), stacked(initial), strict=True)
            write_tensors(file, {f"{g}.{k}": v for g, each in groups for k, v in each.items()})
        self.setup = Setup(config, dataset, network, torch.device("cpu"), initial_file=file)
        rows, seeds = torch.arange(len(modules)), list(config.seed_numbers)
        self.stack = Stack(rows, seeds, 0, weights, buffers, self.setup.samples, network)

    def arrays(self, name):
        probe = probe_class(name)(self.setup)
        probe.start()
        with torch.no_grad(), numerics(self.setup.device, self.setup.network.module, True):
            probe.on_seed_end(self.stack)
        return {key: value.numpy() for key, value in probe.arrays.items()}

    def results(self, family):
        facts, seeds = self.setup.facts, np.array(self.stack.seeds)
        probes = {name: self.arrays(name) for name in family.probes(facts)}
        record = Record(facts, np.ones(len(seeds), bool), seeds, 0 * seeds, probes)
        with np.errstate(all="ignore"):
            return {each.measure: each for each in family.compute(record, self.config.analysis)}


@pytest.fixture
def bench(tmp_path):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        files = (tmp_path / f"initial{number}" for number in range(1000))
        yield lambda *arguments, **options: Bench(next(files), *arguments, **options)


@pytest.fixture
def net_t(bench):
    """A 2-3-2 ReLU net whose norms are known, with initial weights of half the last ones."""

    def net(first, second):
        module = nn.Sequential(nn.Linear(2, 3, False), nn.ReLU(), nn.Linear(3, 2, False))
        module[0].weight.data = first * torch.tensor([[3.0, 0], [0, 4], [0, 3]])
        module[2].weight.data = second * torch.tensor([[1, 0, 0], [0, 1.2, 1.6]])
        return module

    def build(scales=((1, 1),), start=True):
        y = torch.arange(20) % 2
        initial = [net(a / 2, b / 2) for a, b in scales] if start else None
        return bench([net(*scale) for scale in scales], torch.eye(2)[y], y, initial)

    return build
