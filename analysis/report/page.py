"""report.html: one file that needs no network.

The sentences and the explanations are HTML. The scripts in `assets/` draw the charts and the tables
from the JSON of `page_data.py` and `page_tables.py`.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Collection, Sequence
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps

from ..explanations import VARIANTS, Explanation, explain, label_noise_note
from ..key_values import setting
from ..loss_kinds import MIXED_LOSSES, loss_kinds
from ..status import MARKS
from ..tables import GROUPS
from ..wording import PLUS_MINUS, counted, listed
from .content import Content, Picture
from .findings import findings, missing, ranking_verdict, seed_warnings
from .opening import Aside, opening
from .over_time import OVER_TIME_HINT, over_time
from .page_data import Pool, study_data
from .page_tables import side_tables

# They share one scope, and each uses only those before it.
_SCRIPTS = ("dom", "study", "notes", "table", "results", "marks", "plot", "explorer", "main")
# The measures that a sentence may call by words.
_IN_WORDS = ("test_error", "test_loss", "error_gap", "loss_gap")


def page(content: Content, pictures: Sequence[Picture] = ()) -> str:
    """The page's HTML, with its style, scripts, numbers and pictures inside it."""
    pool, start, summary = Pool(), opening(content), content.tables.summary
    data = study_data(content, start, pool) | {"tables": side_tables(content, pool)}
    data |= {"marks": MARKS, "texts": list(pool.places)}
    explanations = _explanations(content)
    scripts = [_chart_library(), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"setting": setting, "pieces": _splitter(explanations)}
    environment.tests["aside"] = lambda part: isinstance(part, Aside)
    return environment.from_string(_asset("page.html.jinja")).render(
        content=content,
        about=_about(content),
        style=_asset("page.css"),
        scripts=scripts,
        hashes=[b64encode(sha256(script.encode()).digest()).decode() for script in scripts],
        data=htmlsafe_json_dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")),
        tables=data["tables"],
        has_rows=not summary.empty,
        missing=missing(content),
        warnings=seed_warnings(content),
        opening=start,
        findings=findings(content),
        verdict=ranking_verdict(content),
        judged="ranking" in data["tables"] and (content.ranking["tracks_gap"] != "").any(),
        over_time=over_time(content.tables.over_time),
        over_time_hint=OVER_TIME_HINT,
        pictures=[(picture, b64encode(picture.png.read_bytes()).decode()) for picture in pictures],
        explanations=explanations,
        variants=VARIANTS,
        marks=MARKS,
        plus_minus=PLUS_MINUS,
        label_noise=label_noise_note(summary),
        mixed_losses=MIXED_LOSSES if loss_kinds(summary).any() else "",
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _chart_library() -> str:
    """Chart.js with its licence, and without the link to a source map, which would be fetched."""
    script = re.sub(r"(?m)^//# sourceMappingURL=.*$", "", _asset("chartjs/chart.umd.min.js"))
    return f"/*\n{_asset('chartjs/LICENSE.md')}*/\n{script}"


def _about(content: Content) -> str:
    seeds = content.tables.networks()["run"].value_counts()
    parts = [counted(len(content.runs), "run")]
    if len(seeds):
        fewest = f"{seeds.min():,} to " if seeds.min() < seeds.max() else ""
        each = " each" if len(content.runs) > 1 else ""
        parts.append(f"{fewest}{counted(seeds.max(), 'seed')}{each}")
    for key in GROUPS:
        parts.append(f"{key}: {listed(list(map(setting, content.runs[key].unique())), 4)}")
    return " · ".join(parts)


def _explanations(content: Content) -> dict[str, Explanation]:
    """Each measure that has a row, in the variants that it has rows for."""
    rows = content.tables.summary[["measure", "variant"]].drop_duplicates()
    return {
        str(name): explain(content.measures[str(name)], list(variants))
        for name, variants in rows.groupby("measure", sort=False)["variant"]
        if name in content.measures
    }


def _splitter(names: Collection[str]) -> Callable[[str], list[tuple[str, str]]]:
    """A function that cuts a sentence into pieces, each with the measure that it names, or ""."""
    meant = {name.replace("_", " "): name for name in _IN_WORDS if name in names}
    meant |= {name: name for name in names}
    longest_first = "|".join(map(re.escape, sorted(meant, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w.=])({longest_first})(?![\w=]|\.\w)")
    return lambda text: [
        (piece, meant[piece] if place % 2 else "")
        for place, piece in enumerate(pattern.split(text))
    ]
