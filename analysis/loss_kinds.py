"""Which rows of a study's tables compare, if its runs do not all have the same loss.

A cross-entropy of 0.4 is neither more nor less than a squared error of 0.2, and the same goes for
every measure in units of the loss. So the tables of such a study have the column `loss_kind`. It
names the run's loss on the rows of those measures, and is empty on the others. Two rows of one
measure compare if it is equal. A study with one kind of loss has no such column.
"""

import pandas as pd

LOSS_KIND = "loss_kind"
MIXED_LOSSES = (
    "The runs have losses of different kinds, so measures in units of the loss are compared only "
    "within a kind. Error rates compare across kinds."
)


def loss_kinds(table: pd.DataFrame) -> pd.Series:
    """Each row's kind of loss, or "" for a row that compares with every run's."""
    if LOSS_KIND not in table:
        return pd.Series("", table.index, dtype=str)
    return table[LOSS_KIND].fillna("").astype(str)


def by_loss_kind(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The groups of `rows` that compare, each with its kind, in order of appearance."""
    return [(str(kind), part) for kind, part in rows.groupby(loss_kinds(rows), sort=False)]


def kind_of_runs(table: pd.DataFrame) -> pd.Series:
    """By run, the kind of its loss. All are "" in a study with one kind."""
    return loss_kinds(table).groupby(table["run"], sort=False).max()
