"""A user's model, loss, data and optimizer as the `Setup` of a run with one seed."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..architectures import trial_examples
from ..config.checks import check_values
from ..config.compose import compose_sweep
from ..config.schema import Config, TrainConfig
from ..data.config import DataConfig
from ..data.dataset import Dataset
from ..engine.attributes import copy_module
from ..engine.network import Network
from ..engine.samples import Samples, Split
from ..errors import UserError
from ..own.fidelity import checked_network
from ..own.losses import ExampleLoss
from ..own.modules import as_built, trial_outputs
from ..own.plugins import resolve_plugins
from ..own.recorded import RECORDED, RecordedConfig, RecordedFacts
from ..run_setup import Setup
from .optimizer import optimizer_config

_KEYS = ("probes.", "analysis.", "plugins", "optimizer.noise_var")
# A run shares its series out among its seeds, but a loop cannot know how many more will come.
_DEFAULTS = ("probes.gradient_series.series=512", "probes.frozen_series.series=512")


@dataclass(frozen=True)
class LoopSetup(Setup):
    batches: int = 1

    @cached_property
    def facts(self) -> RecordedFacts:
        facts = Setup(self.config, self.dataset, self.network, self.device).facts
        return RecordedFacts(**asdict(facts), batches=self.batches)

    @cached_property
    def samples(self) -> Samples:
        """All the examples, in the order given."""

        def split(x: Tensor, y: Tensor) -> Split:
            return Split(
                *(part.to(self.device) for part in (x, torch.arange(len(x))[None], y[None]))
            )

        test = split(self.dataset.x_test, self.dataset.y_test)
        return Samples(split(self.dataset.x, self.dataset.y), test, test)


def base_config(overrides: Sequence[str], measures: Sequence[str]) -> Config:
    """The defaults, with the keys that still mean something when the user does the training."""
    for text in overrides:
        if not text.startswith(_KEYS):
            raise UserError(
                f"A Recorder takes overrides of {', '.join(_KEYS)} only, not '{text}'. It reads "
                "the rest from your model, data and optimizer."
            )
    names = [measures] if isinstance(measures, str) else list(measures)
    config = replace(copy.deepcopy(_composed(tuple(overrides))), measures=names)
    check_values(config)
    return config


@lru_cache(maxsize=8)
def _composed(overrides: tuple[str, ...]) -> Config:
    return compose_sweep([*_DEFAULTS, *overrides], multirun=False).configs[0]


def network_and_dataset(
    model: nn.Module,
    loss: Callable[..., Any],
    optimizer: Optimizer | None,
    train: tuple[Tensor, Tensor],
    test: tuple[Tensor, Tensor],
    device: torch.device,
) -> tuple[Network, Dataset]:
    """The network is a copy of `model`, in which what `optimizer` does not hold is frozen."""
    name = type(model).__name__
    if train[0].shape[1:] != test[0].shape[1:] or train[1].shape[1:] != test[1].shape[1:]:
        shapes = [tuple(part.shape) for part in (*train, *test)]
        raise UserError(
            f"The training data has the shapes {shapes[:2]} and the test data {shapes[2:]}. Give "
            "both examples of one shape."
        )
    if any(isinstance(each, nn.UninitializedParameter) for each in model.parameters()):
        raise UserError(f"{name} has lazy layers. Call it on one batch before making the Recorder.")
    dataset = Dataset(*train, *test, "regression", 1, (), torch.ones(()), "")
    x, y = (part.to(device) for part in trial_examples(dataset))
    trial_outputs(copy_module(model), x.to(_input_type(model, x)), name)
    module = as_built(copy_module(model), x)
    if optimizer is not None:
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if held.isdisjoint(map(id, model.parameters())):
            raise UserError(
                f"The optimizer holds none of this {name}'s parameters. Make a new optimizer for "
                "each new model."
            )
        for live, own in zip(model.parameters(), module.parameters(), strict=True):
            own.requires_grad_(live.requires_grad and id(live) in held)
    outputs = trial_outputs(copy_module(module), x, name)
    example_loss = ExampleLoss(loss, getattr(loss, "__name__", type(loss).__name__))
    example_loss.check(outputs, y)
    dataset = replace(dataset, num_outputs=outputs[0].numel())
    if outputs.dim() == 2 and outputs.shape[1] > 1 and y.dim() == 1 and y.dtype == torch.int64:
        classes = tuple(map(str, range(outputs.shape[1])))
        dataset = replace(dataset, task="classification", classes=classes)
    return checked_network(lambda seed: copy_module(module), example_loss, x, y, name), dataset


def _input_type(model: nn.Module, x: Tensor) -> torch.dtype:
    return next(model.parameters(), x).dtype if x.is_floating_point() else x.dtype


def loop_config(
    base: Config,
    name: str,
    dataset: Dataset,
    optimizer: Optimizer | None,
    train: TrainConfig,
    seed: int,
    out: Path,
) -> RecordedConfig:
    """The config of one seed of the model called `name`."""
    return RecordedConfig(
        DataConfig(RECORDED, n_train=len(dataset.x), n_test=len(dataset.x_test), task=dataset.task),
        {"name": name, "_target_": None},
        optimizer_config(optimizer, base.optimizer.noise_var),
        train,
        seeds=1,
        first_seed=seed,
        numbers=[seed],
        measures=base.measures,
        plugins=resolve_plugins(base.plugins),
        probes=base.probes,
        analysis=base.analysis,
        noise_var_fixed=base.noise_var_fixed,
        store=str(out / "runs"),
    )
