"""The base classes of probes. Choose one by when the probe looks at the model.

| It looks | Base class | It implements, besides `array_specs` |
| --- | --- | --- |
| at the final weights | `FinalProbe` | `measure` |
| at the weights of a few chosen steps of training | `ScheduledProbe` | `__init__`, `measure` |
| at every gradient of further steps after training | `SeriesProbe` | `phase`, `reader` |
| at every update of further steps of plain SGD | `MoveProbe` | `reader` |
| at the training of a twin, which has other data | `TwinProbe` | `twin`, and hooks |
| in any other way | `Probe` | the hooks of `engine.loop.Callback` |

Under `probes.along_training`, each `FinalProbe` is also taken at earlier weights, with no code of
its own: see `along_training.py`.

`driver.ProbeSet` runs probes, both in gapscope's training loop and in a user's loop (`Recorder`).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..builders.setup import Setup
from ..engine.loop import Callback, Obstacle, Phase
from ..engine.network import Gradients, Tensors
from ..engine.stack import Stack
from ..engine.state import as_stored
from ..support.files import digest

# A function that a `SeriesProbe` calls once a step. It returns (seeds, ...) values by array name.
Reader = Callable[..., Tensors]

# A stack's readings are copied into a `SeriesProbe`'s arrays once they have this many values.
_BUFFERED_VALUES = 2**17
# The length of a row of `text_array`.
TEXT_BYTES = 600


@dataclass(frozen=True)
class ArraySpec:
    """The shape and type of one of a probe's arrays. Until it is written it holds `fill`."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float64
    fill: float = math.nan


@dataclass(frozen=True)
class Cost:
    """Roughly what a probe takes besides its output, for `jobs/limits.py` to check at launch."""

    # The examples that one seed's network is run on.
    examples: int = 0
    # The bytes of memory that it works in, however few seeds it takes at once.
    memory: int = 0
    # The bytes for each seed that go to disk where memory is short.
    disk: int = 0


class Probe(Callback):
    """A callback that writes arrays into the record.

    All its state is in `arrays`, which become its output, and `scratch`; both go into checkpoints.
    Its random draws come from `engine.rng.stream`. The constructor must be cheap, since planning a
    sweep calls it for every run. Allocate in `start`.
    """

    name: ClassVar[str]
    # Raise it when the output changes, so that old outputs are not taken for new ones.
    version: ClassVar[int] = 1

    # What it needs of a training loop. `Recorder` derives from these whether it can run the probe.
    # It compares the seeds with each other. A probe that implements `on_sync` need not say so.
    needs_all_seeds: ClassVar[bool] = False
    # It needs the paired sampling of `train.supersample`.
    needs_supersample: ClassVar[bool] = False
    # Its numbers hold only if each step of training was the optimizer's rule, at one learning rate,
    # applied to the gradient of the loss on an evenly drawn batch.
    assumes_plain_steps: ClassVar[bool] = False
    # False promises that `before_step` and `on_gradients` read neither the stack's tensors nor
    # `gradients.sums`, which spares `Recorder` a copy of them at every step.
    reads_weights: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.arrays: Tensors = {}
        self.scratch: Tensors = {}

    def settings(self) -> dict[str, Any]:
        """Everything that its output depends on, other than the run itself."""
        settings = getattr(self.setup.config.probes, self.name, None)
        return {} if settings is None else asdict(settings)

    def stored_settings(self) -> dict[str, Any]:
        """`settings`, as they are hashed into `key` and stored with the output.

        Before the user's code was fingerprinted, a probe of the final state could run other code
        than the training had. The marker keeps those outputs from being reused.
        """
        checked = self.setup.fingerprints and self.phase() is not None
        return self.settings() | ({"fingerprinted": True} if checked else {})

    @property
    def key(self) -> str:
        """The name of its output in a record. It changes with its version and its settings."""
        return f"{self.name}-{digest([self.version, self.stored_settings()], 8)}"

    def phase(self) -> Phase | None:
        """The steps that it watches on a copy of the final state, or None to watch training.

        Probes whose phases differ only in length share one, as long as the longest.
        """
        return None

    def obstacle(self) -> str | None:
        """Why it cannot measure this model, if that shows before training. Its rows then say so."""
        return None

    def implements(self, hook: str) -> bool:
        """Whether its class overrides this hook of `Callback`."""
        return getattr(type(self), hook) is not getattr(Callback, hook)

    def reads_weights_before(self, step: int) -> bool:
        """Whether `before_step` may read the stack's tensors at this step."""
        return self.reads_weights and self.implements("before_step")

    def about(self) -> dict[str, str]:
        """Words to keep in its file. Unlike its settings, they are no part of its key."""
        return {}

    def array_specs(self) -> dict[str, ArraySpec]:
        """Its arrays that have the seeds as their first axis. Each shape leaves that axis out."""
        return {}

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        """Its other arrays, such as its schedule. They are stored as `shared.NAME`."""
        return {}

    def size(self) -> int:
        """The bytes of its output."""

        def nbytes(array: Tensor | ArraySpec) -> int:
            return math.prod(array.shape) * array.dtype.itemsize

        by_seed = sum(map(nbytes, self.array_specs().values())) * self.setup.config.seeds
        return by_seed + sum(map(nbytes, self.shared().values()))

    def cost(self) -> Cost:
        """Override it if a setting multiplies the work, or memory other than the output's."""
        return Cost()

    def start(self) -> None:
        """Allocate `arrays` and `scratch`, on the CPU."""
        seeds = self.setup.config.seeds
        for name, spec in self.array_specs().items():
            self.arrays[name] = torch.full((seeds, *spec.shape), spec.fill, dtype=spec.dtype)
        for name, array in self.shared().items():
            if isinstance(array, ArraySpec):
                array = torch.full(array.shape, array.fill, dtype=array.dtype)
            self.arrays[f"shared.{name}"] = array

    def output(self) -> Mapping[str, Tensor]:
        """The arrays for its file, once it has finished."""
        return self.arrays

    def write(self, name: str, rows: Tensor, values: Tensor, at: int | slice | None = None) -> None:
        """Store the values of some seeds, whole or at a place on the array's second axis."""
        array = self.arrays[name]
        values = values.detach().to("cpu", array.dtype)
        if at is None:
            array[rows] = values
        else:
            array[rows, at] = values[:, None] if isinstance(at, slice) else values


class FinalProbe(Probe):
    """A probe of each seed's last weights, and of those at each point along training.

    It reads them from the stack that it is given, never from the record's final state.
    """

    # At a point along training: the key of the output that it joins, and its arrays' prefix there.
    stored_as: tuple[str, str] | None = None

    def measure(self, stack: Stack) -> Tensors:
        """A (seeds, ...) value for each of `array_specs`."""
        raise NotImplementedError

    def phase(self) -> Phase:
        return Phase(self.name, 0, self.setup.config.train.batch_size)

    def on_seed_end(self, stack: Stack) -> None:
        if stack.helpers is None:
            self._record(stack)
        else:
            values = len(stack.samples.train) * stack.network.traits.activations
            stack.in_groups(self._record, list(range(len(stack.seeds))), values)

    def _record(self, stack: Stack) -> None:
        for name, values in self.measure(stack).items():
            self.write(name, stack.rows, values)


class ScheduledProbe(Probe):
    """A probe of the weights at some steps of training. Its arrays are (seeds, steps, ...).

    A subclass's `__init__` passes its `steps`, as from `spaced_steps`, and its `array_specs` have
    `len(self.steps)` as their first axis. The family makes a curve of such an array with
    `Result(name, values, steps=probe["shared.steps"])`. A seed that stops early keeps its last
    value at the later steps. A subclass that reads the
    weights at other steps as well must say so in `reads_weights_before`.
    """

    def __init__(self, setup: Setup, steps: list[int]) -> None:
        super().__init__(setup)
        self.steps = steps
        self._places = {step: place for place, step in enumerate(steps)}

    def measure(self, stack: Stack) -> Tensors:
        """A (seeds, ...) value for each of `array_specs`, without the axis of steps."""
        raise NotImplementedError

    def shared(self) -> dict[str, Tensor | ArraySpec]:
        return {"steps": torch.tensor(self.steps)}

    def cost(self) -> Cost:
        return Cost(len(self.steps) * (self.setup.facts.n_train + self.setup.facts.n_test))

    def reads_weights_before(self, step: int) -> bool:
        return step in self._places

    def before_step(self, stack: Stack, lr: float) -> None:
        if stack.step in self._places:
            self.record(stack, self._places[stack.step])

    def on_seed_end(self, stack: Stack) -> None:
        self.record(stack, slice(int(np.searchsorted(self.steps, stack.step)), None))

    def record(self, stack: Stack, at: int | slice) -> None:
        for name, values in self.measure(stack).items():
            self.write(name, stack.rows, values, at)


class TwinProbe(Probe):
    """A probe whose hooks watch the run's seeds train again, from the start, on other data."""

    def twin(self) -> Setup:
        """The run's setup with the twin's data. See `builders/twins.py`."""
        raise NotImplementedError

    def phase(self) -> Phase:
        return replace(self.setup.training, twin=self.name)


@dataclass
class _Held:
    """One stack's reader, and its readings from `first_step` on that are not stored yet."""

    read: Reader
    first_step: int
    readings: list[Tensors] = field(default_factory=list)


class SeriesProbe(Probe):
    """A probe that reads some values at each of `settings()["steps"]` steps after training.

    Readings are buffered on the device and stored many steps at once, so that a GPU need not wait
    for a copy at every step. If it shares a longer phase with other probes, it ignores the rest.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.steps: int = self.settings()["steps"]
        # By each running stack's first seed. It is empty whenever a checkpoint is written.
        self._held: dict[int, _Held] = {}

    def reader(self, stack: Stack) -> Reader:
        """A function from a step's gradients to (seeds, ...) values that no later step changes.

        They go to the arrays or scratch of the same names, whose axes are (seeds, steps, ...).
        """
        raise NotImplementedError

    def cost(self) -> Cost:
        return Cost(self.steps * self.setup.facts.batch_size)

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        if stack.step < self.steps:
            self._read(stack, gradients)

    def flush(self, stack: Stack) -> None:
        held = self._held.pop(stack.seeds[0], None)
        if held is not None and held.readings:
            self._store(stack, held)

    def _hold(self, stack: Stack) -> _Held:
        if stack.seeds[0] not in self._held:
            self._held[stack.seeds[0]] = _Held(self.reader(stack), stack.step)
        return self._held[stack.seeds[0]]

    def _read(self, stack: Stack, *arguments: Gradients) -> None:
        held = self._hold(stack)
        held.readings.append(reading := held.read(*arguments))
        if len(held.readings) * sum(map(Tensor.numel, reading.values())) >= _BUFFERED_VALUES:
            self._store(stack, held)

    def _store(self, stack: Stack, held: _Held) -> None:
        steps = slice(held.first_step, held.first_step + len(held.readings))
        for name in held.readings[0]:
            parts = [each[name][:, None] for each in held.readings]
            values = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).cpu()
            array = (self.arrays | self.scratch)[name]
            array[:, steps].index_copy_(0, stack.rows, values.to(array.dtype))
        held.first_step, held.readings = steps.stop, []


class MoveProbe(SeriesProbe):
    """A probe of the updates that further steps of plain SGD make.

    `reader(stack)` is called before the first step. It returns a function of no arguments, which is
    called after each update. `Moves` gives such a function the change of the weights.
    """

    def phase(self) -> Phase:
        return self.setup.further_steps(self.steps, plain=True)

    def on_gradients(self, stack: Stack, gradients: Gradients, lr: float) -> None:
        self._read_last_step(stack)
        if stack.step < self.steps:
            self._hold(stack)

    def flush(self, stack: Stack) -> None:
        self._read_last_step(stack)
        super().flush(stack)

    def _read_last_step(self, stack: Stack) -> None:
        if stack.seeds[0] in self._held and stack.step <= self.steps:
            self._read(stack)


class Moves:
    """Each call gives the (seeds, size) change of some of a stack's weights since the last."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._views = [as_stored(weight) for weight in weights]
        self._last = torch.cat(self._views, 1)

    def __call__(self) -> Tensor:
        before, self._last = self._last, torch.cat(self._views, 1)
        return torch.sub(self._last, before, out=before)


def text_array(texts: Sequence[str]) -> Tensor:
    """(texts, TEXT_BYTES) UTF-8, cut short or padded with zeros. `record.texts_of` reads it."""
    rows = (text.encode()[:TEXT_BYTES].ljust(TEXT_BYTES, b"\0") for text in texts)
    return torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).view(-1, TEXT_BYTES)


def require_independent_outputs(stack: Stack) -> None:
    """Raise an `Obstacle` if a prediction depends on the other inputs that come with it."""
    batch = stack.samples.train.part(slice(16))
    if stack.network.traits.custom and stack.mixes_examples(batch, training=False):
        raise Obstacle(
            "Even in evaluation mode an example's output depends on the rest of its batch, so the "
            "network has no true error to certify. Let batch norm keep running statistics."
        )


def spaced_steps(last: int, points: int, power: float | None) -> list[int]:
    """`points` distinct steps from 0 to `last`, or all of them if there are no more.

    They are spaced as a power of their rank, or geometrically if `power` is None: training changes
    fastest at its start.
    """
    if points > last:
        return list(range(last + 1))
    ranks = np.arange(max(2, points))
    if power is None:
        ideal = (last + 1.0) ** (ranks / ranks[-1]) - 1
    else:
        ideal = last * (ranks / ranks[-1]) ** power
    return np.maximum(np.rint(ideal).astype(int), ranks).tolist()
