"""Ordinary PyTorch training of one seed, with or without BackPACK's statistics."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..builders.optimizer import custom_optimizer
from ..config.schema import OptimizerConfig
from ..engine.network import Loss
from .gradients import backpack_gradients, extended, half_logdet


class Sam(Optimizer):
    """Sharpness-aware minimization (Foret et al. 2021) over another optimizer.

    `step` needs the gradient in place, and a closure that takes it again.
    """

    def __init__(
        self, params: Iterable[Tensor], base_optimizer: Any, rho: float = 0.05, **arguments: Any
    ) -> None:
        super().__init__(params, arguments)
        self.base, self.rho = base_optimizer(self.param_groups, **arguments), rho

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> None:  # type: ignore[override]
        weights = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        factor = self.rho / (torch.stack([p.grad.norm() for p in weights]).norm() + 1e-12)
        before = [p.clone() for p in weights]
        for weight in weights:
            weight.addcmul_(weight.grad, factor)
        with torch.enable_grad():
            closure()
        for weight, value in zip(weights, before, strict=True):
            weight.copy_(value)
        self.base.step()


def train(
    module: nn.Module,
    loss: Loss,
    x: Tensor,
    y: Tensor,
    config: OptimizerConfig,
    batches: Tensor,
    measure: bool = False,
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
) -> tuple[nn.Module, Tensor]:
    """Train at a constant rate on the (steps, batch) positions `batches`.

    Returns the trained module and a sum over the steps, which is 0 without `measure`. Its terms
    are ½ log det(I + cC), with c = η²/σ² and the covariance C of the batch's gradients.
    """
    with extended(module) if measure else nullcontext(module) as module:
        optimizers = _optimizers(module, config)
        information = torch.zeros((), dtype=torch.float64, device=x.device)

        def backward(x: Tensor, y: Tensor) -> Tensor:
            for optimizer in optimizers:
                optimizer.zero_grad()
            (mean := loss(module(x), y).mean()).backward()
            if config.clip is not None:
                nn.utils.clip_grad_norm_(module.parameters(), config.clip)
            return mean

        for batch in batches:
            pair = augment(x[batch], y[batch]) if augment else (x[batch], y[batch])
            if measure:
                gradients = torch.cat(backpack_gradients(module, loss, *pair), 1)
                information += half_logdet(gradients, config.lr**2 / config.noise_var)
            elif not isinstance(optimizers[0], torch.optim.LBFGS):
                backward(*pair)
            for optimizer in optimizers:
                if isinstance(optimizer, Sam | torch.optim.LBFGS):
                    optimizer.step(partial(backward, *pair))
                else:
                    optimizer.step()
            if config.name == "sgld":
                with torch.no_grad():
                    for weight in module.parameters():
                        weight.add_(torch.randn_like(weight), alpha=math.sqrt(config.noise_var))
    return module, information


def _optimizers(module: nn.Module, config: OptimizerConfig) -> list[Optimizer]:
    if config._target_:
        return custom_optimizer(config).build(dict(module.named_parameters()))
    weights = module.parameters()
    common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name in ("adam", "adamw"):
        kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
        return [kind(weights, betas=(config.betas[0], config.betas[1]), eps=config.eps, **common)]
    common |= {"momentum": config.momentum, "nesterov": config.nesterov}
    if config.name == "sam":
        return [Sam(weights, torch.optim.SGD, config.rho, **common)]
    return [torch.optim.SGD(weights, **common)]
