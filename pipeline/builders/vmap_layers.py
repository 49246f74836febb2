"""Stand-ins for the layers that `torch.vmap` refuses or gets wrong.

The recurrent layers are unrolled. Torch's own decompositions will not do for that: they leave out
the dropout between layers.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..engine.attributes import copy_input


def with_stand_ins(module: nn.Module) -> nn.Module:
    """Change `module` in place, for the fast path: it copies its input, and has the stand-ins."""
    module.register_forward_pre_hook(copy_input)
    for layer in module.modules():
        layer.__class__ = _STAND_INS.get(type(layer), type(layer))
    return module


def _forward(self: Any, input: Any, hx: Any = None) -> Any:
    plain = isinstance(input, Tensor) and input.dim() == 3
    if not plain or not torch._C._are_functorch_transforms_active():
        return super(type(self), self).forward(input, hx)
    x = input.transpose(0, 1) if self.batch_first else input
    suffixes = ("", "_reverse") if self.bidirectional else ("",)
    if hx is None:
        shape = (self.num_layers * len(suffixes), x.shape[1])
        hx = x.new_zeros(*shape, self.proj_size or self.hidden_size)
        hx = (hx, x.new_zeros(*shape, self.hidden_size)) if self.mode == "LSTM" else hx
    starts = zip(*(hx if self.mode == "LSTM" else (hx,)), strict=True)
    ends = []
    for layer in range(self.num_layers):
        if layer:
            x = functional.dropout(x, self.dropout, self.training)
        passes = [_scan(self, f"l{layer}{suffix}", x, next(starts)) for suffix in suffixes]
        x = torch.cat([outputs for outputs, _ in passes], 2)
        ends += [end for _, end in passes]
    last = tuple(torch.stack(part) for part in zip(*ends, strict=True))
    return x.transpose(0, 1) if self.batch_first else x, last if self.mode == "LSTM" else last[0]


def _scan(
    rnn: Any, name: str, x: Tensor, state: tuple[Tensor, ...]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """One direction of one layer over (time, batch, features)."""

    def linear(kind: str, value: Tensor) -> Tensor:
        bias = getattr(rnn, f"bias_{kind}_{name}", None)
        return functional.linear(value, getattr(rnn, f"weight_{kind}_{name}"), bias)

    order = slice(None, None, -1 if name.endswith("_reverse") else 1)
    outputs = []
    for new in linear("ih", x).unbind()[order]:
        old = linear("hh", state[0])
        if rnn.mode == "LSTM":
            enter, forget, value, leave = (new + old).chunk(4, 1)
            cell = forget.sigmoid() * state[1] + enter.sigmoid() * value.tanh()
            hidden = leave.sigmoid() * cell.tanh()
            state = linear("hr", hidden) if rnn.proj_size else hidden, cell
        elif rnn.mode == "GRU":
            gates = 2 * rnn.hidden_size
            reset, keep = (new[:, :gates] + old[:, :gates]).sigmoid().chunk(2, 1)
            value = (new[:, gates:] + reset * old[:, gates:]).tanh()
            state = (value + keep * (state[0] - value),)
        else:
            state = ((new + old).tanh() if rnn.mode == "RNN_TANH" else (new + old).relu(),)
        outputs.append(state[0])
    return torch.stack(outputs[order]), state


class GRU(nn.GRU):
    forward = _forward


class LSTM(nn.LSTM):
    forward = _forward


class RNN(nn.RNN):
    forward = _forward


class Embedding(nn.Embedding):
    """Over stacked tables, vmap keeps the gradient from the first table's padding row only."""

    def forward(self, input: Tensor) -> Tensor:
        self.sparse = False  # the engine's gradients are dense
        rows = super().forward(input)
        if self.padding_idx is None:
            return rows
        return torch.where((input == self.padding_idx)[..., None], rows.detach(), rows)


_STAND_INS: dict[type, type] = {nn.GRU: GRU, nn.LSTM: LSTM, nn.RNN: RNN, nn.Embedding: Embedding}
