"""Typesetting the text of pictures: measuring it for the layout, and writing it as SVG.

The input is *marked text* from ``styles.MARKED``, in which control characters mark italics, subscripts and
superscripts. Widths come from the metrics of the embedded fonts, so they hold in every viewer.
"""

import re
from collections.abc import Iterator
from html import escape, unescape
from typing import NamedTuple

from loopgrad.show.figures import BLANK
from loopgrad.show.formulas.styles import END, ITALIC, SUBSCRIPT, SUPERSCRIPT
from loopgrad.show.pictures import fonts
from loopgrad.show.pictures.drawing import Block, Role

COLOURS: dict[Role, str] = {
    "formula": "#1b1f24",
    "value": "#14549c",
    "grad": "#b42318",
    "slope": "#1d6b3c",
    "note": "#57606a",
    "state": "#8250df",
}
FAMILY = f"{fonts.SERIF_FAMILY},'Times New Roman',Times,serif"
_SIZES: dict[Role, float] = {"formula": 18, "value": 15, "grad": 15, "slope": 16, "note": 15}
_LABEL_SIZE, _GAP = 16, 10
_SCRIPT = 0.75  # the relative size of a script; nested ones shrink no further, so that they stay readable
_SHIFTS = {SUBSCRIPT: 0.26, SUPERSCRIPT: -0.42}  # downward, in em
_BLANK_HEIGHT = 30  # pixels of a line that is to be filled in by hand
_SPACE_ABOVE, _SPACE_AROUND = 3, 5  # pixels of padding for a labelled block: above it, and in all


class _Run(NamedTuple):
    """A stretch of one style. ``shift`` lowers it, and it reaches from ``left`` to ``right``; all in em."""

    text: str
    scale: float
    shift: float
    italic: bool
    left: float
    right: float


class _OpenMark(NamedTuple):
    """A stretch of marked text that has been opened and not yet closed."""

    mark: str = ""
    shift: float = 0.0
    start: float = 0.0
    least_end: float = 0.0
    """Text after the stretch starts no further left than this, which matters when scripts are stacked."""


def _runs(marked: str) -> Iterator[_Run]:
    """Split marked text into runs of one style, each with its position.

    A character that the font lacks, such as a Korean one, comes from the viewer's fonts and gets a whole em.
    """
    stack = [_OpenMark()]
    just_closed = _OpenMark()
    x = 0.0
    for part in filter(None, re.split(f"([{SUBSCRIPT}{SUPERSCRIPT}{ITALIC}{END}])", marked)):
        current = stack[-1]
        scale = _SCRIPT if any(each.mark in _SHIFTS for each in stack) else 1.0
        if part == END:
            x, just_closed = max(x, current.least_end), stack.pop()
            continue
        if part == ITALIC or part in _SHIFTS:
            is_stacked = {just_closed.mark, part} == {SUBSCRIPT, SUPERSCRIPT}  # one script over the other
            start = just_closed.start if is_stacked else x
            stack.append(_OpenMark(part, current.shift + _SHIFTS.get(part, 0) * scale, start, least_end=x))
            x = start
        else:
            is_italic = current.mark == ITALIC
            advances = fonts.advances(fonts.ITALIC if is_italic else fonts.UPRIGHT)
            left, x = x, x + scale * sum(advances.get(c, 1.0) for c in part)
            yield _Run(part, scale, current.shift, is_italic, left, x)
        just_closed = _OpenMark()


def width(marked: str, size: float) -> float:
    """The width in pixels of marked text at the font size ``size``."""
    return size * max((run.right for run in _runs(marked)), default=0)


def wrapped(lines: list[str], most: float) -> list[str]:
    """Break lines of marked text before + and − signs, to keep each within ``most`` em if possible."""
    result: list[str] = []
    for marked in lines:
        first, *terms = re.split(r"(?<!\(1) (?=[+−] )", marked)  # (1 − z) stays whole
        result.append(first)
        for term in terms:
            is_inside_mark = sum(map(result[-1].count, (*_SHIFTS, ITALIC))) > result[-1].count(END)
            if is_inside_mark or width(f"{result[-1]} {term}", 1) <= most:
                result[-1] += f" {term}"
            else:
                result.append(term)
    return result


def style(markup: str) -> str:
    """CSS that embeds the fonts, cut down to the characters that ``markup`` uses."""
    slanted = "".join(re.findall('"italic">([^<]*)', markup))
    upright = "".join(re.findall(">([^<]+)", markup))
    return fonts.embedded(fonts.UPRIGHT, unescape(upright)) + fonts.embedded(fonts.ITALIC, slanted)


def line(marked: str, x: float, y: float, size: float, anchor: str) -> str:
    """An SVG text element with its baseline at ``y``, and its start, middle or end (``anchor``) at ``x``."""
    spans = []
    pen_x = pen_shift = 0.0  # SVG places each span relative to the end of the one before
    for run in _runs(marked):
        attributes = ""
        if run.left != pen_x:
            attributes += f' dx="{(run.left - pen_x) * size:.1f}"'
        if run.shift != pen_shift:
            attributes += f' dy="{(run.shift - pen_shift) * size:.1f}"'
        if run.scale != 1:
            attributes += f' font-size="{run.scale * size:.1f}"'
        if run.italic:
            attributes += ' font-style="italic"'
        spans.append(f"<tspan{attributes}>{escape(run.text)}</tspan>" if attributes else escape(run.text))
        pen_x, pen_shift = run.right, run.shift
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size:g}">{"".join(spans)}</text>'


class Stack:
    """Blocks set one under another, with a ``width`` and a ``height`` in pixels.

    The labelled blocks form one table, whose columns line up. The others are centred lines.
    """

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        labelled = [block for block in blocks if block.label]
        self._label_width = max((width(block.label, _LABEL_SIZE) + _GAP for block in labelled), default=0)
        self._column_widths: dict[int, float] = {}
        for block in labelled:
            for row in block.rows:
                for k, text in enumerate(row):
                    self._column_widths[k] = max(
                        self._column_widths.get(k, 0), width(text, _SIZES[block.role])
                    )
        gaps = _GAP * max(len(self._column_widths) - 1, 0)
        self._table_width = self._label_width + sum(self._column_widths.values()) + gaps
        lines = [
            width(row[0], _SIZES[block.role]) for block in blocks if not block.label for row in block.rows
        ]
        self.width = max([self._table_width, *lines])
        self.height = sum(map(_block_height, blocks))

    def svg(self, middle: float, top: float) -> str:
        """The blocks as SVG, centred on x = ``middle`` and starting at y = ``top``."""
        parts = []
        for block in self.blocks:
            texts = self._texts(block, middle, top)
            parts.append(f'<g class="{block.role}" fill="{COLOURS[block.role]}">{"".join(texts)}</g>')
            top += _block_height(block)
        return "".join(parts)

    def _texts(self, block: Block, middle: float, top: float) -> Iterator[str]:
        """Yield the SVG text elements of one block."""
        size, line_height = _SIZES[block.role], _line_height(block)
        left = middle - self._table_width / 2
        baseline = top + (_SPACE_ABOVE if block.label else 0) + line_height / 2 + 0.3 * size
        for i, row in enumerate(block.rows):
            x, y = left + self._label_width - _GAP, baseline + i * line_height
            for k, text in enumerate(row):
                if block.label:
                    x = x + _GAP + self._column_widths[k]
                    yield line(text, x, y, size, "end")
                else:
                    yield line(text, middle, y, size, "middle")
        if block.label:
            yield line(block.label, left, baseline, _LABEL_SIZE, "start")


def _line_height(block: Block) -> float:
    """The distance between a block's baselines. Formulas need more, for their scripts."""
    if any(BLANK in text for row in block.rows for text in row):
        return _BLANK_HEIGHT
    return _SIZES[block.role] * (1.42 if block.role in ("formula", "slope") else 1.12)


def _block_height(block: Block) -> float:
    return _line_height(block) * len(block.rows) + (_SPACE_AROUND if block.label else 0)
