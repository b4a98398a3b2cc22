"""Rendering a ``Drawing`` as SVG: measuring its text, laying it out, and writing the shapes.

The SVG has no script or id and styles only itself, so any number of pictures can share a page. Its classes
and ``data-`` attributes are what ``page.js`` works on.
"""

import math
import re
from html import escape

from loopgrad.show import settings
from loopgrad.show.formulas.styles import unmarked
from loopgrad.show.language import translate
from loopgrad.show.pictures import lettering
from loopgrad.show.pictures.columns import in_columns
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, Text, note
from loopgrad.show.pictures.layout import Point, Route, Size, Sizes, lay_out
from loopgrad.show.pictures.lettering import Stack

MARGIN, PADDING = 14, (10, 6)
_FILLS = {"input": "#eef5fd", "constant": "#f3f4f6", "output": "#fff6dd", "fold": "#f3f4f6"}
_INK, _STATE = "#6e7781", lettering.COLOURS["state"]
READABLE = 9.05  # pixels: the smallest font size that a page shrinks text to
_CAPTION_SIZE, _CAPTION_LINE_HEIGHT, _CAPTION_GAP = 15, 18, 12
_HEAD_WIDTH = 0.38  # of each half of an arrowhead, as a share of its length
_FRAME = 'rx="12" fill="#faf8ff" stroke="#d8cff0"'
_HALO = 'stroke="#fff" stroke-width="4" stroke-linejoin="round" paint-order="stroke"'


class _Label:
    """The text of a box, an arrow or a group, with a version for each step, and a size that fits them all."""

    def __init__(self, text: Text, title: list[str] | None = None) -> None:
        heading = [Block("formula", [[line] for line in title])] if title else []
        self.stacks = {t: Stack(heading + blocks) for t, blocks in (text or {None: []}).items()}
        self.size: Size = (
            max(x.width for x in self.stacks.values()),
            max(x.height for x in self.stacks.values()),
        )

    def svg(self, middle: Point, shown: int | None, live: bool) -> str:
        """The version for step ``shown``, centred on ``middle``.

        A ``live`` picture also has the others, hidden.
        """
        parts = []
        for t, stack in self.stacks.items():
            text = stack.svg(middle[0], middle[1] - stack.height / 2)
            if t is None or (t == shown and not live):
                parts.append(text)
            elif live:
                hidden = "" if t == shown else ' display="none"'
                parts.append(f'<g data-step="{t + 1}"{hidden}>{text}</g>')
        return "".join(parts)


class Picture:
    """A drawing that is laid out for a ``screen`` of some width and height. ``str`` gives its SVG.

    A ``live`` picture is for the page, which embeds the font itself. It also holds the cards and the numbers
    of all steps, hidden until the page's script shows them.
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
        """The smallest zoom factor at which all text is still readable."""
        self.fits = min(screen[0] / self.width, screen[1] / self.height) >= self.least_scale
        """Whether the whole picture is readable on the screen."""

    def __str__(self) -> str:
        style = "" if self.live else f"<style>{lettering.style(self.content)}</style>\n"
        role = f'role="group" data-least-scale="{self.least_scale:.4f}"' if self.live else 'role="img"'
        background = _rectangle(-MARGIN, -MARGIN, self.width, self.height, 'fill="#fff"')
        attributes = _root_attributes(-MARGIN, self.width, self.height)
        label = escape(translate("The circuit of {name}", name=self.name))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {attributes} {role} '
            f'aria-label="{label}">\n{style}{background}\n{self.content}\n</svg>\n'
        )


def _root_attributes(corner: int, width: int, height: int) -> str:
    """The size, view box and font of an svg element whose top left corner is at ``(corner, corner)``."""
    language = settings.current().language  # by which a viewer chooses a font for letters that ours lack
    size = f'width="{width}" height="{height}" viewBox="{corner} {corner} {width} {height}"'
    return f'{size} font-family="{lettering.FAMILY}" text-rendering="geometricPrecision" lang="{language}"'


def _card(box: Box) -> str:
    """A hidden SVG with all the numbers of a box, which the page shows when the box is chosen."""
    text = {
        t: blocks if t is None else [*blocks, note(translate("at step {step:,}", step=t + 1))]
        for t, blocks in box.text.items()
    }
    label = _Label(text, box.title)
    width, height = map(math.ceil, _box_size(box, label.size))
    content = label.svg((width / 2, height / 2), None, True)
    return f'<svg class="card" display="none" {_root_attributes(0, width, height)}>{content}</svg>'


def _body(drawing: Drawing, live: bool, screen: Size) -> tuple[str, Size]:
    """Lay out a drawing whose panels are nested, and return its SVG elements and its size."""
    contents = {key: _Label(box.text, box.title) for key, box in drawing.boxes.items()}
    labels = [_Label(arrow.text) for arrow in drawing.arrows]
    titles = {key: _Label(text) for key, text in drawing.groups.items()}
    panels = {key: _body(box.inside, live, screen) for key, box in drawing.boxes.items() if box.inside}
    box_sizes = {key: _box_size(drawing.boxes[key], label.size) for key, label in contents.items()}
    for key, (_, (width, height)) in panels.items():  # a panel's box holds its title, then its drawing
        title_width, title_height = box_sizes[key]
        box_sizes[key] = max(title_width, width + 2 * PADDING[0]), title_height + height + PADDING[1]
    sizes = Sizes(box_sizes, [x.size for x in labels], {key: x.size for key, x in titles.items()})
    layout = in_columns(drawing, sizes) if drawing.ways == ("columns",) else lay_out(drawing, sizes, screen)

    # Later elements are painted over earlier ones.
    parts = []
    for (left, top), (right, bottom), _ in layout.groups.values():
        parts.append(_rectangle(left, top, right - left, bottom - top, _FRAME))
    parts += _arrows_and_labels(drawing, layout.routes, labels, live)
    for key, frame in layout.groups.items():
        parts.append(f"<g {_HALO}>{titles[key].svg(frame.title, drawing.shown.get(key), live)}</g>")
    for key, box in drawing.boxes.items():
        middle, size = layout.boxes[key], box_sizes[key]
        if key in panels:
            parts += _panel(contents[key], *panels[key], middle, size)
        else:
            parts.append(
                _box(box, contents[key].svg(middle, drawing.shown.get(box.group), live), middle, size, live)
            )
    return "\n".join(parts), layout.size


def _arrows_and_labels(drawing: Drawing, routes: list[Route], labels: list[_Label], live: bool) -> list[str]:
    """The SVG of all arrows and then of all their labels, so that no line is painted over a label."""
    lines, texts = [], []
    for arrow, route, label in zip(drawing.arrows, routes, labels):
        data = _end_attributes(drawing, arrow)
        lines.append(f'<g class="arrow" {data}>{_arrow(arrow, route)}</g>')
        if route.label and label.size[0]:
            shown = drawing.shown.get(drawing.boxes[arrow.target].group)
            texts.append(f'<g class="label" {data}>{label.svg(route.label, shown, live)}</g>')
    return lines + texts


def _panel(title: _Label, body: str, body_size: Size, middle: Point, size: Size) -> list[str]:
    """The SVG of a panel of this ``size``: its frame, its title, and its own drawing moved into place."""
    (x, y), (width, height) = middle, size
    top, title_height = y - height / 2, title.size[1]
    corner = f"{x - body_size[0] / 2:.1f} {top + title_height + 2 * PADDING[1]:.1f}"
    return [
        _rectangle(x - width / 2, top, width, height, _FRAME),
        title.svg((x, top + PADDING[1] + title_height / 2), shown=None, live=False),
        f'<g transform="translate({corner})">{body}</g>',
    ]


def _box(box: Box, text: str, middle: Point, size: Size, live: bool) -> str:
    """The SVG of a box round its typeset ``text``. In a live picture it is a button, and holds its card."""
    attributes = f'data-variable="{box.variable}"'
    if box.is_given:
        attributes += ' data-given=""'
    content = _shape(box, middle, size) + text
    if live and box.kind != "port":
        attributes += ' tabindex="0" role="button"'
        if box.card:
            content += _card(box.card)
    return f'<g class="box" {attributes}>{content}</g>'


def _box_size(box: Box, size: Size) -> Size:
    """The size of a box round text of this ``size``. A neuron is a circle through the text's corners."""
    if box.kind == "neuron":
        diameter = max(math.hypot(*size), 36) + 4
        return diameter, diameter
    across, up = PADDING if box.text else (7, 3)
    return size[0] + 2 * across, size[1] + 2 * up


def _end_attributes(drawing: Drawing, arrow: Arrow) -> str:
    """The attributes that tell the page which two variables an arrow joins."""
    source = drawing.boxes[arrow.source].variable if arrow.variable is None else arrow.variable
    return f'data-source="{source}" data-target="{drawing.boxes[arrow.target].variable}"'


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'


def _shape(box: Box, middle: Point, size: Size) -> str:
    """The outline of a box: a circle for a neuron, none for a heading or a port, or else a rectangle."""
    if box.kind in ("heading", "port"):
        return ""
    dashes = ' stroke-dasharray="5 3"' if box.kind == "fold" else ""
    style = f'fill="{_FILLS.get(box.kind, "#fff")}" stroke="{_INK}"{dashes}'
    if box.kind == "neuron":
        return f'<circle cx="{middle[0]:.1f}" cy="{middle[1]:.1f}" r="{size[0] / 2:.1f}" {style}/>'
    return _rectangle(middle[0] - size[0] / 2, middle[1] - size[1] / 2, *size, f'rx="7" {style}')


def _arrow(arrow: Arrow, route: Route) -> str:
    """The SVG of an arrow's curve and its head."""
    colour = _STATE if arrow.is_state else _INK
    style = 'stroke-width="2"' if arrow.is_state else 'stroke-width="1.2"'
    if arrow.is_loop:
        style += ' stroke-dasharray="7 4"'
    start, *rest = [f"{x:.1f},{y:.1f}" for x, y in route.curve]
    path = f'<path d="M{start} C{" ".join(rest)}" fill="none" stroke="{colour}" {style}/>'
    (x, y), (tip_x, tip_y) = route.curve[-1], route.tip
    dx, dy = (tip_y - y) * _HEAD_WIDTH, (x - tip_x) * _HEAD_WIDTH  # at right angles to the arrow
    corners = [route.tip, (x + dx, y + dy), (x - dx, y - dy)]
    head = " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)
    return f'{path}<polygon points="{head}" fill="{colour}"/>'


def _captions(captions: list[Block], y: float) -> tuple[str, float, float]:
    """Set the legend on one line at ``y``, and each note under it.

    Returns the SVG, its width and its last y.
    """
    parts, x, widest = [], 0.0, 0.0
    for block in captions:
        words = block.rows[0][0]
        if block.role == "note":
            x, y = 0, y + _CAPTION_LINE_HEIGHT
        else:
            words = f"■ {words}"
        text = lettering.line(words, x, y, _CAPTION_SIZE, "start")
        parts.append(f'<g fill="{lettering.COLOURS[block.role]}">{text}</g>')
        x = x + lettering.width(words, _CAPTION_SIZE) + _CAPTION_GAP
        widest = max(widest, x)
    return "".join(parts), widest, y
