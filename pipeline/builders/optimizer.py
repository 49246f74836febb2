"""Building the user's optimizer (`optimizer=custom`), and naming its faults before training."""

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ...analysis.wording import listed
from ..config.schema import KEYS_OF_ANY_OPTIMIZER, OptimizerConfig
from ..engine.custom_optimizer import CustomOptimizer, CustomUpdates, Instance
from ..engine.hardware import trial_numerics
from ..engine.network import Tensors
from ..engine.rng import kept_randomness
from ..engine.stack import Stack
from ..engine.step import StepPass
from ..support.errors import UserError, nearest
from ..support.files import digest
from ..support.importing import explain, user_code, user_object
from .optimizer_needs import check_needs, uncalled_methods

_TARGET = "optimizer._target_"
# A constructor whose first argument has such a name gets (name, parameter) pairs.
_NAMED = ("named_parameters", "named_params")
_TRIAL_STEPS = 4


def optimizer_identity(config: OptimizerConfig) -> str:
    """A hash of the optimizer's source, and of the files and variables that it reads."""
    code = [user_code(target, key) for key, target in _targets(config).items()]
    return digest([[each.digest(), each.inputs()] for each in code])


def custom_optimizer(config: OptimizerConfig, spill: Path | None = None) -> CustomOptimizer:
    targets = _targets(config)
    found = {key: user_object(target, key) for key, target in targets.items()}
    constructor, name = found[_TARGET], targets[_TARGET]
    if not callable(constructor):
        raise UserError(f"{_TARGET}={name} is a {type(constructor).__name__}, not a class.")
    classes = {key.removeprefix("optimizer."): v for key, v in found.items() if key != _TARGET}
    arguments = list(inspect.signature(constructor).parameters.values())
    if not any(each.kind is each.VAR_KEYWORD for each in arguments):
        names = [each.name for each in arguments[1:]]
        for key in config.arguments.keys() - set(names):
            hint = nearest(key, names) if names else "It takes none."
            raise UserError(f"optimizer.{key} is not an argument of {name}. {hint}")
    by_name = bool(arguments) and arguments[0].name in _NAMED
    modules = {module for key, each in targets.items() for module in user_code(each, key).sources}
    roots = {each.partition(".")[0] for each in (*targets.values(), *modules)}
    return CustomOptimizer(
        partial(_build, name, constructor, config.arguments, classes, by_name),
        packages=("torch.optim", *sorted(roots - {"torch"})),
        draws=not all(each.startswith("torch.optim.") for each in targets.values()),
        spill=spill,
    )


def peak_rate(custom: CustomOptimizer, weights: Tensors) -> float | None:
    """The largest rate of a new instance's parameter groups, if any has one."""
    with kept_randomness(next(iter(weights.values())).device):
        rates = [group.get("lr") for group in Instance(custom, weights, 0).groups]
    return (
        max((float(rate) for rate in rates if isinstance(rate, Real | Tensor)), default=0) or None
    )


def rehearse(config: OptimizerConfig, custom: CustomOptimizer, stack: Stack) -> str:
    """Try a few steps and a checkpoint on a `stack` of one seed. Returns what to tell the user."""
    name = config._target_
    with trial_numerics(stack.device, stack.network.module), torch.no_grad():
        whole, pieced = stack.select([0]), stack.select([0])
        instance = Instance(custom, _of_seed(whole), 0)
        rates = [group.get("lr") for group in instance.groups]
        scheduled = config.schedule != "constant" or config.warmup
        if scheduled and not all(isinstance(rate, Real | Tensor) for rate in rates):
            raise UserError(
                f"optimizer.schedule and optimizer.warmup scale each parameter group's lr, and "
                f"{name} has a group without one. Remove these keys, or add optimizer.lr."
            )
        if custom.draws:  # torch's own need nothing more
            check_needs(str(name), Instance(custom, _of_seed(whole), 0))
        passes = _steps(config, custom, whole, instance, _TRIAL_STEPS)
        first = Instance(custom, _of_seed(pieced), 0)
        _steps(config, custom, pieced, first, _TRIAL_STEPS // 2)
        second = Instance(custom, _of_seed(pieced), 0, first.snapshot().packed())
        _steps(config, custom, pieced, second, _TRIAL_STEPS // 2)
        instance.snapshot().packed()
    pairs = zip(whole.weights.values(), pieced.weights.values(), strict=True)
    if not all(torch.allclose(one, other, 1e-6, 1e-9, equal_nan=True) for one, other in pairs):
        raise UserError(
            f"{name} took other steps when it was built again and resumed from a checkpoint. So it "
            "keeps state outside itself, as in a global variable, a class attribute or a nested "
            "function, or it makes a random generator without a seed. Keep the state in its "
            "attributes, and draw from torch's global generator, which gapscope seeds."
        )
    return _describe(config, instance, passes)


def _steps(
    config: OptimizerConfig, custom: CustomOptimizer, stack: Stack, instance: Instance, count: int
) -> int:
    """Take `count` steps on the stack's training set. Returns the most passes that one took."""
    updates, most = CustomUpdates(config, stack, [instance], "trial", custom.draws), 1
    for _ in range(count):
        step = StepPass.of(stack, stack.samples.train, "trial")
        gradients = step.gradients()
        try:
            updates.step(stack.step, config.lr, gradients, step.repeat)
        except Exception as error:
            raise UserError(
                f"A step of {config._target_} raised {explain(error)} gapscope fills each "
                "parameter's .grad and calls step(), with a closure if it takes one. The closure "
                "fills .grad again and returns the loss, without a graph. For an optimizer that "
                "needs more, train in a loop of your own under the Recorder."
            ) from error
        stack.step, most = stack.step + 1, max(most, *updates.passes)
    return most


def _describe(config: OptimizerConfig, instance: Instance, passes: int) -> str:
    sentences = [f"Optimizer: each seed has its own {config._target_}."]
    if instance.with_modes:
        sentences.append(
            "Its train() and eval() are called around each step, so every measure is of the "
            "weights that eval() gives."
        )
    elif passes > 1:
        sentences.append(f"With its closure, a trial step took up to {passes} passes.")
    taken = {id(each) for group in instance.groups for each in group["params"]}
    if len(instance.optimizers) > 1:
        for optimizer in instance.optimizers:
            names = [name for group in optimizer.param_groups for name in group["param_names"]]
            sentences.append(f"{type(optimizer).__name__} updates {listed(names, 4)}.")
    if left := [name for name, each in instance.parameters.items() if id(each) not in taken]:
        sentences.append(f"No optimizer has {listed(left, 4)}, which will not train.")
    if methods := uncalled_methods(instance):
        sentences.append(f"Nothing calls its {listed([f'{each}()' for each in methods], 4)}.")
    named = inspect.signature(user_object(str(config._target_), _TARGET)).parameters
    for key in KEYS_OF_ANY_OPTIMIZER:
        if key in named and key not in config.arguments:
            sentences.append(
                f"optimizer.{key} is gapscope's key. To set the constructor's argument of that "
                f"name, use optimizer.arguments.{key}."
            )
    return " ".join(sentences)


def _targets(config: OptimizerConfig) -> dict[str, str]:
    """By key, the dotted names of the optimizer and of the classes among its arguments.

    An argument is such a name if it is torch's or from the optimizer's own package, or if its key
    speaks of an optimizer, as `base_optimizer` does.
    """
    target = str(config._target_)
    roots = "torch", target.partition(".")[0]
    return {_TARGET: target} | {
        f"optimizer.{key}": value
        for key, value in sorted(config.arguments.items())
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+", value)
        if "optim" in key or value.partition(".")[0] in roots
    }


def _build(
    name: str,
    constructor: Callable[..., Any],
    given: dict[str, Any],
    classes: dict[str, Any],
    by_name: bool,
    parameters: Tensors,
) -> list[Optimizer]:
    if Muon in getattr(constructor, "__mro__", ()):
        constructor = partial(_with_adamw, constructor)
    try:
        first: list[Any] = list(parameters.items() if by_name else parameters.values())
        built: Any = constructor(first, **(copy.deepcopy(given) | classes))
    except Exception as error:
        keys = "".join(f" optimizer.{key}={value}" for key, value in given.items())
        raise UserError(
            f"Building {name}{keys and ' with'}{keys} raised {explain(error)} It is called with a "
            "list of the model's parameters, and with each optimizer.KEY=VALUE as an argument. To "
            "split the parameters, name a function of named_parameters that returns optimizers."
        ) from error
    optimizers: list[Any] = list(built) if isinstance(built, list | tuple) else [built]
    if any(isinstance(each, LRScheduler) for each in optimizers):
        raise UserError(
            f"{name} returns a scheduler, which nothing would step. Use optimizer.schedule, or "
            "keep the scheduler in an attribute of the optimizer and step it in that one's step()."
        )
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UserError(
            f"{name} returns a {type(built).__name__}. Set {_TARGET} to a torch.optim.Optimizer "
            "class, or to a function that returns such an optimizer or a list of them."
        )
    names = {id(value): key for key, value in parameters.items()}
    for group in (group for each in optimizers for group in each.param_groups):
        group.setdefault("param_names", [names.get(id(each), "") for each in group["params"]])
    return optimizers


def _with_adamw(muon: Any, parameters: list[Tensor], **arguments: Any) -> list[Optimizer]:
    """Muon takes only matrices. AdamW gets the other tensors, at Muon's rate and weight decay."""
    first = muon([each for each in parameters if each.dim() == 2], **arguments)
    others, defaults = [each for each in parameters if each.dim() != 2], first.defaults
    if not others:
        return [first]
    return [first, AdamW(others, defaults["lr"], weight_decay=defaults["weight_decay"])]


def _of_seed(stack: Stack) -> Tensors:
    return {name: value[0] for name, value in stack.weights.items()}
