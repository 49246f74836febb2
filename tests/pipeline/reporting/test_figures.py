from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from gapscope.analysis.tables import join_rows
from gapscope.pipeline import run
from gapscope.pipeline.reporting.cache import ReportCache
from gapscope.pipeline.reporting.figures import draw_figures
from gapscope.pipeline.reporting.write import report
from gapscope.pipeline.store.layout import StudyFolder

TINY = ["data.n_train=50", "data.n_test=50", "model.width=4", "train.epochs=2", "seeds=2"]


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawing")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sweep = ["optimizer.lr=0.01,0.1,0.3,1e30", "measures=[information]"]
        run([*TINY, *sweep, f"out={folder}/study"])
        return report(folder / "study")


@pytest.fixture
def study(analysed):
    return replace(analysed.study, folder=StudyFolder(Path("study")))


def draw(study, tables, ranking):
    return draw_figures(study, tables, ranking, ReportCache(study))


def test_a_sweep_gets_four_figures_whose_numbers_are_the_summarys(analysed, study, full_figures):
    drawn = draw(study, analysed.tables, analysed.ranking)
    assert [each.png.stem for each in drawn] == ["gap_and_bounds", "curves", "ranking", "heatmap"]
    assert all(each.png.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for each in drawn)
    gaps = pd.read_csv(drawn[0].png.with_suffix(".csv")).query("measure == 'loss_gap'")
    summary = analysed.tables.summary.query("measure == 'loss_gap'")
    assert list(gaps.x) == [0.01, 0.1, 0.3, 1e30]
    assert list(gaps.status) == ["ok", "ok", "ok", "diverged"]
    assert list(gaps.y) == pytest.approx(list(summary["mean"]), nan_ok=True)
    assert list(gaps.high - gaps.y) == pytest.approx(list(summary.stderr), nan_ok=True)


def test_only_a_changed_or_missing_figure_is_drawn_again(analysed, study):
    def files(tables):
        return [each.png.stat().st_ino for each in draw(study, tables, pd.DataFrame())]

    first = files(analysed.tables)
    assert files(analysed.tables) == first
    curves = analysed.tables.curves
    changed = replace(analysed.tables, curves=curves.assign(stderr=2 * curves.stderr))
    second = files(changed)
    assert (second[0] == first[0], second[1] == first[1]) == (True, False)
    Path("study/figures/curves.pdf").unlink()
    files(changed)
    assert Path("study/figures/curves.pdf").exists()


def test_stale_figures_go_and_the_users_files_stay(analysed, study):
    draw(study, analysed.tables, pd.DataFrame())
    Path("study/figures/mine.png").touch()
    assert draw(study, join_rows([{"run": "r"}], [[]]), pd.DataFrame()) == []
    assert [path.name for path in Path("study/figures").glob("[!.]*")] == ["mine.png"]


def test_a_study_whose_only_run_diverged_is_still_drawn(full_figures):
    run([*TINY, "optimizer.lr=1e30", "measures=[]", "out=study"])
    assert set(pd.read_csv("study/figures/gap_and_bounds.csv").status) == {"diverged"}
