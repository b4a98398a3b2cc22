"""The fonts that pictures carry, so that their text has the same size on every machine.

They are Matplotlib's copies of STIX and DejaVu, whose licences allow embedding.
"""

import base64
import functools
import io
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from loopgrad.runtime.extras import require

if TYPE_CHECKING:
    from fontTools.ttLib import TTFont

UPRIGHT, ITALIC, SANS = "STIXGeneral", "STIXGeneralItalic", "DejaVuSans"
SERIF_FAMILY, SANS_FAMILY = "'loopgrad serif'", "'loopgrad sans'"
_ASCENT, _DESCENT = 0.86, 0.22  # STIX's own are those of its tallest integral sign


def _open(face: str) -> "TTFont":
    """Load one of Matplotlib's fonts with fontTools."""
    folder = Path(require("matplotlib", "explain").get_data_path(), "fonts", "ttf")
    return require("fontTools.ttLib", "explain").TTFont(folder / f"{face}.ttf", recalcTimestamp=False)


@functools.cache
def advances(face: str) -> dict[str, float]:
    """The width of each character of a font, in em."""
    with _open(face) as font:
        em, metrics = font["head"].unitsPerEm, font["hmtx"]
        return {chr(code): metrics[glyph][0] / em for code, glyph in font.getBestCmap().items()}


def embedded(face: str, text: str) -> str:
    """A ``@font-face`` rule that holds the characters of ``text``."""
    family = SANS_FAMILY if face == SANS else SERIF_FAMILY
    data = _subset(face, "".join(sorted(advances(face).keys() & {" ", *text})))
    slant = "italic" if face == ITALIC else "normal"
    return f"@font-face{{font-family:{family};font-style:{slant};src:url(data:font/woff;base64,{data})}}"


@functools.lru_cache(16)
def _subset(face: str, characters: str) -> str:
    """A font cut down to these characters, as a WOFF file in base 64."""
    subset = require("fontTools.subset", "explain")
    logging.getLogger("fontTools.subset").setLevel(logging.ERROR)  # it reports every table
    options = subset.Options(hinting=False, name_IDs=[0])  # the copyright notice stays
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]  # no kerning, so widths just add
    subsetter, file = subset.Subsetter(options), io.BytesIO()
    subsetter.populate(text=characters)
    with _open(face) as font:
        subsetter.subset(font)
        up, down = (round(x * font["head"].unitsPerEm) for x in (_ASCENT, _DESCENT))
        font["hhea"].ascent, font["hhea"].descent = up, -down
        font["OS/2"].usWinAscent, font["OS/2"].usWinDescent = up, down
        font.flavor = "woff"
        font.save(file)
    return base64.b64encode(file.getvalue()).decode()
