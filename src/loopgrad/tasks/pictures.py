"""The pictures that a task adds to the training report. Each holds plain data and writes its own HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

import numpy as np

from loopgrad.show import plots
from loopgrad.show.plots import Panel, line, short

COLOURS = ["#222222", "#0072b2", "#e69f00", "#009e73"]  # told apart with any colour vision
BASELINE_STYLE: dict[str, Any] = {"color": "#a0509a", "linestyle": "dashed", "linewidth": 1, "markersize": 2}
LONGEST_HEADING = 12  # characters of a class's name over a column; with a longer one, classes are numbered
MOST_CLASSES = 24  # that a confusion matrix shows one by one
_RIGHT_RGB, _WRONG_RGB = "86, 180, 233", "230, 159, 0"


class Picture(Protocol):
    """A section of the report."""

    def html(self) -> str: ...


@dataclass(frozen=True)
class Curves:
    """A plot of up to four lines, each given by its name as ``(x, y)``, under a ``note``.

    A ``baseline`` is one more line, which is dashed.
    """

    title: str
    x_label: str
    y_label: str
    lines: dict[str, tuple[np.ndarray, np.ndarray]]
    baseline: tuple[np.ndarray, np.ndarray] | None = None
    note: str = ""

    def html(self) -> str:
        def draw(axes: Any) -> None:
            for (name, (x, y)), colour in zip(self.lines.items(), COLOURS):
                line(axes, x, y, color=colour, label=short(name, 44))
            if self.baseline is not None:
                line(axes, *self.baseline, label="baseline", **BASELINE_STYLE)
            axes.set(xlabel=short(self.x_label, 40), ylabel=short(self.y_label, 30))
            few_ticks(axes)

        note = f'<p class="score">{escape(self.note)}</p>' if self.note else ""
        return note + plots.figures([Panel(self.title, 3.0, draw)])


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix. ``actual`` and ``predicted`` hold an index into ``labels`` for each row."""

    labels: Sequence[str]
    actual: np.ndarray
    predicted: np.ndarray

    def html(self) -> str:
        row_names, column_names, counts = self._counts()
        key = "Blue is right, orange is wrong; darker is a larger share of the row."
        classes = range(min(len(self.labels), MOST_CLASSES))
        if any(len(row_names[i]) > LONGEST_HEADING for i in classes):
            key += " A column has the number of its class's row."
            for i in classes:
                row_names[i], column_names[i] = f"{i + 1}. {row_names[i]}", str(i + 1)
        rows = []
        for i, (name, row) in enumerate(zip(row_names, counts)):
            cells = [f'<th scope="row">{escape(name)}</th>']
            for j, count in enumerate(row):
                rgb, opacity = _RIGHT_RGB if i == j else _WRONG_RGB, np.sqrt(count / max(row.sum(), 1))
                cells.append(f'<td style="background: rgba({rgb}, {opacity:.2f})">{count or ""}</td>')
            rows.append("".join(cells))
        table = html_table("The confusion matrix", ["actual \\ predicted", *map(escape, column_names)], rows)
        return f'<h2>Confusion matrix, on the validation part</h2>{table}<p class="note">{key}</p>'

    def _counts(self) -> tuple[list[str], list[str], np.ndarray]:
        """The names of the rows and of the columns, and the matrix, with the rarer classes pooled.

        Those share a row but have two columns, so that a mistake among them lies off the diagonal.
        """
        sizes = np.bincount(self.actual, minlength=len(self.labels))
        shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_CLASSES])
        row_names = [self.labels[code] for code in shown]
        column_names, pooled = list(row_names), len(shown)
        if pooled < len(sizes):
            row_names.append(f"{len(sizes) - pooled:,} rarer classes")
            column_names += ["the right rarer class", "a wrong rarer class"]
        place = np.full(len(sizes), pooled)
        place[shown] = np.arange(pooled)
        is_wrong_rarer = (place[self.predicted] == pooled) & (self.predicted != self.actual)
        counts = np.zeros((len(row_names), len(column_names)), int)
        np.add.at(counts, (place[self.actual], place[self.predicted] + is_wrong_rarer), 1)
        return row_names, column_names, counts


def few_ticks(axes: Any) -> None:
    """Limits the ticks on the x axis of Matplotlib axes to as many as the figure's width has room for."""
    most, locator = int(axes.figure.get_figwidth()) + 1, axes.xaxis.get_major_locator()
    if hasattr(locator, "maxticks"):  # an axis of dates
        locator.minticks, locator.maxticks = 2, dict.fromkeys(locator.maxticks, most + 1)
    else:
        locator.set_params(nbins=most)


def html_table(label: str, headings: list[str], rows: list[str]) -> str:
    """A table that scrolls, by keyboard too, where it does not fit.

    Args:
        label: Its name for screen readers.
        headings: Each column's heading, already escaped.
        rows: Each row's cells, as HTML.
    """
    rows = ["".join(f"<th>{heading}</th>" for heading in headings), *rows]
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="table" tabindex="0" role="region" aria-label="{label}"><table>{table}</table></div>'
