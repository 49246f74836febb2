"""report.html as a browser shows it."""

import json
import os
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from gapscope.analysis.report.content import Picture
from gapscope.analysis.report.page import page
from PIL import Image


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in [*flags.split(), "disable-component-update", "disable-sync"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


@pytest.fixture
def opened(browser, awkward, awkward_texts, tmp_path):
    png = tmp_path / "figure.png"
    Image.new("RGB", (2000, 600)).save(png, "png")
    script = awkward_texts[0]
    content = replace(awkward, name=script, commands=[f"gapscope run {script}" + "x" * 300])
    path = tmp_path / "report.html"
    path.write_text(page(content, [Picture(awkward_texts[3], script, png)]), "utf-8")
    browser.get_log("performance")
    browser.get(path.as_uri())
    return browser


def texts(browser, selector):
    script = "return Array.from(document.querySelectorAll(arguments[0]), e => e.textContent)"
    return browser.execute_script(script, selector)


def test_the_page_loads_with_no_error_and_no_request(opened):
    events = [json.loads(entry["message"])["message"] for entry in opened.get_log("performance")]
    sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in sent if each["documentURL"] == opened.current_url}
    assert {url for url in urls if not url.startswith("data:")} == {opened.current_url}
    assert opened.get_log("browser") == []
    assert opened.execute_script("return document.images[0].naturalWidth") == 2000


def test_awkward_names_stay_text(opened, awkward_texts):
    for selector in ("th", "td", "dt"):
        assert set(awkward_texts) <= set(texts(opened, selector))
    assert len(texts(opened, "script")) == len(texts(opened, "img")) == 1


def test_a_heading_sorts_by_value_with_the_empty_cell_last(opened):
    heading = opened.find_element("css selector", "#results th:nth-child(2)")
    for order in (["r1", "r2", "r0", "r3", "r4"], ["r3", "r0", "r2", "r1", "r4"]):
        heading.click()
        assert texts(opened, "#results > .table td:last-child") == order


def test_the_filter_keeps_rows_with_every_word(opened):
    opened.find_element("css selector", "#results summary").click()
    opened.find_element("css selector", "#results input").send_keys("LOSS_GAP a_b%")
    assert texts(opened, "details tr:not([hidden]) td:first-child") == ["loss_gap"]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_never_scrolls_sideways(opened, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
    opened.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    opened.execute_script("document.querySelectorAll('details').forEach(e => e.open = true)")
    assert (
        width - 20 <= opened.execute_script("return document.documentElement.scrollWidth") <= width
    )


def test_a_thousand_runs_of_a_hundred_measures_stay_small(make_content):
    names = ["loss_gap", *(f"bound_{i}" for i in range(20)), *(f"other_{i}" for i in range(79))]
    one = make_content([({}, {name: [1.0, 1.1] for name in names})], {"bound_0": ("ok", "x" * 200)})
    ids = pd.DataFrame({"run": [f"r{i}" for i in range(1000)], "model.width": range(1000)})
    runs, summary, seeds = (
        ids.merge(frame.drop(columns="run"), how="cross")
        for frame in (one.runs, one.tables.summary, one.tables.seeds)
    )
    html = page(replace(one, runs=runs, tables=replace(one.tables, summary=summary, seeds=seeds)))
    assert len(html) < 1_000_000
    assert "r999" in html
    assert "tables/summary.csv has all 100,000 values" in html
