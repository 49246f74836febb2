"""A user's own loop with a `Recorder`, against the plain way of getting the same numbers."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from gapscope.pipeline import Recorder
from gapscope.pipeline.probes.flatness import part_size
from gapscope.pipeline.reference.gradients import backpack_gradients, extended
from gapscope.pipeline.store.arrays import read_arrays
from gapscope.pipeline.store.study import open_study
from torch import Tensor, nn

from .plain.networks import block_half_logdets, hutchinson_draw, smaller_half_logdet
from .timing import seconds

_LOSS = nn.CrossEntropyLoss()
_RATE = 0.01
_TEST_EXAMPLES = 1000
_EVALUATION_BATCH = 512
_SAMPLE_SECONDS = 0.5

Pair = tuple[Tensor, Tensor]


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 10))


def _cnn(norm: Callable[[int], nn.Module]) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), norm(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), norm(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 3 * 3, 10)),
    )


# Each model with the shape of its inputs.
_MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "tiny MLP": (partial(_mlp, 16), (10,)),
    "wide MLP": (partial(_mlp, 2048), (10,)),
    "small CNN": (partial(_cnn, nn.Identity), (1, 14, 14)),
    "batch norm": (partial(_cnn, nn.BatchNorm2d), (1, 14, 14)),
}


@dataclass(frozen=True)
class _Case:
    model: str
    examples: int
    batch: int
    steps: int
    seeds: int = 1
    information: bool = False  # as well as the gaps

    def __str__(self) -> str:
        seeds = f"{self.seeds} seeds" if self.seeds > 1 else "1 seed"
        measures = "information" if self.information else "gaps only"
        return f"{self.model}, b = {self.batch}, {seeds} of {self.steps} steps, {measures}"

    def data(self) -> tuple[Pair, Pair]:
        torch.manual_seed(0)
        x = torch.randn(self.examples + _TEST_EXAMPLES, *_MODELS[self.model][1])
        y, size = x.flatten(1)[:, :10].argmax(1), self.examples
        return (x[:size], y[:size]), (x[size:], y[size:])

    def start(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return _MODELS[self.model][0]()


_UNCOUPLED = (
    _Case("tiny MLP", 512, 8, 3200),
    _Case("tiny MLP", 512, 8, 1280, seeds=3),
    _Case("tiny MLP", 4096, 2048, 200),
    _Case("wide MLP", 512, 8, 1280),
    _Case("wide MLP", 2048, 2048, 8),
    _Case("small CNN", 512, 8, 640),
    _Case("small CNN", 2048, 2048, 8),
)
_CASES = (
    *(replace(case, information=True) for case in _UNCOUPLED),
    *_UNCOUPLED,
    _Case("batch norm", 512, 8, 640),
    _Case("batch norm", 512, 8, 320, seeds=3),
    _Case("batch norm", 2048, 2048, 8),
)


def _loop(
    case: _Case, train: Pair, optimizer: torch.optim.Optimizer, backward: Callable[..., object]
) -> None:
    for step in range(case.steps):
        place = step % (case.examples // case.batch)
        if place == 0:
            batches = torch.randperm(case.examples).split(case.batch)
        backward(train[0][batches[place]], train[1][batches[place]])
        optimizer.step()


def _ordinary(case: _Case, train: Pair, test: Pair, out: Path | None = None) -> None:
    """All seeds of the user's loop, with a Recorder if there is an `out`."""

    def one_seed(seed: int) -> None:
        model = case.start(seed)
        optimizer = torch.optim.SGD(model.parameters(), _RATE)
        recorder = out and Recorder(
            *(out, model, _LOSS, train, test, optimizer),
            epochs=-(-case.steps * case.batch // case.examples),
            batch_size=case.batch,
            seed=seed,
            measures=["information"] if case.information else [],
        )

        def backward(x: Tensor, y: Tensor) -> None:
            if recorder:
                recorder.observe(x, y)
            optimizer.zero_grad()
            _LOSS(model(x), y).backward()

        _loop(case, train, optimizer, backward)
        if recorder:
            recorder.finish()

    for seed in range(case.seeds):
        one_seed(seed)


def _logdet(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """By BackPACK. It fills `.grad` too."""
    return smaller_half_logdet(torch.cat(backpack_gradients(model, _LOSS, x, y), 1), 1.0)


def _block_seconds(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """What the log-dets by tensor and of the diagonal add."""
    parts = backpack_gradients(model, _LOSS, x, y)
    return min(seconds(block_half_logdets, parts, smaller_half_logdet, 1.0) for _ in range(2))


def _backpack_seconds(case: _Case, train: Pair, points: int, bins: int) -> float:
    """One seed's loop with each batch's log-det, and the training set's at `points` steps."""
    with extended(case.start(0)) as model:
        optimizer, logdet = torch.optim.SGD(model.parameters(), _RATE), partial(_logdet, model)

        def each_step(steps: int) -> float:
            return seconds(_loop, replace(case, steps=steps), train, optimizer, logdet) / steps

        step = each_step(1)
        while (steps := min(case.steps, int(_SAMPLE_SECONDS / step))) > 1:
            step, earlier = each_step(steps), step
            if step > earlier / 2:  # or else the earlier ones were warming up
                break
        whole = step if case.batch == case.examples else seconds(logdet, *train)
        whole += _block_seconds(model, *train)
        blocks = _block_seconds(model, *(each[: case.batch] for each in train))
    return case.steps * step + points * whole + bins * blocks


@torch.no_grad()
def _evaluate(model: nn.Module, *parts: Pair) -> list[float]:
    model.eval()
    found = []
    for x, y in parts:
        outputs = torch.cat([model(chunk) for chunk in x.split(_EVALUATION_BATCH)])
        found += [float(_LOSS(outputs, y)), float((outputs.argmax(1) != y).float().mean())]
    return found


def _times(case: _Case) -> tuple[float, float, float]:
    """The seconds with a Recorder, of the plain way, and of the bare loop."""
    data = case.data()
    with tempfile.TemporaryDirectory() as folder:
        bare = seconds(_ordinary, case, *data)
        ours = seconds(_ordinary, case, *data, Path(folder))
        job = open_study(Path(folder)).jobs[0]
        points = {
            name: len(read_arrays(job.folder.probe(key)).get("shared.steps", ()))
            for name, key in job.probes.items()
        }
    model, plain = case.start(0), bare / case.seeds
    if case.information:
        vectors = job.config.probes.hessian.vectors
        part = [each[: part_size(_TEST_EXAMPLES, vectors)] for each in data[1]]
        bins = min(case.steps, job.config.probes.batch_gradients.bins)
        plain = _backpack_seconds(case, data[0], points["covariance"], bins)
        plain += vectors * min(seconds(hutchinson_draw, model, *part) for _ in range(2))
    plain += points["gap"] * min(seconds(_evaluate, model, *data) for _ in range(2))
    return ours, case.seeds * plain, bare


def compare() -> None:
    """The Recorder's time is the whole loop's, from making it to the record on disk.

    The plain way is the bare loop or, for `information`, the BackPACK loop. It takes as many
    evaluations, log-dets and Hessian draws as the Recorder, but it writes nothing.
    """
    print("  The plain way's measurements and BackPACK steps are sampled and scaled up.")
    for model in ("tiny MLP", "small CNN"):  # the first loops load what the others then share
        _times(_Case(model, 16, 8, 2, information=True))
    for case in _CASES:
        ours, plain, bare = _times(case)
        print(
            f"  {case}: Recorder {ours:.2f} s, plain {plain:.2f} s, {plain / ours:.2f}x as fast; "
            f"{ours / bare:.2f}x the bare loop",
            flush=True,
        )
