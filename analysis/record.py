"""A run's record as the analysis sees it: facts about the run, and its probes' arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from .arrays import Array
from .status import Status

# Arrays under this prefix, such as a schedule, have no axis of seeds.
SHARED = "shared."


def at_step(name: str, step: int) -> str:
    """The name that a probe's array has at one step, in that probe's output along training."""
    return f"{SHARED if name.startswith(SHARED) else ''}{step}.{name.removeprefix(SHARED)}"


def texts_of(array: Array) -> list[str]:
    """The text of each row of UTF-8 bytes, which are padded with zeros."""
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in array]


@dataclass(frozen=True)
class Facts:
    """What is known about a run before it starts."""

    seeds: int
    n_train: int
    n_test: int
    task: str
    num_outputs: int
    parameters: int
    batch_size: int
    epochs: int
    optimizer: str
    noise_var: float
    momentum: float = 0.0
    label_noise: float = 0.0
    stop_loss: float | None = None
    shared_init: bool = False
    supersample: bool = False
    # Layers such as batch norm make an example's loss depend on the rest of its batch.
    coupled: bool = False
    # Why a step is not the optimizer's step on the mean of the examples' gradients, if it is not.
    departure: str = ""
    one_training_set: bool = False
    # Whether the user chose SGD's virtual noise. Otherwise the bounds may take the best one.
    noise_var_fixed: bool = False
    weight_decay: float = 0.0
    nesterov: bool = False
    # The largest norm of a step's gradient, if it is clipped.
    clip: float | None = None
    # The plain loss, in which gaps are measured: a built-in one's name or the user's. Studies from
    # before release 0.5.0 have none.
    loss: str = ""
    label_smoothing: float = 0.0
    mixup: float = 0.0
    dropout: float = 0.0  # of a built-in model
    # The names of the augmentations, as in "crop, flip".
    augment: str = ""
    # Whether an augmented example may depend on the rest of its batch. Mixup does not set it.
    augment_mixes: bool = False
    # Whether every step takes the whole training set, each example once.
    full_batch: bool = False
    # For a user's own loop, a hash of the loss's values on fixed inputs.
    loss_hash: str = ""

    @property
    def chance_error(self) -> float:
        """The error of a guess among the classes."""
        return 1 - 1 / max(2, self.num_outputs)

    @property
    def steps_per_epoch(self) -> int:
        return self.n_train // self.batch_size

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch


class Unavailable(Exception):
    """A probe has no output. Every row that needs it gets this status, with this reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class ProbeOutputs(dict[str, Mapping[str, Array]]):
    """Each probe's arrays. Asking for a probe that is `absent` raises its `Unavailable`."""

    def __init__(
        self, present: Mapping[str, Mapping[str, Array]], absent: Mapping[str, Unavailable]
    ) -> None:
        super().__init__(present)
        self.absent = absent

    def __missing__(self, name: str) -> Mapping[str, Array]:
        raise self.absent.get(name) or KeyError(name)


@dataclass(frozen=True)
class Record:
    """The probes' arrays, without the seeds that diverged.

    `kept` marks, among all the run's seeds, those that remain. `seeds` holds their numbers and
    `steps` the updates that each made. `probes[name][array]` has those seeds as its first axis.
    Every probe has the array `measured`, which is False for a seed that it could not finish.
    """

    facts: Facts
    kept: Array
    seeds: Array
    steps: Array
    probes: Mapping[str, Mapping[str, Array]]
    # The name of the data set, as in `data=digits`.
    data: str = ""


class Outcome(IntEnum):
    """How a seed's training ended, as records store it."""

    RUNNING = 0
    COMPLETED = 1  # took every step
    REACHED_LOSS = 2
    DIVERGED = 3
