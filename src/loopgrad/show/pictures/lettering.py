"""Text in a picture: how much room it needs, and its SVG."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape, unescape

from loopgrad.show.formulas.styles import END, ITALIC, SUBSCRIPT, SUPERSCRIPT
from loopgrad.show.pictures import fonts
from loopgrad.show.pictures.drawing import Block, Role

COLOURS: dict[Role, str] = {
    "formula": "#1b1f24",
    "value": "#14549c",
    "grad": "#b42318",
    "slope": "#1d6b3c",
    "note": "#57606a",
}
FAMILY = f"{fonts.SERIF_FAMILY},'Times New Roman',Times,serif"
_SIZES: dict[Role, float] = {"formula": 18, "value": 15, "grad": 15, "slope": 16, "note": 15}
_LABEL_SIZE, _GAP = 16, 10
_SCRIPT = 0.75  # also of a script's own scripts, which would otherwise be too small to read
_SHIFTS = {SUBSCRIPT: 0.26, SUPERSCRIPT: -0.4}


def _runs(marked: str) -> Iterator[tuple[str, float, float, bool]]:
    """Each stretch of one style: its text, its scale, how far it is lowered, and whether it is italic."""
    stack = [(1.0, 0.0, False)]
    for part in re.split(f"([{SUBSCRIPT}{SUPERSCRIPT}{ITALIC}{END}])", marked):
        scale, shift, italic = stack[-1]
        if part == END:
            stack.pop()
        elif part == ITALIC:
            stack.append((scale, shift, True))
        elif part in _SHIFTS:
            stack.append((_SCRIPT, shift + _SHIFTS[part] * scale, False))
        elif part:
            yield part, scale, shift, italic


def width(marked: str, size: float) -> float:
    """A character that the font lacks, as it does Korean ones, is the viewer's and is given a whole em."""
    return size * sum(
        scale * fonts.advances(fonts.ITALIC if italic else fonts.UPRIGHT).get(c, 1.0)
        for text, scale, _, italic in _runs(marked)
        for c in text
    )


def style(markup: str) -> str:
    """The style sheet with the letters that this SVG needs."""
    slanted = "".join(re.findall('"italic">([^<]*)', markup))
    upright = "".join(re.findall(">([^<]+)", markup))
    return fonts.embedded(fonts.UPRIGHT, unescape(upright)) + fonts.embedded(fonts.ITALIC, slanted)


def line(marked: str, x: float, y: float, size: float, anchor: str) -> str:
    spans, lowered = [], 0.0
    for text, scale, shift, italic in _runs(marked):
        style = f' dy="{(shift - lowered) * size:.1f}"' * (shift != lowered)
        style += f' font-size="{scale * size:.1f}"' * (scale != 1) + ' font-style="italic"' * italic
        spans.append(f"<tspan{style}>{escape(text)}</tspan>" if style else escape(text))
        lowered = shift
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
