"""A study's paired table, and the check of the baseline that a command names for it."""

from typing import TYPE_CHECKING

from ...analysis.key_values import baselines_in, is_named, ordered, setting
from ...analysis.wording import listed
from ..store.labels import all_settings
from ..store.study import StudyIndex
from ..support.errors import UserError, nearest

if TYPE_CHECKING:
    import pandas as pd

    from ...analysis.tables import Tables


def paired_of(study: StudyIndex, tables: "Tables") -> "pd.DataFrame":
    import pandas as pd  # a launch checks its baseline, and should not wait for pandas

    from ...analysis.paired import paired_table

    runs = pd.DataFrame(study.labels, dtype=object)
    return paired_table(runs, tables, study.analysis_of(study.jobs[-1]).baseline)


def check_baseline(study: StudyIndex, baseline: str | None) -> None:
    """Raise an error unless some run has each key and value in `baseline`.

    The key need not be swept yet, since a later command may add its other values.
    """
    if not baseline:
        return
    runs = all_settings(study.runs, study.labels)
    keys = {key for run in runs for key in run} - {"run"}
    for key, value in baselines_in(baseline).items():
        if not value:
            raise UserError(
                f"analysis.baseline={baseline} gives {key} no value. Write KEY:VALUE, as in "
                "analysis.baseline=model.width:32, or [KEY:VALUE,KEY:VALUE] for several keys."
            )
        if key not in keys:
            in_full = sorted(each for each in keys if each.endswith(f".{key}"))
            hint = nearest(
                in_full[0] if in_full else key, keys, "Name a key that the study sweeps."
            )
            raise UserError(f"analysis.baseline names the key '{key}', which no run has. {hint}")
        values = ordered(run[key] for run in runs if key in run)
        if not any(is_named(each, value) for each in values):
            raise UserError(
                f"analysis.baseline names {key}={value}, which no run has. Its values are "
                f"{listed(list(map(setting, values)))}."
            )
