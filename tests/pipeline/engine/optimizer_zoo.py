"""Optimizers as users write them."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import torch


class Sam(torch.optim.Optimizer):
    """It wraps another optimizer, finds the gradient in place, and gives `p.data` new memory."""

    def __init__(self, params, base_optimizer, rho=0.05, **kwargs):
        super().__init__(params, dict(rho=rho, **kwargs))
        self.base_optimizer = base_optimizer(self.param_groups, **kwargs)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        weights = [(p, group["rho"]) for group in self.param_groups for p in group["params"]]
        norm = torch.cat([p.grad.view(-1) for p, _ in weights]).norm()
        for p, rho in weights:
            self.state[p]["before"] = p.data.clone()
            p.add_(p.grad * rho / (norm + 1e-12))
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p, _ in weights:
            p.data = self.state[p]["before"]
        self.base_optimizer.step()


class ClosureSam(Sam):
    """It asks the closure for both gradients."""

    def step(self, closure):
        self.zero_grad(set_to_none=False)
        closure()
        super().step(closure)


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5, trust=0.02):
        super().__init__(params, {"lr": lr, "trust": trust})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                ratio = group["trust"] * p.data.norm() / p.grad.norm() if p.dim() > 1 else 0.1
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.data -= group["lr"] * velocity.mul_(0.9).add_(ratio * p.grad)


@dataclasses.dataclass
class Average:
    value: torch.Tensor
    count: int = 0


class Hoarder(torch.optim.SGD):
    """It keeps state in every place but the usual one, and draws from every generator."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, lr)
        self.anchors = [p.detach().clone() for p in params]
        self.recent, self.by_id, self.steps = collections.deque(maxlen=3), {}, 0
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(2)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self, 0.9)

    def step(self, closure=None):
        self.steps += 1
        self.recent.append(np.float32(self.generators[1].random()))
        for p, anchor in zip(self.param_groups[0]["params"], self.anchors, strict=True):
            average = self.by_id.setdefault(id(p), Average(torch.zeros_like(p).bfloat16()))
            average.value, average.count = average.value + p.grad.bfloat16(), average.count + 1
            p.grad += float(sum(self.recent)) * (p.data - anchor) + average.value / average.count
            p.grad += 0.01 * torch.randn(p.shape, generator=self.generators[0])
            if self.steps > 5:
                p.grad += 0.01 * torch.randn_like(p) * (random.random() + np.random.rand())
        super().step()
        self.scheduler.step()


class Noise(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data += torch.randn_like(p)


class Polar(torch.optim.SGD):
    """Its factorization raises an error once a product of weights overflows."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.dim() == 2:
                torch.linalg.svd(p.data @ p.data.T)
        super().step()


def split(named_parameters, lr=0.05):
    first = [(name, p) for name, p in named_parameters if name.startswith("1.")]
    rest = [(name, p) for name, p in named_parameters if not name.startswith("1.")]
    return torch.optim.SGD(first, lr, 0.9), torch.optim.Adam(rest, lr / 10)


def nothing(params):
    return len(params)


class Counting(torch.optim.SGD):
    def step(self):
        self.counter = itertools.count()


class Sharing(torch.optim.SGD):
    calls = 0

    def step(self):
        Sharing.calls += 1
        self.param_groups[0]["lr"] = 1 / Sharing.calls
        super().step()


class SecondOrder(torch.optim.SGD):
    def step(self):
        first = self.param_groups[0]["params"][0]
        torch.autograd.grad(first.grad.sum(), first)


class Lenient(torch.optim.SGD):
    """It does without the curvature where the gradient has no graph."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad.requires_grad:
                curvature = torch.autograd.grad(p.grad.sum(), p, retain_graph=True)[0]
                p.grad = p.grad.detach() / (1 + curvature.abs())
        super().step()


class Backward(torch.optim.SGD):
    def step(self, closure):
        closure().backward()
        super().step()


class Sophia(torch.optim.SGD):
    def update_hessian(self):
        self.hessian = 1


class TwoSteps(torch.optim.SGD):
    def first_step(self, zero_grad=False):
        self.first = True


class Swapping(torch.optim.SGD):
    def swap(self):
        self.count()

    def count(self):
        self.swaps = 1


def scheduled(params):
    optimizer = torch.optim.SGD(params)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)


class ScheduleFree(torch.optim.Optimizer):
    """It takes gradients between the iterate z and its average, and the average is evaluated."""

    def __init__(self, params, lr=0.3):
        super().__init__(params, {"lr": lr})
        self.weights = self.param_groups[0]["params"]
        self.z = [p.detach().clone() for p in self.weights]
        self.steps, self.training = 0, True

    def train(self, training=True):
        if training != self.training:
            for p, z in zip(self.weights, self.z, strict=True):
                p.data.lerp_(z, 0.5 if training else -1.0)
        self.training = training

    def eval(self):
        self.train(False)

    def step(self, closure=None):
        if closure is not None:
            closure()
        self.steps += 1
        for p, z in zip(self.weights, self.z, strict=True):
            average = p.data.lerp(z, -1.0)
            z -= self.param_groups[0]["lr"] * p.grad
            p.data = average.lerp(z, 1 / self.steps).lerp(z, 0.5)


def noise(x, y):
    return x + 0.1 * torch.randn_like(x), y


def normalized(num_outputs, width):
    nn = torch.nn
    layers = nn.Flatten(), nn.Linear(64, width, bias=False), nn.BatchNorm1d(width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, num_outputs))
