"""The panels of a picture of gradient flow. Each draws on one Matplotlib axes."""

import math
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loopgrad import pytree
from loopgrad.show.flow import shading
from loopgrad.show.flow.result import Flow
from loopgrad.show.flow.steps import norms

MOST_POINTS, MOST_MAPS, MOST_WEIGHTS, MOST_LINES = 1000, 8, 8, 8
Labels = Sequence[str] | None


class Panel(NamedTuple):
    height: float  # inches
    draw: Callable[[Any], None]


def _pooled(values: np.ndarray, reduce: Any, most: int = MOST_POINTS) -> tuple[np.ndarray, np.ndarray]:
    """At most ``most`` entries of axis 0, each reduced over a stretch, and where each stretch starts."""
    starts = np.arange(0, len(values), max(1, math.ceil(len(values) / most)))
    return starts, reduce.reduceat(values, starts) if len(values) else values


def _curve(axes: Any, sizes: np.ndarray, **style: Any) -> None:
    """Exponents are plotted, since a log axis overflows on the ranges that gradients span."""
    starts, peaks = _pooled(sizes, np.fmax)
    with np.errstate(divide="ignore"):
        heights = np.log10(peaks)
    shown = np.isfinite(heights)
    alone = shown & ~np.append(shown[1:], False) & ~np.append(False, shown[:-1])
    dots = (shown if len(sizes) <= 40 else alone).tolist()
    style = {"marker": "o", "markersize": 3.5, "markevery": dots} | style
    axes.plot(starts, np.where(shown, heights, np.nan), **style)


def _finish_curves(axes: Any, title: str, measure: str) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(
        min(low, math.floor(low + 0.2)), max(high, math.ceil(high - 0.2), math.floor(low + 0.2) + 1)
    )
    axes.locator_params(axis="y", integer=True, nbins=6)
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter(lambda e, _: f"{10.0**e:g}" if abs(e) < 4 else f"1e{e:.0f}")
    axes.set_title(title, loc="left")
    axes.set_ylabel(measure)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _short(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


def _width(labels: Sequence[str]) -> int:
    """Of the widest, in Latin letters."""
    return max(sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in label) for label in labels)


def _time_axis(axes: Any, count: int, labels: Labels) -> None:
    axes.set_xlim(-0.5, max(count, 1) - 0.5)
    if not labels:
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("time step")
        return
    width = _width(labels)
    if width <= 2 and count > 45:  # single letters say little unless all are there
        return _time_axis(axes, count, None)
    every = 1 if width <= 2 else math.ceil(count * (min(width, 20) + 3) / 80)
    ticks = range(count - 1, -1, -every)
    axes.set_xticks(ticks, [_short(labels[t], 20) for t in ticks])


def words(text: str) -> Panel:
    lines = textwrap.wrap(shading.printable(text), 112)

    def draw(axes: Any) -> None:
        axes.axis("off")
        axes.text(0, 0.5, "\n".join(lines), va="center", in_layout=False)

    return Panel(0.18 * len(lines) + 0.1, draw)


def shaded(flows: Sequence[Flow], labels: Labels) -> list[Panel]:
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
            axes.text(across - 0.5, top, f"  {_short(flow.title, 24)}", va="center")
        axes.set(xlim=(-0.5, across - 0.5), ylim=(len(flows) * (lines + 0.3) - 0.8, -0.5))
        axes.set_title("How much gradient reaches each step (darker is more)", loc="left")
        axes.axis("off")

    return [Panel(0.35 + 0.32 * len(flows) * (lines + 0.3), draw)] if lines <= MOST_LINES else []


def distance(flows: Sequence[Flow]) -> Panel:
    def draw(axes: Any) -> None:
        for i, flow in enumerate(flows):
            title = _short(flow.title, 24)
            _curve(axes, flow.by_distance, color=f"C{i}", label=title)
            if flow.echo is not flow.by_distance:
                _curve(
                    axes, flow.echo, color=f"C{i}", linestyle="--", label=f"{title}:\nthe last step's alone"
                )
        longest = max((len(flow.by_distance) for flow in flows), default=0)
        axes.set_xlabel("steps back" + " (each point is the peak of a stretch)" * (longest > MOST_POINTS))
        _finish_curves(axes, "The gradient at the state, by distance", "norm of delta")

    return Panel(max(3.0, 0.6 + 0.55 * len(flows)), draw)


def _split(flow: Flow, labels: Labels, axes: Any) -> None:
    _curve(axes, flow.norms, color="0.8", linewidth=4.5, markersize=7, label="delta")
    for name, part, colour in (("own loss", flow.own, "C1"), ("carried back", flow.carried, "C0")):
        _curve(axes, norms(pytree.leaves(part), flow.norms.shape), color=colour, linewidth=1.3, label=name)
    _finish_curves(axes, f"{flow.title}: each delta, and its two parts", "norm")
    _time_axis(axes, len(flow.norms), labels)


def _shares(flow: Flow, labels: Labels, axes: Any) -> None:
    names = list(flow.shares)[:MOST_WEIGHTS]
    owners = {name[: name.rfind(".") + 1] for name in names}
    owner = len(owners.pop()) if len(owners) == 1 else 0
    for i, name in enumerate(names):
        sizes = shading.relative(flow.shares[name])
        sizes = sizes / (np.sum(sizes, where=np.isfinite(sizes)) or 1)
        starts, peaks = _pooled(sizes, np.fmax)
        style = {"marker": "o" if len(sizes) <= 40 else None, "linestyle": ("-", "--", ":", "-.")[i % 4]}
        axes.plot(starts, 100 * peaks, markersize=3.5, label=_short(name[owner:], 24), **style)
    folded = f" ({len(names)} of {len(flow.shares)} weights)" * (len(flow.shares) > len(names))
    axes.set_title(f"{flow.title}: each step's share of a weight's gradient{folded}", loc="left")
    axes.set_ylabel("% of the terms' norms")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    _time_axis(axes, len(flow.norms), labels)


def parts(flow: Flow, labels: Labels) -> list[Panel]:
    shares = [Panel(2.4, partial(_shares, flow, labels))] if flow.shares else []
    return [Panel(2.4, partial(_split, flow, labels)), *shares]


def _heat_map(flow: Flow, name: str, labels: Labels, axes: Any) -> None:
    value, which = flow.values[name], ""
    live = flow.steps.live
    if value.ndim > 2 and value.shape[1] > 1 and live.shape[1] in (1, value.shape[1]):
        row = int(flow.steps.ends.argmax())
        value, live, which = value[:, row], live[:, row : row + 1], f", row {row}"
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
    image = axes.imshow(value.T, aspect="auto", interpolation="nearest", extent=extent, vmax=top, **scale)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.018, 1)))
    axes.set_title(
        f"{flow.title}: {name}{which}{' (averaged to fit)' * (value.shape != (count, units))}", loc="left"
    )
    axes.set_ylabel("unit")
    axes.set_yticks(sorted({0, units - 1}))
    _time_axis(axes, count, labels)


def heat_maps(flow: Flow, labels: Labels) -> list[Panel]:
    """Gates come first where there is no room for every value."""
    filled = [name for name, value in flow.values.items() if value.size]
    chosen = sorted(filled, key=lambda name: name not in flow.gates)[:MOST_MAPS]
    panels = [Panel(1.5, partial(_heat_map, flow, name, labels)) for name in filled if name in chosen]
    left = [name for name in filled if name not in chosen]
    return panels + [words(f"Not drawn, but in flow.values: {', '.join(left)}"[:400])] * bool(left)
