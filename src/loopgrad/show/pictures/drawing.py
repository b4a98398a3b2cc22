"""A picture before it is laid out: boxes, arrows and what is written on them."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from loopgrad.show.figures import figure, grid, is_small, norm, shape_text

Role = Literal["formula", "value", "grad", "slope", "note", "state"]
MOST_ACROSS = 4


@dataclass
class Block:
    """Rows of text, in columns, after a label."""

    role: Role
    rows: list[list[str]]
    label: str = ""


Text = dict[int | None, list[Block]]
"""What is written at each step. Under None is what no step changes."""


@dataclass
class Box:
    key: Hashable
    variable: int
    kind: Literal["input", "constant", "computed", "output", "fold", "neuron", "heading", "panel", "port"]
    title: list[str]
    text: Text
    group: Hashable | None = None
    is_given: bool = False
    """Whether its value is known before its variable's turn in the forward pass."""
    column: int = 0
    inside: "Drawing | None" = None
    name: str = ""
    card: "Box | None" = None
    """The box with all its numbers, which a page shows on demand."""


@dataclass
class Arrow:
    source: Hashable
    target: Hashable
    text: Text = field(default_factory=dict)
    is_loop: bool = False
    is_state: bool = False
    summary: list[Block] = field(default_factory=list)
    """What it says when it is bundled with others, at the edge of a panel."""
    variable: int | None = None
    """The variable that it shows, if not that of its source."""


@dataclass
class Drawing:
    boxes: dict[Hashable, Box] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)
    groups: dict[Hashable, Text] = field(default_factory=dict)
    captions: list[Block] = field(default_factory=list)
    shown: dict[Hashable, int] = field(default_factory=dict)
    """For each group that is a whole cell, the step whose numbers are visible."""
    ways: tuple[str, ...] = ("LR", "TB")
    """How it may be laid out: left to right, top to bottom, or in ``columns``."""
    panels: dict[Hashable, tuple[str, ...]] = field(default_factory=dict)
    """The groups that are laid out apart, and how. Arrows from outside end at their edge."""
    rows: list[list[Hashable]] = field(default_factory=list)
    """Panels that stand side by side, in this order."""
    lanes: list[list[Hashable]] = field(default_factory=list)
    """Boxes that stand in a straight line, from one side of their panel to the other."""
    across: int = 0
    """The most boxes without arrows that stand side by side in a panel; 0 for any number."""

    def add(self, box: Box) -> None:
        self.boxes[box.key] = box

    def nested(self) -> "Drawing":
        """The same picture with each panel as one box."""
        outer = replace(self, boxes={}, arrows=[], panels={}, lanes=[], across=0)
        outer.groups = {key: text for key, text in self.groups.items() if key not in self.panels}
        inner = {key: Drawing(ways=ways, across=self.across) for key, ways in self.panels.items()}
        holder = {key: box.group if box.group in inner else key for key, box in self.boxes.items()}
        for key, box in self.boxes.items():
            if box.group in inner:
                inner[box.group].add(box)
                box = Box(box.group, -1, "panel", [], self.groups[box.group], inside=inner[box.group])
            outer.boxes[holder[key]] = box
        for lane in self.lanes:
            inner[holder[lane[-1]]].lanes.append(lane)
        bundles: dict[Any, Arrow] = {}
        for arrow in self.arrows:
            a, b = ends = holder[arrow.source], holder[arrow.target]
            if a == b or ends == (arrow.source, arrow.target):
                inner.get(a, outer).arrows.append(arrow)
            else:
                bundle = bundles.setdefault(ends, Arrow(a, b, {None: []}, is_state=arrow.is_state))
                bundle.text[None] += [
                    x for x in arrow.summary if x.role == "grad" or x not in bundle.text[None]
                ]
        outer.arrows += bundles.values()
        return outer


def note(words: str) -> Block:
    return Block("note", [[words]])


def numbers(role: Role, value: Any, label: str = "") -> Block:
    """The entries of a small array, or the shape and norm of a large one."""
    value = np.asarray(value)
    if not is_small(value.shape):
        shape = [[shape_text(value.shape)]] if role == "value" else []
        return Block(role, [*shape, [f"norm {figure(norm(value))}"]], label)
    rows = grid(value)
    if len(rows) == 1 and len(rows[0]) > MOST_ACROSS:
        entries, across = [f"{x}," for x in rows[0][:-1]] + rows[0][-1:], (len(rows[0]) + 1) // 2
        rows = [entries[:across], entries[across:]]
    return Block(role, [[entry.replace("-", "−") for entry in row] for row in rows], label)
