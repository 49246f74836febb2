"""Which families a user's loop rules out, and saying so."""

from pathlib import Path

from torch.optim import Optimizer

from ...analysis.families import ALWAYS
from ..measures import families_of
from ..own.description import gradient_path
from ..probes import probe_class
from ..run_setup import Setup
from ..terminal import say
from .optimizer import cannot_continue, has_one_rate

_LOCKSTEP = "It compares all seeds at each step, and a Recorder sees one at a time."
_PAIRED = "It needs the paired sampling of `gapscope run train.supersample=true`."

_said: set[tuple[Path, str]] = set()


def obstacles(setup: Setup, optimizer: Optimizer | None) -> dict[str, str]:
    """Why a loop like this cannot have a family, for each such family."""
    found = {"kernel": _LOCKSTEP, "supersample": _PAIRED}
    for family in families_of(setup.config):
        if family.name == ALWAYS or family.name in found:
            continue
        names = family.probes(setup.facts)
        courses = [probe_class(name)(setup).course() for name in names]
        rules = [each.optimizer for each in courses if each and each.optimizer]
        if None in courses and not setup.facts.steps:
            found[family.name] = "It needs to watch training, and the model was already trained."
        elif not (rules or "batch_gradients" in names) or family.obstacle(setup.facts):
            continue
        elif optimizer is None:
            found[family.name] = "It takes further steps. Give the Recorder an optimizer."
        elif not has_one_rate(optimizer):
            found[family.name] = (
                "It needs one learning rate, and the parameter groups have several."
            )
        elif (what := cannot_continue(optimizer)) and any(
            rule.name != "sgd" or rule.momentum for rule in rules
        ):
            found[family.name] = (
                f"It takes further steps with the loop's optimizer, and gapscope has no {what}."
            )
    return found


def announce(out: Path, setup: Setup) -> None:
    """Say what does not apply, once for each study."""
    notices = [
        f"The family {family.name} does not apply. {reason}"
        for family in families_of(setup.config)
        if (reason := family.obstacle(setup.facts))
    ]
    if setup.facts.steps and not setup.traits.coupled and setup.traits.examples == "loop":
        notices.append(gradient_path(setup.traits))
    for notice in notices:
        if (out, notice) not in _said:
            _said.add((out, notice))
            say(notice)
