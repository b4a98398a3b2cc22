"""The panels of a picture of gradient flow. Each draws on one Matplotlib axes."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.show.flow import shading
from loopgrad.show.flow.result import FlowData
from loopgrad.show.flow.steps import norms
from loopgrad.show.flow.verdict import FADED
from loopgrad.show.plots import Panel, line, short

MOST_POINTS, MOST_MAPS, MOST_WEIGHTS, MOST_LINES = 1000, 8, 8, 8
Labels = Sequence[str] | None


def _pooled(values: np.ndarray, reduce: Any, most: int = MOST_POINTS) -> tuple[np.ndarray, np.ndarray]:
    """At most ``most`` entries of axis 0, each reduced over a stretch, and where each stretch starts."""
    starts = np.arange(0, len(values), max(1, math.ceil(len(values) / most)))
    return starts, reduce.reduceat(values, starts) if len(values) else values


def _curve(axes: Any, sizes: np.ndarray, unit: float = 1.0, **style: Any) -> None:
    """Exponents are plotted, since a log axis overflows on the ranges that gradients span."""
    starts, peaks = _pooled(sizes, np.fmax)
    with np.errstate(all="ignore"):
        line(axes, starts, np.log10(peaks) - np.log10(unit), **style)


def _finish_curves(axes: Any, measure: str) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(
        min(low, math.floor(low + 0.2)), max(high, math.ceil(high - 0.2), math.floor(low + 0.2) + 1)
    )
    axes.locator_params(integer=True, nbins=6)
    axes.yaxis.set_major_formatter(lambda e, _: f"{10.0**e:g}" if abs(e) < 4 else f"1e{e:.0f}")
    axes.set_ylabel(measure)
    axes.grid(alpha=0.25)


def _width(labels: Sequence[str]) -> int:
    """Of the widest, in Latin letters."""
    return max(sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in label) for label in labels)


def _time_axis(axes: Any, count: int, labels: Labels) -> None:
    axes.set_xlim(-0.5, max(count, 1) - 0.5)
    room, width = 8 * (min(axes.figure.get_figwidth(), 9.5) - 1.2), _width(labels or [""])  # in letters
    if not labels or (
        width <= 2 and count * (0.8 * width + 0.4) > room
    ):  # letters say little unless all are there
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.set_xlabel("time step")
        return
    every = 1 if width <= 2 else math.ceil(count * (min(width, 20) + 2) / room)
    ticks = range(count - 1 - every // 2, -1, -every)
    axes.set_xticks(ticks, [short(labels[t], 20) for t in ticks])


def words(text: str) -> Panel:
    lines = textwrap.wrap(shading.printable(text), 112)

    def draw(axes: Any) -> None:
        axes.axis("off")
        axes.text(0, 0.5, "\n".join(lines), va="center", in_layout=False)

    return Panel("", 0.19 * len(lines) + 0.1, draw)


def shaded(flows: Sequence[FlowData], labels: Labels) -> list[Panel]:
    """The labels on their shades, if a few lines can hold them."""
    if not labels:
        return []
    lines = math.ceil(len(labels) / max(1, 115 // (_width(labels) + 1)))
    across = math.ceil(len(labels) / lines)

    def draw(axes: Any) -> None:
        for i, flow in enumerate(flows):
            top = i * (lines + 0.3)
            for t, (back, ink) in enumerate(shading.colours(flow.norms)):
                x, y = t % across, top + t // across
                axes.barh(y, 1, 0.95, left=x - 0.5, color=back)
                size = 12 if across * _width(labels) < 50 else 9
                axes.text(x, y, labels[t], color=ink, ha="center", va="center", size=size)
            axes.text(across - 0.5, top, f"  {short(flow.title)}", va="center")
        axes.set(xlim=(-0.5, across - 0.5), ylim=(len(flows) * (lines + 0.3) - 0.8, -0.5))
        axes.axis("off")

    title = "How much gradient reaches each step: from white, at 0.1% of the largest, to dark blue"
    return [Panel(title, 0.35 + 0.32 * len(flows) * (lines + 0.3), draw)] if lines <= MOST_LINES else []


def distance(flows: Sequence[FlowData]) -> Panel:
    def draw(axes: Any) -> None:
        for i, flow in enumerate(flows):
            title, first = short(flow.title, 20), flow.by_distance[0] if len(flow.by_distance) else 1.0
            _curve(axes, flow.by_distance, first, color=f"C{i}", label=title)
            if flow.echo is not flow.by_distance and len(flow.echo):
                label = f"{title}: the last step's alone"
                _curve(axes, flow.echo, flow.echo[0], color=f"C{i}", linestyle="--", label=label)
            if flow.trend != "none":
                axes.axvline(flow.reach, color=f"C{i}", linestyle=":", label=f"{title}: reach {flow.reach:,}")
        axes.axhline(math.log10(FADED), color="0.3", linewidth=1, linestyle="-.", label=f"{FADED:.0%}")
        axes.set_xlabel("steps back")
        _finish_curves(axes, "share left of delta's norm")

    pooled = " (each point is the peak of a stretch)" * any(len(x.by_distance) > MOST_POINTS for x in flows)
    return Panel(
        f"How much of the gradient is left, by distance{pooled}", max(3.0, 0.6 + 0.6 * len(flows)), draw
    )


def _split(flow: FlowData, labels: Labels, axes: Any) -> None:
    _curve(axes, flow.norms, color="0.8", linewidth=4.5, markersize=7, label="delta")
    for name, part, colour in (("own loss", flow.own, "C1"), ("carried back", flow.carried, "C0")):
        _curve(axes, norms(pytree.leaves(part), flow.norms.shape), color=colour, label=name)
    _finish_curves(axes, "norm")
    _time_axis(axes, len(flow.norms), labels)


def _shares(flow: FlowData, labels: Labels, axes: Any) -> None:
    names = list(flow.shares)[:MOST_WEIGHTS]
    owners = {name[: name.rfind(".") + 1] for name in names}
    owner = len(owners.pop()) if len(owners) == 1 else 0
    for i, name in enumerate(names):
        sizes = shading.relative(flow.shares[name])
        starts, peaks = _pooled(sizes / (np.sum(sizes, where=np.isfinite(sizes)) or 1), np.fmax)
        line(axes, starts, 100 * peaks, label=short(name[owner:]), linestyle=("-", "--", ":", "-.")[i % 4])
    axes.set_ylabel("share, in %")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    _time_axis(axes, len(flow.norms), labels)


def parts(flow: FlowData, labels: Labels) -> list[Panel]:
    split = Panel(f"{flow.title}: each delta, and its two parts", 2.4, partial(_split, flow, labels), True)
    folded = f" ({MOST_WEIGHTS} of {len(flow.shares)} weights)" * (len(flow.shares) > MOST_WEIGHTS)
    title = f"{flow.title}: each step's share of a weight's gradient{folded}"
    return [split] + [Panel(title, 2.4, partial(_shares, flow, labels), True)] * bool(flow.shares)


def _heat_map(flow: FlowData, name: str, labels: Labels) -> Panel:
    value, which = flow.values[name], ""
    live = flow.steps.live
    if value.ndim > 2 and value.shape[1] > 1 and live.shape[1] in (1, value.shape[1]):
        row = int(flow.steps.ends.argmax())
        value, live, which = value[:, row], live[:, row : row + 1], f", row {row}"
    if np.iscomplexobj(value):
        value, which = abs(value), f", absolute value{which}"
    value = value.reshape(len(value), -1).astype(float)
    value = np.where(live if live.shape == value.shape else live.any(1, keepdims=True), value, np.nan)
    count, units = value.shape
    for _ in range(2):
        value = (_pooled(value, np.add)[1] / _pooled(np.ones((len(value), 1)), np.add)[1]).T
    value = np.where(np.abs(value) < 1e300, value, np.nan)
    top = np.max(np.abs(value), where=np.isfinite(value), initial=0)
    top = 1 if 0.3 < top < 1 or top == 0 else top
    scale = {"cmap": "RdBu_r", "vmin": -top} if (value < 0).any() else {"cmap": "viridis", "vmin": 0}
    extent = (-0.5, count - 0.5, units - 0.5, -0.5)

    def draw(axes: Any) -> None:
        image = axes.imshow(value.T, aspect="auto", interpolation="nearest", extent=extent, vmax=top, **scale)
        axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.025, 1)))
        axes.set_ylabel("unit")
        axes.set_yticks(sorted({0, units - 1}))
        _time_axis(axes, count, labels)

    averaged = " (averaged to fit)" * (value.shape != (count, units))
    return Panel(f"{flow.title}: {flow.called(name)}{which}{averaged}", 1.6, draw, True)


def _mapped(flow: FlowData) -> list[str]:
    """Gates come first where there is no room for every value."""
    filled = [name for name, value in flow.values.items() if value.size]
    chosen = sorted(filled, key=lambda name: name not in flow.gates)[:MOST_MAPS]
    return [name for name in filled if name in chosen]


def heat_maps(flow: FlowData, labels: Labels) -> list[Panel]:
    return [_heat_map(flow, name, labels) for name in _mapped(flow)]


def not_drawn(flow: FlowData) -> str:
    drawn = _mapped(flow)
    left = [name for name in flow.values if name not in drawn]
    return f"Not drawn, but in flow.values: {', '.join(left)}"[:400] * bool(left)
