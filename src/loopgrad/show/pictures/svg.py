"""A drawing as SVG. It has no script or id and styles only itself, so any number can share a page."""

import math
import re
from collections.abc import Hashable
from html import escape

from loopgrad.show.formulas.styles import unmarked
from loopgrad.show.pictures import lettering
from loopgrad.show.pictures.columns import in_columns
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, Text, note
from loopgrad.show.pictures.layout import Point, Route, Size, Sizes, lay_out
from loopgrad.show.pictures.lettering import Stack

MARGIN, PADDING = 14, (10, 6)
_FILLS = {"input": "#eef5fd", "constant": "#f3f4f6", "output": "#fff6dd", "fold": "#f3f4f6"}
_INK, _STATE = "#6e7781", lettering.COLOURS["state"]
READABLE = 9.05  # pixels
_FRAME = 'rx="12" fill="#faf8ff" stroke="#d8cff0"'
_HALO = 'stroke="#fff" stroke-width="4" stroke-linejoin="round" paint-order="stroke"'


class _Label:
    """A text's versions for each step, in room that fits them all."""

    def __init__(self, text: Text, title: list[str] | None = None) -> None:
        heading = [Block("formula", [[line] for line in title])] if title else []
        self.stacks = {t: Stack(heading + blocks) for t, blocks in (text or {None: []}).items()}
        self.size: Size = (
            max(x.width for x in self.stacks.values()),
            max(x.height for x in self.stacks.values()),
        )

    def svg(self, middle: Point, shown: int | None, live: bool) -> str:
        parts = []
        for t, stack in self.stacks.items():
            text = stack.svg(middle[0], middle[1] - stack.height / 2)
            if t is None or (t == shown and not live):
                parts.append(text)
            elif live:
                hidden = ' display="none"' * (t != shown)
                parts.append(f'<g data-step="{t + 1}"{hidden}>{text}</g>')
        return "".join(parts)


class Picture:
    """A drawing laid out for a ``screen``; ``str`` gives its SVG.

    A ``live`` one is for a page, which brings the font. It also holds the cards and all steps, hidden.
    """

    def __init__(self, drawing: Drawing, screen: Size = (1200, 1000), live: bool = False) -> None:
        body, size = _body(drawing.nested(), live, screen)
        captions, caption_width, bottom = _captions(drawing.captions, size[1] + 26)
        self.width = math.ceil(max(size[0], caption_width)) + 2 * MARGIN
        self.height = math.ceil(bottom) + MARGIN + 8
        self.content, self.live = f"{body}\n{captions}", live
        self.name = ", ".join(
            unmarked(box.title[0]) for box in drawing.boxes.values() if box.kind == "output"
        )
        self.least_scale = READABLE / min(map(float, re.findall('font-size="(.*?)"', self.content)))
        self.fits = min(screen[0] / self.width, screen[1] / self.height) >= self.least_scale

    def __str__(self) -> str:
        style = "" if self.live else f"<style>{lettering.style(self.content)}</style>\n"
        role = f'role="group" data-least-scale="{self.least_scale:.4f}"' if self.live else 'role="img"'
        background = _rectangle(-MARGIN, -MARGIN, self.width, self.height, 'fill="#fff"')
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {_frame(-MARGIN, self.width, self.height)} {role} '
            f'aria-label="The circuit of {escape(self.name)}">\n{style}{background}\n{self.content}\n</svg>\n'
        )


def _frame(corner: int, width: int, height: int) -> str:
    size = f'width="{width}" height="{height}" viewBox="{corner} {corner} {width} {height}"'
    return f'{size} font-family="{lettering.FAMILY}" text-rendering="geometricPrecision"'


def _card(box: Box) -> str:
    text = {
        t: blocks if t is None else [*blocks, note(f"at step {t + 1:,}")] for t, blocks in box.text.items()
    }
    label = _Label(text, box.title)
    width, height = map(math.ceil, _outer(box, label.size))
    content = label.svg((width / 2, height / 2), None, True)
    return f'<svg class="card" display="none" {_frame(0, width, height)}>{content}</svg>'


def _body(drawing: Drawing, live: bool, screen: Size) -> tuple[str, Size]:
    contents = {key: _Label(box.text, box.title) for key, box in drawing.boxes.items()}
    labels = [_Label(arrow.text) for arrow in drawing.arrows]
    titles = {key: _Label(text) for key, text in drawing.groups.items()}
    panels = {key: _body(box.inside, live, screen) for key, box in drawing.boxes.items() if box.inside}
    boxes = {key: _outer(drawing.boxes[key], label.size) for key, label in contents.items()}
    for key, (_, (width, height)) in panels.items():
        boxes[key] = max(boxes[key][0], width + 2 * PADDING[0]), boxes[key][1] + height + PADDING[1]
    sizes = Sizes(boxes, [x.size for x in labels], {key: x.size for key, x in titles.items()})
    layout = in_columns(drawing, sizes) if drawing.ways == ("columns",) else lay_out(drawing, sizes, screen)

    def text(label: _Label, middle: Point, group: Hashable) -> str:
        return label.svg(middle, drawing.shown.get(group), live)

    parts = []
    for (left, top), (right, bottom), _ in layout.groups.values():
        parts.append(_rectangle(left, top, right - left, bottom - top, _FRAME))
    ends = [_ends(drawing, arrow) for arrow in drawing.arrows]
    for arrow, route, data in zip(drawing.arrows, layout.routes, ends):
        parts.append(f'<g class="arrow" {data}>{_arrow(arrow, route)}</g>')
    for arrow, route, label, data in zip(drawing.arrows, layout.routes, labels, ends):
        if route.label and label.size[0]:
            written = text(label, route.label, drawing.boxes[arrow.target].group)
            parts.append(f'<g class="label" {data}>{written}</g>')
    for key, (_, _, middle) in layout.groups.items():
        parts.append(f"<g {_HALO}>{text(titles[key], middle, key)}</g>")
    for key, box in drawing.boxes.items():
        (x, y), (width, height) = layout.boxes[key], boxes[key]
        if key in panels:
            (body, inner), title, top = panels[key], contents[key], y - height / 2
            parts.append(_rectangle(x - width / 2, top, width, height, _FRAME))
            parts.append(text(title, (x, top + PADDING[1] + title.size[1] / 2), None))
            corner = f"{x - inner[0] / 2:.1f} {top + title.size[1] + 2 * PADDING[1]:.1f}"
            parts.append(f'<g transform="translate({corner})">{body}</g>')
        else:
            data = f'data-variable="{box.variable}"' + ' data-given=""' * box.is_given
            inside = _shape(box, (x, y), boxes[key]) + text(contents[key], (x, y), box.group)
            if live and box.kind != "port":
                data += ' tabindex="0" role="button"'
                inside += _card(box.card) if box.card else ""
            parts.append(f'<g class="box" {data}>{inside}</g>')
    return "\n".join(parts), layout.size


def _outer(box: Box, size: Size) -> Size:
    if box.kind == "neuron":
        return (max(math.hypot(*size), 36) + 4,) * 2
    across, up = PADDING if box.text else (7, 3)
    return size[0] + 2 * across, size[1] + 2 * up


def _ends(drawing: Drawing, arrow: Arrow) -> str:
    source = drawing.boxes[arrow.source].variable if arrow.variable is None else arrow.variable
    return f'data-source="{source}" data-target="{drawing.boxes[arrow.target].variable}"'


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'


def _shape(box: Box, middle: Point, size: Size) -> str:
    if box.kind in ("heading", "port"):
        return ""
    dashes = ' stroke-dasharray="5 3"' * (box.kind == "fold")
    style = f'fill="{_FILLS.get(box.kind, "#fff")}" stroke="{_INK}"{dashes}'
    if box.kind == "neuron":
        return f'<circle cx="{middle[0]:.1f}" cy="{middle[1]:.1f}" r="{size[0] / 2:.1f}" {style}/>'
    return _rectangle(middle[0] - size[0] / 2, middle[1] - size[1] / 2, *size, f'rx="7" {style}')


def _arrow(arrow: Arrow, route: Route) -> str:
    colour = _STATE if arrow.is_state else _INK
    start, *rest = [f"{x:.1f},{y:.1f}" for x, y in route.curve]
    style = f'stroke-width="{2 if arrow.is_state else 1.2}"' + ' stroke-dasharray="7 4"' * arrow.is_loop
    (x, y), tip = route.curve[-1], route.tip
    across = (tip[1] - y) * 0.38, (x - tip[0]) * 0.38
    corners = [tip, (x + across[0], y + across[1]), (x - across[0], y - across[1])]
    head = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
    path = f'<path d="M{start} C{" ".join(rest)}" fill="none" stroke="{colour}" {style}/>'
    return f'{path}<polygon points="{head}" fill="{colour}"/>'


def _captions(captions: list[Block], y: float) -> tuple[str, float, float]:
    """The legend on one line and each note on its own: their SVG, their width and where they end."""
    parts, x, widest = [], 0.0, 0.0
    for block in captions:
        words = block.rows[0][0] if block.role == "note" else f"■ {block.rows[0][0]}"
        if block.role == "note":
            x, y = 0, y + 18
        parts.append(
            f'<g fill="{lettering.COLOURS[block.role]}">{lettering.line(words, x, y, 15, "start")}</g>'
        )
        widest = max(widest, x := x + lettering.width(words, 15) + 12)
    return "".join(parts), widest, y
