"""Cheaper forms of two things that nearly every test does on its way, and that few look at."""

import pickle

from gapscope.analysis.figures import render
from gapscope.pipeline.config.compose import _Composer

save_in_full = render.save
_compose = _Composer._compose
_composed = {}


def save_thumbnail(chart, pdf, png):
    """Lay a report's figure out and draw it once, very small. Its PDF is a placeholder.

    A chart that cannot be drawn still raises. Embedding fonts in the PDF takes most of the time.
    """
    with render._own_style():
        render._render(chart).savefig(png, format="png", dpi=20)
    pdf.write_bytes(b"Not drawn: see the fixture full_figures.\n" + png.read_bytes())


def compose_once(composer, choice):
    """Let Hydra compose each choice of gapscope's own files once, and give out copies of that.

    With a site folder or a `--config-dir`, Hydra composes every time.
    """
    texts = tuple(composer._text(axis, value) for axis, value in choice)
    folders = [each.path for each in composer.loader.get_search_path().get_path()]
    if texts not in composer.composed and not any(each.startswith("file:") for each in folders):
        if texts not in _composed:
            _composed[texts] = pickle.dumps(_compose(composer, choice))
        composer.composed[texts] = pickle.loads(_composed[texts])
    return _compose(composer, choice)
