"""A transformer encoder (Vaswani et al., 2017) that classifies sequences of tokens."""

import math

import torch
from torch import Tensor, nn

from .blocks import Dropout


class Transformer(nn.Module):
    """`depth` blocks on learned token and position embeddings. The last position gives the output.

    Maps (batch, *input_shape) tokens below `vocabulary` to (batch, num_outputs). With
    `layer_norm`, each branch normalizes its input, and so does the head. `dropout` follows the
    embedding and each branch.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        vocabulary: int,
        width: int = 64,
        depth: int = 1,
        heads: int = 4,
        layer_norm: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"the width {width} is not a multiple of the {heads} heads")
        self.tokens = _embedding(vocabulary, width)
        self.positions = _embedding(math.prod(input_shape), width)
        self.dropout = _dropout(dropout)
        self.blocks = nn.Sequential(
            *(
                _Block(width, heads, layer_norm, dropout, block == depth - 1)
                for block in range(depth)
            )
        )
        self.norm = _norm(width, layer_norm)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, x: Tensor) -> Tensor:
        embedded = nn.functional.embedding(x.flatten(1), self.tokens) + self.positions
        return self.head(self.norm(self.blocks(self.dropout(embedded))[:, -1]))


class _Block(nn.Module):
    """Self-attention and then a perceptron, each added to its (batch, positions, width) input.

    The `last` block computes only the last position, since the head reads no other.
    """

    def __init__(
        self, width: int, heads: int, layer_norm: bool, dropout: float, last: bool
    ) -> None:
        super().__init__()
        self.heads, self.last = heads, last
        self.attention_norm = _norm(width, layer_norm)
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.attention_dropout, self.perceptron_dropout = _dropout(dropout), _dropout(dropout)
        self.perceptron_norm = _norm(width, layer_norm)
        self.perceptron = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed, kept = self.attention_norm(x), slice(-1 if self.last else 0, None)
        # Each is (batch, heads, positions, width / heads).
        query, key, value = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed[:, kept]), self.key(normed), self.value(normed))
        )
        attention = (query @ key.mT / math.sqrt(key.shape[-1])).softmax(-1)
        attended = self.output((attention @ value).transpose(1, 2).flatten(2))
        x = x[:, kept] + self.attention_dropout(attended)
        return x + self.perceptron_dropout(self.perceptron(self.perceptron_norm(x)))


def _embedding(rows: int, width: int) -> nn.Parameter:
    """Uniform draws of variance 1 / `width`, so that a row has a length of about 1."""
    limit = math.sqrt(3 / width)
    return nn.Parameter(torch.empty(rows, width).uniform_(-limit, limit))


def _norm(width: int, layer_norm: bool) -> nn.Module:
    return nn.LayerNorm(width) if layer_norm else nn.Identity()


def _dropout(rate: float) -> nn.Module:
    return Dropout(rate) if rate else nn.Identity()
