import numpy as np
import pandas as pd
import pytest
from gapscope.analysis.ranking.table import rank_measures
from gapscope.analysis.report.content import Content
from gapscope.analysis.results import Measure, mean_and_stderr
from gapscope.analysis.tables import Tables


def build(runs, marks=None, missing=(), bounds=None, held_out=(), shared=0.0):
    """`runs` holds (keys, {measure or (measure, variant): per-seed values}) pairs.

    `marks` gives a measure's (status, note), where the status `vacuous` stands for `ok` with that
    mark. A measure named bound_* bounds the loss gap. `shared` is every mean's shared error.
    """
    labels, summary, seeds = [], [], []
    for index, (keys, measures) in enumerate(runs):
        label = {"run": f"r{index}", "data": "digits", "model": "mlp", "optimizer": "sgd"} | keys
        labels.append(label)
        for name, values in measures.items():
            measure, variant = name if isinstance(name, tuple) else (name, "standard")
            status, note = (marks or {}).get(measure, ("ok", ""))
            vacuous, status = status == "vacuous", status.replace("vacuous", "ok")
            row = label | {"measure": measure, "variant": variant, "status": status, "note": note}
            mean, stderr = map(float, mean_and_stderr(np.array(values, dtype=float)))
            count = int(np.isfinite(values).sum())
            errors = {"stderr": np.hypot(stderr, shared), "stderr_seeds": stderr}
            tests = {"null": np.nan, "p_value": np.nan, "vacuous": vacuous}
            summary.append(row | {"mean": mean, "seeds": count} | errors | tests)
            row |= {"held_out": measure in held_out, "reached_stop": True}
            kind = (bounds or {}).get(measure, "loss" * measure.startswith("bound_"))
            row |= {"bounds": kind, "train_set": 0, "test_set": 0}
            seeds += [
                row | {"seed": seed, "value": v, "status": "diverged" if np.isnan(v) else status}
                for seed, v in enumerate(values)
            ]
    tables = Tables(pd.DataFrame(summary), pd.DataFrame(seeds), pd.DataFrame())
    names = tables.summary.measure.unique()
    bounds = {name: "loss" for name in names if name.startswith("bound_")} | (bounds or {})
    return Content(
        "study",
        pd.DataFrame(labels, dtype=object),
        tables,
        rank_measures(tables.seeds, bootstrap=0),
        pd.DataFrame(list(missing), columns=["run", "state", "reason"], dtype=object),
        {name: Measure(name, f"formula of {name}", "test", bounds.get(name)) for name in names},
        ["gapscope run"],
    )


@pytest.fixture(scope="session")
def make_content():
    return build


@pytest.fixture(scope="session")
def awkward_texts():
    return ["<script>alert(1)</script>", "=1+1", "a_b%", '"><img src=//x.invalid>', "[a|b]*\\$&"]


@pytest.fixture(scope="session")
def awkward(awkward_texts):
    """Each awkward text is both a config value and a measure's name."""
    gaps = [10.0, -2.0, 9.0, 100.0, np.nan]
    runs = [
        ({"data.target": text}, {name: [gap, gap + 1] for name in ["loss_gap", *awkward_texts]})
        for text, gap in zip(awkward_texts, gaps, strict=True)
    ]
    return build(
        runs,
        marks={"=1+1": ("at_null", awkward_texts[3])},
        missing=[("r4", "failed", awkward_texts[0] + "/long" * 60)],
        bounds=dict.fromkeys(awkward_texts, "loss"),
    )
