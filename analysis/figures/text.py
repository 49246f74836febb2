"""Text on a figure: its width, its line breaks, and keeping it from being read as math.

Every string that reaches matplotlib passes through `literal` or `wrapped`.
"""

import re
import warnings
from functools import cache

from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.textpath import text_to_path

from ..wording import MATH

# A word. A formula is never broken, even at its spaces.
_WORD = re.compile(rf"(?:{MATH}[^{MATH}]*{MATH}|\S)+")
_GLYPH = re.compile(rf"{MATH}[^{MATH}]*{MATH}|.", re.DOTALL)
# Where a word that is longer than a line is broken first.
_SYLLABLE = re.compile(rf"(?:{MATH}[^{MATH}]*{MATH}|[^_./-])+[_./-]*|[_./-]+")
_FONT = FontProperties(family="DejaVu Sans", size=72)
# Letters are a little wider once they are fitted to a PNG's pixels.
_SLACK = 1.04


def literal(text: str) -> str:
    """For matplotlib, which then reads as math only what lies between two `MATH` marks."""
    return text.replace("$", r"\$").replace(MATH, "$")


def width(text: str, size: float) -> float:
    """In inches, of one line at `size` points. A formula that cannot be set raises `ValueError`."""
    return sum(map(_glyph_width, _GLYPH.findall(text))) * size


def lines_of(text: str, inches: float, size: float, most: int = 0) -> list[str]:
    """`text` in lines no wider than `inches`. Past `most` lines, its middle gives way to `…`."""
    lines = [""]
    for word in _WORD.findall(text):
        space = " "
        for piece in _pieces(word, inches, size):
            longer = f"{lines[-1]}{space}{piece}".lstrip()
            if lines[-1] and width(longer, size) > inches:
                lines.append(piece)
            else:
                lines[-1] = longer
            space = ""
    if most and len(lines) > most:  # names that differ mostly do so at one end
        glyphs = _GLYPH.findall(" ".join(text.split()))
        for kept in range(min(len(glyphs), 40 * most) // 2, 0, -1):
            short = lines_of("".join([*glyphs[:kept], "…", *glyphs[-kept:]]), inches, size)
            if len(short) <= most:
                return short
    return lines


def wrapped(text: str, inches: float, size: float, most: int = 0) -> str:
    return literal("\n".join(lines_of(text, inches, size, most)))


def height(text: str, size: float) -> float:
    """In inches, of text that is already `wrapped`. A formula may be taller than its line."""
    lines = text.count("\n") + 1 + 0.6 * len(re.findall(r"(?m)^.*(?<!\\)\$", text))
    return lines * 1.22 * size / 72 if text else 0.0


def without_glyph(text: str) -> list[str]:
    """The characters of `text` that the font cannot draw."""
    known = get_font(findfont(_FONT)).get_charmap()
    return [c for c in dict.fromkeys(text) if ord(c) not in known and c != MATH and not c.isspace()]


def _pieces(word: str, inches: float, size: float) -> list[str]:
    if width(word, size) <= inches:
        return [word]
    parts = _SYLLABLE.findall(word)
    return [p for s in parts for p in ([s] if width(s, size) <= inches else _GLYPH.findall(s))]


@cache
def _glyph_width(glyph: str) -> float:
    """In inches per point of size. The bars give a space its width."""

    def points(text: str, is_math: bool = False) -> float:
        return text_to_path.get_text_width_height_descent(text, _FONT, is_math)[0]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        is_math = len(glyph) > 1
        found = points(literal(glyph), True) if is_math else points(f"|{glyph}|") - points("||")
    return _SLACK * found / 72**2
