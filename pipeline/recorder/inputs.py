"""A user's model, loss, data and optimizer, checked, as the `Setup` of a run with one seed."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Annotated, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...analysis.ranges import Examples, Range
from ...analysis.wording import counted
from ..builders.binary import SINGLE, as_binary, with_loss
from ..builders.convention import Convention, find_convention
from ..builders.fidelity import checked_network
from ..builders.loss import ExampleLoss
from ..builders.model import as_built, trial_examples, trial_outputs
from ..builders.setup import Setup
from ..config.checks import check_config, check_value
from ..config.compose import compose_sweep
from ..config.measures import resolve_plugins
from ..config.schema import RECORDED, Config, DataConfig, RecordedConfig, RecordedFacts, TrainConfig
from ..data.dataset import Dataset
from ..data.fields import inputs_and_target
from ..engine.attributes import copy_module
from ..engine.loop import Obstacle
from ..engine.network import Tensors
from ..engine.sampling import Samples, Split
from ..support.errors import UserError
from .devices import Devices
from .examples import LoopExamples, as_tensor, class_labels, detached
from .loss_hash import hash_of_values
from .optimizer import LoopOptimizer, optimizer_config, parameters_of
from .provenance import in_both
from .saving import LOOP

_KEYS = ("probes.", "analysis.", "plugins", "optimizer.noise_var")
# The default families for a loop that is watched, and for a model that is already trained.
_WATCHED_MEASURES = "certificates", "information", "trajectory"
_TRAINED_MEASURES = "certificates", "norms", "flatness"
# A run shares its series out among its seeds, but a loop cannot know how many more will come.
_DEFAULTS = ("probes.gradient_series.series=512", "probes.frozen_series.series=512")


@dataclass(frozen=True, kw_only=True)
class LoopSetup(Setup):
    """The `Setup` of a user's loop. Its network is a copy of the model."""

    devices: Devices
    # The examples that count: no repeat, no ignored label, no test example that is trained on.
    train: LoopExamples
    test: LoopExamples
    # What was left out of the two sets, in words.
    note: str
    # The updates in an epoch.
    batches: int
    # The test split's `loss_scale`.
    test_scale: float
    # See `Facts.loss_hash`.
    loss_hash: str
    # The weights and buffers before training, as one seed's stack, if they are known.
    initial: tuple[Tensors, Tensors] | None = None

    @classmethod
    def from_module(
        cls,
        model: nn.Module,
        loss: Callable[..., Any],
        optimizer: LoopOptimizer | None,
        train: LoopExamples,
        test: LoopExamples,
        base: Config,
        batches: int,
        devices: Devices,
    ) -> "LoopSetup":
        """Try a copy of `model` on the data. `base` has the measures, seed, store and `train`."""
        name, device, given = type(model).__name__, devices.measuring, len(train)
        loss_name, loss = getattr(loss, "__name__", type(loss).__name__), devices.loss(loss)
        if train.layout != test.layout:
            raise UserError(
                f"The training data has the inputs {train.layout or 'x'}, and the test data "
                f"{test.layout or 'x'}. Give both the same keys, shapes and types."
            )
        if train.x.shape[1:] != test.x.shape[1:] or train.y.shape[1:] != test.y.shape[1:]:
            shapes = [tuple(part.shape) for part in (train.x, train.y, test.x, test.y)]
            raise UserError(
                f"The training data has the shapes {shapes[:2]} and the test data {shapes[2:]}. "
                "Give both examples of one shape."
            )
        if any(isinstance(each, nn.UninitializedParameter) for each in model.parameters()):
            raise UserError(
                f"{name} has lazy layers. Call it on one batch before making the Recorder."
            )
        x, y = (part.to(device) for part in trial_examples(_dataset(train, test)))
        if x.is_floating_point() and train.layout is None:
            x = x.to(next(model.parameters(), x).dtype)
        convention = _convention(devices.copy(model), loss, x, y, train, test)
        outputs = trial_outputs(convention.attach(devices.copy(model)), x, name).float()
        overlap, label = in_both(train, test), None
        if convention.binary is not None:
            label, train, test = train.y[0], train.with_class_labels(), test.with_class_labels()
        example_loss = ExampleLoss(loss, loss_name, convention)
        example_loss.weigh(outputs[0], train.y, test.y)
        train, test, test_scale, note = _examples_that_count(example_loss, train, test, overlap)

        dataset = replace(
            _dataset(train, test),
            num_outputs=outputs[0].numel(),
            overlap=int(overlap.sum()),
            given_label=label,
            layout=train.layout,
        )
        x, y = (part.to(device) for part in trial_examples(dataset))
        example_loss.check(outputs[torch.arange(len(y)) % len(outputs)], y)
        if outputs.dim() == 2 and outputs.shape[1] > 1 and y.dim() == 1 and y.dtype == torch.int64:
            classes = tuple(map(str, range(outputs.shape[1])))
            dataset = replace(dataset, task="classification", classes=classes)
        module = convention.attach(as_built(held_only(devices.copy(model), model, optimizer), x))
        trial_outputs(copy_module(module), x, name)
        network = checked_network(lambda seed: copy_module(module), example_loss, x, y, name)

        # The examples of a batch that count, on average.
        size = math.ceil(min(base.train.batch_size, given) * len(train) / given)
        config = RecordedConfig(
            DataConfig(RECORDED, n_train=len(train), n_test=len(test), task=dataset.task),
            {"name": name, "_target_": None},
            optimizer_config(optimizer, base.optimizer.noise_var),
            TrainConfig(size, base.train.epochs, loss=example_loss.name),
            seeds=1,
            first_seed=base.first_seed,
            numbers=[base.first_seed],
            measures=base.measures,
            plugins=resolve_plugins(base.plugins),
            probes=base.probes,
            analysis=base.analysis,
            noise_var_fixed=base.noise_var_fixed,
            store=base.store,
        )
        return cls(
            config, dataset, network, device,
            devices=devices, train=train, test=test, note=note, batches=batches,
            test_scale=test_scale, loss_hash=hash_of_values(example_loss, outputs[0], train.y),
        )  # fmt: skip

    @property
    def loss(self) -> ExampleLoss:
        return cast(ExampleLoss, self.network.loss)

    def initial_tensors(self, rows: Tensor) -> tuple[Tensors, Tensors]:
        if self.initial is None:
            raise Obstacle("It needs the initial weights. Give the Recorder `initial`.")
        weights, buffers = ({name: v[rows] for name, v in each.items()} for each in self.initial)
        return weights, buffers

    @cached_property
    def facts(self) -> RecordedFacts:
        facts = replace(super().facts, loss_hash=self.loss_hash)
        return RecordedFacts(**asdict(facts), batches=self.batches)

    @cached_property
    def samples(self) -> Samples:
        """All the examples, in the order given."""

        def split(x: Tensor, y: Tensor) -> Split:
            rows = torch.arange(len(x), device=self.device)[None]
            return Split(x.to(self.device), rows, y[None].to(self.device))

        test = replace(split(self.dataset.x_test, self.dataset.y_test), loss_scale=self.test_scale)
        return Samples(split(self.dataset.x, self.dataset.y), test, test)

    def as_batch(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Copies of what the loop shows, as the engine takes it. Its faults raise ValueError."""
        layout = self.dataset.layout
        try:
            if (pair := inputs_and_target(x if y is None else (x, y))) is None:
                raise ValueError("it has no targets")
            x, y = pair
            if layout and len(layout.fields) == 1 and not isinstance(x, dict):
                x = {layout.fields[0].name: x}
            if isinstance(x, dict):
                if layout is None:
                    raise ValueError("its inputs are a mapping, and those of the data a tensor")
                x = {key: detached(value).to(self.device) for key, value in x.items()}
            x = as_tensor(self.dataset.packed(x)).to(self.device, copy=True)
            y = detached(y).to(self.device, copy=True)
        except (UserError, TypeError, RuntimeError) as error:
            raise ValueError(str(error).rstrip(".")) from error
        is_binary = self.dataset.given_label is not None and y.shape[1:] in SINGLE
        return x, class_labels(y) if is_binary else y

    def is_batch(self, x: Tensor, y: Tensor) -> bool:
        """Whether (x, y) holds one or more examples of the data's shapes."""
        train = self.train
        alike = x.shape[1:] == train.x.shape[1:] and y.shape == x.shape[:1] + train.y.shape[1:]
        return alike and x.dim() > 0 and len(x) > 0


def check_arguments(out: Any, initial: Any, seed: Any, **counts: Any) -> None:
    if not isinstance(out, str | os.PathLike) or not str(out).strip():
        raise UserError(f"The Recorder's out is {out!r}. Give it the folder of a study.")
    for name, value in counts.items():
        check_value(name, value, Examples | None)
    check_value("seed", seed, Annotated[int, Range(0, below=2**63)])
    if counts["epochs"] and initial is not None:
        raise UserError(
            "`initial` is for a model that is already trained. Remove it, or remove epochs."
        )


def columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings as the tables' columns."""
    view = {}
    for key, value in settings.items():
        value = value.item() if isinstance(value, np.generic) else value
        if f"settings.{key}" == LOOP or key == "seed":
            raise UserError(
                f"'{key}' cannot be one of the Recorder's settings. Rename it, and give the seed "
                "as seed=NUMBER."
            )
        plain = value is None or isinstance(value, bool | int | float | str)
        view[f"settings.{key}"] = value if plain else str(value)
    return view


def base_config(overrides: Sequence[str], measures: Sequence[str] | None, watched: bool) -> Config:
    """The defaults, with the keys that still mean something when the user does the training."""
    if measures is None:
        measures = _WATCHED_MEASURES if watched else _TRAINED_MEASURES
    for text in overrides:
        if not text.startswith(_KEYS):
            raise UserError(
                f"A Recorder takes overrides of {', '.join(_KEYS)} only, not '{text}'. It reads "
                "the rest from your model, data and optimizer."
            )
    names = [measures] if isinstance(measures, str) else list(measures)
    config = replace(copy.deepcopy(_composed(tuple(overrides))), measures=names)
    check_config(config)
    return config


@lru_cache(maxsize=8)
def _composed(overrides: tuple[str, ...]) -> Config:
    return compose_sweep([*_DEFAULTS, *overrides], multirun=False).configs[0]


def epoch_sizes(train: LoopExamples, given: int | None, default: int | None) -> tuple[int, int]:
    """The size of a full batch, and the updates in an epoch."""
    size = given or train.batch_size or default
    if size is None:
        raise UserError(
            "The Recorder needs the loop's batch_size. Give it, or give the DataLoader."
        )
    if train.batches and train.batch_size:  # several of the loader's batches may make one update
        return int(size), math.ceil(train.batches / max(1, size // train.batch_size))
    return int(size), math.ceil((len(train) + train.repeats) / size)


def held_only(module: nn.Module, model: nn.Module, optimizer: LoopOptimizer | None) -> nn.Module:
    """Freeze in `module`, a copy of the live `model`, what `optimizer` does not hold."""
    if optimizer is not None:
        held = set(map(id, parameters_of(optimizer)))
        for live, copied in zip(model.parameters(), module.parameters(), strict=True):
            copied.requires_grad_(live.requires_grad and id(live) in held)
    return module


def _convention(
    model: nn.Module,
    loss: Callable[..., Any],
    x: Tensor,
    y: Tensor,
    train: LoopExamples,
    test: LoopExamples,
) -> Convention:
    """From a few examples (x, y). All the labels show which shape the logits must have.

    `model` is a copy, since passes may change it.
    """
    labels = torch.cat([train.y, test.y])
    is_single = labels.shape[1:] in SINGLE
    has_two_classes = is_single and bool(((labels == 0) | (labels == 1)).all())
    wanted = [*SINGLE] if is_single else [tuple(labels.shape[1:])]
    if is_single and not labels.is_floating_point():
        wanted = [(2,), *SINGLE] if has_two_classes else [(int(labels.max()) + 1,)]
    name = type(model).__name__
    convention, outputs = find_convention(model, x, train.layout, wanted, name)
    if outputs is None:
        return convention
    has_one_output = has_two_classes and outputs.shape in [(len(x), *each) for each in SINGLE]
    binary = as_binary(convention, loss, outputs) if has_one_output else None
    return binary or with_loss(convention, loss, outputs.float(), y)


def _dataset(train: LoopExamples, test: LoopExamples) -> Dataset:
    return Dataset(train.x, train.y, test.x, test.y, "regression", 1, (), torch.ones(()), "")


def _examples_that_count(
    loss: ExampleLoss, train: LoopExamples, test: LoopExamples, shared: Tensor
) -> tuple[LoopExamples, LoopExamples, float, str]:
    """The two sets, the test set's `loss_scale`, and a note on what was left out of them.

    `shared` marks the test examples that are training examples too.
    """
    notes = [
        f"Counted once: {counted(each.repeats, 'repeat')} among the {part} examples."
        for part, each in (("training", train), ("test", test))
        if each.repeats
    ]
    if shared.any():
        if len(test) - shared.sum() < 2:
            raise UserError(
                "The test examples are training examples too, so there is no gap to measure. Give "
                "a test set that the loop does not train on, and check the loaders' samplers."
            )
        left_out = counted(int(shared.sum()), "test example")
        notes.append(f"Left out for being in the training set too: {left_out}.")
        test = test.where(~shared)
    labelled = {"training": loss.counted(train.y), "test": loss.counted(test.y)}
    for part, kept in labelled.items():
        if kept.sum() < 2:
            raise UserError(
                f"The loss {loss.name} ignores the labels of {(~kept).sum():,} of the "
                f"{len(kept):,} {part} examples. Give at least two that it counts."
            )
        if not kept.all():
            left_out = counted(int((~kept).sum()), f"{part} example")
            notes.append(f"Left out for an ignored label or a class weight of 0: {left_out}.")
    scale = loss.set_factor(test.y)
    return train.where(labelled["training"]), test.where(labelled["test"]), scale, " ".join(notes)
