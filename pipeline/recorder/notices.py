"""What a Recorder tells its user."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import cast

from ...analysis.wording import listed
from ..measures import families_of
from ..own.description import gradient_path
from ..own.recorded import RecordedConfig
from ..run_setup import Setup
from ..store.job import Job
from ..terminal import say
from .joining import LOOP
from .saving import FAILURE, FinishedLoop, about_of, with_seed

_said: set[tuple[Path, str]] = set()


def at_start(out: Path, setup: Setup, note: str, obstacles: Mapping[str, str]) -> None:
    """Say what does not apply, once for each study. `obstacles` are those of single probes."""
    notices = [
        f"The family {family.name} does not apply. {reason}"
        for family in families_of(setup.config)
        if (reason := family.obstacle(setup.facts))
    ]
    notices += [f"A part of trajectory does not apply. {each}" for each in obstacles.values()]
    if setup.facts.steps and not setup.traits.coupled and setup.traits.examples == "loop":
        notices.append(gradient_path(setup.traits))
    for notice in filter(None, [note, *notices]):
        if (out, notice) not in _said:
            _said.add((out, notice))
            say(notice)


def of_steps(setup: Setup, probes: Collection[str], finding: str) -> None:
    families = [
        family.name
        for family in families_of(setup.config)
        if not family.obstacle(setup.facts) and set(family.probes(setup.facts)) & set(probes)
    ]
    say(
        f"Seed {setup.config.first_seed}: {finding} So the measures of {listed(families)} that "
        "assume plain steps do not apply."
    )


def of_everything(setup: Setup, finding: str) -> None:
    say(f"Seed {setup.config.first_seed} is saved, but has no gap or measure. {finding}")


def at_end(out: Path, loop: FinishedLoop, job: Job, run: Job) -> None:
    """Name a seed that failed, or that did not become the next seed of its run."""
    seed, config = job.config.first_seed, cast(RecordedConfig, run.config)
    if not loop.final.progress["closed"]:
        say(f"Seed {seed} diverged.")
    for key in job.probes.values():
        if reason := (about_of(job.folder.probe(key)) or {}).get(FAILURE):
            say(f"{with_seed(seed, reason)} The rest of its record is saved.")
    if (first := config.numbers[config.loops.index(job.id)]) != seed:
        say(
            f"Seed {seed} trained the very network of seed {first}, so it adds nothing to {out}. "
            "The Recorder's seed does not seed your loop: call torch.manual_seed with it."
        )
    elif run.view[LOOP] > 1 and config.seeds == 1:
        say(
            f"{out} has another loop with these settings, so this one is {LOOP}={run.view[LOOP]}. "
            "It differs in its code or its measures, or repeats a seed with another result. Give "
            "`settings` or `seed` to say how."
        )
