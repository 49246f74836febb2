"""Reading report.html: as text, and as a reader does in a headless Chromium."""

import html
import json
import re
import shutil
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

_ROWS = """
return [...document.querySelectorAll(`${arguments[0]} .scroll tr`)].map(
  (row) => [...row.querySelectorAll(":is(th, td) > div")].map((cell) => cell.textContent))
"""
_POINTS = """
return Chart.getChart(document.querySelector(`${arguments[0]} canvas`)).data.datasets
  .flatMap((dataset) => dataset.data).filter((p) => Number.isFinite(p.y) && !p.medianOf)
  .map((p) => [p.x, p.y])
"""
_QUOTES = """
return [...document.querySelectorAll("#answer strong")].map(
  (e) => [e.dataset.run, e.dataset.of, e.dataset.variant, e.textContent])
"""
# Keeps what the page would save or copy, and every text that it writes on a canvas.
_WATCH = """
window.painted = new Set();
const paint = CanvasRenderingContext2D.prototype.fillText;
CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
  painted.add(text);
  return paint.call(this, text, ...rest);
};
const link = URL.createObjectURL;
URL.createObjectURL = (blob) => link((window.blob = blob));
document.addEventListener("DOMContentLoaded", () => {
  HTMLAnchorElement.prototype.click = function () { window.saved = [this.download, this.href]; };
});
navigator.clipboard.writeText = async (text) => void (window.copied = text);
"""


def text_of(page):
    """A page without its tags. The data of its charts and tables stays."""
    return html.unescape(re.sub(r"</?[a-z][^<>]*>", "", page))


def benchmark():
    """The page's benchmark, which is not installed. It has the browser and a large study."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    try:
        return import_module("benchmarks.report_page")
    finally:
        sys.path.pop(0)


@contextmanager
def reading():
    pytest.importorskip("selenium.webdriver")
    if not (
        shutil.which("chromedriver") and any(map(shutil.which, ("chromium", "chromium-browser")))
    ):
        pytest.skip("chromium and chromedriver are not both on PATH")
    with benchmark().chromium() as browser:
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _WATCH})
        yield Reader(browser)


class Reader:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, path, width=1280):
        metrics = {"width": width, "height": 850, "deviceScaleFactor": 1, "mobile": width < 600}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        for log in ("performance", "browser"):
            self.browser.get_log(log)
        self.browser.get(Path(path).resolve().as_uri())
        return self

    def find(self, selector):
        found = self.browser.find_element("css selector", selector)
        self.run("arguments[0].scrollIntoView({block: 'center', inline: 'end'})", found)
        return found

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def choose(self, root, choices):
        """Pick options by their text, in the menus with these names."""
        script = """
        for (const [name, text] of arguments[1]) {
          const menus = [...document.querySelectorAll(`${arguments[0]} select`)];
          const menu = menus.find((each) => each.name === name);
          [...menu.options].find((option) => option.text === text).selected = true;
          menu.dispatchEvent(new Event("change", {bubbles: true}));
        }"""
        self.run(script, root, list(choices.items()))

    def table(self, root):
        """The rows that are drawn, as dictionaries by heading."""
        headings, *rows = self.run(_ROWS, root)
        return [dict(zip(headings, row, strict=True)) for row in rows]

    def points(self, root):
        return sorted(map(tuple, self.run(_POINTS, root)))

    def painted(self):
        return set(self.run("return [...painted]"))

    def saved_text(self):
        return self.browser.execute_async_script("blob.text().then(arguments[0])")

    def check_quiet(self):
        """There was no message on the console, and no request for anything but the page."""
        events = (json.loads(e["message"])["message"] for e in self.browser.get_log("performance"))
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        page = self.browser.current_url
        urls = {each["request"]["url"] for each in sent if each["documentURL"] == page}
        assert {url for url in urls if not url.startswith("data:")} == {page}
        assert self.browser.get_log("browser") == []

    def check_opening(self, summary):
        """Each number of the opening is the summary's, and stands in the table beside it."""
        rows, quotes = self.table("#overview"), self.run(_QUOTES)
        assert quotes
        for run, measure, variant, text in quotes:
            rows_of_run = summary[(summary.run == run) & (summary.variant == variant)]
            (row,) = rows_of_run[rows_of_run.measure == measure].to_dict("records")
            assert abs(float(text) - row["mean"]) <= 0.501 * 10.0 ** -len(text.partition(".")[2])
            (shown,) = [each for each in rows if is_of_run(each, row)]
            label = measure if variant == "standard" else f"{measure} ({variant})"
            label += f" in {row['loss_kind']}" if row.get("loss_kind") else ""
            assert shown[label].split(" ±")[0].rstrip("*!°†") == text
        return quotes


def is_of_run(shown, row):
    """Whether a row on the page has the settings of a row of the summary."""
    values = {k: f"{v:.15g}" if isinstance(v, float) else str(v) for k, v in row.items()}
    return all(text == values[key] for key, text in shown.items() if key in values)
