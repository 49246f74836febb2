"""The workload `methods`: 100 seeds of the MLP with each training method, beside a plain loop.

gapscope's time is that of a whole job in this process: building the seeds, training, measuring the
gap at both ends and writing the record. The plain loop only takes the steps.
"""

import math
import tempfile
from functools import partial

import numpy as np
import torch
from gapscope.pipeline.builders.setup import Setup, choose_device
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.schema import TrainConfig
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from torch import Tensor
from torch.nn import functional

from .timing import seconds
from .training import baseline_seconds

_RUN = (
    "data=mnist data.resize=14 data.n_train=1000 data.n_test=1000 model.width=128 model.depth=1 "
    "seeds=100 measures=[] probes.gap.points=2"
)
_CUSTOM = "optimizer=custom optimizer._target_="
_SAM = "gapscope.pipeline.reference.training.Sam optimizer.base_optimizer=torch.optim.SGD"
# Each case's epochs, and its keys. On a CPU one step of Muon costs as much as forty of SGD.
_CASES = {
    "SGD": (25, ""),
    "Nesterov": (25, "optimizer.momentum=0.9 optimizer.nesterov=true"),
    "clipping": (25, "optimizer.clip=0.5"),
    "AdamW": (25, "optimizer=adamw optimizer.betas=[0.9,0.98] optimizer.eps=1e-6"),
    "SAM": (15, "optimizer=sam"),
    "label smoothing": (25, "train.label_smoothing=0.1"),
    "mixup": (25, "train.mixup=0.2"),
    "dropout": (25, "model.dropout=0.2"),
    "crops and flips": (25, "train.augment=[crop,flip]"),
    "custom RMSprop": (10, f"{_CUSTOM}torch.optim.RMSprop optimizer.lr=0.001"),
    "custom LARS": (10, f"{_CUSTOM}benchmarks.custom_optimizer.Lars"),
    "custom SAM": (8, f"{_CUSTOM}{_SAM} optimizer.lr=0.01"),
    "custom Muon": (1, f"{_CUSTOM}torch.optim.Muon data.n_train=250"),
    "custom LBFGS": (
        2,
        f"{_CUSTOM}torch.optim.LBFGS optimizer.lr=0.05 optimizer.max_iter=4 "
        "optimizer.history_size=5",
    ),
}


def compare(only: str | None, length: float) -> None:
    print(f"  gapscope run {_RUN}", flush=True)
    for name, (epochs, keys) in _CASES.items():
        if only is None or only in name:
            ours, plain = times(f"{_RUN} train.epochs={math.ceil(epochs * length)} {keys}")
            ratio = f"gapscope is {plain / ours:.2f}x as fast"
            print(f"  {name}: {ours:.2f} s; plain loop {plain:.2f} s; {ratio}", flush=True)


def times(overrides: str, sample: float = 0.4) -> tuple[float, float]:
    """Seconds of gapscope, and of a plain loop, which is sampled before it and after it."""
    with tempfile.TemporaryDirectory() as store:
        job = plan_sweep(compose_sweep([*overrides.split(), f"store={store}"])).jobs[0]
        setup, train = Setup.of(job.config, choose_device(job.config.device)), job.config.train
        augment = partial(_augmented, train) if train.augment or train.mixup else None
        plain = partial(baseline_seconds, setup, False, sample, augment)
        before, ours = plain(), seconds(complete, job, Unattended(), setup.surveys)
        return ours, (before + plain()) / 2


def _augmented(config: TrainConfig, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """One seed's batch, by operations on the whole batch. A loop over its images is far slower."""
    count, side = len(x), x.shape[-1]
    if config.augment:
        most = max(1, side // 8)
        crops = functional.pad(x, [most] * 4).unfold(2, side, 1).unfold(3, side, 1)
        down, right = torch.randint(2 * most + 1, (2, count), device=x.device)
        x = crops[torch.arange(count, device=x.device), :, down, right]
        x = x.where(torch.rand(count, 1, 1, 1, device=x.device) < 0.5, x.flip(-1))
    if config.mixup:
        share, partners = np.random.beta(config.mixup, config.mixup), torch.randperm(count)
        x, y = (each[partners].lerp(each, share) for each in (x, functional.one_hot(y, 10).float()))
    return x, y
