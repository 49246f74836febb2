"""Losses and errors on the training and test sets, along training."""

from ..engine.network import Tensors
from ..engine.stack import Stack
from ..run_setup import Setup
from .base import ScheduledProbe, Slot, spaced_steps

# The splits whose smallest and largest loss of a single example are kept.
_EXTREMES = ("train", "test")


class Gap(ScheduledProbe):
    name = "gap"
    version = 2

    def __init__(self, setup: Setup) -> None:
        facts, points = setup.facts, setup.config.probes.gap.points
        super().__init__(setup, spaced_steps(facts.steps, points, 3 if facts.stop_loss else 2))
        self.splits = ["train", "test"] + (["clean_test"] if facts.label_noise else [])
        self.kinds = ["loss"] + (["error"] if facts.task == "classification" else [])

    def slots(self) -> dict[str, Slot]:
        names = [f"{split}_{kind}" for split in self.splits for kind in self.kinds]
        names += [f"{split}_loss_{end}" for split in _EXTREMES for end in ("lowest", "highest")]
        return dict.fromkeys([*names, "test_loss_deviation"], Slot((len(self.steps),)))

    def measure(self, stack: Stack) -> Tensors:
        values = {}
        for name in self.splits:
            split = getattr(stack.samples, name)
            if name != "clean_test":  # it has the test set's inputs
                outputs = stack.outputs(split)
            losses = stack.network.losses(outputs, split.labels).double() * split.loss_scale
            values[f"{name}_loss"] = losses.mean(1)
            if name in _EXTREMES:
                extremes = losses.aminmax(dim=1)
                values |= {
                    f"{name}_loss_lowest": extremes.min,
                    f"{name}_loss_highest": extremes.max,
                }
            if name == "test":
                values["test_loss_deviation"] = losses.std(1, correction=0)
            if "error" in self.kinds:
                values[f"{name}_error"] = (outputs.argmax(2) != split.labels).double().mean(1)
        return values


PROBE = Gap
