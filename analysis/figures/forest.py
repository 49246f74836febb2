"""The forest plot of a study's paired differences."""

from collections.abc import Sequence

import pandas as pd

from ..loss_kinds import by_loss_kind
from ..wording import counted
from .chart import CLEAR, COLUMNS, INTERVAL, UNCLEAR, UNTESTED, Chart, Panel
from .labels import Labels, Quantity

_USUAL = ("test_error", "error_gap", "loss_gap", "test_loss")
_MOST_PANELS = 2
_MOST_COLUMNS = 3
_MOST_ROWS = 40
_MOST_NOTES = 10
_LEVEL = 0.05


def usual_quantities(paired: pd.DataFrame) -> list[Quantity]:
    """The test error and its gap, or for a regression the loss gap and the test loss."""
    present = set(paired.measure[paired.difference.notna()].unique())
    return [Quantity(name) for name in _USUAL if name in present][:_MOST_PANELS]


def forest_chart(paired: pd.DataFrame, quantities: Sequence[Quantity], labels: Labels) -> Chart:
    """A panel for each quantity, and in it a row for each value of a key against its baseline."""
    comparison = ["key", "value", "baseline"]
    paired = paired.astype(dict.fromkeys(comparison, object))
    listing = paired[comparison].drop_duplicates()
    names = [
        f"{labels.setting(key, value)} vs {labels.value(key, baseline)}"
        for key, value, baseline in listing.itertuples(index=False)
    ]
    # Labels may make the comparisons of two keys read alike.
    named = zip(names, listing.key, strict=True)
    names = [f"{key}: {name}" if names.count(name) > 1 else name for name, key in named]
    # Each comparison takes the place of a run, so that the standard variant can stand in.
    paired = paired.merge(listing.assign(run=names))
    panels, notes = [], []
    for quantity in quantities:
        rows = quantity.rows(paired)
        parts = by_loss_kind(rows) or [("", rows)]
        for kind, part in parts:
            label = labels.quantity(quantity) + (f" ({kind})" if len(parts) > 1 else "")
            panels.append(_panel(part, names, quantity, f"difference in {label}"))
            remarks = part[part.note != ""]
            notes += list(label + ", " + remarks.run + ": " + remarks.note)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more rows have notes like these."]
    columns = min(len(panels), _MOST_COLUMNS)
    return Chart("paired", "", "", panels, columns, "", notes=tuple(notes))


def _panel(rows: pd.DataFrame, names: list[str], quantity: Quantity, xlabel: str) -> Panel:
    """Every panel has a row for each of `names`, since only the first one shows them."""
    rows = rows.set_index("run").reindex(names).assign(x=names, measure=quantity.measure)
    status = rows.status.astype(object).fillna("not measured")
    series = (rows.p_holm < _LEVEL).map({True: CLEAR, False: UNCLEAR})
    series = series.mask(rows.p_holm.isna(), UNTESTED)
    rows = rows.assign(y=rows.difference, series=series, status=status)
    return Panel("forest", "", xlabel, "", rows[COLUMNS].reset_index(drop=True), spread=INTERVAL)


def paired_chart(paired: pd.DataFrame, footer: str) -> Chart:
    """The figure of any study that has a paired difference."""
    quantities = [] if paired.empty else usual_quantities(paired)
    if not quantities:
        return Chart("paired", "", "", [], 1, "")
    paired = paired[paired.measure.isin([each.measure for each in quantities])]
    caption = (
        "Each value of a swept key minus its baseline, seed by seed, with a 95% interval. Holm's "
        "correction covers all of paired.csv, whose notes say which runs each row uses."
    )
    places = paired.groupby(["key", "value"], sort=False, dropna=False, observed=True).ngroup()
    if (count := places.nunique()) > _MOST_ROWS:
        caption += f" These are the first {_MOST_ROWS} of {counted(count, 'comparison')}."
    chart = forest_chart(paired[places < _MOST_ROWS], quantities, Labels())
    return Chart("paired", "Paired differences", caption, chart.panels, chart.columns, footer)
