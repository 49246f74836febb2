"""A trained run, with its first seed as an ordinary module and tensors."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from gapscope.analysis.arrays import Array
from gapscope.pipeline.api.study import Study
from gapscope.pipeline.builders.model import is_custom
from gapscope.pipeline.builders.setup import Setup, Surveys, choose_device
from gapscope.pipeline.config.compose import Sweep
from gapscope.pipeline.config.schema import Config
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.layout import StudyFolder
from gapscope.pipeline.store.study import StudyIndex
from torch import Tensor, nn
from torch.nn import functional

from ...training import baseline_seconds

_EVALUATION_BATCH = 500


@dataclass(frozen=True)
class Run:
    study: Study
    setup: Setup
    surveys: Surveys
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor

    @classmethod
    def stored(cls, config: Config, store: str) -> "Run":
        job = plan_sweep(Sweep([replace(config, store=store)], {})).jobs[0]
        study = Study(StudyIndex(StudyFolder(Path(store)), [job]))
        surveys: Surveys = {}
        setup = Setup.of(job.config, choose_device(config.device), surveys)
        data = vars(study.data(study.runs[0], 0))
        return cls(study, setup, surveys, *(tensor.to(setup.device) for tensor in data.values()))

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def seeds(self) -> int:
        return self.config.seeds

    @property
    def uses_backpack(self) -> bool:
        """BackPACK has no rules for the custom model's layers."""
        return "information" in self.config.measures and not is_custom(self.config)

    def module(self, initial: bool = False) -> nn.Module:
        return self.study.model(self.study.runs[0], 0, initial).to(self.setup.device)

    def probe(self, name: str) -> dict[str, Array]:
        return self.study.probe(self.study.runs[0], name)

    def training_seconds(self) -> float:
        return baseline_seconds(self.setup, self.uses_backpack, 0.5)


@torch.no_grad()
def outputs(module: nn.Module, x: Tensor) -> Tensor:
    """On the CPU, so that a GPU has finished by the time a stopwatch stops."""
    return torch.cat([module(part) for part in x.split(_EVALUATION_BATCH)]).cpu()


def losses(logits: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(logits, y.to(logits.device), reduction="none")
