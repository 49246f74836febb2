"""The commands that the page suggests: the one that would add most to a study, and its table."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from ...analysis.key_values import setting
from ...analysis.report.content import Advice, Content
from ..config.schema import RecordedConfig
from ..store.study import EXTEND, StudyIndex

_ENOUGH_SEEDS = 10
# The keys for which any value between two that work will work too, with the type of their values.
_REFINED: dict[str, type] = dict.fromkeys(
    ("data.label_noise", "optimizer.lr", "optimizer.weight_decay", "optimizer.momentum"), float
)
_REFINED |= dict.fromkeys(("data.n_train", "model.width", "train.batch_size", "train.epochs"), int)


def folder_word(study: StudyIndex) -> str:
    """The study's folder, such that no command takes it for an option."""
    path = str(study.folder.path)
    return f"./{path}" if path.startswith("-") else path


def advice(study: StudyIndex, content: Content) -> list[Advice]:
    out, found = shlex.quote(folder_word(study)), list(islice(_additions(study, content), 1))
    if len(content.numbers):
        found.append(Advice("Make the table for a paper", f"gapscope table {out} --format latex"))
    return found


def _additions(study: StudyIndex, content: Content) -> Iterator[Advice]:
    """What the study lacks, with the most pressing first."""
    out, runs = shlex.quote(folder_word(study)), study.runs
    if len(content.missing):
        yield Advice("See why runs are missing, and how far they are", f"gapscope status {out}")
    # Only the user's own loop can add to a recorded run.
    if content.numbers.empty or any(isinstance(run.config, RecordedConfig) for run in runs):
        return
    classifiers = [run for run in runs if run.facts.task == "classification"]
    if classifiers and not any("certificates" in run.config.measures for run in classifiers):
        yield Advice("Certify the true error", f"{EXTEND}{out} 'measures=[certificates]'")
    if min(len(run.seeds) for run in runs) < _ENOUGH_SEEDS:
        yield Advice(
            "Add seeds, for smaller standard errors", f"{EXTEND}{out} seeds={_ENOUGH_SEEDS}"
        )
    if "tracks_gap" not in content.ranking or (content.ranking["tracks_gap"] == "").all():
        yield from _more_runs(study, content)
    if not any("norms" in run.config.measures for run in runs):
        yield Advice(
            "Add the norms of the weights as measures", f"{EXTEND}{out} 'measures=[norms]'"
        )


def _more_runs(study: StudyIndex, content: Content) -> Iterator[Advice]:
    """The study's one `run` command with new values of a key, and with what `extend` added."""
    configs, base = [run.config for run in study.runs], _one_command(study)
    if not base:
        return
    # A user's own code may refuse a value between two that it takes.
    own = {"model" for c in configs if c.model["name"] == "custom"}
    own |= {"optimizer" for c in configs if c.optimizer.name == "custom"}
    swept = [axis.name for axis in content.axes if len(axis.keys) == 1]
    options = {
        key: _between(sorted(set(content.runs[key])), _REFINED[key])
        for key in swept
        if key in _REFINED and content.runs[key].notna().all()
    }
    if len(rates := {config.optimizer.lr for config in configs}) == 1:
        options["optimizer.lr"] = [min(rates) / 4, min(rates) / 2]
    for key, values in options.items():
        if values and key.partition(".")[0] not in own:
            words = [word for word in base if word != "-m" and _key_of(word) not in (key, "out")]
            words += [f"{key}={','.join(map(setting, values))}", f"out={_as_value(study)}"]
            purpose = f"Add runs with more values of {key}, for the ranking"
            yield Advice(purpose, shlex.join(["gapscope", "run", "-m", *words]))


def _one_command(study: StudyIndex) -> list[str]:
    """The overrides that give every run as it now is, or none if that takes several commands."""
    first, *later = [shlex.split(command)[2:] for command in study.commands] or [[]]
    if not later:
        return first
    added = {_key_of(word) for words in later for word in words[1:]}
    kinds = {(tuple(run.seeds), tuple(run.config.measures)) for run in study.runs}
    extended = [command.startswith(EXTEND) for command in study.commands]
    if extended[0] or not all(extended[1:]) or added - {"seeds", "measures"} or len(kinds) > 1:
        return []
    seeds, measures = kinds.pop()
    now = {"seeds": len(seeds), "measures": f"[{','.join(measures)}]"}
    return [w for w in first if _key_of(w) not in added] + [f"{k}={now[k]}" for k in sorted(added)]


def _key_of(override: str) -> str:
    return override.lstrip("+").partition("=")[0]


def _between(values: Sequence[float], kind: type) -> list[float]:
    """A round value between each two neighbours: their geometric mean if they lie far apart."""
    found = []
    for low, high in pairwise(values):
        middle = (low * high) ** 0.5 if 0 < 3 * low <= high else (low + high) / 2
        if low < (value := kind(float(f"{middle:.2g}"))) < high:
            found.append(value)
    return found


def _as_value(study: StudyIndex) -> str:
    """The study's folder in Hydra's grammar, which needs quotes around most punctuation."""
    from hydra.core.override_parser.types import Quote, QuotedString

    path = str(study.folder.path)
    plain = path.isascii() and path[0].isalpha() and all(c.isalnum() or c in "/_-." for c in path)
    return path if plain else QuotedString(path, Quote.double).with_quotes()
