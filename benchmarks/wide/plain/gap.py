"""The loss and error gaps, at points along training."""

import torch
from torch import Tensor

from ..case import Stopwatch
from .run import Run, losses, outputs


def gap(run: Run, watch: Stopwatch) -> dict[str, float]:
    module = run.module()

    def loss_and_error(x: Tensor, y: Tensor) -> Tensor:
        logits = outputs(module, x)
        return torch.stack([losses(logits, y), logits.argmax(1) != y.cpu()]).mean(1)

    count = run.seeds * len(run.probe("gap")["steps"])
    train = watch.times(count, loss_and_error, run.x, run.y)
    test = watch.times(count, loss_and_error, run.x_test, run.y_test)
    return dict(zip(("loss_gap", "error_gap"), (test - train).tolist(), strict=True))
