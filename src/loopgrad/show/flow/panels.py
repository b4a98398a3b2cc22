"""The plots of gradient flow, each as a ``Panel`` that draws on one Matplotlib axes.

``page`` arranges them.

A *flow* holds the numbers of one scan, and a *delta* is the loss's gradient with respect to its state at one
step.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from loopgrad import pytree
from loopgrad.show.flow import shading
from loopgrad.show.flow.result import FlowData
from loopgrad.show.flow.steps import norms
from loopgrad.show.flow.verdict import FADED
from loopgrad.show.language import columns, translate, wrap
from loopgrad.show.plots import WIDE, Panel, line, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 1000  # along an axis; more are pooled
MOST_MAPS = 8  # heat maps for one flow
MOST_WEIGHTS = 8  # curves in the plot of shares
MOST_LINES = 8  # of shaded labels
LONGEST_TICK = 20  # characters
LETTERS_PER_INCH = 8
LINE_STYLES = ("-", "--", ":", "-.")
Labels = Sequence[str] | None
"""A name for each time step, if the steps have names."""


def _pooled(values: np.ndarray, reduce: np.ufunc) -> tuple[np.ndarray, np.ndarray]:
    """Shorten axis 0 to at most ``MOST_POINTS``, so that a long scan still gives a small plot.

    Equal stretches are each reduced with ``reduce``. Returns the index at which each starts, and the results.
    """
    starts = np.arange(0, len(values), max(1, math.ceil(len(values) / MOST_POINTS)))
    return starts, reduce.reduceat(values, starts) if len(values) else values


def _mean_pooled(values: np.ndarray) -> np.ndarray:
    """A matrix with at most ``MOST_POINTS`` rows, each the mean of a stretch of those of ``values``."""
    _, sums = _pooled(values, np.add)
    _, counts = _pooled(np.ones((len(values), 1)), np.add)
    return sums / counts


def _log_curve(axes: "Axes", sizes: np.ndarray, unit: float = 1.0, **style: object) -> None:
    """Plot ``log10(sizes / unit)``. Matplotlib's own log axis overflows on the ranges that gradients span."""
    starts, peaks = _pooled(sizes, np.fmax)
    with np.errstate(all="ignore"):
        line(axes, starts, np.log10(peaks) - np.log10(unit), **style)


def _mark_not_finite(axes: "Axes", curves: Sequence[np.ndarray]) -> None:
    """Tint the steps at which any of these curves is NaN or infinite, and so has no point."""
    is_spoiled = np.zeros(max(map(len, curves), default=0), bool)
    for curve in curves:
        is_spoiled[: len(curve)] |= ~np.isfinite(curve)
    if is_spoiled.any():
        starts, spoiled = _pooled(is_spoiled, np.logical_or)
        edges = np.append(starts, len(is_spoiled)) - 0.5
        (red, _), whole_height = shading.NOT_FINITE, axes.get_xaxis_transform()
        axes.stairs(
            spoiled * 1.0,
            edges,
            fill=True,
            transform=whole_height,
            color=red,
            alpha=0.15,
            label=translate("NaN or infinite"),
        )


def _format_log_axis(axes: "Axes", label: str) -> None:
    """Label the y axis of ``_log_curve`` in powers of ten, and widen it to about a decade at least."""
    low, high = axes.get_ylim()
    lowest_tick, highest_tick = math.floor(low + 0.2), math.ceil(high - 0.2)
    axes.set_ylim(min(low, lowest_tick), max(high, highest_tick, lowest_tick + 1))
    axes.locator_params(integer=True, nbins=6)
    axes.yaxis.set_major_formatter(lambda e, _: f"{10.0**e:g}" if abs(e) < 4 else f"1e{e:.0f}")
    axes.set_ylabel(label)
    axes.grid(alpha=0.25)


def _widest(labels: Sequence[str]) -> int:
    """The width of the widest label, in Latin letters. An East Asian character counts as two."""
    return max(map(columns, labels))


def _format_time_axis(axes: "Axes", count: int, labels: Labels) -> None:
    """Mark the x axis with as many labels of its ``count`` steps as fit, or else with step numbers."""
    axes.set_xlim(-0.5, max(count, 1) - 0.5)
    inches = min(axes.figure.figure.get_figwidth(), WIDE) - 1.2  # less the y axis and the margins
    room, width = LETTERS_PER_INCH * inches, _widest(labels or [""])
    are_letters = width <= 2  # single letters say little unless all of them are there
    if not labels or (are_letters and count * (0.8 * width + 0.4) > room):
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.set_xlabel(translate("time step"))
        return
    every = 1 if are_letters else math.ceil(count * (min(width, LONGEST_TICK) + 2) / room)
    ticks = range(count - 1 - every // 2, -1, -every)
    axes.set_xticks(ticks, [short(labels[t], LONGEST_TICK) for t in ticks])


def text_panel(text: str) -> Panel:
    """A panel that holds only a wrapped paragraph."""
    lines = wrap(shading.printable(text), 112)

    def draw(axes: "Axes") -> None:
        axes.axis("off")
        axes.text(0, 0.5, "\n".join(lines), va="center", in_layout=False)

    return Panel("", 0.19 * len(lines) + 0.1, draw)


def shaded_labels(flows: Sequence[FlowData], labels: Labels) -> list[Panel]:
    """A panel with the steps' labels, shaded by each flow's gradient; none if they take too many lines."""
    if not labels:
        return []
    most_across = max(1, 115 // (_widest(labels) + 1))  # a line holds about 115 letters
    lines = math.ceil(len(labels) / most_across)
    if lines > MOST_LINES:
        return []
    across = math.ceil(len(labels) / lines)
    pitch = lines + 0.3  # from one flow to the next
    font_size = 12 if across * _widest(labels) < 50 else 9

    def draw(axes: "Axes") -> None:
        for i, flow in enumerate(flows):
            top = i * pitch
            for t, (background, ink) in enumerate(shading.colours(flow.norms)):
                x, y = t % across, top + t // across
                axes.barh(y, 1, 0.95, left=x - 0.5, color=background)
                axes.text(x, y, labels[t], color=ink, ha="center", va="center", size=font_size)
            axes.text(across - 0.5, top, f"  {short(flow.title)}", va="center")
        axes.set(xlim=(-0.5, across - 0.5), ylim=(len(flows) * pitch - 0.8, -0.5))
        axes.axis("off")

    title = translate("How much gradient reaches each step: from white, at 0.1% of the largest, to dark blue")
    return [Panel(title, 0.35 + 0.32 * len(flows) * pitch, draw)]


def distance_panel(flows: Sequence[FlowData]) -> Panel:
    """The main plot: the share of each flow's gradient that is left, against the number of steps back."""

    def draw(axes: "Axes") -> None:
        for i, flow in enumerate(flows):
            title, first = short(flow.title, 20), flow.by_distance[0] if len(flow.by_distance) else 1.0
            _log_curve(axes, flow.by_distance, first, color=f"C{i}", label=title)
            if flow.echo is not flow.by_distance and len(flow.echo):
                label = translate("{title}: the last step's alone", title=title)
                _log_curve(axes, flow.echo, flow.echo[0], color=f"C{i}", linestyle="--", label=label)
            if flow.trend != "none":
                label = translate("{title}: reach {reach:,}", title=title, reach=flow.reach)
                axes.axvline(flow.reach, color=f"C{i}", linestyle=":", label=label)
        axes.axhline(math.log10(FADED), color="0.3", linewidth=1, linestyle="-.", label=f"{FADED:.0%}")
        _mark_not_finite(axes, [flow.by_distance for flow in flows])
        axes.set_xlabel(translate("steps back"))
        _format_log_axis(axes, translate("share left of delta's norm"))

    title = translate("How much of the gradient is left, by distance")
    if any(len(flow.by_distance) > MOST_POINTS for flow in flows):
        title = translate(
            "How much of the gradient is left, by distance (each point is the peak of a stretch)"
        )
    return Panel(title, max(3.0, 0.6 + 0.6 * len(flows)), draw)


def _draw_delta_parts(flow: FlowData, labels: Labels, axes: "Axes") -> None:
    """Plot the norm of the delta at each step, and those of its own and its carried part."""
    _log_curve(axes, flow.norms, color="0.8", linewidth=4.5, markersize=7, label=translate("delta"))
    for name, part, colour in (
        (translate("own loss"), flow.own, "C1"),
        (translate("carried back"), flow.carried, "C0"),
    ):
        _log_curve(axes, norms(pytree.leaves(part), flow.norms.shape), color=colour, label=name)
    _mark_not_finite(axes, [flow.norms])
    _format_log_axis(axes, translate("norm"))
    _format_time_axis(axes, len(flow.norms), labels)


def _draw_shares(flow: FlowData, labels: Labels, axes: "Axes") -> None:
    """Plot, for each weight, the percentage of its gradient that each step contributes."""
    names = list(flow.shares)[:MOST_WEIGHTS]
    prefixes = {name[: name.rfind(".") + 1] for name in names}
    shared_prefix = prefixes.pop() if len(prefixes) == 1 else ""  # such as "net.cell."
    for i, name in enumerate(names):
        sizes = shading.relative(flow.shares[name])
        starts, peaks = _pooled(sizes / (np.sum(sizes, where=np.isfinite(sizes)) or 1), np.fmax)
        label = short(name.removeprefix(shared_prefix))
        line(axes, starts, 100 * peaks, label=label, linestyle=LINE_STYLES[i % len(LINE_STYLES)])
    axes.set_ylabel(translate("share, in %"))
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    _format_time_axis(axes, len(flow.norms), labels)


def detail_panels(flow: FlowData, labels: Labels) -> list[Panel]:
    """The plot of each delta's two parts, and if the step reads weights, the plot of the steps' shares."""
    title = translate("{title}: each delta, and its two parts", title=flow.title)
    panels = [Panel(title, 2.4, partial(_draw_delta_parts, flow, labels), half=True)]
    if flow.shares:
        title = translate("{title}: each step's share of a weight's gradient", title=flow.title)
        if len(flow.shares) > MOST_WEIGHTS:
            title = translate(
                "{title}: each step's share of a weight's gradient ({shown} of {count} weights)",
                title=flow.title,
                shown=MOST_WEIGHTS,
                count=len(flow.shares),
            )
        panels.append(Panel(title, 2.4, partial(_draw_shares, flow, labels), half=True))
    return panels


def _units_over_time(flow: FlowData, name: str) -> tuple[np.ndarray, list[str]]:
    """One of ``flow.values`` as a real ``(T, units)`` matrix with NaN in padding, and remarks for its title.

    Of a batch, the longest row is taken.
    """
    value, live, remarks = flow.values[name], flow.steps.live, []
    if value.ndim > 2 and value.shape[1] > 1 and live.shape[1] in (1, value.shape[1]):
        row = int(flow.steps.ends.argmax())
        value, live, remarks = value[:, row], live[:, row : row + 1], [translate("row {row}", row=row)]
    if np.iscomplexobj(value):
        value, remarks = abs(value), [translate("absolute value"), *remarks]
    value = value.reshape(len(value), -1).astype(float)
    if live.shape != value.shape:
        live = np.any(live, axis=1, keepdims=True)
    return np.where(live, value, np.nan), remarks


def _heat_map(flow: FlowData, name: str, labels: Labels) -> Panel:
    """A heat map of one of ``flow.values``, with time across and units down."""
    value, remarks = _units_over_time(flow, name)
    count, units = value.shape
    value = _mean_pooled(_mean_pooled(value).T)  # (units, T), as it is drawn
    if value.shape != (units, count):
        remarks.append(translate("averaged to fit"))
    value = np.where(np.abs(value) < 1e300, value, np.nan)  # Matplotlib overflows on larger ones
    top = np.max(np.abs(value), where=np.isfinite(value), initial=0)
    if top == 0 or 0.3 < top < 1:  # gates all get the same scale
        top = 1
    colour_map, bottom = ("RdBu_r", -top) if (value < 0).any() else ("viridis", 0)
    extent = (-0.5, count - 0.5, units - 0.5, -0.5)

    def draw(axes: "Axes") -> None:
        image = axes.imshow(
            value, colour_map, aspect="auto", interpolation="nearest", extent=extent, vmin=bottom, vmax=top
        )
        axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.025, 1)))
        axes.set_ylabel(translate("unit"))
        axes.set_yticks(sorted({0, units - 1}))
        _format_time_axis(axes, count, labels)

    return Panel(", ".join([f"{flow.title}: {flow.called(name)}", *remarks]), 1.6, draw, half=True)


def _mapped_values(flow: FlowData) -> list[str]:
    """The names of the values that get a heat map. Gates are preferred where there is no room for all."""
    filled = [name for name, value in flow.values.items() if value.size]
    chosen = sorted(filled, key=lambda name: name not in flow.gates)[:MOST_MAPS]
    return [name for name in filled if name in chosen]


def heat_maps(flow: FlowData, labels: Labels) -> list[Panel]:
    """A heat map for each of the step's variables, up to ``MOST_MAPS``."""
    return [_heat_map(flow, name, labels) for name in _mapped_values(flow)]


def omitted_values(flow: FlowData) -> str:
    """A sentence that names the values without a heat map; empty if there are none."""
    drawn = _mapped_values(flow)
    omitted = [name for name in flow.values if name not in drawn]
    return (
        translate("Not drawn, but in flow.values: {names}", names=", ".join(omitted))[:400] if omitted else ""
    )
