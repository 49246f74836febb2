"""The examples of the docs, run as a reader would: in order, each page in an empty folder.

A `bash` block is run, and an `sh` block is not. A `python` block is saved if its first line is a
comment that names a file, and run otherwise. The tutorial and the recipes run as written, and
must give what they promise. The other pages' commands are shrunk, and must only work.
"""

import re
import shlex
import shutil
import subprocess
import zipfile
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd
import pytest
import torch
from gapscope.pipeline import load
from markdown_it import MarkdownIt
from scipy import stats
from warm_interpreter import WarmInterpreter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MARKDOWN = MarkdownIt("commonmark").enable("table")
# One command of a block: a line with its continuations, and its here-document if it has one.
COMMAND = re.compile(r"((?:.*\\\n)*.*?)(?:<<'EOF'\n((?s:.*?))^EOF)?\n", re.MULTILINE)
NUMBER = re.compile(r"[-+]?\d+\.\d+")


class Reader:
    """Follows the examples of a page, and keeps what they printed."""

    def __init__(self, interpreter, page, adapt=list, figures=False):
        self.interpreter, self.adapt, self.figures = interpreter, adapt, figures
        self.blocks, self.printed = [], ""
        tokens, section = MARKDOWN.parse((ROOT / page).read_text(encoding="utf-8")), None
        for place, token in enumerate(tokens):
            if token.type == "heading_open":
                section = tokens[place + 1].content
            elif token.type == "fence":
                self.blocks.append((section, token.info, token.content))

    def texts(self, language, section=None):
        return [t for s, kind, t in self.blocks if kind == language and section in (None, s)]

    def follow(self, section=None):
        blocks = [block[1:] for block in self.blocks if section in (None, block[0])]
        assert {"bash", "python"} & {language for language, _ in blocks}
        for language, text in blocks:
            if language == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
                Path(named[1]).write_text(text, encoding="utf-8")
            elif language == "python":
                self.run(["python", "-c", text])
            elif language == "bash":
                for command in COMMAND.finditer(text):
                    self.type(command)
        return self

    def type(self, command):
        words = shlex.split(command[1].replace("\\\n", ""), comments=True)
        if words == ["python", "-"]:
            self.run(["python", "-c", command[2]])
        elif words[:1] in (["gapscope"], ["python"]):
            self.run(self.adapt(words))
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", command[0]], check=True)

    def run(self, words):
        done = self.interpreter.run(words, self.figures)
        account = f"{shlex.join(words)}\n{done.stdout}\n{done.stderr}"
        assert done.returncode == 0, account
        assert "Warning" not in done.stderr and "Traceback" not in done.stderr, account
        self.printed += done.stdout

    def check_quotes(self, section=None):
        """Each quoted line starts a printed one. Another CPU's rounding may move its numbers."""
        printed = [" ".join(line.split()) for line in self.printed.splitlines()]
        for quote in "".join(self.texts("text", section)).splitlines():
            shape, numbers = NUMBER.sub("#", " ".join(quote.split())), _numbers(quote)
            found = [_numbers(p) for p in printed if NUMBER.sub("#", p).startswith(shape)]
            close = pytest.approx(numbers, rel=0.1, abs=0.0015)
            assert any(each[: len(numbers)] == close for each in found), f"{quote}\n{self.printed}"


def _numbers(line):
    return list(map(float, NUMBER.findall(line)))


def shrunk(words, keep_data=False):
    """The command with few seeds and epochs, and with the digits for data that needs a download."""
    if words[:2] == ["gapscope", "extend"]:
        return [re.sub(r"^seeds=.*", "seeds=3", word) for word in words]
    if words[:2] != ["gapscope", "run"]:
        return words
    if not keep_data:
        words = [re.sub(r"^data=(mnist|cifar10)$", "data=digits", word) for word in words]
    small = ["seeds=2", "train.epochs=2"]
    if "data=mnist" in words:
        small += ["data.n_train=200", "data.n_test=200"]
    if not any(word.startswith(("measures=", "experiment=")) for word in words):
        small.append("measures=[certificates]")
    return [word for word in words if not word.startswith(("seeds=", "train.epochs="))] + small


def means(out, index):
    """A study's `ok` means, with a row for each value of `index` and a column for each measure."""
    rows = load(out).summary.query("variant == 'standard' and status == 'ok'")
    return rows.pivot(index=index, columns="measure", values="mean")


def by_seed(out, measure, column):
    rows = load(out).seeds.query("variant == 'standard' and measure == @measure")
    return rows.pivot(index="seed", columns=column, values="value")


@pytest.fixture(scope="module")
def interpreter():
    warm = WarmInterpreter()
    yield warm
    warm.close()


@pytest.fixture
def recipes(interpreter):
    return Reader(interpreter, "docs/recipes.md")


@pytest.fixture(scope="module")
def first_recipes_folder(interpreter, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("recipe"))
        Reader(interpreter, "docs/recipes.md").follow("Compare your method with SGD")
    return folder


@pytest.fixture
def mine(first_recipes_folder):
    """The study of the first recipe, in the working folder."""
    shutil.copytree(first_recipes_folder, ".", dirs_exist_ok=True)
    return "outputs/mine"


def test_the_tutorial_ends_with_a_certified_and_compared_result(interpreter):
    Reader(interpreter, "docs/tutorial.md").follow().check_quotes()
    study, values = load("outputs/first"), means("outputs/first", "optimizer")
    assert sorted(values.index) == ["sam", "sgd"]
    assert (values.test_error < values.risk_holdout).all() and (values.risk_twin < 0.2).all()
    changes = study.paired.query("measure in ('test_error', 'error_gap')")
    assert list(changes.seeds) == [30, 30] and (changes.high < 0).all()
    assert Path("outputs/first/report.html").exists()


def test_recipe_compares_a_users_method_with_sgd(mine):
    errors = by_seed(mine, "test_error", "optimizer")
    interval = stats.ttest_rel(errors.custom, errors.sgd).confidence_interval()
    (row,) = load(mine).paired.query("measure == 'test_error'").itertuples()
    assert (row.baseline, row.value, row.seeds) == ("sgd", "custom", 5)
    assert row.low < row.high and (row.low, row.high) == pytest.approx(tuple(interval))
    assert errors.to_numpy().max() < 0.15


def test_recipe_gets_bounds_that_are_not_vacuous(recipes):
    recipes.follow(title := "Get a non-vacuous bound").check_quotes(title)
    (run,) = means("outputs/bound", "run").itertuples()
    assert run.test_error < run.risk_holdout < run.risk_twin < 0.2
    assert run.pacbayes_test_error < run.risk_pacbayes < 0.6
    assert not load("outputs/bound").summary.vacuous.any()


def test_recipe_follows_sharpness_over_training(recipes):
    recipes.follow("Follow sharpness over training")
    curves = load("outputs/sharpness").curves.query("measure == 'hessian_top_eigenvalue'")
    sharpness = curves.pivot(index="step", columns="optimizer", values="mean")
    assert sharpness.shape == (5, 2) and (sharpness > 0).all(axis=None)
    assert sharpness.sam.iloc[0] == pytest.approx(sharpness.sgd.iloc[0])
    assert sharpness.sam.iloc[-1] < 0.9 * sharpness.sgd.iloc[-1]
    assert Path("sharpness.pdf").read_bytes().startswith(b"%PDF")


def test_recipe_trains_and_certifies_a_hugging_face_model(recipes):
    recipes.follow("Train a Hugging Face model")
    (run,) = means("outputs/bert", "run").itertuples()
    assert run.test_error < run.risk_holdout < 0.2 and run.risk_twin < 0.4


def test_recipes_measure_a_lightning_loop_and_checkpoints(recipes):
    recipes.follow("Measure a Lightning loop")
    (run,) = means("outputs/lightning", "run").itertuples()
    assert run.test_error < run.risk_holdout < 0.2
    bound = load("outputs/lightning").summary.query("measure == 'bound_logdet'")
    assert set(bound.seeds) == {2} and (bound["mean"] > 0).all()

    recipes.follow("Measure checkpoints")
    values = means("outputs/saved", "settings.epoch")
    assert list(values.index) == [1, 2, 3]
    for epoch, row in values.iterrows():
        weights = torch.cat([w.flatten() for w in torch.load(f"epoch{epoch}.pt").values()])
        assert row.weight_norm == pytest.approx(float(weights.norm()), rel=1e-5)
        assert row.test_error < row.risk_holdout and row.hessian_top_eigenvalue > 0


def test_recipe_adds_seeds_and_keeps_the_earlier_ones(recipes, mine):
    before = by_seed(mine, "test_loss", "optimizer")
    trained = {path: path.stat().st_mtime_ns for path in Path().rglob("final.safetensors")}
    recipes.follow("Add seeds")
    after = by_seed(mine, "test_loss", "optimizer")
    assert list(after.index) == list(range(12)) and after.notna().all(axis=None)
    pd.testing.assert_frame_equal(after.loc[before.index], before)
    assert trained and trained == {path: path.stat().st_mtime_ns for path in trained}
    assert by_seed(mine, "weight_norm", "optimizer").count().tolist() == [12, 12]


def test_recipe_makes_a_latex_table_of_the_studys_numbers(recipes, mine):
    recipes.follow("Make the paper's table")
    lines, values = Path("results.tex").read_text().splitlines(), means(mine, "optimizer")
    assert any(re.search("Error.*Gap.*Bound", line) for line in lines)
    for optimizer, label in {"sgd": "SGD", "custom": "Ours"}.items():
        (row,) = [line for line in lines if line.startswith(label)]
        expected = values.loc[optimizer, ["test_error", "error_gap", "risk_twin"]]
        assert _numbers(row)[::2] == pytest.approx(list(expected), abs=0.0006)


def test_recipe_shares_a_study_that_its_receiver_can_extend(recipes, mine, monkeypatch):
    sent = by_seed(mine, "test_loss", "optimizer")
    recipes.follow("Share a study")
    with zipfile.ZipFile("mine.zip") as archive:
        archive.extractall("../receiver")
    monkeypatch.chdir("../receiver")
    assert Path("mine/report.html").exists()
    recipes.run(["gapscope", "extend", "mine", "seeds=6"])
    received = by_seed("mine", "test_loss", "optimizer")
    assert received.count().tolist() == [6, 6]
    pd.testing.assert_frame_equal(received.loc[sent.index], sent)


# Pages on one line are read in one folder, since the later ones use a study of the first.
@pytest.mark.parametrize(
    "pages",
    [
        "along-training",
        "comparing housekeeping",
        "configuration",
        "data",
        "extending",
        "optimizers",
        "own-model",
        "recorder",
        "regularizers",
        "seeds",
    ],
)
def test_every_example_of_the_pages_runs(interpreter, pages):
    for page in pages.split():
        Reader(interpreter, f"docs/{page}.md", shrunk).follow()
    assert list(Path("outputs").glob("*/tables/summary.csv"))


def test_the_readmes_demo_runs_and_serves_the_pages_that_read_it(interpreter):
    readme = Reader(interpreter, "README.md", figures=True)
    commands = {}
    for line in "".join(readme.texts("sh")).splitlines():
        if (words := shlex.split(line, comments=True))[0] == "make":
            plan = subprocess.check_output([*words, "--dry-run"], cwd=ROOT, text=True)
            commands[words[1]] = re.findall(r"^\.venv/bin/(gapscope .*)", plan, re.MULTILINE)
    (demo,) = commands["demo"]
    readme.run([*shrunk(shlex.split(demo)), "out=outputs/demo"])
    assert Path("outputs/demo/figures/true_error.png").exists()
    for page in ("paper", "ranking"):
        Reader(interpreter, f"docs/{page}.md").follow()


def test_the_readmes_own_sweeps_run(interpreter, real_data, monkeypatch):
    monkeypatch.setenv("GAPSCOPE_DATA", str(real_data))
    x = np.random.default_rng(0).normal(size=(200, 2))
    pd.DataFrame(x, columns=["a", "b"]).assign(label=x[:, 0] > 0).to_csv(
        "my_table.csv", index=False
    )

    def adapt(words):
        if "launcher=slurm" in words:
            return [*words, "launcher.dry_run=true"]
        return shrunk(words, keep_data=True)

    assert "dry run" in Reader(interpreter, "README.md", adapt).follow().printed
    assert len(list(Path("outputs").glob("*/tables/summary.csv"))) == 3


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    tokens, found = MARKDOWN.parse(page.read_text(encoding="utf-8")), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    repeats = [found[:place].count(name) for place, name in enumerate(found)]
    return {f"{name}-{n}" if n else name for name, n in zip(found, repeats, strict=True)}


def links(page):
    """The file and the anchor of each relative link and image."""
    html = MARKDOWN.render(page.read_text(encoding="utf-8"))
    for target in map(urlsplit, re.findall(r'<(?:a href|img src)="([^"]*)"', html)):
        if not target.scheme:
            path = (page.parent / unquote(target.path)).resolve() if target.path else page
            yield path, unquote(target.fragment)


def test_every_relative_link_and_anchor_resolves():
    known = {page: anchors(page) for page in PAGES}
    broken = [
        f"{page.name} links to {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in known.get(path, ()))
    ]
    assert not broken


def test_the_readme_links_every_page():
    assert {path for path, _ in links(ROOT / "README.md")} >= set(PAGES[1:])
