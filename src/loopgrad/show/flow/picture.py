"""Panels stacked into one SVG or PNG."""

import io
import warnings
from collections.abc import Sequence

from loopgrad.extras import require
from loopgrad.show.flow import panels, shading
from loopgrad.show.flow.panels import Labels, Panel
from loopgrad.show.flow.result import Flow

MOST_FLOWS = 8  # in one picture
# Matplotlib's own font has no Korean, Chinese or Japanese. These are the ones that systems come with.
_FONTS = ("Noto Sans CJK KR", "Noto Sans CJK JP", "NanumGothic", "Malgun Gothic", "Apple SD Gothic Neo")


def svg(flows: Sequence[Flow], labels: Labels = None) -> str:
    """One ``<svg>`` element: the norm against distance, and each flow's split and shares."""
    labels, flows = shading.checked_labels(flows, labels), flows[:MOST_FLOWS]
    return inline([panels.distance(flows), *[part for flow in flows for part in panels.parts(flow, labels)]])


def inline(stack: Sequence[Panel]) -> str:
    text = drawn(stack, "svg").decode()
    return text[text.index("<svg") :]


def drawn(stack: Sequence[Panel], kind: str) -> bytes:
    matplotlib = require("matplotlib", "explain")
    from matplotlib import font_manager
    from matplotlib.figure import Figure

    present = font_manager.get_font_names()
    style = {
        "font.family": ["DejaVu Sans", *[name for name in _FONTS if name in present], "sans-serif"],
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "text.parse_math": False,  # users' text stays text
        "text.usetex": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "loopgrad",
    }
    heights = [panel.height for panel in stack]
    output = io.BytesIO()
    with matplotlib.rc_context(style), warnings.catch_warnings():
        if kind == "svg":  # whose viewer finds the letters in its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10, sum(heights)), layout="constrained")
        grid = figure.subplots(len(stack), squeeze=False, height_ratios=heights)
        for panel, (axes,) in zip(stack, grid):
            panel.draw(axes)
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type")) if kind == "svg" else None
        figure.savefig(output, format=kind, dpi=110, metadata=metadata)
    return output.getvalue()
