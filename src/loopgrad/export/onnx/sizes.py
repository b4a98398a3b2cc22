"""Freeing time and batch. A traced graph has fixed sizes, so it is traced at several, and these are compared.

Each number that differs is written as ``a + b * B + c * T + d * T * B``. Four traces settle the coefficients
and a fifth checks them. Whatever differs in any other way is refused, so no size is frozen in by mistake.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, constant, placeholder
from loopgrad.graph.loop import Loop

TRIALS = ((3, 2), (3, 13), (1031, 2), (1031, 13), (89, 7))  # (T, B)
_TERMS = np.array([(1, B, T, T * B) for T, B in TRIALS])

SIZE = Op("size", NotImplemented, NotImplemented)
"""The number ``size``, as an int64 scalar."""
RANGE = Op("range", NotImplemented, NotImplemented)
"""``np.arange(size)``."""


@dataclass(frozen=True)
class Size:
    """A whole number that follows from T and B. Without ``coefficients`` it does so in an unknown way."""

    coefficients: tuple[int, ...] | None

    @property
    def name(self) -> str | None:
        return {(0, 1, 0, 0): "batch", (0, 0, 1, 0): "time"}.get(self.coefficients)  # type: ignore[arg-type]


def fitted(numbers: Sequence[Any]) -> int | Size:
    if len(set(numbers)) == 1:
        return numbers[0]
    if not np.isfinite(numbers).all():
        return Size(None)
    coefficients = np.rint(np.linalg.solve(_TERMS[:4], np.array(numbers[:4], float))).astype(int)
    return Size(tuple(coefficients.tolist()) if np.array_equal(_TERMS @ coefficients, numbers) else None)


def _differs(what: str) -> ValueError:
    return Refused(
        f"{what} depends on the number of steps or rows in a way that cannot be left free; "
        "loop with lg.scan, and pass in any array that is made from those sizes"
    )


def _merged_parameter(values: Sequence[Any], op: Op) -> Any:
    first = values[0]
    if any(type(x) is not type(first) for x in values):
        raise _differs(op.name)
    if isinstance(first, Loop):
        return first.with_step(merged([loop.step for loop in values]))
    if isinstance(first, range):
        return slice(*_merged_parameter([(x.start, x.stop, x.step) for x in values], op))
    if isinstance(first, tuple) and len({len(x) for x in values}) == 1:
        return tuple(_merged_parameter(parts, op) for parts in zip(*values))
    if isinstance(first, int):
        return fitted(values)
    if any(x != first for x in values):
        raise _differs(op.name)
    return first


def _shape(nodes: Sequence[Any]) -> Any:
    if len({len(node.shape) for node in nodes}) > 1:
        raise _differs("the number of an array's axes")
    return tuple(map(fitted, zip(*[node.shape for node in nodes])))


def _merged_constant(values: Sequence[np.ndarray]) -> Node:
    """One array, or a size, or copies of these along the free axes, or a count along them."""
    shape, dtype = _shape(values), values[0].dtype
    free = any(isinstance(n, Size) for n in shape)
    cores = [x[tuple(slice(1 if isinstance(n, Size) else None) for n in shape)] for x in values]
    source = None
    if all(
        np.array_equal(x, np.broadcast_to(core, x.shape), equal_nan=True) for x, core in zip(values, cores)
    ):
        if all(np.array_equal(core, cores[0], equal_nan=True) for core in cores):
            source = constant(cores[0])
            return Node(ops.BROADCAST, (source,), {"shape": shape}, shape, dtype) if free else source
        if cores[0].size == 1:
            source = Node(SIZE, (), {"size": fitted([core.item() for core in cores])}, (), ops.INT)
    elif all(np.array_equal(x.ravel(), np.arange(x.size)) for x in values):
        source = Node(RANGE, (), {"size": fitted([x.size for x in values])}, (), ops.INT)
    if source is None or source.params["size"] == Size(None):
        raise _differs("a constant")
    source = Node(ops.CAST, (source,), {"dtype": dtype}, (), dtype) if dtype != ops.INT else source
    op = (
        ops.BROADCAST
        if cores[0].size == 1 and RANGE not in (source.op, *[x.op for x in source.args])
        else ops.RESHAPE
    )
    return Node(op, (source,), {"shape": shape}, shape, dtype) if shape else source


def merged(graphs: Sequence[Graph]) -> Graph:
    """The one graph that these, traced at ``TRIALS``, are cases of. It has ``Size``s among its numbers."""
    # A trace makes one node of equal constants only if they are small, so they are matched by their uses.
    operations = [[node for node in graph.nodes if node.op is not CONSTANT] for graph in graphs]
    if len({(len(x.inputs), len(nodes), len(x.outputs)) for x, nodes in zip(graphs, operations)}) > 1:
        raise _differs("the sequence of operations")
    new = {nodes: placeholder(_shape(nodes), nodes[0].dtype) for nodes in zip(*[x.inputs for x in graphs])}
    inputs = list(new.values())

    def known(nodes: tuple[Node, ...]) -> Node:
        if nodes not in new:
            if any(node.op is not CONSTANT or node.dtype != nodes[0].dtype for node in nodes):
                raise _differs("the sequence of operations")
            new[nodes] = _merged_constant([np.asarray(node.value) for node in nodes])
        return new[nodes]

    for nodes in zip(*operations):
        first = nodes[0]
        if len({(node.op, len(node.args), node.dtype) for node in nodes}) > 1:
            raise _differs("the sequence of operations")
        args = tuple(map(known, zip(*[node.args for node in nodes])))
        params = {key: _merged_parameter([x.params[key] for x in nodes], first.op) for key in first.params}
        new[nodes] = Node(first.op, args, params, _shape(nodes), first.dtype)
    return Graph(inputs, [known(nodes) for nodes in zip(*[graph.outputs for graph in graphs])])
