"""Checks of what a reader would see: whether LaTeX compiles, and whether a figure's labels fit."""

import shutil
import subprocess
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

needs_pdflatex = pytest.mark.skipif(
    not shutil.which("pdflatex"), reason="there is no pdflatex (Debian: texlive-latex-recommended)"
)


def compiled(*bodies):
    """The log of an article that loads only booktabs and holds `bodies`, which must compile."""
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text("\n\n".join([preamble, *bodies, r"\end{document}"]), "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    assert done.returncode == 0, done.stdout[-1500:]
    return Path("paper.log").read_text(errors="replace")


def labels_on(figure):
    """Every text that the figure shows, apart from the marks beside its points."""
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.texts)]
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            shown = (tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high)
            texts += [axis.offsetText, *(tick.label1 for tick in shown)]
    return [text for text in texts if text.get_visible() and text.get_text() not in ("", "!")]


def collisions(figure):
    """The labels that leave the figure, or overlap each other or a panel that is not theirs."""
    canvas = FigureCanvasAgg(figure)
    figure.draw_without_rendering()
    boxes = [(text, text.get_window_extent(canvas.get_renderer())) for text in labels_on(figure)]
    page = figure.bbox.padded(0.5)
    found = [
        t.get_text()
        for t, box in boxes
        if not (page.contains(*box.min) and page.contains(*box.max))
    ]
    for (first, one), (second, other) in combinations(boxes, 2):
        if one.padded(-0.5).overlaps(other):
            found.append((first.get_text(), second.get_text()))
    for axes in figure.axes:
        outside = ((text, box) for text, box in boxes if text not in axes.texts)
        found += [text.get_text() for text, box in outside if box.overlaps(axes.bbox.padded(-1))]
    return found
