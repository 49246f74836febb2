"""Choosing a backend for a user's module that computes what plain PyTorch computes.

The truth is the module as its constructor built it. A few steps cannot show what a hook or a
counter does later, so whatever could do that rules the fast path out by itself. A rehearsal then
checks the path that is left.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.attributes import (
    attributes_of,
    changed,
    has_gradient_hooks,
    is_library,
    is_scripted,
    load_tensors,
    outline,
)
from ..engine.hardware import trial_numerics
from ..engine.network import Loss, Network, Tensors, Traits, cloned, tensors_of
from ..engine.out_of_memory import raise_if_out_of_memory, tolerating
from ..engine.plain import Blueprint, PlainNetwork
from ..engine.rng import libraries_that_drew, seed_generators
from ..engine.survey import observe, survey, without_zeros
from ..support.errors import UserError
from ..support.importing import explain
from .model import Build
from .rehearsal import STEPS, Rehearsal, differing
from .vmap_layers import with_stand_ins

# Values that a counter passes through, early and late in a run.
_COUNTS = (0, 1, 2, 10, 1_001, 1_000_000)
_COMPARED_SEEDS = 8
_CHANGES_WEIGHTS = "its forward pass changes its own weights"
_REMEMBERS = "it learns from its inputs outside its weights, in a buffer or an attribute"
_NONLINEAR = "its backward pass is not linear in the loss, as when a hook clips the gradient"

# A number's name, its value, and the function that sets it.
_Number = tuple[str, float, Callable[[Any], object]]


class _NeedsPlainPath(Exception):
    """Its text says why the fast path will not do. `refused` has the survey's reasons."""

    def __init__(self, reason: str, refused: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.refused = refused or {}


@dataclass(frozen=True)
class _Habits:
    """What a module does besides mapping inputs and weights to outputs."""

    blueprint: Blueprint
    reason: str  # why it needs the plain path, if that is known without a rehearsal
    departure: str
    outline: dict[str, str]  # what every seed's module must have
    changing: list[str]  # the attributes that its passes change


def checked_network(
    build: Build,
    loss: Loss,
    x: Tensor,
    y: Tensor,
    name: str,
    trials: Build | None = None,
    common: dict[str, str] | None = None,
) -> Network:
    """The fastest network that equals the modules of `build` on a few examples (batch, ...).

    `build` gives a seed's module, `as_built` and on the examples' device. No two may share tensors.
    `trials` stands in for it until training. `common` is the model's `Traits.outline`, if known.
    """
    trials = trials or build
    template = trials(0)
    with trial_numerics(x.device, template):
        rehearsal = Rehearsal(trials, loss, x, y)
        habits, refused = _habits(rehearsal, name, common or {}), {}
        if not (reason := habits.reason):
            try:
                network = _fast_network(template, rehearsal, habits)
            except _NeedsPlainPath as error:
                reason, refused = str(error), error.refused
            except Exception as error:
                raise_if_out_of_memory(error)
                reason = f"calling it functionally raises {explain(error).removesuffix('.')}"
        if reason:
            network = _plain_network(rehearsal, replace(habits, reason=reason), name)
            network.traits = replace(network.traits, refused=refused)
        traits = network.traits
        if not (traits.coupled or traits.departure) and _remembers(rehearsal):
            network.traits = replace(traits, departure=_REMEMBERS)
        if isinstance(network, PlainNetwork):
            blueprint = replace(network.blueprint, build=build)
            return PlainNetwork(blueprint, loss, network.traits, network.module)
        return network


def _fast_network(template: nn.Module, rehearsal: Rehearsal, habits: _Habits) -> Network:
    module, loss = with_stand_ins(template), rehearsal.loss
    network = survey(module, loss, rehearsal.x, rehearsal.y)
    network.traits = traits = replace(network.traits, custom=True, outline=habits.outline)
    looped = network.loops_over_examples and not traits.coupled
    if looped or not (traits.mappable or traits.stochastic):
        # It may have branches that no trial took.
        raise _NeedsPlainPath("torch.vmap cannot run it", traits.refused)
    # The layout decides which unit gets which of dropout's draws.
    layout = traits.channels_last and not traits.stochastic
    tried = type(network)(module, loss, replace(traits, channels_last=layout))
    fault = rehearsal.training_fault(tried)
    # On a GPU, vmap draws other masks than a plain pass. Planning has compared them on the CPU.
    if not (fault or traits.coupled or (traits.stochastic and rehearsal.x.is_cuda)):
        plain = PlainNetwork(habits.blueprint, loss, traits, module)
        fault = rehearsal.example_fault(tried, plain)
    if fault:
        raise _NeedsPlainPath(f"the {fault} differs when it is called functionally")
    return network


def _plain_network(rehearsal: Rehearsal, habits: _Habits, name: str) -> Network:
    blueprint, loss, module = habits.blueprint, rehearsal.loss, rehearsal.build(0)
    shapes = {key: tuple(value.shape) for key, value in tensors_of(module)[0].items()}
    traits = Traits(
        shapes, custom=True, plain=habits.reason, departure=habits.departure, outline=habits.outline
    )
    network = PlainNetwork(blueprint, loss, traits, module)
    weights, buffers = network.tensors_of(module)
    traits = observe(network, without_zeros(weights), buffers, rehearsal.x)
    traits = replace(traits, gradient_size=traits.size)
    for by_seed in dict.fromkeys((blueprint.by_seed, True)):
        network = PlainNetwork(replace(blueprint, by_seed=by_seed), loss, traits, module)
        if not (fault := rehearsal.training_fault(network)):
            return network
    if not rehearsal.is_repeatable():
        return network
    lost = [path for path in habits.changing if path not in blueprint.stored]
    raise UserError(
        f"{name} carries state from one pass to the next"
        f"{f' in its attribute {lost[0]}' if lost else ''}, which cannot be kept for each seed, so "
        f"the {fault} would differ from plain PyTorch's. Keep that state in a number or in a "
        "buffer of fixed shape that the constructor sets, and draw random numbers with torch."
    )


def _habits(rehearsal: Rehearsal, name: str, common: dict[str, str]) -> _Habits:
    """From a few plain backward passes. It raises an error for a module that no path can train."""
    build, x = rehearsal.build, rehearsal.x
    module = build(0)
    built, hooked = outline(module), has_gradient_hooks(module)
    storable = {path for path, v in attributes_of(module).items() if v.as_tensor() is not None}
    try:
        for step in range(STEPS):
            rehearsal.backward(module, step)
    except Exception as error:
        raise UserError(
            f"{name} fails when plain PyTorch trains it for a few steps on a batch of shape "
            f"{tuple(x.shape)}, with {explain(error)} Make it work in a plain loop first."
        ) from error
    foreign = [each for each in libraries_that_drew(STEPS - 1, x.device) if each != "torch"]
    if counter := _shared_counter(rehearsal):
        raise UserError(
            f"{name} changes {counter} as it trains. That number belongs to a class or a file, so "
            "all seeds would share it. Make it an attribute that the constructor sets."
        )

    # What a pass computes anew, as the hook of spectral_norm does its weight, is no state.
    computed = {path for path, each in attributes_of(module).items() if each.is_computed}
    changing = [path for path in changed(built, outline(module)) if path not in computed]
    stored = tuple(path for path in changing if path in storable)
    known = common and common.items() <= built.items()
    common, by_seed = (common, "") if known else _common_outline(build, built, computed)

    departure = _departure(rehearsal)
    module.train(False)
    differentiates = _needs_gradients(module, x)
    reasons = (
        (is_scripted(module), "it is compiled with TorchScript"),
        (departure, departure),
        (hooked or has_gradient_hooks(module), "it has gradient hooks"),
        (stored, f"it changes its attribute {min(stored, default='')} as it trains"),
        (by_seed, f"its attribute {by_seed.removesuffix('()')} differs between seeds"),
        (foreign, f"it draws random numbers from {' and '.join(foreign)}"),
        (differentiates, "its forward pass takes gradients"),
    )
    blueprint = Blueprint(build, stored, bool(by_seed), _fails_alone(module, x), differentiates)
    reason = next((text for holds, text in reasons if holds), "")
    return _Habits(blueprint, reason, departure, common, changing)


def _common_outline(
    build: Build, built: dict[str, str], computed: set[str]
) -> tuple[dict[str, str], str]:
    """What the first seeds share of seed 0's outline `built`, or {} and where they differ."""
    # What differs between two builds of one seed is such as a time stamp.
    ignored = computed.union(changed(built, outline(build(0))))
    for seed in range(1, _COMPARED_SEEDS):
        for path in changed(built, outline(build(seed))):
            if path not in ignored:
                return {}, path
    return {path: value for path, value in built.items() if path not in ignored}, ""


def _departure(rehearsal: Rehearsal) -> str:
    """Why a step is not the optimizer's step on the mean of the examples' gradients, or ""."""
    # A limit on the weights' norm, or on the gradient's, may bind only later in training.
    for growth in (1, 64):
        start = {name: growth * value for name, value in rehearsal.start[0].items()}
        module = load_tensors(rehearsal.build(0), start)
        with tolerating(Exception):  # such weights may overflow
            rehearsal.backward(module, 0)
            now = tensors_of(module)[0]
            if not all(torch.allclose(now[name], v, 0, 0, True) for name, v in start.items()):
                return _CHANGES_WEIGHTS

    def gradients(factors: Tensor) -> Tensors:
        return rehearsal.backward(rehearsal.module_at_start(), 0, factors)

    # A linear backward pass gives g(c·all) = c·(g(first example) + g(the rest)).
    first, scale = torch.arange(len(rehearsal.x), device=rehearsal.x.device) == 0, 2.0**12
    one, rest, whole = gradients(first), gradients(~first), gradients(scale * (first | ~first))
    summed = {key: scale * (one[key] + rest[key]) for key in one.keys() & rest.keys()}
    return _NONLINEAR if differing(whole, summed, 5e-2) else ""


@torch.enable_grad()
def _remembers(rehearsal: Rehearsal) -> bool:
    """Whether the inputs of a training pass change later outputs, at the same weights."""
    x = rehearsal.x

    def outputs_after(seen: Tensor) -> dict[bool, Tensor]:
        module, found = rehearsal.module_at_start(), {}
        for training, inputs in ((True, seen), (False, x), (True, x)):
            module.train(training)
            seed_generators(0, x.device)
            found[training] = module(inputs.clone()).detach()
        return found

    usual = outputs_after(x)
    differs = differing(outputs_after(x[:1].expand_as(x)), usual, 1e-6)
    return bool(differs) and not differing(outputs_after(x), usual, 1e-6)


@torch.no_grad()
def _needs_gradients(module: nn.Module, x: Tensor) -> bool:
    """Whether the forward pass fails without autograd."""
    with tolerating(Exception):
        module(x.clone())
        return False
    return True


@torch.enable_grad()
def _fails_alone(module: nn.Module, x: Tensor) -> bool:
    """Whether a batch of one example raises an error, or loses its axis."""
    with tolerating(Exception):
        return module(x[:1].clone()).shape != module(x.clone())[:1].shape
    return True


def _shared_counter(rehearsal: Rehearsal) -> str:
    """The name of a class attribute or global that a pass changes and that changes a pass, or "".

    Seeds train in one process, so each would advance such a counter for all the others.
    """
    module = rehearsal.build(0)
    before = {name: value for name, value, _ in _shared_numbers(module)}
    rehearsal.backward(module, 0)
    for name, value, assign in list(_shared_numbers(module)):
        if name in before and value != before[name]:
            state, found = cloned(module.state_dict()), []
            for count in _COUNTS:
                assign(type(value)(count))
                module.load_state_dict(state)
                with suppress(ArithmeticError):
                    gradients = rehearsal.backward(module, 0).values()
                    found.append(torch.cat([each.flatten() for each in gradients]))
            assign(before[name])
            if any(not torch.equal(each, found[0]) for each in found):
                return name
    return ""


def _shared_numbers(module: nn.Module) -> Iterator[_Number]:
    classes = {kind for layer in module.modules() for kind in type(layer).__mro__}
    for kind in (each for each in classes if not is_library(each)):
        for name, value in vars(kind).items():
            yield from _numbers(f"{kind.__name__}.{name}", value, partial(setattr, kind, name))
            if isinstance(value, FunctionType):
                space = value.__globals__
                for each in space.keys() & set(value.__code__.co_names):
                    yield from _numbers(each, space[each], partial(space.__setitem__, each))


def _numbers(name: str, value: Any, assign: Callable[[Any], object]) -> Iterator[_Number]:
    """The value itself, or the numbers in it if it is a dictionary or a list."""
    if isinstance(value, int | float):
        yield name, value, assign
    elif isinstance(value, dict | list):
        # Not `value[key]`, which builds an object in some tables, such as that of transformers.
        for key, entry in list(dict.items(value) if isinstance(value, dict) else enumerate(value)):
            if isinstance(entry, int | float):
                yield f"{name}[{key!r}]", entry, partial(value.__setitem__, key)
