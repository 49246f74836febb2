import re

import pandas as pd
import pytest
from gapscope.analysis.explanations import explain, label_noise_note
from gapscope.analysis.families import FAMILIES, MEASURES
from gapscope.analysis.results import PUBLISHED, STANDARD, Measure
from gapscope.analysis.symbols import NOTATION, SHARED, formulas_in, symbols_in

# A letter on its own, in any alphabet, that is not the article or part of a longer word.
LONE_LETTER = re.compile(r"(?<![\w'.-])(?![aA] )[^\W\d_½](?![\w-])")


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_a_measure_has_one_sentence_in_words_and_every_symbol_is_defined(measure):
    found = explain(measure)
    assert re.fullmatch(r"[A-Z][^=√]+\.", found.sentence) and ". " not in found.sentence
    assert not LONE_LETTER.search(found.sentence)
    assert found.formulas
    glossary = SHARED | dict(measure.symbols)
    definitions = [glossary[name] for name in found.symbols if name in glossary]
    for formula in [*found.formulas.values(), *map(formulas_in, definitions)]:
        names = symbols_in(formula)
        assert set(names) <= set(found.symbols)
        for name in sorted([*names, *NOTATION], key=len, reverse=True):
            formula = formula.replace(name, "")
        assert not any(map(str.isalpha, formula))
        assert formula.count("(") == formula.count(")")
    for definition in definitions:
        assert not LONE_LETTER.search(" ".join(definition.split("`")[::2]))


def test_no_symbol_is_defined_in_vain_and_no_two_measures_read_alike():
    explanations = [explain(measure) for measure in MEASURES.values()]
    used = {text for each in explanations for text in each.symbols.values()}
    for family in FAMILIES:
        for glossary in (measure.symbols for measure in family.measures):
            names = {name for m in family.measures for name in explain(m).symbols}
            assert set(glossary) <= names, family.name
        assert set(family.main) <= {measure.name for measure in family.measures}
    assert set(SHARED.values()) <= used
    assert len({each.sentence for each in explanations}) == len(MEASURES)


def test_symbols_follow_the_variants_that_are_asked_for_and_each_other():
    standard = explain(MEASURES["info_logdet"], [STANDARD])
    assert standard.formulas == {STANDARD: "Σ_t ½ log det(Id + c·V)"}
    assert list(standard.symbols) == ["Σ_t", "Id", "c", "V", "η", "σ", "C", "b"]
    assert standard.symbols["c"] == "η²/σ²"
    assert set(explain(MEASURES["info_logdet"], [PUBLISHED]).symbols) & {"B", "V"} == {"B"}


def test_a_familys_own_symbol_replaces_the_shared_one():
    assert explain(Measure("m", "δ/n", "", symbols={"δ": "0.01"})).symbols == {
        "δ": "0.01",
        "n": SHARED["n"],
    }


def test_only_label_noise_brings_the_note_on_clean_labels():
    rows = pd.DataFrame({"measure": ["test_loss", "hurst"], "variant": [STANDARD, PUBLISHED]})
    assert label_noise_note(rows) == ""
    assert "clean" in label_noise_note(rows.assign(measure="test_loss"))
