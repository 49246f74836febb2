"""What each measure is: for a study's page, and as `gapscope measures` prints it."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress

from ...analysis.explanations import VARIANTS, Explanation, explain
from ...analysis.families import FAMILIES, MEASURES
from ...analysis.record import Facts
from ...analysis.results import Family, Measure
from ..config.measures import PluginMeasure, resolve_plugins
from ..store.arrays import read_about
from ..store.study import StudyIndex
from ..support.errors import UserError, nearest
from ..support.files import DamagedFile
from ..support.terminal import console, say

# A run to which everything applies, so that each family names all its probes.
_FACTS = Facts(100, 1000, 1000, "classification", 10, 1000, 50, 10, "sgd", 1e-5, supersample=True)
_WIDEST = 100


def plugin_measures(study: StudyIndex) -> dict[str, Measure]:
    """Each plugin with the docstring that its latest record kept, so that none is imported."""
    found: dict[str, Measure] = {}
    for job in reversed(study.jobs):
        for plugin in map(PluginMeasure.parse, job.config.plugins):
            if plugin.name not in found and plugin.probe in job.probes:
                with suppress(DamagedFile):  # the analysis has already reported it
                    if docstring := read_about(job.output(plugin.probe)).get("docstring"):
                        found[plugin.name] = plugin.measure(docstring)
    return found


def show_measures(names: Sequence[str], plugins: Sequence[str] = ()) -> None:
    """Explain the families and measures in `names` and the modules `plugins`, or every family."""
    families = {each.name: each for each in FAMILIES}
    for name in names:
        if name not in families and name not in MEASURES:
            hint = nearest(name, [*families, *MEASURES])
            raise UserError(f"There is no family of measures '{name}', and no such measure. {hint}")
    own = [PluginMeasure.parse(entry) for entry in resolve_plugins(plugins)]
    for name in names or ([] if own else families):
        if name in families:
            _show_family(families[name])
        else:
            _show(explain(MEASURES[name]))
    for plugin in own:
        _show(explain(plugin.measure(plugin.docstring())))
    if names or not own:
        say("")
        for variant, meaning in VARIANTS.items():
            _paragraph(f"{variant}: ", f"{meaning}.")


def _show_family(family: Family) -> None:
    """Its measures, and then once the symbols that mean the same in all of them."""
    say("")
    _paragraph("", f"Family {family.name}. Needs the probes: {', '.join(family.probes(_FACTS))}")
    explanations = list(map(explain, family.measures))
    meanings: dict[str, set[str]] = {}
    for each in explanations:
        for symbol, meaning in each.symbols.items():
            meanings.setdefault(symbol, set()).add(meaning)
    common = {symbol: min(texts) for symbol, texts in meanings.items() if len(texts) == 1}
    for each in explanations:
        _show(each, without=list(common))
    say(f"\nSymbols of {family.name}")
    listed = [measure.name for measure in family.measures]
    _symbols({symbol: text for symbol, text in common.items() if symbol not in listed})


def _show(explanation: Explanation, without: Sequence[str] = ()) -> None:
    say(f"\n{explanation.name} ({explanation.source})")
    _paragraph("  ", explanation.sentence)
    for variant, formula in explanation.formulas.items():
        _paragraph(f"  {variant + ':':<11}", formula)
    _symbols({name: text for name, text in explanation.symbols.items() if name not in without})


def _symbols(symbols: dict[str, str]) -> None:
    width = max(map(len, symbols), default=0)
    for symbol, meaning in symbols.items():
        _paragraph(f"    {symbol:<{width}}  ", meaning)


def _paragraph(start: str, text: str) -> None:
    """`text` after `start`, with its further lines indented as far."""
    width, indent = min(console().width, _WIDEST), " " * len(start)
    say(textwrap.fill(text, width, initial_indent=start, subsequent_indent=indent))
