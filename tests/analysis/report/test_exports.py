import csv
import re
from html import unescape

import pandas as pd
from gapscope.analysis.report.exports import latex, markdown, summary_grids, write_csv
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typesetting import compiled, needs_pdflatex


def written(frame, path):
    write_csv(frame, path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_formulas_become_text_and_numbers_stay(tmp_path):
    frame = pd.DataFrame({"=h": ["=1+1", "-1e-3", "a_b%", None], "x": [-1.5, 2, 3, 4]})
    rows = written(frame, tmp_path / "t.csv")
    assert rows[:3] == [["'=h", "x"], ["'=1+1", "-1.5"], ["-1e-3", "2.0"]]
    assert rows[3:] == [["a_b%", "3.0"], ["", "4.0"]]
    assert frame["=h"][0] == "=1+1"


@given(st.text('=+-@\t\r\n ,"a', min_size=1))
def test_no_text_starts_a_formula_or_another_cell(tmp_path_factory, text):
    frame = pd.DataFrame({"t": [text], "x": [1]})
    _, (cell, _) = written(frame, tmp_path_factory.getbasetemp() / "t.csv")
    assert cell in (text, f"'{text}")
    assert cell[0] not in "=+-@\t\r"


def test_markdown_renders_awkward_names_as_themselves(awkward, awkward_texts):
    html = MarkdownIt().enable("table").render(markdown(awkward, summary_grids(awkward)))
    assert set(re.findall(r"<(\w+)", html)) == {
        "p",
        "h2",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    for tag in ("th", "td"):
        cells = {unescape(cell) for cell in re.findall(rf"<{tag}\b[^>]*>(.*)</{tag}>", html)}
        assert set(awkward_texts) <= cells


def test_latex_escapes_awkward_names(awkward):
    text = latex(awkward, summary_grids(awkward))
    assert "\na\\_b\\% & " in text
    assert "\n=1+1 & " in text
    assert r"\textless{}script\textgreater{}" in text
    assert r"{[}a\textbar{}b]{*}\textbackslash{}\$\& & " in text


def test_every_value_is_exported_under_its_variant(make_content):
    many = {f"measure_{i}": [1000 + i] * 2 for i in range(0, 300, 10)}
    measures = {"loss_gap": [1, 3], ("loss_gap", "published"): [7e9, 7e9], **many}
    content = make_content([({}, measures)], {"loss_gap": ("at_null", "")})
    grids = summary_grids(content)
    standard, published = markdown(content, grids).split("## Published variant")
    assert all(f" {values[0]} |" in standard for values in many.values())
    assert "2.0 ± 1.0°" in standard
    assert "7e9°" in published
    assert r"$7{\times}10^{9}{}^{\circ}$" in latex(content, grids).split("Published variant")[1]


def sweep_of(make_content, runs):
    values = {f"a_measure_of_a_long_name_{i}": [0.1 * i, 0.1 * i + 0.01] for i in range(70)}
    return make_content([({"model.width": w}, {"loss_gap": [1, 3], **values}) for w in range(runs)])


def test_few_runs_lie_across_the_summary_and_many_get_only_the_main_measures(make_content):
    few, many = sweep_of(make_content, 3), sweep_of(make_content, 20)
    for content, tables, measures in ((few, 2, 70), (many, 1, 0)):
        shown = summary_grids(content)
        for text in (latex(content, shown), markdown(content, shown)):
            assert text.count("long") == measures
            assert ("Only the main measures fit" in text) == (not measures)
        assert latex(content, shown).count(r"\begin{tabular}") == tables


@needs_pdflatex
def test_the_summary_compiles_whatever_its_text_and_fits_the_page(awkward, make_content):
    letters = "".join(map(chr, [*range(0x180), *range(0x391, 0x3CA), *range(0x2010, 0x2027)]))
    texts = ["(first)", "e\u0301 漢 🙂 € ≤≥≈√∞‖→−", *re.findall("(?s).{1,12}", letters)]
    foreign = make_content([({"data.target": text}, {"loss_gap": [1, 2]}) for text in texts])
    log = compiled(*(latex(content, summary_grids(content)) for content in (awkward, foreign)))
    assert "Missing character" not in log
    few = sweep_of(make_content, 3)
    assert "Overfull" not in compiled(latex(few, summary_grids(few)))
