"""A circuit as textbooks draw a cell: small boxes, and each state running straight through."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, note
from loopgrad.show.pictures.lettering import width, wrapped

NARROW = 10  # em, past which a formula in a box is wrapped
MOST_OPEN = 8  # variables of a cell of single numbers that has room to show them all


def is_crowded(circuit: Circuit) -> bool:
    """Whether the cells have too many numbers to be read with all of them in view."""
    inside = [variable for variable in circuit.variables if variable.cell]
    return len(inside) > MOST_OPEN or any(math.prod(variable.shape[1:]) > 1 for variable in inside)


def closed(
    full: Drawing, still: bool = False, longest: float = math.inf, ways: tuple[str, ...] = ("LR", "TB")
) -> Drawing:
    """Each cell becomes a panel under a shelf of what it is given, and each box's numbers become its card.

    In a ``still`` picture, which cannot open a card, the result and the weights keep their numbers. A box
    whose formula has over ``longest`` em holds only its name. ``ways`` are those in which a cell may run.
    """
    drawing = Drawing(ways=("TB",), shown=full.shown, across=4 if still else 10)
    for box in full.boxes.values():
        is_open = still and box.group is None and box.kind in ("input", "output")
        is_long = box.name and width("".join(box.title), 1) > longest
        title = [box.name] if is_long else wrapped(box.title, NARROW)
        drawing.add(box if is_open else replace(box, title=title, text={}, card=box))
    boxes, users = drawing.boxes, defaultdict(list)
    for arrow in full.arrows:
        source, target = boxes[arrow.source], boxes[arrow.target]
        if not arrow.is_loop:
            users[source.key].append(target.key)
            leaves = source.group not in (None, target.group)
            summary = [Block("formula", [[source.name]])] * leaves
            drawing.arrows.append(Arrow(source.key, target.key, summary=summary))
    _shelve(drawing, users)

    loops = [arrow for arrow in full.arrows if arrow.is_loop]
    paths = [(_path(users, loop.target, loop.source, boxes), loop) for loop in loops]
    for path, loop in sorted(paths, key=lambda pair: len(pair[0])):
        state = boxes[loop.source]
        drawing.add(end := Box(("next", loop.target), state.variable, "port", [state.name], {}, state.group))
        drawing.arrows.append(Arrow(state.key, end.key, is_state=True))
        taken = {key for lane in drawing.lanes for key in lane}
        drawing.lanes.append([key for key in (*path, end.key) if key not in taken])
        for arrow in drawing.arrows:
            arrow.is_state |= (arrow.source, arrow.target) == (loop.target, loop.source)

    cell: Any
    for cell in full.shown:
        way = "from the last to the first" if cell.reverse else "in turn"
        drawing.groups[cell] = {None: [note(f"one cell, which runs the {cell.steps:,} steps {way}")]}
        drawing.panels[cell] = ways
    drawing.captions = [*full.captions[: 2 * still], Block("state", [["state, from step to step"]])]
    drawing.captions += [x for x in full.captions[3:] if not x.rows[0][0].startswith("All steps share")]
    return drawing


def _shelve(drawing: Drawing, users: dict[Hashable, list[Hashable]]) -> None:
    """Group the boxes that come before every cell and feed nothing else, by the first cell that they feed."""
    boxes = drawing.boxes
    later = {key for key, box in boxes.items() if box.group is not None}
    for _ in range(len(boxes)):
        later |= {user for key in later for user in users[key]}
    for _ in range(len(boxes)):
        for key in [key for key, box in boxes.items() if box.group is None and key not in later]:
            groups = [boxes[user].group for user in users[key]]
            if groups and None not in groups:
                shelf = ("given", groups[0]) if groups[0] in drawing.shown else groups[0]
                boxes[key] = replace(boxes[key], group=shelf)
                drawing.groups[shelf] = {None: [note("given to the cell; all steps share the weights")]}
                drawing.panels[shelf] = ("TB",)


def _path(
    users: dict[Hashable, list[Hashable]], start: Hashable, end: Hashable, boxes: Any
) -> list[Hashable]:
    """A shortest way through one cell; just the two ends if there is none."""
    queue, seen = deque([[start]]), {start}
    while queue:
        if (path := queue.popleft())[-1] == end:
            return path
        steps = [key for key in users[path[-1]] if key not in seen and boxes[key].group == boxes[start].group]
        seen.update(steps)
        queue.extend([*path, key] for key in steps)
    return [start, end]
