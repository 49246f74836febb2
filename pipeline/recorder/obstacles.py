"""Which families and probes a user's loop rules out."""

from collections.abc import Sequence

from torch.optim import Optimizer

from ...analysis.families import ALWAYS, family
from ..measures import families_of
from ..probes import probe_class
from ..probes.base import Probe
from ..run_setup import Setup
from .optimizer import cannot_continue, has_one_rate

_LOCKSTEP = "It compares all seeds at each step, and a Recorder sees one at a time."
_PAIRED = "It needs the paired sampling of `gapscope run train.supersample=true`."
_ASSUMING = ("information", "trajectory")
# They read only the weights, however these came about.
OF_THE_WEIGHTS = frozenset({"gap", "hessian"})


def find_obstacles(
    setup: Setup, optimizer: Optimizer | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Why a loop like this cannot have a family, and why it cannot have a probe of the others."""
    found, of_probes = {"kernel": _LOCKSTEP, "supersample": _PAIRED}, {}
    for each in families_of(setup.config):
        if each.name == ALWAYS or each.name in found:
            continue
        names = each.probes(setup.facts)
        courses = [probe_class(name)(setup).course() for name in names]
        rules = [course.optimizer for course in courses if course and course.optimizer]
        if None in courses and not setup.facts.steps:
            found[each.name] = "It needs to watch training, and the model was already trained."
        elif not (rules or "batch_gradients" in names) or each.obstacle(setup.facts):
            continue
        elif optimizer is None:
            found[each.name] = "It takes further steps. Give the Recorder an optimizer."
        elif not has_one_rate(optimizer):
            found[each.name] = "It needs one learning rate, and the parameter groups have several."
        elif (what := cannot_continue(optimizer)) and any(
            rule.name != "sgd" or rule.momentum for rule in rules
        ):
            found[each.name] = (
                f"It takes further steps with the loop's optimizer, and gapscope has no {what}."
            )
        if each.name == "trajectory" and setup.facts.steps and each.name in found:
            # The diameter needs no further steps.
            stepping = (n for n, c in zip(names, courses, strict=True) if c and c.optimizer)
            of_probes = dict.fromkeys(stepping, found.pop(each.name))
    return found, of_probes


def assuming_the_steps(setup: Setup, probes: Sequence[Probe]) -> list[str]:
    """The probes that take the loop's steps to be its optimizer's rule on the given loss.

    Those of `information` sum over these steps, and those of `trajectory` go on taking them.
    """
    summing, continuing = (family(name).probes(setup.facts) for name in _ASSUMING)
    return [
        probe.name
        for probe in probes
        if setup.facts.steps
        and (
            probe.name in continuing and course.optimizer
            if (course := probe.course())
            else probe.name in summing and probe.name not in OF_THE_WEIGHTS
        )
    ]
