"""Finding what a user's optimizer expects of its loop, beyond gradients and calls of `step`.

Without it, some optimizers raise no error and become other optimizers: Sophia without
`update_hessian()` follows the sign of its momentum. So these needs are looked for before training.
"""

import inspect
import re

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...analysis.wording import listed
from ..engine.custom_optimizer import Instance, nested
from ..engine.out_of_memory import tolerating
from ..support.errors import UserError
from ..support.live_code import code_objects

_RECORDER = "train in a loop of your own under the Recorder."
# Enough for an optimizer that takes its curvature only every ten steps.
_TRIAL_STEPS = 12
# A method with such a name is a part of the update, as `first_step` and `update_hessian` are.
_PART_OF_UPDATE = re.compile(r"_step$|^step_|^update_")


def check_needs(name: str, instance: Instance) -> None:
    """Raise an error if the optimizer needs more than it will get. This uses `instance` up."""
    if parts := [
        f"{each}()" for each in uncalled_methods(instance) if _PART_OF_UPDATE.search(each)
    ]:
        raise UserError(
            f"{name} leaves it to the loop to call {listed(parts)}, and gapscope calls step(). "
            "Name a subclass whose step(closure) makes these calls, in which closure() fills .grad "
            f"anew, or {_RECORDER}"
        )
    differentiated = _differentiated(instance)
    if "gradient" in differentiated:
        raise UserError(
            f"{name} differentiates its gradients, and so needs backward(create_graph=True). The "
            f"gradients of stacked seeds have no graph, so {_RECORDER}"
        )
    if "loss" in differentiated:
        raise UserError(
            f"{name} calls backward on the closure's loss, which has no graph. Remove that call, "
            f"since the closure fills .grad itself, or {_RECORDER}"
        )


def uncalled_methods(instance: Instance) -> list[str]:
    """Its public methods that need no argument, and that none of its classes' code names."""
    kinds = [type(inner) for each in instance.optimizers for inner in nested(each)]
    functions = [
        (key, inspect.unwrap(value))
        for kind in kinds
        for base in kind.__mro__
        if not base.__module__.startswith("torch.")
        for key, value in vars(base).items()
        if inspect.isfunction(value)
    ]
    called = {*dir(Optimizer), *(("train", "eval") if instance.with_modes else ())}
    for _, function in functions:
        for code in code_objects(function.__code__):
            called.update(code.co_names, (each for each in code.co_consts if type(each) is str))
    return sorted(
        {
            key
            for key, function in functions
            if key not in called and not key.startswith("_") and _needs_no_argument(function)
        }
    )


def _needs_no_argument(method: object) -> bool:
    try:
        inspect.signature(method).bind(None)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def _differentiated(instance: Instance) -> set[str]:
    """Which of "gradient" and "loss" it differentiates, in steps on a quadratic with a graph."""
    found: set[str] = set()

    @torch.enable_grad()
    def closure() -> Tensor:
        weights = instance.parameters.values()
        gradients = [watched(each - 1, "gradient") for each in weights]
        instance.set_gradients(gradients)
        return watched(
            torch.cat([each.flatten() - 1 for each in weights]).square().sum() / 2, "loss"
        )

    def watched(value: Tensor, kind: str) -> Tensor:
        value.register_hook(lambda _: found.add(kind))
        return value

    # An optimizer that expects no graph may stumble over it. Its real faults show in later trials.
    with tolerating(Exception):
        for _ in range(_TRIAL_STEPS):
            closure()
            instance.step(closure, closure)
    return found
