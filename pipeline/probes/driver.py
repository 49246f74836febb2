"""Running probes: the one driver behind both gapscope's training loop and `Recorder`."""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...analysis.wording import seeds_named
from ..engine.device import device_name
from ..engine.hardware import can_use_less_memory
from ..engine.loop import TRAINING, Callback, Obstacle
from ..engine.network import Gradients, Tensors
from ..engine.out_of_memory import is_out_of_memory
from ..engine.stack import Stack
from ..engine.state import State
from ..store.layout import RunFolder
from ..store.tensors import write_tensors
from ..support.errors import UserError
from ..support.importing import explain
from .base import Probe

log = logging.getLogger("gapscope")


class ProbesFailed(UserError):
    """Some probes raised an error. The rest of the run's work is in its record."""


@dataclass(eq=False)
class ProbeSet(Callback):
    """A callback that passes each hook on to its probes, in their order, and writes their outputs.

    A probe that raises an error is not called again, and training and the other probes go on.
    The dictionaries are keyed by probe name.
    """

    probes: Sequence[Probe]
    # Why a probe does not apply. Its file will say so, in place of its arrays.
    obstacles: dict[str, str] = field(default_factory=dict)
    # What a probe raised, as the `__cause__` of an error that names the probe, seeds and step.
    failures: dict[str, ProbesFailed] = field(default_factory=dict)
    # A remark to store with a probe's output.
    notes: dict[str, str] = field(default_factory=dict)
    # The step that an error names, if the stacks hold the saved weights of an earlier one.
    step: int | None = None
    _sync_steps: dict[str, set[int]] = field(default_factory=dict)

    @property
    def active(self) -> list[Probe]:
        """The probes that have neither an obstacle nor a failure."""
        obstacles, failures = self.obstacles, self.failures
        return [p for p in self.probes if p.name not in obstacles and p.name not in failures]

    @property
    def names(self) -> list[str]:
        return [probe.name for probe in self.probes]

    def only(self, wanted: Callable[[Probe], object]) -> "ProbeSet":
        """Some of the probes. What happens to them shows in both sets."""
        return replace(self, probes=[probe for probe in self.probes if wanted(probe)])

    def start(self) -> None:
        """Find the probes' own obstacles, and allocate the arrays of the others."""

        def start(probe: Probe) -> None:
            if obstacle := probe.obstacle():
                self.obstacles[probe.name] = obstacle
            else:
                probe.start()

        self._each(start)

    @property
    def needs_examples(self) -> bool:  # type: ignore[override]
        return any(probe.needs_examples for probe in self.active)

    @property
    def per_example(self) -> bool:  # type: ignore[override]
        return any(probe.per_example for probe in self.active)

    def before_step(self, stack: Stack, lr: float) -> None:
        self._each(lambda probe: probe.before_step(stack, lr), stack)

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        self._each(lambda probe: probe.on_gradients(stack, gradients, lr), stack)

    def flush(self, stack: Stack) -> None:
        self._each(lambda probe: probe.flush(stack), stack)

    def on_seed_end(self, stack: Stack) -> None:
        self._each(lambda probe: probe.on_seed_end(stack), stack)

    def sync_steps(self) -> list[int]:
        self._each(lambda probe: self._sync_steps.update({probe.name: set(probe.sync_steps())}))
        return sorted(set().union(*self._sync_steps.values()))

    def on_sync(self, state: State, step: int) -> None:
        due = self.only(lambda probe: step in self._sync_steps.get(probe.name, ()))
        due._each(lambda probe: probe.on_sync(state, step))

    def on_run_end(self, state: State) -> None:
        self._each(lambda probe: probe.on_run_end(state))

    def fail(self, error: BaseException, stack: Stack | None = None) -> None:
        """An `Obstacle` says that per-example gradients do not exist, which ends the probes that
        assume them. Any other error came from computing them, and ends those that asked."""
        if isinstance(error, Obstacle):
            self.only(lambda probe: probe.per_example).end(error, stack)
        else:
            self.only(lambda probe: probe.needs_examples).end(error, stack)

    def end(self, error: BaseException, stack: Stack | None = None) -> None:
        """Stop every active probe for this error, or pass it on if smaller stacks may avoid it."""
        if is_out_of_memory(error) and can_use_less_memory():
            raise error
        for name in (probe.name for probe in self.active):
            if isinstance(error, Obstacle):
                self.obstacles[name] = str(error)
                log.info("The probe %s does not apply. %s", name, error)
                continue
            where = ""
            if stack:
                where = f" for {seeds_named(stack.seeds)} at step {self.step or stack.step}"
            why = str(error) if isinstance(error, UserError) else explain(error)
            self.failures[name] = failure = ProbesFailed(f"The probe {name} failed{where}: {why}")
            failure.__cause__ = error
            log.error("%s", failure, exc_info=error)

    def rule_out(self, reason: str) -> None:
        """Give every probe this obstacle, whatever has happened to it so far."""
        self.obstacles.update(dict.fromkeys(self.names, reason))

    def tensors(self) -> Tensors:
        """The active probes' state, for a checkpoint."""
        return {
            f"{probe.key}.{kind}.{name}": value
            for probe in self.active
            for kind, tensors in (("arrays", probe.arrays), ("scratch", probe.scratch))
            for name, value in tensors.items()
        }

    def ended(self) -> dict[str, list[str]]:
        """By key, the obstacle and the failure of each probe that is not active."""
        active = self.active
        return {
            probe.key: [self.obstacles.get(probe.name, ""), str(self.failures.get(probe.name, ""))]
            for probe in self.probes
            if probe not in active
        }

    def restore(self, saved: Tensors, ended: Mapping[str, Sequence[str]]) -> bool:
        """Go on from a checkpoint's `tensors` and `ended`, or return False if it lacks a probe.

        A probe that failed before the pause stays failed, or no run with one would ever resume.
        """
        wanted = self.only(lambda probe: probe.key not in ended).tensors()
        if not wanted.keys() <= saved.keys():
            return False
        for name, value in wanted.items():
            value.copy_(saved[name])
        for probe in self.probes:
            obstacle, failure = ended.get(probe.key, ("", ""))
            if obstacle:
                self.obstacles[probe.name] = obstacle
            elif failure:
                self.failures[probe.name] = ProbesFailed(failure)
        return True

    def write(self, folder: RunFolder, measured: Tensor, seconds: float) -> None:
        """Write each probe's arrays, or its obstacle. `measured` marks the (seeds,) it finished.

        A probe that failed leaves no file, so that the next command tries it again.
        """
        for probe in self.probes:
            phase = probe.phase()
            about = {
                "settings": probe.stored_settings(),
                "version": probe.version,
                "seconds": seconds,
                "device": device_name(probe.setup.device),
                "course": phase.label if phase else TRAINING,
                **probe.about(),
            }
            if probe.name in self.notes:
                about["note"] = self.notes[probe.name]
            if probe.name in self.obstacles:
                about["obstacle"] = self.obstacles[probe.name]
                arrays: Mapping[str, Tensor] = {"measured": torch.zeros_like(measured)}
            elif probe.name in self.failures:
                continue
            else:
                arrays = ChainMap({"measured": measured}, probe.output())  # type: ignore[arg-type]
            write_tensors(folder.probe(probe.key), arrays, about)

    def free_memory(self) -> None:
        for probe in self.probes:
            probe.arrays.clear()
            probe.scratch.clear()

    def _each(self, call: Callable[[Probe], None], stack: Stack | None = None) -> None:
        for probe in self.active:
            try:
                call(probe)
            except Exception as error:
                replace(self, probes=[probe]).end(error, stack)


def raise_failures(sets: Iterable[ProbeSet]) -> None:
    """Raise one error that names every probe that failed, if any did."""
    failed = [each.failures[name] for each in sets for name in each.names if name in each.failures]
    if failed:
        raise ProbesFailed(" ".join(map(str, failed))) from failed[0].__cause__
