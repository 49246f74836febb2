"""Which families and probes a user's loop cannot have, derived from what the probes declare."""

from collections.abc import Collection, Sequence

from ...analysis.families import ALWAYS
from ...analysis.results import join_notes
from ..builders.setup import Setup
from ..config.measures import families_of
from ..config.schema import OptimizerConfig
from ..probes import probe_class
from ..probes.base import Probe, TwinProbe
from .optimizer import LoopOptimizer, cannot_continue, has_one_rate

_NO_TWIN = "It trains a twin of the network, and a Recorder cannot repeat your loop."
_TRAINED = "It needs to watch training, and the model was already trained."


def find_obstacles(
    setup: Setup, optimizer: LoopOptimizer | None
) -> tuple[dict[str, str], dict[str, str]]:
    """By name, why the loop cannot have a family, and why it cannot have a probe of another."""
    of_families: dict[str, str] = {}
    of_probes: dict[str, str] = {}
    for family in families_of(setup.config):
        probes = [probe_class(name)(setup) for name in family.probes(setup.facts)]
        if twins := [probe.name for probe in probes if isinstance(probe, TwinProbe)]:
            probes = [probe for probe in probes if probe.name not in twins]
            # A probe that watches training for such a family serves only to compare with the twin.
            if all(probe.phase() is None for probe in probes):
                of_families[family.name] = _NO_TWIN
                continue
            of_probes |= dict.fromkeys(twins, _NO_TWIN)
        watching = [probe for probe in probes if probe.phase() is None]
        # By probe, the update rule of its further steps.
        rules = {
            p.name: phase.optimizer for p in probes if (phase := p.phase()) and phase.optimizer
        }
        needs_rate = bool(rules) or any(probe.assumes_plain_steps for probe in watching)
        # No change to the loop would lift an obstacle of sampling, so it stands alone.
        own = family.obstacle(setup.facts)
        if reason := _sampling_obstacle(probes):
            of_families[family.name] = reason
        elif watching and not setup.facts.steps and family.name != ALWAYS:
            of_families[family.name] = join_notes(_TRAINED, own)
        elif needs_rate and (reason := _optimizer_obstacle(optimizer, rules.values())):
            if rules and watching:  # what it measures of training needs no further steps
                of_probes |= dict.fromkeys(rules, reason)
            elif rules or optimizer is not None:
                of_families[family.name] = join_notes(own, reason)
    return of_families, of_probes


def _sampling_obstacle(probes: Sequence[Probe]) -> str:
    if any(probe.needs_all_seeds or probe.implements("on_sync") for probe in probes):
        return "It compares all seeds at each step, and a Recorder sees one at a time."
    if any(probe.needs_supersample for probe in probes):
        return "It needs the paired sampling of `gapscope run train.supersample=true`."
    return ""


def _optimizer_obstacle(optimizer: LoopOptimizer | None, rules: Collection[OptimizerConfig]) -> str:
    """Further steps of plain SGD need only the loop's rate. Other `rules` need its state too."""
    if optimizer is None:
        return "It takes further steps. Give the Recorder an optimizer."
    reasons = []
    if not has_one_rate(optimizer):
        reasons.append("It needs one learning rate, and the parameter groups have several.")
    continues = any(rule.name != "sgd" or rule.momentum for rule in rules)
    if continues and (what := cannot_continue(optimizer)):
        reasons.append(
            f"It takes further steps with the loop's optimizer, and gapscope has no {what}."
        )
    return " ".join(reasons)
