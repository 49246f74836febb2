"""A table or a figure from `summary.csv`, as a user's own script would make it.

It runs as a file, so that it loads nothing but pandas and Matplotlib:

    python results.py SUMMARY.csv KEY MEASURE,MEASURE OUT.tex|OUT.pdf
"""

import sys
from pathlib import Path

import pandas as pd


def table(rows: pd.DataFrame, key: str, out: Path) -> None:
    cells = [
        rf"{mean:.3g} $\pm$ {error:.2g}"
        for mean, error in zip(rows["mean"], rows["stderr"], strict=True)
    ]
    rows.assign(cell=cells).pivot(index=key, columns="measure", values="cell").to_latex(out)


def figure(rows: pd.DataFrame, key: str, out: Path) -> None:
    from matplotlib.figure import Figure

    axes = (drawing := Figure(layout="constrained")).subplots()
    for measure, own in rows.groupby("measure"):
        axes.errorbar(own[key], own["mean"], own["stderr"], marker="o", label=measure)
    axes.set_xlabel(key)
    axes.legend()
    drawing.savefig(out)


if __name__ == "__main__":
    source, key, measures, target = sys.argv[1:]
    summary = pd.read_csv(source)
    write = table if target.endswith(".tex") else figure
    write(summary[summary["measure"].isin(measures.split(","))], key, Path(target))
