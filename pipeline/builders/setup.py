"""What a checked config stands for: its data, network, facts and initial state."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ...analysis.record import Facts
from ..config.schema import Config, OptimizerConfig, augmentation_function, loss_name
from ..data.dataset import Dataset
from ..data.loading import load_dataset
from ..engine.attributes import changed, outline
from ..engine.custom_optimizer import CustomOptimizer
from ..engine.device import usable_gpu
from ..engine.hardware import STATE_BUDGET
from ..engine.loop import TRAINING, Phase
from ..engine.network import Network, Tensors, Traits
from ..engine.optimizers import initial_moments, moments_of
from ..engine.sampling import Samples, Split
from ..engine.stack import Stack
from ..engine.state import State, StateAllocator
from ..engine.survey import stacked
from ..store.record import Fingerprints
from ..store.tensors import read_tensors
from ..support.errors import UserError
from ..support.files import digest
from ..support.given_gpu import was_given_a_gpu
from ..support.importing import user_code
from .convention import convention_of
from .copies import for_trials
from .fidelity import checked_network
from .fingerprints import loss_fingerprints, model_fingerprints
from .loss import build_loss, loss_identity
from .model import (
    Build,
    build_module,
    builder,
    check_fit,
    code_identity,
    is_custom,
    model_name,
    trial_examples,
    user_targets,
)
from .optimizer import custom_optimizer, peak_rate, rehearse
from .regularizers import (
    augmentation_fingerprints,
    augmentation_mixes,
    build_regularizers,
    survey_built_in,
)
from .samples import draw_samples

# Surveys by model and data, since the runs of a sweep share a few between them. Each ends with
# whether the user's augmentation mixes examples.
Surveys = dict[Any, tuple[Network, Fingerprints, bool]]
# What each optimizer's trial said. It lasts as long as the survey's network, so for one sweep.
_REHEARSED: WeakKeyDictionary[Network, dict[OptimizerConfig, str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Setup:
    config: Config
    dataset: Dataset
    network: Network
    device: torch.device
    # A folder for temporary files, if the state of all seeds is too large for memory.
    spill: Path | None = None
    # The record's files of weights, for the probes that run after training.
    initial_file: Path | None = None
    final_file: Path | None = None
    # The buffers whose recorded initial values are only copies of their final ones.
    unknown_at_start: tuple[str, ...] = ()
    # A twin's data, in place of those that the config draws.
    given_samples: Samples | None = None
    fingerprints: Fingerprints = field(default_factory=dict)
    surveys: Surveys = field(default_factory=dict)
    augment_mixes: bool = False

    @classmethod
    def of(cls, config: Config, device: torch.device, surveys: Surveys | None = None) -> "Setup":
        dataset = load_dataset(config.data)
        build_regularizers(config, dataset, torch.device("cpu"))  # raises if they do not fit
        surveys = {} if surveys is None else surveys
        if (key := _survey_key(config, dataset, device)) not in surveys:
            build, trials = _builders(config, dataset)
            network = _network(config, dataset, build, trials, device)
            mixes = augmentation_mixes(config, dataset)
            surveys[key] = network, fingerprints_of(config, dataset, trials), mixes
        network, fingerprints, mixes = surveys[key]
        setup = cls(config, dataset, network, device, fingerprints=fingerprints, surveys=surveys)
        return replace(setup, augment_mixes=mixes)

    def fitted_on(self, rows: np.ndarray) -> "Setup":
        """One in which nothing depends on the pool's examples outside the (pool,) mask `rows`.

        They give its standardization and its mean class weight, and the user's code is tried on
        them. `rows` must hold the `trial_rows`.
        """
        config, dataset = self.config, load_dataset(self.config.data, rows)
        if not code_identity(config):
            return replace(self, dataset=dataset)
        key = _survey_key(config, dataset, self.device), rows.tobytes()
        if key not in self.surveys:
            builders, labels = _builders(config, dataset), dataset.y[rows]
            network = _network(config, dataset, *builders, self.device, labels, self.traits.outline)
            self.surveys[key] = network, {}, False
        return replace(self, dataset=dataset, network=self.surveys[key][0])

    @property
    def template(self) -> tuple[Tensors, Tensors]:
        """Weights and buffers with the names and shapes of each seed's."""
        return self.network.tensors_of(self.network.module)

    @property
    def traits(self) -> Traits:
        return self.network.traits

    @cached_property
    def facts(self) -> Facts:
        config, data, train = self.config, self.config.data, self.config.train
        assert data.n_train is not None
        return Facts(
            seeds=config.seeds,
            n_train=data.n_train,
            n_test=len(self.dataset.x_test),
            task=self.dataset.task,
            num_outputs=self.dataset.num_outputs,
            parameters=self.traits.size,
            batch_size=train.batch_size,
            epochs=train.epochs,
            optimizer=config.optimizer.name,
            noise_var=config.optimizer.noise_var,
            momentum=config.optimizer.momentum,
            label_noise=data.label_noise,
            stop_loss=train.stop_loss,
            shared_init=train.shared_init,
            supersample=train.supersample,
            coupled=self.traits.coupled,
            one_training_set=data.n_train == len(self.dataset.x) and not data.label_noise,
            weight_decay=config.optimizer.weight_decay,
            nesterov=config.optimizer.nesterov,
            clip=config.optimizer.clip,
            departure=self.traits.departure,
            noise_var_fixed=config.noise_var_fixed,
            loss=loss_name(config),
            label_smoothing=train.label_smoothing,
            mixup=train.mixup,
            dropout=max((mask.rate for mask in self.traits.masks.values()), default=0.0),
            augment=", ".join(train.augment),
            augment_mixes=self.augment_mixes,
            full_batch=train.batch_size == data.n_train and train.sampling == "shuffle",
        )

    @cached_property
    def custom_optimizer(self) -> CustomOptimizer | None:
        config = self.config.optimizer
        return custom_optimizer(config, self.spill) if config._target_ else None

    def rehearse_optimizer(self) -> str:
        """Raise an error for a fault of the user's optimizer, or else say how it will run."""
        assert self.custom_optimizer is not None
        config, notices = self.config.optimizer, _REHEARSED.setdefault(self.network, {})
        if config not in notices:
            notices[config] = rehearse(config, self.custom_optimizer, self.trial_stack())
        return notices[config]

    @cached_property
    def training(self) -> Phase:
        train, optimizer, custom = self.config.train, self.config.optimizer, self.custom_optimizer
        if custom is not None:
            optimizer = replace(optimizer, lr=peak_rate(custom, self.template[0]) or optimizer.lr)
        steps, size = self.facts.steps, train.batch_size
        return Phase(
            TRAINING, steps, size, train.sampling, optimizer, train.stop_loss, custom=custom
        )

    def further_steps(self, steps: int, plain: bool = False) -> Phase:
        """More training on independent batches, at the peak rate; with `plain`, by plain SGD."""
        rule, custom = self.training.optimizer, self.training.custom
        assert rule is not None
        rule = replace(rule, schedule="constant", warmup=0.0)
        if plain:
            kept = {key: getattr(rule, key) for key in ("lr", "weight_decay", "noise_var")}
            rule, custom = OptimizerConfig(**kept), None
        size = self.config.train.batch_size
        return Phase("further steps", steps, size, "iid", rule, custom=custom)

    @cached_property
    def samples(self) -> Samples:
        samples = self.given_samples or draw_samples(self.dataset, self.config, self.device)
        regularizers = build_regularizers(self.config, self.dataset, self.device)
        return replace(samples, regularizers=regularizers)

    @property
    def state_bytes(self) -> int:
        # A custom optimizer is taken to keep two moments, as Adam does.
        copies = 3 if self.config.optimizer._target_ else 1 + len(moments_of(self.config.optimizer))
        return 4 * copies * self.traits.size * self.config.seeds

    @cached_property
    def allocator(self) -> StateAllocator:
        """On the device if the state fits its budget, or else on the CPU, or else in files."""
        cpu = torch.device("cpu")
        for device in (self.device, cpu):
            if self.state_bytes < STATE_BUDGET.bytes(device):
                return StateAllocator(device)
        return StateAllocator(cpu, self.spill)

    def initial_state(self) -> State:
        seeds = self.config.seed_numbers
        trainable, fixed = self.template
        weights = {
            name: self.allocator.weight_zeros(name, (len(seeds), *v.shape), self.traits, v.dtype)
            for name, v in trainable.items()
        }
        buffers = {
            k: self.allocator.zeros((len(seeds), *v.shape), v.dtype) for k, v in fixed.items()
        }
        together = weights | buffers
        shapes = {name: value.shape[1:] for name, value in together.items()}
        for row, seed in enumerate(seeds):
            module = build_module(self.config, self.dataset, seed)
            if (common := self.traits.outline) and (built := outline(module)):
                for path in common.keys() & set(changed(common, built)):
                    raise UserError(
                        f"The model's {path.removesuffix('()')} for seed {seed} differs from that "
                        "of the first seeds. Keep what is drawn for each seed in a buffer."
                    )
            trainable, fixed = self.network.tensors_of(module, seed)
            if {name: value.shape for name, value in (trainable | fixed).items()} != shapes:
                raise UserError(
                    f"The model's tensors for seed {seed} differ in name or shape from those for "
                    "seed 0. Make its architecture depend on its arguments alone."
                )
            for name, value in (trainable | fixed).items():
                together[name][row] = value
        moments = initial_moments(
            self.config.optimizer, weights, self.allocator, bool(self.traits.plain)
        )
        return State.at_start(weights, buffers, moments)

    def trial_stack(self) -> Stack:
        """The template alone, with a few examples as all its data."""
        x, y = (part.to(self.device) for part in trial_examples(self.dataset))
        split = Split(x, torch.arange(len(x), device=self.device)[None], y[None])
        tensors, samples = stacked([self.template], self.traits), Samples(split, split, split)
        return Stack(torch.arange(1), [0], 0, *tensors, samples, self.network.copy())

    def initial_tensors(self, rows: torch.Tensor) -> tuple[Tensors, Tensors]:
        """The recorded initial weights and buffers of some seeds, on the device."""
        return self._recorded(self.initial_file, rows)

    def final_tensors(self, rows: torch.Tensor) -> tuple[Tensors, Tensors]:
        """The recorded final weights and buffers of some seeds, on the device."""
        return self._recorded(self.final_file, rows)

    def _recorded(self, file: Path | None, rows: torch.Tensor) -> tuple[Tensors, Tensors]:
        assert file is not None
        tensors = State.from_flat(read_tensors(file)).model_tensors(rows)
        weights, buffers = (
            {name: tensors[name].to(self.device) for name in names} for names in self.template
        )
        return weights, buffers


def fingerprints_of(config: Config, dataset: Dataset, build: Build) -> Fingerprints:
    """Those of the model and the loss that are the user's own. `build` is the model's `builder`."""
    x, y = trial_examples(dataset)
    found = model_fingerprints(build, x) if is_custom(config) else {}
    if "." in config.train.loss:
        loss = build_loss(config, convention=convention_of(build(0)))
        found |= loss_fingerprints(loss, (dataset.num_outputs,), y)
    found |= augmentation_fingerprints(config, dataset)
    for key, target in user_targets(config).items():
        owner = key.removeprefix("train.").removesuffix("._target_")
        found[f"{owner} files and variables"] = digest(user_code(target, key).inputs())
    return found


def _survey_key(config: Config, dataset: Dataset, device: torch.device) -> Any:
    inputs = dataset.input_shape, dataset.x.dtype, dataset.layout
    kind = (inputs, dataset.num_outputs, dataset.task, device)
    code = [config.model, code_identity(config), config.train.loss, loss_identity(config)]
    if function := augmentation_function(config):  # it is tried on batches of this data
        code += [function, config.train.batch_size, vars(config.data)]
    if "." in config.train.loss:  # see `ExampleLoss.soft_classes`
        code.append(bool(config.train.label_smoothing))
    return json.dumps(code, sort_keys=True), kind, is_custom(config) and config.train.shared_init


def _builders(config: Config, dataset: Dataset) -> tuple[Build, Build]:
    """The model's `builder`, and what stands in for it in trials."""
    build = builder(config, dataset)
    return build, for_trials(build, trial_examples(dataset)[0]) if is_custom(config) else build


def _network(
    config: Config,
    dataset: Dataset,
    build: Build,
    trials: Build,
    device: torch.device,
    labels: torch.Tensor | None = None,
    common: dict[str, str] | None = None,
) -> Network:
    convention = convention_of(module := trials(0))
    check_fit(config, dataset, module, build_loss(config, convention=convention))
    x, y = (part.to(device) for part in trial_examples(dataset))
    # A new one, since a user's settles on the device of its first call.
    loss = build_loss(config, labels, convention)
    if is_custom(config):
        build, trials, name = _on(device, build), _on(device, trials), model_name(config)
        return checked_network(build, loss, x, y, name, trials, common)
    return survey_built_in(build(0).to(device), loss, x, y)


def _on(device: torch.device, build: Build) -> Build:
    return lambda seed: build(seed).to(device)


def choose_device(name: str) -> torch.device:
    """For the key `device`. `auto` never takes the CPU in place of a GPU that was set aside."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() or was_given_a_gpu() else "cpu"
    return torch.device("cpu") if name == "cpu" else usable_gpu()
