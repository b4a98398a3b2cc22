"""What a task shows of its trained model on the validation part, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

import numpy as np

from loopgrad.show import plots
from loopgrad.show.plots import Panel, line, short

MOST_CLASSES = 24
COLOURS = ["#222222", "#0072b2", "#e69f00", "#009e73"]


class Picture(Protocol):
    """A part of the report that a task adds."""

    def html(self) -> str: ...


@dataclass(frozen=True)
class Confusion:
    labels: Sequence[str]
    actual: np.ndarray  # indices into the labels
    predicted: np.ndarray

    def html(self) -> str:
        return _confusion(self)


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    lines: dict[str, tuple[np.ndarray, np.ndarray]]  # name: (x, y)

    def html(self) -> str:
        return plots.figures([_curves(self)])


def _curves(curves: Curves) -> Panel:
    def draw(axes: Any) -> None:
        for (name, (x, y)), colour in zip(curves.lines.items(), COLOURS):
            line(axes, x, y, color=colour, label=short(name, 44))
        axes.set(xlabel=short(curves.x_label, 40), ylabel=short(curves.y_label, 30))
        few_ticks(axes)

    return Panel(curves.title, 3.0, draw)


def few_ticks(axes: Any) -> None:
    """As many as a narrow figure has room for."""
    most, locator = int(axes.figure.get_figwidth()) + 1, axes.xaxis.get_major_locator()
    if hasattr(locator, "maxticks"):  # of dates
        locator.minticks, locator.maxticks = 2, dict.fromkeys(locator.maxticks, most + 1)
    else:
        locator.set_params(nbins=most)


def html_table(label: str, headings: list[str], rows: list[str]) -> str:
    """It scrolls where it does not fit, by key too."""
    rows = ["".join(f"<th>{heading}</th>" for heading in headings), *rows]
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="table" tabindex="0" role="region" aria-label="{label}"><table>{table}</table></div>'


def _confusion(confusion: Confusion) -> str:
    actual, predicted = confusion.actual, confusion.predicted
    sizes = np.bincount(actual, minlength=len(confusion.labels))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_CLASSES])
    names, rare = [escape(confusion.labels[code]) for code in shown], len(shown)
    place = np.full(len(sizes), rare)
    place[shown] = np.arange(rare)
    # The rarer classes share a row, but two columns, so that a mistake among them is off the diagonal.
    columns = place[predicted] + ((place[predicted] == rare) & (predicted != actual))
    is_folded = rare < len(sizes)
    counts = np.zeros((rare + is_folded, rare + 2 * is_folded), int)
    np.add.at(counts, (place[actual], columns), 1)
    rows = []
    for i, (name, row) in enumerate(zip([*names, f"{len(sizes) - rare:,} rarer classes"], counts)):
        cells = (
            f'<td style="background: rgba({"86, 180, 233" if i == j else "230, 159, 0"}, '
            f'{np.sqrt(count / max(row.sum(), 1)):.2f})">{count or ""}</td>'
            for j, count in enumerate(row)
        )
        rows.append(f"<th>{name}</th>{''.join(cells)}")
    headings = ["actual \\ predicted", *names, *["the right rarer class", "a wrong rarer class"] * is_folded]
    table = html_table("The confusion matrix", headings, rows)
    return (
        f"<h2>Confusion matrix, on the validation part</h2>{table}"
        '<p class="note">Blue is right, orange is wrong; darker is a larger share of the row.</p>'
    )
