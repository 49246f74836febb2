"""The symbols that several families' formulas share, and how a formula's symbols are found."""

import re

SHARED = {
    "n": "the number of training examples",
}

# A symbol is a word, or one letter of another alphabet. It may have accents, and a subscript after
# an underscore. Digits, operators and raised or lowered characters stand between symbols.
_LETTER = r"(?:[A-Za-z]+|[Α-Ωα-ωℓ])[\u0300-\u036f′]*"
_SYMBOL = re.compile(rf"{_LETTER}(?:[_.][A-Za-z0-9α-ω]+)*")


def symbols_in(formula: str) -> list[str]:
    """The names in a formula, each once, in the order of their first use."""
    return list(dict.fromkeys(_SYMBOL.findall(formula)))
