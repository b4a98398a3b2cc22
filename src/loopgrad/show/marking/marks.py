"""``Marks``, the result of ``Work.check``, and its table for a terminal and for a notebook."""

import io
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from loopgrad.show.language import translate, wrap
from loopgrad.show.marking import messages
from loopgrad.show.settings import Settings, presenting

# Styles are inline, and set no text colour, so they touch nothing else in a notebook and suit a dark theme.
_TABLE = "border-collapse: collapse; margin: 0; width: auto; font-size: min(1em, 2.9vw)"
_CELL = "padding: .2em .5em; white-space: pre; vertical-align: top; font-variant-numeric: tabular-nums"
_GREEN, _AMBER, _RED = "rgba(0, 158, 115, .2)", "rgba(230, 159, 0, .2)", "rgba(213, 60, 0, .25)"
_TINTS = {messages.RIGHT: _GREEN, messages.WRONG: _RED, messages.FIRST_SLIP: _RED}  # other marks are amber


class Line(NamedTuple):
    """One line of the table, as text: an answer at one step. ``correct`` is empty unless it is wrong."""

    step: str
    yours: str
    correct: str
    mark: str


class Row(NamedTuple):
    """The lines for one array, and the comment that goes under the table."""

    label: str
    lines: list[Line]
    comment: str


@dataclass(frozen=True, repr=False, eq=False)
class Marks:
    """The result of ``work.check``. It prints, and displays in a notebook, as a table with comments.

    It is true if it has ``passed``, so it can stand in an ``assert``.

    Attributes:
        passed: Whether there is at least one answer, and all are right.
        wrong: The names whose answers did not pass, in the order given. That includes blanks and unknown
            names.
        first_slip: The name of the wrong gradient that comes first in the backward pass, or None.
        summary: The sentences over the table.
        rows: The table's text, in the order of the backward pass.
        language: The code of the language that all this is in.

    Examples:
        >>> work = lg.explain(lambda x, y: x * y, 2.0, 5.0)
        >>> marks = work.check({"x": 5, "y": -2})
        >>> marks.passed, marks.wrong
        (False, ['y'])
        >>> marks.comments["y"]
        'The sign is wrong: this is the negative of the gradient.'
    """

    passed: bool
    wrong: list[str]
    first_slip: str | None
    summary: str
    rows: Sequence[Row]
    language: str = "en"

    def __bool__(self) -> bool:
        return self.passed

    @property
    def comments(self) -> dict[str, str]:
        """What is wrong with each answer that did not pass. An array in a pytree goes by its path."""
        return {row.label: row.comment for row in self.rows if row.comment}

    def _translate(self, template: str, **fields: object) -> str:
        with presenting(Settings(language=self.language)):
            return translate(template, **fields)

    def _grid(self) -> list[list[str]]:
        """The headings and then the lines, without the columns that are empty."""
        headings = messages.VARIABLE, messages.STEP, messages.YOURS, messages.CORRECT, messages.MARK
        grid = [list(map(self._translate, headings))]
        for row in self.rows:
            grid += [["" if i else row.label, *line] for i, line in enumerate(row.lines)]
        columns = [column for column in zip(*grid) if any(column[1:])]
        return [list(cells) for cells in zip(*columns)]

    def _sentences(self) -> list[str]:
        """The comments, with that on the first slip in front. One that several answers get is given once."""
        sharing = defaultdict(list)
        for name in sorted(self.comments, key=lambda name: name != self.first_slip):
            sharing[self.comments[name]].append(name)
        return [
            self._translate(messages.COMMENT, name=", ".join(names), comment=comment)
            for comment, names in sharing.items()
        ]

    def __str__(self) -> str:
        if not self.rows:
            return self.summary
        width = max(shutil.get_terminal_size(fallback=(110, 0)).columns, 80)
        headings, *lines = self._grid()
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for i, heading in enumerate(headings):
            table.add_column(
                heading, justify="right" if 0 < i < len(headings) - 1 else "left", overflow="fold"
            )
        for line in lines:
            table.add_row(*line)
        text = io.StringIO()
        console = Console(
            file=text, width=width, markup=False, emoji=False, force_jupyter=False, color_system=None
        )
        console.print(table)
        comments = [
            line for sentence in self._sentences() for line in wrap(sentence, width, later_indent="  ")
        ]
        return "\n".join([self.summary, *map(str.rstrip, text.getvalue().splitlines()), *comments])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        tints = {"": "none"} | {self._translate(mark): tint for mark, tint in _TINTS.items()}
        rows = []
        for i, cells in enumerate(self._grid()):
            tag, written = "td" if i else "th", []
            for j, text in enumerate(cells):
                style = f"{_CELL}; text-align: {'right' if 0 < j < len(cells) - 1 else 'left'}"
                if i and j == len(cells) - 1:
                    style += f"; background: {tints.get(text, _AMBER)}"
                written.append(f'<{tag} style="{style}">{escape(text)}</{tag}>')
            rows.append(f"<tr>{''.join(written)}</tr>")
        table = f'<table style="{_TABLE}">{"".join(rows)}</table>'
        comments = "".join(f'<p style="margin: .5em 0">{escape(text)}</p>' for text in self._sentences())
        return (
            '<div class="tex2jax_ignore mathjax_ignore" '  # a $ in a name is not mathematics
            f'lang="{self.language}" style="word-break: keep-all">'
            f'<p style="margin: .5em 0"><b>{escape(self.summary)}</b></p>'
            f'<div style="overflow-x: auto" tabindex="0">{table}</div>{comments}</div>'
        )
