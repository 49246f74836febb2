"""Whether a theorem covers the way in which a run trains.

A theorem lists the optimizers and the methods that it allows. Anything else is an obstacle, so a
method that is added here, or an optimizer of a new name, is covered by none until a family says so.
docs/measures.md has the table of what covers what.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from .record import Facts
from .results import join_notes
from .wording import listed

_OPTIMIZERS = {"custom": "a custom optimizer", "none": "an unknown optimizer"}


class Method(Enum):
    """What training may have besides its optimizer's step on a batch of the plain examples."""

    MOMENTUM = auto()
    WEIGHT_DECAY = auto()
    CLIPPING = auto()
    LABEL_SMOOTHING = auto()
    MIXUP = auto()
    DROPOUT = auto()
    AUGMENTATION = auto()  # of each example by itself
    MIXING_AUGMENTATION = auto()
    COUPLED_LAYERS = auto()
    FULL_BATCH = auto()
    OWN_STEPS = auto()  # see `Facts.departure`


def methods_of(facts: Facts) -> dict[Method, str]:
    """The methods that a run has, each in words."""
    augmented, mixes = bool(facts.augment), facts.augment_mixes
    found = {
        Method.MOMENTUM: (facts.momentum, "Nesterov momentum" if facts.nesterov else "momentum"),
        Method.WEIGHT_DECAY: (facts.weight_decay, "weight decay"),
        Method.CLIPPING: (facts.clip is not None, "gradient clipping"),
        Method.LABEL_SMOOTHING: (facts.label_smoothing, "label smoothing"),
        Method.MIXUP: (facts.mixup, "mixup"),
        Method.DROPOUT: (facts.dropout, "dropout"),
        Method.AUGMENTATION: (augmented and not mixes, f"augmentation ({facts.augment})"),
        Method.MIXING_AUGMENTATION: (
            mixes,
            f"augmentation that may mix a batch's examples ({facts.augment})",
        ),
        Method.COUPLED_LAYERS: (facts.coupled, "layers that couple examples (batch norm)"),
        Method.FULL_BATCH: (facts.full_batch, "full batches"),
        Method.OWN_STEPS: (facts.departure, f"a model with steps of its own ({facts.departure})"),
    }
    return {method: words for method, (present, words) in found.items() if present}


@dataclass(frozen=True)
class Coverage:
    """The training that a theorem holds for. `premise` says that in a sentence."""

    premise: str
    optimizers: Collection[str]
    methods: Collection[Method]

    def obstacle(self, facts: Facts) -> str | None:
        """A note that names all that the run has and the theorem does not allow, or None."""
        found = [words for method, words in methods_of(facts).items() if method not in self.methods]
        if facts.optimizer not in self.optimizers:
            found.insert(0, _OPTIMIZERS.get(facts.optimizer, f"the optimizer {facts.optimizer}"))
        return f"{self.premise} Not covered: {listed(found, len(found))}." if found else None


def all_of(*obstacles: str | None) -> str | None:
    """One note of all the obstacles that there are, or None."""
    return join_notes(*obstacles) or None


def needs_batch_noise(facts: Facts) -> str | None:
    if not facts.full_batch:
        return None
    return "It reads the noise of batches, and a full batch has none. Lower train.batch_size."
