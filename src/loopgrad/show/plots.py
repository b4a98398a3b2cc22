"""Rendering Matplotlib plots as one picture or as the figures of a page, and the page around them.

``flow`` and the training report (``tasks.report``) describe each plot as a ``Panel``. Matplotlib is imported
only when a panel is drawn.
"""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape, unescape
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.runtime.extras import require
from loopgrad.show import settings
from loopgrad.show.language import columns
from loopgrad.show.pictures import fonts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Figures' widths in inches. Their 10-point text is over 9 pixels high when they fill 640 and 310 pixels.
WIDE, NARROW = 9.5, 4.7
MOST_DOTS = 40  # a curve of up to this many points marks them all
MOST_VECTOR_POINTS = 5000  # a longer curve is rasterized, which keeps an SVG small
# Matplotlib's own font has no Korean, Chinese or Japanese. These are the ones that systems come with.
_FONTS = (
    "Noto Sans CJK KR",
    "Noto Sans CJK JP",
    "NanumGothic",
    "Malgun Gothic",
    "Apple SD Gothic Neo",
    "Noto Sans KR",
    "Noto Serif CJK KR",
    "Noto Serif CJK JP",
    "AppleGothic",
    "UnDotum",
    "Baekmuk Gulim",
)
_STYLE = """
.lg { font: 16px/1.5 system-ui, sans-serif; color: #111; background: #fff; max-width: 960px; margin: auto }
.lg { overflow-wrap: anywhere; container-type: inline-size } .lg h1 { font-size: 1.5em }
.lg:lang(ko) { word-break: keep-all } .lg .shaded { word-break: normal }
.lg h2 { font-size: 1.2em; margin: 1.6em 0 .4em } .lg .note, .lg dl { color: #555; font-size: .875em }
.lg dt, .lg summary, .lg figcaption { font-weight: 600 } .lg summary { cursor: pointer; margin: .6em 0 }
.lg .lead { font-size: 1.15em } .lg .warning { background: #fdecc8; padding: .5em 1em; font-weight: bold }
.lg .plots { display: flex; flex-wrap: wrap; gap: 1em 2%; margin: 1em 0 }
.lg figure { margin: 0; width: 100% } .lg figure svg { width: 100%; height: auto }
.lg figure .narrow svg { max-width: 470px } .lg figure .wide { display: none }
@container (min-width: 640px) {
  .lg figure .wide { display: block } .lg .wide + .narrow { display: none } .lg .half { width: 49% }
}
.lg .table { overflow: auto; max-height: 40em } .lg table { border-collapse: collapse }
.lg td, .lg th { padding: .2em .5em; text-align: right; overflow-wrap: break-word }
.lg td { border: 1px solid #ddd; white-space: nowrap; font-variant-numeric: tabular-nums }
.lg th[scope=row] { position: sticky; left: 0; background: #fff; text-align: left; overflow-wrap: anywhere }
.lg th[scope=row] { min-width: min(9em, 35cqw) } .lg h3 { font-size: 1.05em; margin: 1.8em 0 .2em }
.lg .terms { border-left: 3px solid #ddd; padding-left: .8em; margin: .6em 0 1em }
.lg .terms :is(dt, dd) { display: inline; margin: 0 } .lg .terms dt::after { content: ":" }
@container (max-width: 480px) { .lg table { font-size: .8em } .lg td, .lg th { padding: .2em .35em } }
.lg .shaded { font-size: 1.3em; line-height: 1.9; white-space: break-spaces }
.lg .shaded span { padding: .12em .06em } .lg .few { font-size: 2em; margin: .3em 0 }
.lg .few span { padding: .12em .2em } .lg .words { font-size: .8em }
.lg .words span, .lg .key span { display: inline-block; padding: 0 .4em }
.lg .key span { border: 1px solid #ccc } .lg .unseen { outline: 2px dashed #b42318; outline-offset: -2px }
.lg { print-color-adjust: exact; -webkit-print-color-adjust: exact }
@media print {
  .lg .table { overflow: visible; max-height: none } .lg :is(h2, h3, .score) { break-after: avoid }
  .lg :is(figure, tr, .terms div) { break-inside: avoid } .lg th[scope=row] { position: static }
  .lg table { font-size: 9pt } .lg td, .lg th { padding: .15em .3em }
}
"""


class Panel(NamedTuple):
    """One plot, which ``draw`` puts on the axes that it is given. Curves with a label make up its legend.

    On a page, two ``half`` panels share a row.
    """

    title: str
    height: float  # inches
    draw: Callable[["Axes"], None]
    half: bool = False


def line(axes: "Axes", x: ArrayLike, y: np.ndarray, **style: Any) -> None:
    """Plot a curve with gaps where ``y`` is not finite.

    A point between two gaps is marked, or it would vanish.
    """
    is_finite = np.isfinite(y)
    is_isolated = is_finite & ~np.append(is_finite[1:], False) & ~np.append(False, is_finite[:-1])
    dots = is_finite if len(y) <= MOST_DOTS else is_isolated
    style = {"marker": "o", "markersize": 3.5, "markevery": dots.tolist(), "linewidth": 1.3} | style
    axes.plot(x, np.where(is_finite, y, np.nan), rasterized=len(y) > MOST_VECTOR_POINTS, **style)


def short(text: str, most: int = 24) -> str:
    """``text`` cut to ``most`` characters. The end is kept, since that tells paths and dates apart."""
    return text if len(text) <= most else "…" + text[1 - most :]


@contextmanager
def _figure(size: tuple[float, float], salt: str, kind: str = "svg") -> Iterator["Figure"]:
    """A new figure of ``size`` inches, in a context that replaces the user's Matplotlib settings by ours."""
    installed = require("matplotlib.font_manager", "explain").get_font_names()
    present = [name for name in _FONTS if name in installed]
    if not present and kind == "png" and settings.current().language == "ko":
        cache = require("matplotlib", "explain").get_cachedir()
        raise ValueError(
            "a PNG picture in Korean needs a font with Hangul, and Matplotlib finds none. Save it as .svg or "
            ".html, which use the viewer's fonts; or install Noto Sans CJK or NanumGothic (on Debian, "
            f"fonts-noto-cjk or fonts-nanum) and delete Matplotlib's list of fonts, in {cache}"
        )
    style = {
        "font.family": ["DejaVu Sans", *present, "sans-serif"],
        "font.size": 10,
        "axes.titlesize": 11,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "date.converter": "concise",
        "text.parse_math": False,  # users' text stays text
        "text.usetex": False,
        "svg.fonttype": "none",
        "svg.hashsalt": salt,  # which keeps apart the ids of a page's figures
    }
    with require("matplotlib.style", "explain").context(style, after_reset=True), warnings.catch_warnings():
        if kind == "svg":  # the viewer takes missing letters from its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing")
        yield require("matplotlib.figure", "explain").Figure(size, layout="constrained")


def _svg(figure: "Figure") -> str:
    """A figure as an svg element that can stand in a page, with no date or other metadata."""
    file = io.StringIO()
    figure.savefig(file, format="svg", dpi=110, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = file.getvalue().replace("'DejaVu Sans'", fonts.SANS_FAMILY)
    # Its style sheet is for "*", which on a page would be everything.
    return text[text.index("<svg") :].replace("*{stroke", "[id^=figure] *{stroke", 1)


def _font_face(markup: str) -> str:
    """CSS that embeds the font, cut down to the characters in the SVG text of ``markup``."""
    letters = unescape("".join(re.findall("<text[^>]*>([^<]*)", markup)))
    return fonts.embedded(fonts.SANS, letters)


def picture(stack: Sequence[Panel], kind: str) -> bytes:
    """The content of a file with the panels one under another. ``kind`` is "svg" or "png"."""
    heights = [panel.height for panel in stack]
    with _figure((11, sum(heights)), "loopgrad", kind) as figure:
        for panel, (axes,) in zip(stack, figure.subplots(len(stack), squeeze=False, height_ratios=heights)):
            axes.set_title(panel.title, loc="left")
            panel.draw(axes)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        if kind == "svg":
            svg = _svg(figure)
            svg = svg.replace("<svg", f'<svg lang="{settings.current().language}"', 1)
            return svg.replace("</style>", f"{_font_face(svg)}</style>", 1).encode()
        figure.savefig(file := io.BytesIO(), format=kind, dpi=100)
    return file.getvalue()


def _panel_html(panel: Panel, width: float) -> str:
    """One panel as a figure of ``width`` inches, with its legend underneath."""
    with _figure((width, panel.height), f"{panel.title} {width}") as figure:
        axes = figure.subplots()
        panel.draw(axes)
        _, labels = axes.get_legend_handles_labels()
        if labels:
            entry_width = 0.7 + 0.085 * max(map(columns, labels))  # inches, for a sample line and the text
            across = max(1, int(width / entry_width))
            figure.legend(loc="outside lower center", ncols=across)
            figure.set_figheight(panel.height + 0.22 * math.ceil(len(labels) / across))
        svg = _svg(figure).replace("<svg", f'<svg role="img" aria-label="{escape(panel.title)}"', 1)
    return f'<div class="{"wide" if width == WIDE else "narrow"}">{svg}</div>'


def figures(stack: Iterable[Panel]) -> str:
    """The panels as HTML. One that fills a row is drawn twice, for wide and for narrow screens."""
    parts = []
    for panel in stack:
        drawn = "".join(_panel_html(panel, width) for width in ((NARROW,) if panel.half else (WIDE, NARROW)))
        caption = f"<figcaption>{escape(panel.title)}</figcaption>"
        parts.append(f'<figure class="{"half" if panel.half else "full"}">{caption}{drawn}</figure>')
    return f'<div class="plots">{"".join(parts)}</div>'


def fragment(body: str) -> str:
    """``body`` with its style sheet and font, to put inside another page such as a notebook."""
    return f'<style>{_font_face(body)}{_STYLE}</style><div class="lg">\n{body}\n</div>'


def document(title: str, body: str) -> bytes:
    """``body`` as a complete HTML file in UTF-8, with ``title`` as its heading."""
    return (
        f'<!doctype html>\n<html lang="{settings.current().language}"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>{escape(title)}</title><body style="margin: 1rem; background: #fff">\n'
        f"{fragment(f'<h1>{escape(title)}</h1>{body}')}</body></html>\n"
    ).encode()
