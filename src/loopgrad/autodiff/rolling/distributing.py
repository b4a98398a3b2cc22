"""Moves the work that follows a stack of outputs onto its parts, where a scan gives only some of them.

An iteration that differs stays outside the scan, and its output is joined to the scan's. That would copy all
the outputs, and keep the compiler from fusing a read-out and a loss into the loop. So::

    ys = concatenate(first, rest)           ->        total = sum(loss(first @ v)) + sum(loss(rest @ v))
    total = sum(loss(ys @ v))

The parts are joined only where an operation mixes the steps, or the whole is a result.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from loopgrad.autodiff.rolling.building import Builder, named_like
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, axis_labels

_MOST_PARTS = 4  # each gets its own copy of the work
_LONG = 8  # steps; neighbours that are shorter are joined at once


class _Parted(NamedTuple):
    """An array as the parts that it would be concatenated from."""

    axis: int
    parts: list[Node]

    @property
    def spans(self) -> list[range]:
        """Where each part lies along the axis."""
        edges = accumulate([part.shape[self.axis] for part in self.parts], initial=0)
        return [range(start, stop) for start, stop in pairwise(edges)]


def distributed(graph: Graph, is_stack: Callable[[Node], bool]) -> Graph:
    """The graph with its work moved onto the parts of each concatenation for which ``is_stack`` is true."""
    builder = _Distributor()
    for node in graph.nodes:
        builder.add(node, is_stack(node))
    return Graph(graph.inputs, [builder.whole(y) for y in graph.outputs])


class _Distributor(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._whole: dict[Node, Node] = {}
        self._parted: dict[Node, _Parted] = {}

    def whole(self, node: Node) -> Node:
        """The copy of a node, as one array."""
        if node in self._parted and node not in self._whole:
            self._whole[node] = self.concatenate(self._parted[node].parts, self._parted[node].axis)
        return self._whole.get(node, node)

    def add(self, node: Node, is_stack: bool) -> None:
        """Copy a node whose operands have been copied."""
        new = self._grouped(node) if is_stack else self._on_parts(node)
        if isinstance(new, _Parted):
            self._parted[node] = new
        elif node.args:
            self._whole[node] = new or self.copy(node, tuple(map(self.whole, node.args)))

    def _grouped(self, node: Node) -> _Parted | None:
        axis = node.params["axis"]
        parts: list[Node] = []
        for is_long, group in groupby(map(self.whole, node.args), lambda x: x.shape[axis] >= _LONG):
            alike = list(group)
            parts += alike if is_long else [self.concatenate(alike, axis)]
        return _Parted(axis, parts) if 1 < len(parts) <= _MOST_PARTS else None

    def _on_parts(self, node: Node) -> _Parted | Node | None:
        """An operation on each part of an operand. None if there are none, or it mixes them."""
        position = next((i for i, arg in enumerate(node.args) if arg in self._parted), None)
        if position is None:
            return None
        parted = self._parted[node.args[position]]
        of_args, of_result = axis_labels(node)
        label = of_args[position][parted.axis]
        if label is None:
            return self._sliced(parted, node) if node.op is ops.SLICE else None
        axis = list(of_result).index(label) if label in of_result else None
        if axis is None and node.op not in (ops.SUM, ops.EINSUM):
            return None

        operands = [
            self._parts_of(arg, list(labels).index(label), parted.spans)
            if label in labels
            else [self.whole(arg)] * len(parted.parts)
            for arg, labels in zip(node.args, of_args)
        ]
        results = []
        for args, span in zip(zip(*operands), parted.spans):
            params = dict(node.params)
            if "shape" in params and axis is not None:
                params["shape"] = (*node.shape[:axis], len(span), *node.shape[axis + 1 :])
            results.append(named_like(self.make(node.op, *args, **params), node))
        return reduce(partial(self.make, ops.ADD), results) if axis is None else _Parted(axis, results)

    def _parts_of(self, node: Node, axis: int, spans: list[range]) -> Sequence[Node]:
        parted = self._parted.get(node)
        if parted is not None and (parted.axis, parted.spans) == (axis, spans):
            return parted.parts
        return [self.slice_along(self.whole(node), axis, span) for span in spans]

    def _sliced(self, parted: _Parted, node: Node) -> _Parted | Node | None:
        """A slice such as ``h[1:]``, from the parts that it touches."""
        axis, index = parted.axis, node.params["index"]
        wanted = index[axis]
        if not wanted or wanted.step != 1:
            return None
        parts = []
        for part, span in zip(parted.parts, parted.spans):
            if own := range(max(wanted.start - span.start, 0), min(wanted.stop, span.stop) - span.start):
                parts.append(self.slice(part, (*index[:axis], own, *index[axis + 1 :])))
        return parts[0] if len(parts) == 1 else _Parted(axis, parts)
