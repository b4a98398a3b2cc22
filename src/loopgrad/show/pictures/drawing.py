"""``Drawing``: the boxes, arrows and text of a picture, before anything has a position.

Boxes and groups are identified by keys, which may be any hashable values. A *group* is a frame round some
boxes. A *panel* is a group that is laid out on its own, and then placed like one large box.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.show.figures import entry_grid, format_number, is_small, norm, shape_text
from loopgrad.show.language import translate

Role = Literal["formula", "value", "grad", "slope", "note", "state"]
"""What a piece of text is, which decides its colour and size."""
BoxKind = Literal["input", "constant", "computed", "output", "fold", "neuron", "heading", "panel", "port"]
MOST_ACROSS = 4  # entries of a vector in one row; a longer one takes two
NO_VARIABLE = -1


@dataclass
class Block:
    """A small table of text in one colour, with an optional label on its left."""

    role: Role
    rows: list[list[str]]
    label: str = ""


Text = dict[int | None, list[Block]]
"""The blocks to show at each time step. Text that is the same at all steps has the key None."""


@dataclass
class Box:
    """A node of a picture, which usually shows one variable: its formula as ``title``, then its numbers."""

    key: Hashable
    variable: int
    """The variable's position in ``Circuit.variables``, which the page uses, or ``NO_VARIABLE``."""
    kind: BoxKind
    title: list[str]
    text: Text
    group: Hashable | None = None
    is_given: bool = False
    """Whether its value is known before its variable's turn in the forward pass."""
    column: int = 0
    """Which column it stands in, in a picture of neurons."""
    inside: "Drawing | None" = None
    """The content of a box that stands for a panel."""
    name: str = ""
    """The variable's bare name, for where the title is too long."""
    card: "Box | None" = None
    """The same box with all its numbers, which a page shows on demand."""


@dataclass
class Arrow:
    """An edge between the boxes with the keys ``source`` and ``target``, with ``text`` as its label."""

    source: Hashable
    target: Hashable
    text: Text = field(default_factory=dict)
    is_loop: bool = False
    """Whether it runs backward, from a cell's new state to the next step's old state."""
    is_state: bool = False
    """Whether it carries a state, and so is highlighted."""
    summary: list[Block] = field(default_factory=list)
    """Its label when it is bundled with other arrows at the edge of a panel."""
    variable: int | None = None
    """The position of the variable that it shows, if that is not its source's."""


@dataclass
class Drawing:
    """Everything that a picture holds, with hints for its layout."""

    boxes: dict[Hashable, Box] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)
    groups: dict[Hashable, Text] = field(default_factory=dict)
    """The title of each group."""
    captions: list[Block] = field(default_factory=list)
    """The legend and the notes under the picture."""
    shown: dict[Hashable, int] = field(default_factory=dict)
    """For each group that is a whole cell, the step whose numbers are visible."""
    ways: tuple[str, ...] = ("LR", "TB")
    """The layouts to try in turn: "LR" (left to right), "TB" (top to bottom) or "columns"."""
    panels: dict[Hashable, tuple[str, ...]] = field(default_factory=dict)
    """The groups that are panels, each with its own ``ways``. Arrows from outside end at a panel's edge."""
    rows: list[list[Hashable]] = field(default_factory=list)
    """Panels that stand side by side, in this order."""
    lanes: list[list[Hashable]] = field(default_factory=list)
    """Boxes that stand in a straight line, from one side of their panel to the other."""
    across: int = 0
    """The most boxes without arrows that stand side by side in a panel; 0 for any number."""

    def add(self, box: Box) -> None:
        self.boxes[box.key] = box

    def nested(self) -> "Drawing":
        """The same picture with each panel as one box, which holds a drawing of its own.

        ``svg`` can then lay out each panel by itself, and place it in the outer picture as one box of known
        size.

        Arrows that cross a panel's edge are merged into one for each pair of ends.
        """
        outer = replace(self, boxes={}, arrows=[], panels={}, lanes=[], across=0)
        outer.groups = {key: text for key, text in self.groups.items() if key not in self.panels}
        panels = {key: Drawing(ways=ways, across=self.across) for key, ways in self.panels.items()}
        outer_key = {key: box.group if box.group in panels else key for key, box in self.boxes.items()}
        for box in self.boxes.values():
            if box.group in panels:
                panel = panels[box.group]
                panel.add(box)
                outer.add(Box(box.group, NO_VARIABLE, "panel", [], self.groups[box.group], inside=panel))
            else:
                outer.add(box)
        for lane in self.lanes:
            panels[outer_key[lane[-1]]].lanes.append(lane)
        bundles: dict[tuple[Hashable, Hashable], Arrow] = {}
        for arrow in self.arrows:
            source, target = ends = outer_key[arrow.source], outer_key[arrow.target]
            if source == target or ends == (arrow.source, arrow.target):  # it crosses no panel's edge
                panels.get(source, outer).arrows.append(arrow)
            else:
                bundle = bundles.setdefault(ends, Arrow(source, target, {None: []}, is_state=arrow.is_state))
                label = bundle.text[None]
                label += [block for block in arrow.summary if block.role == "grad" or block not in label]
        outer.arrows += bundles.values()
        return outer


def note(words: str) -> Block:
    """A block with one line of explanatory text."""
    return Block("note", [[words]])


def array_block(role: Role, value: Array, label: str = "") -> Block:
    """A block with the entries of a small array, or the shape and norm of a large one."""
    value = np.asarray(value)
    if not is_small(value.shape):
        shape = [[shape_text(value.shape)]] if role == "value" else []
        return Block(role, [*shape, [translate("norm {norm}", norm=format_number(norm(value)))]], label)
    rows = entry_grid(value)
    if len(rows) == 1 and len(rows[0]) > MOST_ACROSS:
        entries = [f"{x}," for x in rows[0][:-1]] + rows[0][-1:]  # commas, so that it is not read as a matrix
        across = (len(entries) + 1) // 2
        rows = [entries[:across], entries[across:]]
    return Block(role, [[entry.replace("-", "−") for entry in row] for row in rows], label)
