"""The symbols that several families' formulas share, and how a formula's symbols are found.

A glossary maps each symbol to what it stands for. A definition is prose, with its own formulas
between backticks, whose symbols are then explained too. A formula may also name another measure.
Products are written with a dot or a space, since adjacent Latin letters are read as one word.
"""

import re

SHARED = {
    "n": "the number of training examples",
    "m": "the number of test examples",
    "d": "the number of trainable parameters",
    "K": "the number of classes",
    "δ": "the chance that the bound fails, analysis.delta",
    "w": "the trained weights",
    "w⁰": "the initial weights",
    "ℓ": "one example's loss, as train.loss gives it in evaluation mode",
    "R_batch": "half the range of the training batches' mean losses, averaged over seeds",
    "kl": "the Kullback-Leibler divergence between two coins, from their chances of heads",
}
# What a formula may use with no definition. Logarithms are natural.
NOTATION = {"log", "log₁₀", "exp", "det", "tr", "min", "max", "mean", "of", "at", "the"}

# A symbol is a word, or one letter of another alphabet. It may have a prime, a lowered digit, a
# raised 0 or −1, and a subscript after an underscore. Other raised characters are powers.
_SYMBOL = re.compile(r"(?:[A-Za-z]+|[Α-Ωα-ωℓ])(?:[′⁰₀-₉]|⁻¹)*(?:_[A-Za-z0-9∞]+)*")


def symbols_in(formula: str) -> list[str]:
    """The names in a formula that need a definition, in the order of their first use."""
    return [name for name in dict.fromkeys(_SYMBOL.findall(formula)) if name not in NOTATION]


def formulas_in(definition: str) -> str:
    """The parts of a definition that lie between backticks."""
    return " ".join(definition.split("`")[1::2])
