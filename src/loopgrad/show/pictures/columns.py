"""Laying out layers of neurons in columns. ``svg`` uses this in place of Graphviz for such a panel.

Each edge fans out from its source, runs level for a stretch that carries its weight's label, and then fans in
to its target. That keeps the labels of crossing edges apart.
"""

import itertools
import math
from collections.abc import Hashable

from loopgrad.show.pictures.drawing import Drawing
from loopgrad.show.pictures.layout import Layout, Point, Route, Sizes

# In pixels.
GAP = 16
FAN_OUT, FAN_IN = 90, 45  # the widths of an edge's slanted parts
HEAD = 10  # the length of an arrowhead


def in_columns(drawing: Drawing, sizes: Sizes) -> Layout:
    """Place each box in its ``column``, evenly spaced. The first box of each column is its heading."""
    by_column: dict[int, list[Hashable]] = {}
    for key, box in drawing.boxes.items():
        by_column.setdefault(box.column, []).append(key)
    columns = [keys for _, keys in sorted(by_column.items())]
    incoming = {key: [i for i, x in enumerate(drawing.arrows) if x.target == key] for key in drawing.boxes}
    label_height = max((height for _, height in sizes.labels), default=0) + 4
    top = max(sizes.boxes[heading][1] for heading, *_ in columns) + GAP / 2
    height = 0.0
    for _, *neurons in columns:  # a neuron needs room for itself, and for the labels of its edges
        pitch = max(max(sizes.boxes[key][1], label_height * len(incoming[key])) for key in neurons) + GAP
        height = max(height, pitch * len(neurons))

    middles: dict[Hashable, Point] = {}
    routes: dict[int, Route] = {}
    right = 0.0  # where the previous column ends
    for heading, *neurons in columns:
        label_width = max((sizes.labels[i][0] for key in neurons for i in incoming[key]), default=0)
        if label_width:
            stretch = [right + FAN_OUT, right + FAN_OUT + label_width + GAP]
            left = stretch[1] + FAN_IN
        else:
            stretch = []
            left = right + FAN_IN if right else 0.0
        right = left + max(sizes.boxes[key][0] for key in (heading, *neurons))
        middles[heading] = (left + right) / 2, (top - GAP / 2) / 2
        for n, key in enumerate(neurons):
            y = top + height * (n + 0.5) / len(neurons)
            middles[key] = (left + right) / 2, y
            for slot, i in enumerate(incoming[key]):
                level = y + label_height * (slot + 1 - len(incoming[key]) / 2)
                source = drawing.arrows[i].source
                points = [middles[source], *[(x, level) for x in stretch], middles[key]]
                label = (sum(stretch) / 2, level - label_height / 2) if stretch else None
                routes[i] = _route(points, sizes.boxes[source][0] / 2, sizes.boxes[key][0] / 2, label)
    return Layout((right, top + height), middles, [routes[i] for i in sorted(routes)], {})


def _toward(a: Point, b: Point, distance: float) -> Point:
    """The point that lies ``distance`` from ``a`` on the line to ``b``."""
    share = distance / math.dist(a, b)
    return a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])


def _route(points: list[Point], source_radius: float, target_radius: float, label: Point | None) -> Route:
    """Straight lines through ``points``, trimmed to the circles round the first and the last of them."""
    start = _toward(points[0], points[1], source_radius)
    end = _toward(points[-1], points[-2], target_radius + HEAD)
    curve = [start]
    for a, b in itertools.pairwise([start, *points[1:-1], end]):
        curve += [a, b, b]  # a cubic piece whose control points are its ends is straight
    return Route(curve, _toward(points[-1], points[-2], target_radius), label)
