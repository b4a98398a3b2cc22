"""Making a drawing compact, as textbooks draw a cell: small boxes, and each state running straight through.

``Work.svg`` and the page use this when a cell has too many numbers to show at once.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace

from loopgrad.graph.core import ancestors
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.language import translate
from loopgrad.show.pictures.circuits import SHARED_WEIGHTS
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, note
from loopgrad.show.pictures.lettering import width, wrapped
from loopgrad.show.pictures.wording import cell_title

NARROW = 10  # em, past which a formula in a box is wrapped
MOST_OPEN = 8  # variables in a cell of single numbers that still shows all its numbers

_Users = dict[Hashable, list[Hashable]]
"""For the key of each box, the keys of the boxes that its arrows point to."""


def is_crowded(circuit: Circuit) -> bool:
    """Whether the cells have too many numbers to be read with all of them in view."""
    inside = [variable for variable in circuit.variables if variable.cell]
    return len(inside) > MOST_OPEN or any(math.prod(variable.shape[1:]) > 1 for variable in inside)


def compact(
    circuit: Circuit,
    full: Drawing,
    still: bool = False,
    longest: float = math.inf,
    ways: tuple[str, ...] = ("LR", "TB"),
) -> Drawing:
    """A version of ``full`` in which each cell is a panel under its inputs, and numbers are moved to cards.

    In a ``still`` picture, which cannot open a card, the result and the weights keep their numbers. A box
    whose formula is wider than ``longest`` em holds only its name. ``ways`` are the directions in which a
    cell may run.
    """
    drawing = Drawing(ways=("TB",), shown=full.shown, across=4 if still else 10)
    for box in full.boxes.values():
        if still and box.group is None and box.kind in ("input", "output"):
            drawing.add(box)
        else:
            is_long = box.name and width("".join(box.title), 1) > longest
            title = [box.name] if is_long else wrapped(box.title, NARROW)
            drawing.add(replace(box, title=title, text={}, card=box))
    users: _Users = defaultdict(list)
    for arrow in full.arrows:
        if not arrow.is_loop:
            source, target = drawing.boxes[arrow.source], drawing.boxes[arrow.target]
            users[source.key].append(target.key)
            leaves_cell = source.group not in (None, target.group)
            summary = [Block("formula", [[source.name]])] if leaves_cell else []
            drawing.arrows.append(Arrow(source.key, target.key, summary=summary))
    _group_cell_inputs(drawing, users)
    _straighten_loops(drawing, [arrow for arrow in full.arrows if arrow.is_loop], users)

    for cell in full.shown:
        assert isinstance(cell, Cell)
        if cell.reverse:
            words = translate(
                "one cell, which runs the {count:,} steps from the last to the first", count=cell.steps
            )
        else:
            words = translate("one cell, which runs the {count:,} steps in turn", count=cell.steps)
        drawing.groups[cell] = {None: [note(cell_title(circuit, cell, words))]}
        drawing.panels[cell] = ways
    # Slopes are not shown any more, and the panel of inputs now says that the weights are shared.
    drawing.captions = [x for x in full.captions if still and x.role in ("value", "grad")]
    drawing.captions.append(Block("state", [[translate("state, from step to step")]]))
    drawing.captions += [
        x for x in full.captions if x.role == "note" and x != note(translate(SHARED_WEIGHTS))
    ]
    return drawing


def _straighten_loops(drawing: Drawing, loops: list[Arrow], users: _Users) -> None:
    """Replace each state's loop arrow by a straight lane, from the old state to an exit on the far side."""
    paths = [_shortest_path(drawing, users, loop.target, loop.source) for loop in loops]
    for path, loop in sorted(zip(paths, loops), key=lambda pair: len(pair[0])):  # short paths choose first
        state = drawing.boxes[loop.source]
        port = Box(("next", loop.target), state.variable, "port", [state.name], {}, state.group)
        drawing.add(port)
        drawing.arrows.append(Arrow(state.key, port.key, is_state=True))
        taken = {key for lane in drawing.lanes for key in lane}
        drawing.lanes.append([key for key in (*path, port.key) if key not in taken])
        for arrow in drawing.arrows:
            if (arrow.source, arrow.target) == (loop.target, loop.source):
                arrow.is_state = True


def _group_cell_inputs(drawing: Drawing, users: _Users) -> None:
    """Put the boxes that only feed cells, such as weights, in a panel above the first cell that they feed."""
    boxes = drawing.boxes
    in_cells = [key for key, box in boxes.items() if box.group is not None]
    downstream = set(ancestors(in_cells, args_of=lambda key: users[key]))  # this walk follows the arrows
    for _ in range(len(boxes)):  # a box joins once all its users have, so this may take several rounds
        for key in [key for key, box in boxes.items() if box.group is None and key not in downstream]:
            groups = [boxes[user].group for user in users[key]]
            if groups and None not in groups:
                panel = ("given", groups[0]) if groups[0] in drawing.shown else groups[0]
                boxes[key] = replace(boxes[key], group=panel)
                drawing.groups[panel] = {
                    None: [note(translate("given to the cell; all steps share the weights"))]
                }
                drawing.panels[panel] = ("TB",)


def _shortest_path(drawing: Drawing, users: _Users, start: Hashable, end: Hashable) -> list[Hashable]:
    """The boxes on a shortest path from ``start`` to ``end`` in one cell; just those two if there is none."""
    cell = drawing.boxes[start].group
    queue, seen = deque([[start]]), {start}
    while queue:
        path = queue.popleft()
        if path[-1] == end:
            return path
        following = [key for key in users[path[-1]] if key not in seen and drawing.boxes[key].group == cell]
        seen.update(following)
        queue.extend([*path, key] for key in following)
    return [start, end]
