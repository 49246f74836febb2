"""A run's id, which names its folder in the store, and whether a stored run can be reused.

The id hashes all that changes training, including the user's data and source code. One source can
still build different models, as when it reads an environment variable. Fingerprints of the model
and the loss as built tell these apart, and each further one gets a suffix: `RUNv2`, `RUNv3`, ...
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..builders.fingerprints import OUTPUTS, TRAINING_OUTPUTS, short_hash
from ..builders.loss import loss_identity
from ..builders.model import build_module, code_identity, is_custom
from ..builders.optimizer import optimizer_identity
from ..builders.setup import Setup
from ..config.schema import Config, hashed_fields, hashed_model, loss_name, shortest_loss_name
from ..data import loading
from ..engine.hardware import numerics
from ..engine.stack import Stack
from ..engine.state import State
from ..store.arrays import read_about, read_arrays
from ..store.layout import RunFolder
from ..store.record import Fingerprints, agree, mismatch, read_fingerprints
from ..store.tensors import read_tensors
from ..support.files import DamagedFile, digest

# Raise it when the same config would train differently, so that old runs are not reused.
TRAINING_VERSION = 1
_BUILD = "v"


def run_id(config: Config) -> str:
    """A hash of everything that changes training, for a resolved config."""
    return ids_by_seeds(config)(config.seed_numbers)


def ids_by_seeds(config: Config) -> Callable[[range], str]:
    """The `run_id` that the config would have with any range of seeds."""
    optimizer = hashed_fields(config.optimizer)
    if config.optimizer.name != "sgld":
        del optimizer["noise_var"]
    if config.optimizer._target_:
        optimizer["code"] = optimizer_identity(config.optimizer)
    parts: dict[str, Any] = {
        "data": loading.identity(config.data),
        "model": hashed_model(config),
        "optimizer": optimizer,
    }
    if code := code_identity(config):
        parts["code"] = code
    if (weight := loss_identity(config)) is not None:
        parts["class_weight"] = weight
    hashed = [TRAINING_VERSION, parts, hashed_fields(config.train)]
    # The letter keeps a spreadsheet from reading an id such as 12e345 as a number.
    return lambda seeds: "r" + digest([*hashed, [seeds[0], len(seeds)]])


def with_stored_loss(config: Config) -> Config:
    """The resolved config, with its loss spelled as the store has it, and else as `auto`.

    `auto` and the loss that it stands for are one run. Up to release 0.4.0 each had its own id.
    """
    if shortest_loss_name(config) != "auto":
        return config
    names = config.train.loss, "auto", loss_name(config)
    spelled = [replace(config, train=replace(config.train, loss=name)) for name in names]
    return next((each for each in spelled if Path(config.store, run_id(each)).exists()), spelled[1])


def versions_of(config: Config, fingerprints: Fingerprints | None = None) -> dict[str, str]:
    """Short hashes of the user's data and code, for a resolved config. See `Job.versions`."""
    versions = {}
    if contents := loading.identity(config.data).get("contents"):
        versions["data.version"] = f"v{digest(contents, 6)}"
    for key, source in code_identity(config).items():
        name = key.removesuffix("._target_")
        owner = name.removeprefix("train.")
        built = f"-{short_hash(fingerprints, owner)}" if fingerprints else ""
        versions[f"{name}.version"] = f"v{digest(source, 6)}{built}"
    if config.optimizer._target_:
        versions["optimizer.version"] = f"v{digest(optimizer_identity(config.optimizer), 6)}"
    return versions


def stored_id(setup: Setup, run: str) -> str:
    """`run`, or `RUNv2` and so on if the same source has built other models before."""
    if not setup.fingerprints:
        return run
    names = (run if build == 1 else f"{run}{_BUILD}{build}" for build in count(1))
    return next(name for name in names if _serves(RunFolder(Path(setup.config.store, name)), setup))


def source_id(stored: str) -> str:
    """The reverse of `stored_id`."""
    return stored.partition(_BUILD)[0]


def has_recorded_loss(folder: RunFolder, setup: Setup, state: State) -> bool:
    """Whether `state` has the record's last training loss, for its first measured seed."""
    files = sorted(folder.probe("gap").parent.glob("gap-*"), key=lambda path: path.stat().st_mtime)
    if not files:
        return False
    gap = read_arrays(files[0])
    rows = torch.from_numpy(np.flatnonzero(gap["measured"])[:1])
    if not len(rows):
        return True
    stack = Stack.of(state, rows, setup.config.seed_numbers, setup.samples, setup.network.copy())
    with numerics(setup.device, setup.network.module, exact=True):
        loss = float(stack.losses(stack.samples.train).double().mean())
    return bool(np.isclose(loss, gap["train_loss"][int(rows), -1], 2e-3, 1e-6))


def _serves(folder: RunFolder, setup: Setup) -> bool:
    """Whether the folder is unused, or holds a run of the model and loss as they are built now."""
    try:
        if recorded := read_fingerprints(folder):
            return not mismatch(setup.fingerprints, recorded)
        if not (folder.manifest.exists() or folder.initial.exists()):
            return True
        return folder.manifest.exists() and _was_trained_plainly(folder, setup)
    except (DamagedFile, KeyError):
        return False


def _was_trained_plainly(folder: RunFolder, setup: Setup) -> bool:
    """Whether a record from before fingerprints holds what today's engine would train.

    The engine that wrote it ran every module on the fast path, and did not check the result.
    """
    config, network = setup.config, setup.network
    if setup.traits.plain or not (folder.initial.exists() and folder.final.exists()):
        return False
    # The record's losses are those of evaluation, and say nothing of a dropout rate, for instance.
    modes = [setup.fingerprints.get(part) for part in (OUTPUTS, TRAINING_OUTPUTS)]
    if is_custom(config) and (None in modes or not agree(*modes)):  # type: ignore[arg-type]
        return False
    # A replay that drifted may have been one of another model.
    if any("note" in read_about(path) for path in folder.probe("gap").parent.glob("*.safetensors")):
        return False
    initial = read_tensors(folder.initial)
    weights, buffers = network.tensors_of(build_module(config, setup.dataset, config.first_seed))
    built = State(weights, buffers).flat()
    if built.keys() != initial.keys() or not all(
        value.shape == initial[name].shape[1:]
        and torch.allclose(value, initial[name][0], 1e-4, 1e-6)
        for name, value in built.items()
    ):
        return False
    # That engine decayed the tensors that no pass uses, and torch does not.
    if config.optimizer.weight_decay:
        stack = setup.trial_stack()
        x, y = stack.samples.train.inputs(), stack.samples.train.labels
        with numerics(setup.device, network.module, exact=True):
            if stack.network.gradients(stack.weights, stack.buffers, x, y, examples=False).unused:
                return False
    return has_recorded_loss(folder, setup, State.from_flat(read_tensors(folder.final)))
