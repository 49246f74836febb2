"""An optimizer of a user's own, whose update is not elementwise."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Lars(torch.optim.Optimizer):
    """Momentum on each tensor's gradient, scaled to a share of its norm (You et al. 2017)."""

    def __init__(self, params: Iterable[Tensor], lr: float = 0.1, trust: float = 0.01) -> None:
        super().__init__(params, {"lr": lr, "trust": trust})

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if "velocity" not in (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                ratio = group["trust"] * weight.norm() / (weight.grad.norm() + 1e-12)
                state["velocity"].mul_(0.9).addcmul_(weight.grad, ratio)
                weight.sub_(state["velocity"], alpha=group["lr"])
