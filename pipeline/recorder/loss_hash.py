"""Telling the losses of a user's loops apart by what they compute.

Their names cannot: `cross_entropy` and `CrossEntropyLoss()` are one loss, and two lambdas or two
amounts of label smoothing are not.
"""

import torch
from torch import Tensor

from ..builders.loss import ExampleLoss
from ..engine.out_of_memory import raise_if_out_of_memory
from ..support.files import digest

_EXAMPLES = 32


@torch.no_grad()
def hash_of_values(loss: ExampleLoss, output: Tensor, targets: Tensor) -> str:
    """A hash of the loss on made-up examples, with one example's `output` and `targets` as models.

    It is "" for a loss that takes no such examples, which is then known by its name alone.
    """
    generator = torch.Generator().manual_seed(0)
    # Between 0 and 1 suits logits and probabilities alike.
    outputs = torch.rand(_EXAMPLES, *output.shape, generator=generator) * 0.98 + 0.01
    labels = torch.rand(_EXAMPLES, *targets.shape[1:], generator=generator)
    if not targets.is_floating_point():
        labels = labels * max((2, *output.shape[:1]))
    elif targets.min() < 0 or targets.max() > 1:  # far errors tell robust losses apart
        labels = 20 * labels**3
    try:
        values = loss(outputs.to(output), labels.to(output.device, targets.dtype)).double()
    except Exception as error:
        raise_if_out_of_memory(error)
        return ""
    # Class weights are divided by their mean over the training set, which differs between loops.
    values = values / values.sum() if loss.weighted else values
    return "v" + digest([f"{value:.3g}" for value in values.tolist()], 6)
