"""Limits on a run's memory, disk and time. They lie far above real use, to catch slipped digits."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from ..builders.model import build_module, code_identity, is_custom
from ..builders.setup import Setup
from ..config.sbatch import NODE_MEMORY, job_memory
from ..config.schema import Config, absolute
from ..data.dataset import Dataset
from ..engine.hardware import step_values
from ..probes.along_training import AlongTraining, disk_bytes
from ..probes.base import Probe, TwinProbe
from ..store.job import Job
from ..support.errors import UserError

MAX_PARAMETERS = 1_000_000_000
MAX_TENSORS = 20_000
MAX_RECORD_BYTES = 200 * 10**9
# Of one probe: its examples over all seeds, times the parameters. It is weeks on a laptop.
MAX_WORK = 10**17
# A smaller model's passes are no faster than those of one with so many parameters.
_FEWEST_PARAMETERS = 100_000
# Beside a long training, a probe may always take this many times its examples.
_TIMES_TRAINING = 100

_checked_models: set[str] = set()


class _TooLarge(UserError):
    pass


class _Allocations(TorchFunctionMode):
    """Shows `check` the size of each new tensor, before its memory is taken."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn) and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            if all(isinstance(side, int) for side in shape):
                self._check(math.prod(shape))
        return func(*args, **(kwargs or {}))


def check_model_size(config: Config, dataset: Dataset) -> None:
    """Count the parameters, and stop before too many are allocated."""
    limit = min(MAX_PARAMETERS, job_memory(config.launcher) // 32)
    code = code_identity(config)
    key = json.dumps([config.model, code, dataset.input_shape, dataset.num_outputs, limit])
    if key in _checked_models:
        return
    sizes = " or ".join(f"model.{name}={v}" for name, v in config.model.items() if type(v) is int)
    seen: dict[int, nn.Parameter] = {}
    registered = 0

    def refuse(count: int, what: str, most: int) -> None:
        if count > most:
            more = _more_memory(config) if most == limit < MAX_PARAMETERS else ""
            raise _TooLarge(
                f"The model has at least {count:,} {what}, and the limit here is {most:,}. Lower "
                f"{sizes or 'its size'}{more}."
            )

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """Stop early, since a billion layers would never finish building."""
        nonlocal registered
        if id(parameter) not in seen and not isinstance(parameter, nn.UninitializedParameter):
            registered += parameter.numel()
        seen[id(parameter)] = parameter
        refuse(len(seen), "parameter tensors", MAX_TENSORS)
        # A constructor may replace parameters, so only the final count is exact.
        refuse(registered // 2, "parameters", limit)

    # A user's constructor may keep layers for its next call, and those must be real.
    sizing = _Allocations(lambda size: refuse(size, "parameters", limit))
    try:
        with (
            sizing if is_custom(config) else torch.device("meta"),
            register_module_parameter_registration_hook(count),
        ):
            total = sum(p.numel() for p in build_module(config, dataset, 0).parameters())
    except _TooLarge:
        raise
    except Exception:  # it has a fault that the real build will report
        total = 0
    refuse(total, "parameters", limit)
    _checked_models.add(key)


def check_run_size(setup: Setup, probes: Sequence[Probe]) -> None:
    """Refuse a run that would not fit in memory or on disk, and name the keys to lower."""
    config, facts, memory = setup.config, setup.facts, job_memory(setup.config.launcher)
    seeds = f"seeds={config.seeds}"
    by_example = [probe.name for probe in probes if probe.needs_examples]
    step = 4 * step_values(setup.traits, facts.batch_size, bool(by_example))
    samples = 16 * config.seeds * (facts.n_train + facts.n_test)
    batch = f"train.batch_size={facts.batch_size} or the model's size"
    if by_example:
        batch += f", or leave the family with the probe {by_example[0]} out of measures"
    data = setup.dataset.x.nbytes + setup.dataset.x_test.nbytes
    less_data = "data.resize or the number of examples"
    if any(isinstance(probe, TwinProbe) for probe in probes):  # a twin may need a copy
        data *= 2
        less_data += ", or leave the families with a twin out of measures"
    # A step on a cluster's GPU takes that GPU's memory, whose size is not known at launch.
    on_gpu = (
        config.launcher.name != "local" and config.device != "cpu" and config.launcher.gpus != 0
    )
    _check_bytes(
        config,
        (step, NODE_MEMORY if on_gpu else memory, "of memory for one step", batch),
        (data, memory, "of memory for its data", less_data),
        (samples, memory // 2, "of memory for its training sets", f"{seeds} or data.n_train"),
        (2 * setup.state_bytes, MAX_RECORD_BYTES, "of disk", f"{seeds} or the model's size"),
    )
    check_probe_sizes(setup, probes)


def check_probe_sizes(setup: Setup, probes: Sequence[Probe]) -> None:
    """Refuse probes that would not fit in memory, on disk or in time."""
    config, memory = setup.config, job_memory(setup.config.launcher)
    points = f"probes.along_training={config.probes.along_training}"
    seeds = [f"seeds={config.seeds}"] if config.seeds > 1 else []

    def remedy(probe: Probe, by_seed: bool = True) -> str:
        keys = [*seeds] if by_seed else []
        if isinstance(probe, AlongTraining):
            keys, probe = [points, *keys], probe.inner
        if probe.name in vars(config.probes):
            keys.append(f"the sizes under probes.{probe.name}")
        return " or ".join(keys) or f"the size of the data or the model, for the probe {probe.name}"

    # The points along training are measured one by one, after the others have left memory.
    plain = [probe for probe in probes if not isinstance(probe, AlongTraining)]
    curves = [probe for probe in probes if isinstance(probe, AlongTraining)]
    outputs, costs = {p: p.size() for p in plain}, {p: p.cost() for p in plain}
    largest = max(outputs, key=outputs.__getitem__)
    _check_bytes(
        config,
        (sum(outputs.values()), memory // 2, "of memory for its probes", remedy(largest)),
        *(
            (cost.memory, memory, f"of memory for the probe {probe.name}", remedy(probe, False))
            for probe, cost in costs.items()
        ),
        *(
            (config.seeds * c.disk, MAX_RECORD_BYTES, "of disk", remedy(p))
            for p, c in costs.items()
        ),
        (disk_bytes(probes), MAX_RECORD_BYTES, "of disk", " or ".join([points, *seeds])),
    )
    trained = config.seeds * setup.facts.steps * setup.facts.batch_size
    most = max(MAX_WORK // max(setup.traits.size, _FEWEST_PARAMETERS), _TIMES_TRAINING * trained)
    examples = {probe: cost.examples for probe, cost in costs.items()}
    examples |= {curve: len(curve.steps) * curve.inner.cost().examples for curve in curves}
    for probe, count in examples.items():
        if config.seeds * count > most:
            raise UserError(
                f"The probe {probe.name} would run the model on about {config.seeds * count:.1e} "
                f"examples, and the limit for this model is {most:.1e}. Lower {remedy(probe)}."
            )


def _check_bytes(config: Config, *needs: tuple[int, int, str, str]) -> None:
    """Each need is its bytes, their limit, what they are of, and what to lower."""
    memory = job_memory(config.launcher)
    for need, limit, what, remedy in needs:
        if need > limit:
            more = _more_memory(config) if limit <= memory and "memory" in what else ""
            raise UserError(
                f"The run would need about {need / 1e9:,.1f} GB {what}, and the limit is "
                f"{limit / 1e9:,.1f} GB. Lower {remedy}{more}."
            )


def disk_to_add(job: Job, probes: Sequence[Probe]) -> int:
    """The bytes that the job's points along training will add to its record, at most."""
    if not any(isinstance(probe, AlongTraining) for probe in probes):
        return 0
    missing = job.missing_probes()
    return disk_bytes([p for p in probes if p.name in missing], job.folder.saved_steps())


def check_free_disk(store: str, need: int) -> None:
    """Refuse points along training that would fill the store's disk."""
    folder = next(each for each in (absolute(store), *absolute(store).parents) if each.exists())
    if need and need > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The points of probes.along_training would need about {need / 1e9:,.1f} GB of disk, "
            f"and {folder} has {free / 1e9:,.1f} GB free. Lower probes.along_training or seeds, or "
            "choose another store."
        )


def _more_memory(config: Config) -> str:
    return "" if config.launcher.name == "local" else ", or raise launcher.mem_gb"
