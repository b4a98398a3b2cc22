"""Laying out layers of neurons: a column for each, and each weight on a level stretch before its neuron."""

import itertools
import math
from collections.abc import Hashable

from loopgrad.show.pictures.drawing import Drawing
from loopgrad.show.pictures.layout import Layout, Point, Route, Sizes

GAP, FAN_OUT, FAN_IN, HEAD = 16, 90, 45, 10


def in_columns(drawing: Drawing, sizes: Sizes) -> Layout:
    """Each column's first box is its heading."""
    columns: dict[int, list[Hashable]] = {}
    for key, box in drawing.boxes.items():
        columns.setdefault(box.column, []).append(key)
    incoming = {key: [i for i, x in enumerate(drawing.arrows) if x.target == key] for key in drawing.boxes}
    slot = max((height for _, height in sizes.labels), default=0) + 4
    top = max(sizes.boxes[column[0]][1] for column in columns.values()) + GAP / 2
    pitches = {
        k: max(max(sizes.boxes[key][1], slot * len(incoming[key])) for key in column[1:]) + GAP
        for k, column in columns.items()
    }
    height = max(pitches[k] * len(column[1:]) for k, column in columns.items())

    middles: dict[Hashable, Point] = {}
    routes: dict[int, Route] = {}
    right = 0.0
    for _, (heading, *neurons) in sorted(columns.items()):
        room = max((sizes.labels[i][0] for key in neurons for i in incoming[key]), default=0)
        stretch = right + FAN_OUT, right + FAN_OUT + room + GAP
        left = stretch[1] + FAN_IN if room else right + FAN_IN * bool(right)
        right = left + max(sizes.boxes[key][0] for key in (heading, *neurons))
        middles[heading] = (left + right) / 2, (top - GAP / 2) / 2
        for n, key in enumerate(neurons):
            y = top + height * (n + 0.5) / len(neurons)
            middles[key] = (left + right) / 2, y
            for j, i in enumerate(incoming[key]):
                level = y + slot * (j + 1 - len(incoming[key]) / 2)
                source = drawing.arrows[i].source
                points = [middles[source], *[(x, level) for x in stretch if room], middles[key]]
                label = (sum(stretch) / 2, level - slot / 2) if room else None
                routes[i] = _route(points, sizes.boxes[source][0] / 2, sizes.boxes[key][0] / 2, label)
    return Layout((right, top + height), middles, [routes[i] for i in sorted(routes)], {})


def _toward(a: Point, b: Point, distance: float) -> Point:
    share = distance / math.dist(a, b)
    return a[0] + share * (b[0] - a[0]), a[1] + share * (b[1] - a[1])


def _route(points: list[Point], first: float, last: float, label: Point | None) -> Route:
    """Straight stretches between two circles of these radii."""
    tip = _toward(points[-1], points[-2], last)
    points = [
        _toward(points[0], points[1], first),
        *points[1:-1],
        _toward(points[-1], points[-2], last + HEAD),
    ]
    return Route([points[0], *[x for a, b in itertools.pairwise(points) for x in (a, b, b)]], tip, label)
