"""Matplotlib panels as one picture or as figures of a page, and the page around them."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape, unescape
from typing import Any, NamedTuple

import numpy as np

from loopgrad.runtime.extras import require
from loopgrad.show.pictures import fonts

WIDE, NARROW = 9.5, 4.7  # inches. Text of 10 points is over 9 pixels when these fill 640 and 310.
# Matplotlib's own font has no Korean, Chinese or Japanese. These are the ones that systems come with.
_FONTS = ("Noto Sans CJK KR", "Noto Sans CJK JP", "NanumGothic", "Malgun Gothic", "Apple SD Gothic Neo")
_STYLE = """
.lg { font: 16px/1.5 system-ui, sans-serif; color: #111; background: #fff; max-width: 960px; margin: auto }
.lg { overflow-wrap: anywhere; container-type: inline-size } .lg h1 { font-size: 1.5em }
.lg h2 { font-size: 1.2em; margin: 1.6em 0 .4em } .lg .note, .lg dl { color: #555; font-size: .875em }
.lg dt, .lg summary, .lg figcaption { font-weight: 600 } .lg summary { cursor: pointer; margin: .6em 0 }
.lg .lead { font-size: 1.15em } .lg .warning { background: #fdecc8; padding: .5em 1em; font-weight: bold }
.lg .plots { display: flex; flex-wrap: wrap; gap: 1em 2%; margin: 1em 0 }
.lg figure { margin: 0; width: 100% } .lg figure svg { width: 100%; height: auto }
.lg figure .narrow svg { max-width: 470px } .lg figure .wide { display: none }
@container (min-width: 640px) {
  .lg figure .wide { display: block } .lg .wide + .narrow { display: none } .lg .half { width: 49% }
}
.lg .table { overflow: auto; max-height: 85vh } .lg table { border-collapse: collapse }
.lg td, .lg th { padding: .2em .5em; text-align: right; overflow-wrap: break-word }
.lg td { border: 1px solid #ddd; white-space: nowrap; font-variant-numeric: tabular-nums }
.lg .shaded { font-size: 1.3em; line-height: 1.9; white-space: break-spaces }
.lg .shaded span { padding: .12em .06em } .lg .few { font-size: 2em; margin: .3em 0 }
.lg .few span { padding: .12em .2em } .lg .words { font-size: .8em }
.lg .words span, .lg .key span { display: inline-block; padding: 0 .4em }
.lg .key span { border: 1px solid #ccc } .lg .unseen { outline: 2px dashed #b42318; outline-offset: -2px }
"""


class Panel(NamedTuple):
    """``draw`` fills one axes, whose labels make a legend. On a page, two ``half`` ones share a row."""

    title: str
    height: float  # inches
    draw: Callable[[Any], None]
    half: bool = False


def line(axes: Any, x: Any, y: np.ndarray, **style: Any) -> None:
    """A curve with gaps where ``y`` is not finite. A value between two gaps is a dot, as are all of a few."""
    known = np.isfinite(y)
    alone = known & ~np.append(known[1:], False) & ~np.append(False, known[:-1])
    dots = known if len(y) <= 40 else alone
    style = {"marker": "o", "markersize": 3.5, "markevery": dots.tolist(), "linewidth": 1.3} | style
    axes.plot(x, np.where(known, y, np.nan), rasterized=len(y) > 5000, **style)


def short(text: str, most: int = 24) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


@contextmanager
def _figure(size: tuple[float, float], salt: str, kind: str = "svg") -> Iterator[Any]:
    present = require("matplotlib.font_manager", "explain").get_font_names()
    style = {
        "font.family": ["DejaVu Sans", *[name for name in _FONTS if name in present], "sans-serif"],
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
        if kind == "svg":  # whose viewer finds those letters in its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing")
        yield require("matplotlib.figure", "explain").Figure(size, layout="constrained")


def _svg(figure: Any) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", dpi=110, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = file.getvalue().replace("'DejaVu Sans'", fonts.SANS_FAMILY)
    # Its style sheet is for "*", which on a page would be everything.
    return text[text.index("<svg") :].replace("*{stroke", "[id^=figure] *{stroke", 1)


def _font(markup: str) -> str:
    letters = unescape("".join(re.findall("<text[^>]*>([^<]*)", markup)))
    return fonts.embedded(fonts.SANS, letters)


def picture(stack: Sequence[Panel], kind: str) -> bytes:
    """The panels one under another, as "svg" or "png"."""
    heights = [panel.height for panel in stack]
    with _figure((11, sum(heights)), "loopgrad", kind) as figure:
        for panel, (axes,) in zip(stack, figure.subplots(len(stack), squeeze=False, height_ratios=heights)):
            axes.set_title(panel.title, loc="left")
            panel.draw(axes)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        if kind == "svg":
            svg = _svg(figure)
            return svg.replace("</style>", f"{_font(svg)}</style>", 1).encode()
        figure.savefig(file := io.BytesIO(), format=kind, dpi=100)
    return file.getvalue()


def _alone(panel: Panel, width: float) -> str:
    with _figure((width, panel.height), f"{panel.title} {width}") as figure:
        panel.draw(axes := figure.subplots())
        if labels := axes.get_legend_handles_labels()[1]:
            across = max(1, int(width / (0.7 + 0.085 * max(map(len, labels)))))
            figure.legend(loc="outside lower center", ncols=across)
            figure.set_figheight(panel.height + 0.22 * math.ceil(len(labels) / across))
        svg = _svg(figure).replace("<svg", f'<svg role="img" aria-label="{escape(panel.title)}"', 1)
    return f'<div class="{"wide" if width == WIDE else "narrow"}">{svg}</div>'


def figures(stack: Iterable[Panel]) -> str:
    """HTML. A panel that fills a row is drawn for wide screens and again for narrow ones."""
    parts = []
    for panel in stack:
        drawn = "".join(_alone(panel, width) for width in ((NARROW,) if panel.half else (WIDE, NARROW)))
        caption = f"<figcaption>{escape(panel.title)}</figcaption>"
        parts.append(f'<figure class="{"half" if panel.half else "full"}">{caption}{drawn}</figure>')
    return f'<div class="plots">{"".join(parts)}</div>'


def fragment(body: str) -> str:
    """HTML with its style, to put in another page."""
    return f'<style>{_font(body)}{_STYLE}</style><div class="lg">\n{body}\n</div>'


def document(title: str, body: str) -> bytes:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>{escape(title)}</title><body style="margin: 1rem">\n'
        f"{fragment(f'<h1>{escape(title)}</h1>{body}')}</body></html>\n"
    ).encode()
