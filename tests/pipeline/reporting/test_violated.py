"""A bound below its gap is marked wherever it is shown."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
from gapscope.analysis import tables
from gapscope.pipeline import cli
from pages import text_of

MEMORIZING = (
    "data.n_train=64 data.label_noise=0.5 model.width=16,32 optimizer=sgld optimizer.lr=0.2 "
    "train.epochs=20 seeds=3 measures=[information] out=o"
)


def test_a_violated_bound_is_marked_in_every_output(monkeypatch, capsys):
    true_results = tables.results_of

    def shrunk(result, run):
        errors = dict.fromkeys(["mean", "stderr", "shared_error"])
        value = 0.125 + 1e-8 * run.record.facts.parameters  # a constant could not be ranked
        return replace(result, values=0 * result.values + value, **errors)

    def with_a_false_bound(run):
        return [
            (m, shrunk(r, run) if m.name == "bound_logdet" else r) for m, r in true_results(run)
        ]

    monkeypatch.setattr(tables, "results_of", with_a_false_bound)
    assert cli.main(["run", "-m", *MEMORIZING.split()]) == 0

    names = ["summary.csv", "ranking.csv", "seeds.parquet", "curves.parquet"]
    figures = ["gap_and_bounds.csv", "curves.csv"]
    for path in [
        *map(Path("o/tables").joinpath, names),
        *map(Path("o/figures").joinpath, figures),
    ]:
        table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
        violated = table[table.status == "violated"]
        assert violated.equals(table[table.measure == "bound_logdet"]), path
        assert set(violated.variant) == {"standard", "published"}, path
    summary = pd.read_csv("o/tables/summary.csv").groupby("measure").vacuous
    assert summary.all()["bound_variance"]
    assert not summary.any()["bound_logdet"]

    terminal = " ".join(capsys.readouterr().out.split())
    latex, markdown, page = (
        Path("o", name).read_text(encoding="utf-8")
        for name in ("tables/summary.tex", "tables/summary.md", "report.html")
    )
    assert terminal.count(" 0.125! ") == 2
    assert latex.count("$0.125{}^{!}$") == markdown.count(" 0.125! |") == 4
    assert '"0.125  !,0.125  !"' in page  # the cells of both runs, in the data of its tables
    page = text_of(page)
    for text in (terminal, latex, markdown, page):
        assert "! violated (clearly below what it should bound" in text
    for text in (terminal, page):
        assert "Violated (below the gap), published variant: bound_logdet in both runs" in text
    assert "is bound_logdet in" not in page
