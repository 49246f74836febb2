"""What a measure is, for a reader: a sentence, each variant's formula, and every symbol."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from .families import MEASURES
from .results import PUBLISHED, STANDARD, Measure
from .symbols import SHARED, formulas_in, symbols_in

VARIANTS = {
    STANDARD: "the quantity as its theorem or definition has it",
    PUBLISHED: "the quantity as its paper's experiments computed it, where that differs",
}
LABEL_NOISE = (
    "Under label noise, the standard test_error and test_loss use test labels as noisy as the "
    "training labels, which is what the bounds speak of. Their published variants use the clean "
    "labels. So a published gap can be negative: only its training side pays for wrong labels."
)


@dataclass(frozen=True)
class Explanation:
    """All plain text. A plugin has only a sentence, which its author wrote."""

    name: str
    sentence: str
    formulas: dict[str, str]  # by variant, the standard one first
    symbols: dict[str, str]  # what each symbol of those formulas stands for
    source: str


def explain(measure: Measure, variants: Collection[str] = tuple(VARIANTS)) -> Explanation:
    """`measure` in those of `variants` that it has."""
    given = {STANDARD: measure.formula, PUBLISHED: measure.published}
    formulas = {variant: text for variant, text in given.items() if text and variant in variants}
    glossary, symbols = SHARED | dict(measure.symbols), {}
    names = symbols_in(" ".join(formulas.values()))
    for name in names:  # it grows by the symbols of each definition
        if name in glossary:
            symbols[name] = glossary[name].replace("`", "")
            names += [new for new in symbols_in(formulas_in(glossary[name])) if new not in names]
        elif name in MEASURES:
            words = MEASURES[name].meaning
            symbols[name] = f"the measure of that name. {words.removesuffix('.')}"
    return Explanation(measure.name, measure.meaning, formulas, symbols, measure.source)


def label_noise_note(summary: pd.DataFrame) -> str:
    """Which test error is the clean one, if a run in `summary` has label noise."""
    clean = (summary["measure"] == "test_loss") & (summary["variant"] == PUBLISHED)
    return LABEL_NOISE if clean.any() else ""
