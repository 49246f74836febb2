"""The terminal's table, and the explanations of every row that the families really give."""

import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from gapscope.analysis.explanations import LABEL_NOISE, explain
from gapscope.analysis.families import MEASURES, NAMES
from gapscope.analysis.tables import standard_rows
from gapscope.analysis.wording import with_error
from gapscope.pipeline import cli
from gapscope.pipeline.reporting import terminal, write
from gapscope.pipeline.support import terminal as printing
from rich.console import Console

PLUGIN = '''
from gapscope.pipeline import measure

@measure
def largest(model, data):
    """The largest weight,
    [bold]whatever[/bold] its layer."""
    return max(p.abs().max() for p in model.parameters())
'''
EVERYTHING = (
    "run -m optimizer=sgd,sgld seeds=10 data.n_train=40 data.n_test=40 data.label_noise=0.2 "
    "model.width=8 train.epochs=2 train.batch_size=10 train.stop_loss=0.01 train.supersample=true "
    f"measures=[{','.join(NAMES)}] plugins=[wordy] probes.posterior.steps=1 "
    "probes.posterior.draws=40 probes.gradient_series.steps=64 probes.frozen_series.steps=100 "
    "probes.gradient_series.series=64 probes.frozen_series.series=64 probes.projections.steps=128 "
    "probes.iterates.steps=20 probes.perturbation.draws=1 probes.hessian.vectors=2 "
    "probes.covariance.points=2 analysis.bootstrap=0 analysis.shuffles=100 out=study"
)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Every family and a plugin, under label noise. The plugin's file is gone afterwards."""
    with chdir(folder := tmp_path_factory.mktemp("all")), pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "_write_page", lambda *arguments: None)
        Path("wordy.py").write_text(PLUGIN)
        assert cli.main(EVERYTHING.split()) == 0
        Path("wordy.py").unlink()
        return write.report(folder / "study")


@pytest.fixture
def shown(monkeypatch, capsys):
    """What a function prints in a terminal of 80 columns, none of which it may overrun."""
    screen = Console(width=80, force_terminal=True, color_system=None, markup=False)
    for module in (terminal, printing):
        monkeypatch.setattr(module, "console", lambda stderr=False: screen)

    def shown(function, argument):
        function(argument)
        text = capsys.readouterr().out
        assert all(len(line) <= 80 for line in text.splitlines() if "/study/" not in line)
        return text

    return shown


def columns(text):
    """The cells of the tables of two runs, by heading, with a heading's lines joined."""
    found = {}
    for block in re.findall(r"(?m)(?:^ .*\n)*^optimizer .*\nsgd .*\nsgld .*", text):
        *head, first, second = (line.ljust(80) for line in block.splitlines())
        starts = [cell.start() for cell in re.finditer(r"\S+", first)]
        for cut in map(slice, starts, [*starts[1:], 80]):
            found["".join(line[cut].strip() for line in head)] = first[cut], second[cut]
    return found


def with_summary(report, summary, runs=None):
    content = report.content()
    runs = content.runs[content.runs.run.isin(summary.run)] if runs is None else runs
    return replace(content, runs=runs, tables=replace(content.tables, summary=summary))


def test_every_variant_with_a_number_has_a_formula_and_every_formula_a_row(report):
    rows = report.tables.summary.query("measure != 'largest'")
    formulas = {(name, v) for name, each in MEASURES.items() for v in explain(each).formulas}
    numbered = rows.dropna(subset="mean")
    assert set(zip(numbered.measure, numbered.variant, strict=True)) <= formulas
    assert formulas <= set(zip(rows.measure, rows.variant, strict=True))


def test_many_runs_show_the_gaps_and_one_measure_of_each_family_by_its_name(report, shown):
    text = shown(terminal.show_report, report)
    found, summary = columns(text), report.tables.summary
    assert list(found) == [
        *("optimizer", "test_error", "test_error(published)", "error_gap", "loss_gap"),
        *("risk_holdout", "risk_pacbayes", "pacbayes_test_error", "bound_logdet"),
        *("info_kernel_weights", "bound_fbm", "weight_norm", "hessian_top_eigenvalue", "bg_index"),
        *("lifetime_sum_euclidean", "bound_binary_js", "stability_loss", "largest"),
    ]
    clean = summary.query("measure == 'test_error' and variant == 'published'")
    for name, rows in {"test_error(published)": clean, "largest": None, "loss_gap": None}.items():
        rows = standard_rows(summary, name) if rows is None else rows
        expected = map("±".join, map(with_error, rows["mean"], rows["stderr"]))
        assert [cell.strip() for cell in found[name]] == list(expected)
    words = " ".join(text.split())
    assert "test_error (published): The error on the clean test labels." in words
    assert "from 10 seeds" in words
    assert "No measure could be ranked." in words  # no seed reached the stopping rule
    assert "largest: The largest weight, [bold]whatever[/bold] its layer." in words
    changes = text.partition("Changes, seed by seed")[2]
    assert re.search(r"sgd to sgld +\S+ \[\S+, \S+\]", changes) and "±" not in changes


def test_a_family_that_did_not_apply_is_left_out_although_it_shares_a_measure(report, shown):
    summary = report.tables.summary.copy()
    of_information = summary.measure.isin(
        [name for name, m in MEASURES.items() if "R" in m.symbols]
    )
    summary.loc[of_information, ["mean", "status"]] = float("nan"), "not_applicable"
    summary.loc[summary.measure == "weight_norm", ["mean", "status"]] = float("nan"), "failed"
    assert set(NAMES) - set(terminal.main_measures(summary)) == {"information"}
    found = columns(shown(terminal.show_results, with_summary(report, summary)))
    assert not {"bound_logdet", "hessian_trace", "weight_norm"} & set(found)


def test_one_run_is_a_list_with_meanings_and_every_certificate_in_words(report, shown):
    summary = report.tables.summary.query("optimizer == 'sgd'")
    text = shown(terminal.show_results, with_summary(report, summary))
    row = standard_rows(summary, "test_error").iloc[0]
    value = " ± ".join(with_error(row["mean"], row["stderr"]))
    assert re.search(rf"(?m)^test_error +{value} +The share of new examples", text)
    assert re.search(r"risk_twin( \(vacuous\))?: True error at most", text)


def test_many_wide_keys_are_printed_once_and_unequal_seeds_get_a_column(report, shown):
    one = report.tables.summary.query("optimizer == 'sgd'")
    places = range(45)
    keys = {f"model.a_rather_long_key_{k}": [i * k % 7 for i in places] for k in (1, 2)}
    keys |= {"data.name": [f"a data set with a long name, {i // 7}" for i in places]}
    runs = pd.DataFrame({"run": [f"r{i}" for i in places], **keys}, dtype=object)
    summary = pd.concat(one.assign(run=f"r{i}", seeds=10 - i % 2) for i in places)
    text = shown(terminal.show_results, with_summary(report, summary, runs))
    assert text.count("a data set with a long name, 0") == 7
    assert re.search(r"(?m)^# +seeds +test_error.*\n1 +10 .*\n2 +9 ", text)
    assert "summary.csv has 5 more runs." in text


def test_the_exports_say_which_test_error_is_the_clean_one(report):
    for name in ("summary.md", "summary.tex"):
        assert LABEL_NOISE in report.study.folder.table(name).read_text().replace("\\", "")


def test_the_command_explains_one_measure_or_a_plugin_and_names_a_typo(capsys):
    Path("wordier.py").write_text(PLUGIN)
    assert cli.main(["measures", "info_logdet", "--plugins", "wordier"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    found = explain(MEASURES["info_logdet"])
    assert all(
        text in words
        for text in (found.sentence, *found.formulas.values(), *found.symbols.values())
    )
    assert "largest (plugin wordier) The largest weight, [bold]whatever[/bold] its layer." in words
    assert cli.main(["measures", "info_logdt"]) == 2
    assert "info_logdet" in capsys.readouterr().err
