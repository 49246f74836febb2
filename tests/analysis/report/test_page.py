"""report.html in a browser, on made-up results: awkward names, the tables, and a large study."""

import base64
import csv
import io
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gapscope.analysis.report import page_data
from gapscope.analysis.report.content import Advice, Origin, Picture
from gapscope.analysis.report.page import page
from pages import benchmark, reading
from PIL import Image

ENTER, ESCAPE = "\ue007", "\ue00c"


@pytest.fixture(scope="module")
def reader():
    with reading() as found:
        yield found


@pytest.fixture(scope="module")
def awkward_page(awkward, awkward_texts, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("awkward"), awkward_texts[0]
    Image.new("RGB", (2000, 600)).save(png := folder / "figure.png")
    origin = Origin(f"it's {script}", "1.2.3", "2030-01-02", {script: script})
    origin = replace(origin, advice=[Advice(script, script)])
    commands = [f"gapscope run {script}" + "x" * 300]
    content = replace(awkward, name=script, commands=commands, origin=origin)
    (folder / "report.html").write_text(
        page(content, [Picture(awkward_texts[3], script, png)]), "utf-8"
    )
    return folder / "report.html"


@pytest.fixture
def opened(reader, awkward_page):
    return reader.open(awkward_page)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    content = benchmark().made_up_study(measures=14, curves=2, points=4)
    (path := tmp_path_factory.mktemp("large") / "report.html").write_text(page(content), "utf-8")
    return content, path


def test_awkward_names_stay_text_in_tables_charts_and_dialogs(opened, awkward_texts):
    opened.choose("#runs", {"columns": "Everything"})
    rows = opened.table("#runs")
    assert set(awkward_texts) == {row["data.target"] for row in rows} <= rows[0].keys()
    opened.choose("#explore", {"against": "loss_gap", "split": "data.target"})
    for text in awkward_texts:
        opened.choose("#explore", {"measure": text})
        assert text in opened.painted() and opened.texts(".about h3")[0] == text
    in_legend = [f"data.target={text}" in opened.painted() for text in awkward_texts]
    assert in_legend == [True] * 4 + [False]  # the last run has no point
    opened.find("#runs td .noted").click()
    assert awkward_texts[3] in opened.texts("dialog p")
    assert len(opened.texts("script")) == 3 and len(opened.texts("img")) == 1
    assert opened.run("return document.images[0].naturalWidth") == 2000
    assert "gapscope 1.2.3 · 2030-01-02" in opened.texts("header p")[0]
    opened.check_quiet()


def test_awkward_names_stay_text_in_commands_and_spreadsheets(opened, awkward_texts):
    opened.choose("#runs", {"data.target": awkward_texts[4]})
    opened.find("#results .commands .copy").click()
    command = opened.run("return copied").replace("gapscope", "printf '%s\\n'", 1)
    words = subprocess.check_output(["sh", "-c", command], text=True).splitlines()
    assert words[1] == f"it's {awkward_texts[0]}" and words[-1] == f"data.target={awkward_texts[4]}"
    opened.choose("#runs", {"data.target": "all", "columns": "Everything"})
    opened.find("#runs .save").click()
    rows = list(csv.DictReader(io.StringIO(opened.saved_text())))
    assert [row["data.target"] for row in rows] == [t.replace("=1", "'=1") for t in awkward_texts]
    assert [row["loss_gap"] for row in rows] == ["10.5", "-1.5", "9.5", "100.5", ""]
    assert [row["'=1+1 marks"] for row in rows[:4]] == ["°"] * 4
    opened.find("#runs .copy").click()
    assert "\n'=1+1\t'-1.50 ± 0.50\t" in opened.run("return copied")


def test_charts_and_figures_are_saved(opened):
    for root, name, width in (("#explore", "chart.png", 1000), ("#figures", "figure.png", 2000)):
        opened.find(f"{root} .png").click()
        saved, url = opened.run("return saved")
        picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        assert saved == name and picture.width >= width
    opened.find("#explore .save").click()
    means = [row["mean"] for row in csv.DictReader(io.StringIO(opened.saved_text()))]
    assert means == ["10.5", "-1.5", "9.5", "100.5"]


def test_on_a_phone_a_figure_scrolls_or_fits(reader, awkward_page):
    width = "return document.images[0].getBoundingClientRect().width"
    assert reader.open(awkward_page, 390).run(width) > 1000
    reader.find("#figures button.narrow").click()
    assert 300 < reader.run(width) < 390
    assert not reader.open(awkward_page).find("#figures button.narrow").is_displayed()


def test_the_table_beside_the_opening_has_the_ids_that_it_names(reader, make_content, tmp_path):
    cells = ["0000", "1100", "1010", "1001", "0111"]
    runs = [
        ({f"a.k{k}": int(v) for k, v in enumerate(cell)}, {"loss_gap": [x, x + 1]})
        for x, cell in enumerate(cells)
    ]
    (tmp_path / "report.html").write_text(page(make_content(runs)), "utf-8")
    assert "(run r4)" in reader.open(tmp_path / "report.html").texts(".statements")[0]
    assert reader.table("#overview")[4]["run"] == "r4"


def test_a_heading_sorts_by_value_with_the_empty_cell_last(opened):
    for order in (["r1", "r2", "r0", "r3", "r4"], ["r3", "r0", "r2", "r1", "r4"]):
        opened.find("#runs [aria-label='Sort by loss_gap']").click()
        assert [row["run"] for row in opened.table("#runs")] == order


def test_notes_and_explanations_open_and_close_by_keyboard(opened):
    opened.choose("#runs", {"columns": "Everything"})
    for selector, words in (("td .noted", "at its null"), ("thead .term", "formula of loss_gap")):
        control = opened.find(f"#runs {selector}")
        control.send_keys(ENTER)
        assert words in opened.find("dialog").text
        opened.browser.switch_to.active_element.send_keys(ESCAPE)
        assert not opened.run("return document.querySelector('dialog').open")
        assert opened.browser.switch_to.active_element == control


def test_a_filter_matches_its_column_exactly(reader, make_content, tmp_path):
    """The runs at noise 0.4 and 0.25 have an error of 0.2, and `sgd` lies within `sgdm`."""
    runs = [
        ({"optimizer": name, "data.noise": noise}, {"loss_gap": [0, 0.4], "bound_a": [1, 1.4]})
        for name in ("sgd", "sgdm")
        for noise in (0.2, 0.25, 0.4)
    ]
    (tmp_path / "report.html").write_text(page(make_content(runs)), "utf-8")
    reader.open(tmp_path / "report.html").find("#results summary").click()
    reader.browser.execute_async_script("setTimeout(arguments[0])")
    wanted = {"measure": "bound_a", "optimizer": "sgd", "data.noise": "0.2"}
    reader.choose("#values", wanted)
    (row,) = reader.table("#values")
    assert wanted.items() <= row.items() and row["mean"] == "1.20 ± 0.20"


@pytest.mark.parametrize("width", [390, 1280])
def test_the_page_never_scrolls_sideways_and_keys_stay_in_view(reader, awkward_page, large, width):
    for path in (awkward_page, large[1]):
        reader.open(path, width).choose("#runs", {"columns": "Everything"})
        reader.run("document.querySelectorAll('details').forEach(e => e.open = true)")
        assert width - 20 <= reader.run("return document.documentElement.scrollWidth") <= width
    script = """
    const box = document.querySelector("#runs .scroll");
    box.scrollLeft = 1e6;
    const { left, width } = box.getBoundingClientRect();
    const keys = [...box.querySelectorAll("tbody tr:first-child .key")];
    const edges = (key) => [key.left, key.right].map((edge) => (edge - left) / width);
    return [box.scrollLeft, keys.map((key) => edges(key.getBoundingClientRect()))]"""
    scrolled, edges = reader.run(script)
    assert scrolled > 0 and edges[0][0] == pytest.approx(0, abs=0.01) and edges[-1][1] < 0.62
    assert (np.diff(np.ravel(edges)) > -0.002).all()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_printing_loses_no_column(reader, large):
    reader.open(large[1]).choose("#runs", {"columns": "Everything", "data.n_train": "250"})
    reader.choose("#runs", {"model.width": "16", "optimizer.lr": "0.1", "data.label_noise": "0"})
    pdf = base64.b64decode(reader.browser.execute_cdp_cmd("Page.printToPDF", {})["data"])
    text = subprocess.check_output(["pdftotext", "-raw", "-", "-"], input=pdf).decode()
    printed = "".join(text.split("Results", 1)[1].split("Findings in detail")[0].split())
    for heading, cell in reader.table("#runs")[0].items():
        assert heading in printed and cell.replace(" ", "") in printed


def test_a_large_study_opens_with_its_answer_and_draws_rows_on_demand(reader, large):
    content, path = large
    summary = content.tables.summary
    assert len(reader.open(path).check_opening(summary)) == 5
    assert len(reader.table("#runs")) == 15
    reader.find("#runs .more").click()
    assert len(reader.table("#runs")) == 115
    reader.find("#runs [aria-label='Sort by error_gap']").click()
    gaps = summary[summary.measure == "error_gap"]
    assert reader.table("#runs")[0]["run"] == gaps.run[gaps["mean"].idxmin()]
    reader.choose("#explore", {"measure": "bound_logdet", "against": "model.width"})
    bounds = summary[summary.measure == "bound_logdet"]
    assert reader.points("#explore") == sorted(
        zip(bounds["model.width"], bounds["mean"], strict=True)
    )
    reader.choose("#explore", {"measure": "error_gap", "against": "epoch"})
    assert len(reader.points("#explore")) == 4_000
    reader.check_quiet()
    assert path.stat().st_size < 1_500_000


@pytest.mark.parametrize(("most", "points", "runs"), [(6_000, 3, 1000), (2_000, 2, 500)])
def test_too_many_points_are_thinned_and_keep_their_ends(large, monkeypatch, most, points, runs):
    monkeypatch.setattr(page_data, "_MOST_POINTS", most)
    monkeypatch.setattr(page_data, "_FEWEST_POINTS", 2)
    content = large[0]
    kept, remark = page_data._thinned(content.tables.curves, content.measured_runs)
    epochs = kept.groupby(["run", "measure"]).epoch.agg(["min", "max", "size"])
    assert len(epochs) == 2 * runs and (epochs == [1, 4, points]).all(axis=None)
    assert f"at most {points} points" in remark and ("500 runs" in remark) == (runs == 500)


def test_values_beyond_single_precision_survive(reader, make_content, tmp_path):
    runs = [({"a.x": x}, {"loss_gap": [x, x], "norm": [x * 1e60, x * 3e60]}) for x in (1, 2)]
    (tmp_path / "report.html").write_text(page(make_content(runs)), "utf-8")
    reader.open(tmp_path / "report.html").choose("#explore", {"measure": "norm"})
    reader.find("#explore .save").click()
    rows = csv.DictReader(io.StringIO(reader.saved_text()))
    assert [(float(r["mean"]), float(r["stderr"])) for r in rows] == [(2e60, 1e60), (4e60, 2e60)]
