"""Making any module fit for the engine, and naming its faults before training."""

import torch
from torch import Tensor, nn

from ..engine.hooks import copy_input, has_pre_hooks
from ..errors import UserError
from .importing import explain
from .layers import STAND_INS


def as_built(module: nn.Module, x: Tensor) -> nn.Module:
    """Change `module` in place: float32, with every tensor known to torch, in training mode."""
    module.float()
    if lazy := [p for p in module.parameters() if isinstance(p, nn.UninitializedParameter)]:
        module.train(False)
        with torch.no_grad():
            module(x.to(lazy[0].device, copy=True))
    for layer in module.modules():
        # A plain tensor attribute, such as random features, then belongs to its seed and device.
        # Hooks such as spectral_norm's keep attributes that they compute anew in each pass.
        if not has_pre_hooks(layer) and not isinstance(layer, torch.jit.ScriptModule):
            for name, value in list(vars(layer).items()):
                if isinstance(value, Tensor) and not value.requires_grad:
                    delattr(layer, name)
                    value = value.float() if value.is_floating_point() else value
                    layer.register_buffer(name, value, persistent=False)
    module.train()
    return module


def with_stand_ins(module: nn.Module) -> nn.Module:
    """Change `module` in place, for the fast path."""
    module.register_forward_pre_hook(copy_input)
    for layer in module.modules():
        layer.__class__ = STAND_INS.get(type(layer), type(layer))
    return module


def trial_outputs(module: nn.Module, x: Tensor, name: str) -> Tensor:
    """The outputs on a few examples, after a check of both passes. They may change `module`."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError(
            f"{name} has no trainable parameters. Keep its layers in attributes, an nn.Sequential "
            "or an nn.ModuleList (not a plain list), and leave at least one unfrozen."
        )
    if tensor := next((key for key, p in module.named_parameters() if p.is_complex()), None):
        raise UserError(
            f"{name} has the complex parameter {tensor}, and the measures are defined for real "
            "weights. Keep it as real numbers with a last axis of 2, and pass it through "
            "torch.view_as_complex in forward."
        )
    for training in (False, True):
        try:
            module.train(training)
            outputs = module(x.clone())
            if training and isinstance(outputs, Tensor):
                outputs.sum().backward()
        except Exception as error:
            raise UserError(
                f"{name} failed on a batch of shape {tuple(x.shape)} and type {x.dtype} with "
                f"{explain(error)} Its forward pass must take one such batch, and be "
                "differentiable in float32."
            ) from error
        if not isinstance(outputs, Tensor):
            raise UserError(
                f"{name} returns a {type(outputs).__name__}. Its forward pass must return one "
                "tensor, the logits or predictions: wrap it in a module that picks that out."
            )
        if outputs.shape[:1] != x.shape[:1]:
            raise UserError(
                f"{name} returns the shape {tuple(outputs.shape)} for a batch of shape "
                f"{tuple(x.shape)}. Return one row for each example, with the batch axis first."
            )
    return outputs.detach()
