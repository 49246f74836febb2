"""Ordinary PyTorch training of one seed, with or without BackPACK's statistics."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..config.schema import OptimizerConfig
from ..engine.network import Loss
from .gradients import backpack_gradients, extended, half_logdet


def train(
    module: nn.Module,
    loss: Loss,
    x: Tensor,
    y: Tensor,
    config: OptimizerConfig,
    batches: Tensor,
    measure: bool = False,
) -> tuple[nn.Module, Tensor]:
    """Train at a constant rate on the (steps, batch) positions `batches`.

    Returns the trained module and a sum over the steps, which is 0 without `measure`. Its terms
    are ½ log det(I + cC), with c = η²/σ² and the covariance C of the batch's gradients.
    """
    with extended(module) if measure else nullcontext(module) as module:
        optimizer = _optimizer(module, config)
        information = torch.zeros((), dtype=torch.float64, device=x.device)
        for batch in batches:
            if measure:
                gradients = torch.cat(backpack_gradients(module, loss, x[batch], y[batch]), 1)
                information += half_logdet(gradients, config.lr**2 / config.noise_var)
            else:
                optimizer.zero_grad()
                loss(module(x[batch]), y[batch]).mean().backward()
            optimizer.step()
            if config.name == "sgld":
                with torch.no_grad():
                    for weight in module.parameters():
                        weight.add_(torch.randn_like(weight), alpha=math.sqrt(config.noise_var))
    return module, information


def _optimizer(module: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    weights, lr, decay = module.parameters(), config.lr, config.weight_decay
    if config.name in ("adam", "adamw"):
        kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return kind(weights, lr, weight_decay=decay)
    return torch.optim.SGD(weights, lr, config.momentum, weight_decay=decay)
