"""Text in a picture: how much room it needs, and its SVG."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape, unescape
from typing import NamedTuple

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
_SCRIPT = 0.75  # also of a script's own scripts, which would otherwise be too small to read
_SHIFTS = {SUBSCRIPT: 0.26, SUPERSCRIPT: -0.42}


class _Run(NamedTuple):
    """A stretch of one style. ``shift`` lowers it, and it reaches from ``left`` to ``right``; all in em."""

    text: str
    scale: float
    shift: float
    italic: bool
    left: float
    right: float


def _runs(marked: str) -> Iterator[_Run]:
    """A character that the font lacks, as it does Korean ones, is the viewer's and is given a whole em."""
    stack = [("", 0.0, 0.0, 0.0)]  # each open mark, its shift, and where it starts and ends at the least
    x, ended = 0.0, stack[0]
    for part in filter(None, re.split(f"([{SUBSCRIPT}{SUPERSCRIPT}{ITALIC}{END}])", marked)):
        mark, shift, _, least = stack[-1]
        scale = _SCRIPT if any(each[0] in _SHIFTS for each in stack) else 1.0
        if part == END:
            x, ended = max(x, least), stack.pop()
            continue
        if part == ITALIC or part in _SHIFTS:
            start = ended[2] if {ended[0], part} == _SHIFTS.keys() else x  # one script stands over the other
            stack.append((part, shift + _SHIFTS.get(part, 0) * scale, start, x))
            x = start
        else:
            advances = fonts.advances(fonts.ITALIC if mark == ITALIC else fonts.UPRIGHT)
            left, x = x, x + scale * sum(advances.get(c, 1.0) for c in part)
            yield _Run(part, scale, shift, mark == ITALIC, left, x)
        ended = stack[0]


def width(marked: str, size: float) -> float:
    return size * max((run.right for run in _runs(marked)), default=0)


def wrapped(lines: list[str], most: float) -> list[str]:
    """Lines of at most ``most`` em, as far as breaks before the signs of sums allow."""
    found: list[str] = []
    for marked in lines:
        first, *terms = re.split(r"(?<!\(1) (?=[+−] )", marked)
        found.append(first)
        for term in terms:
            is_open = sum(map(found[-1].count, (*_SHIFTS, ITALIC))) > found[-1].count(END)
            if is_open or width(f"{found[-1]} {term}", 1) <= most:
                found[-1] += f" {term}"
            else:
                found.append(term)
    return found


def style(markup: str) -> str:
    """The style sheet with the letters that this SVG needs."""
    slanted = "".join(re.findall('"italic">([^<]*)', markup))
    upright = "".join(re.findall(">([^<]+)", markup))
    return fonts.embedded(fonts.UPRIGHT, unescape(upright)) + fonts.embedded(fonts.ITALIC, slanted)


def line(marked: str, x: float, y: float, size: float, anchor: str) -> str:
    spans, lowered, reached = [], 0.0, 0.0
    for text, scale, shift, italic, left, right in _runs(marked):
        style = f' dx="{(left - reached) * size:.1f}"' * (left != reached)
        style += f' dy="{(shift - lowered) * size:.1f}"' * (shift != lowered)
        style += f' font-size="{scale * size:.1f}"' * (scale != 1) + ' font-style="italic"' * italic
        spans.append(f"<tspan{style}>{escape(text)}</tspan>" if style else escape(text))
        lowered, reached = shift, right
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size:g}">{"".join(spans)}</text>'


@dataclass
class Stack:
    """Blocks one under another. Labelled ones share a column of labels and columns of numbers."""

    blocks: list[Block]

    def __post_init__(self) -> None:
        tables = [block for block in self.blocks if block.label]
        self.labels = max((width(block.label, _LABEL_SIZE) + _GAP for block in tables), default=0)
        self.columns: dict[int, float] = {}
        for block in tables:
            for row in block.rows:
                for k, text in enumerate(row):
                    self.columns[k] = max(self.columns.get(k, 0), self._width(block, text))
        self.table = self.labels + sum(self.columns.values()) + _GAP * max(len(self.columns) - 1, 0)
        lines = [self._width(block, row[0]) for block in self.blocks if not block.label for row in block.rows]
        self.width = max([self.table, *lines])
        self.height = sum(map(self._height, self.blocks))

    @staticmethod
    def _width(block: Block, text: str) -> float:
        return width(text, _SIZES[block.role])

    @staticmethod
    def _leading(block: Block) -> float:
        return _SIZES[block.role] * (1.42 if block.role in ("formula", "slope") else 1.12)

    def _height(self, block: Block) -> float:
        return self._leading(block) * len(block.rows) + 5 * bool(block.label)

    def svg(self, middle: float, top: float) -> str:
        parts, left = [], middle - self.table / 2
        for block in self.blocks:
            size, leading = _SIZES[block.role], self._leading(block)
            texts, first = [], top + 3 * bool(block.label) + leading / 2 + 0.3 * size
            for i, row in enumerate(block.rows):
                x = left + self.labels - _GAP
                for k, text in enumerate(row):
                    x = x + _GAP + self.columns[k] if block.label else middle
                    texts.append(line(text, x, first + i * leading, size, "end" if block.label else "middle"))
            if block.label:
                texts.append(line(block.label, left, first, _LABEL_SIZE, "start"))
            parts.append(f'<g class="{block.role}" fill="{COLOURS[block.role]}">{"".join(texts)}</g>')
            top += self._height(block)
        return "".join(parts)
