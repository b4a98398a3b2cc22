"""Frees a graph's time and batch sizes, T and B, by comparing traces at several sizes.

A traced graph has fixed sizes. So each number that differs between the traces is fitted as
``a + b * B + c * T + d * T * B``. Four traces settle the coefficients, and a fifth checks them. Whatever
differs in any other way is refused, so no size is frozen in by mistake. For example:

    reshape(x, (6, 4))     at T = 3, B = 2
    reshape(x, (39, 4))    at T = 3, B = 13, and so on    ->    reshape(x, (Size(T * B), 4))

The merged graph has ``Size`` objects among the numbers of its shapes and parameters. It cannot be run: it is
only for ``writer``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, constant, placeholder
from loopgrad.graph.loop import Loop

TRIAL_SIZES = ((3, 2), (3, 13), (1031, 2), (1031, 13), (89, 7))  # (T, B)
LOOP_TRIAL_SIZES = ((24, 2), (24, 13), *TRIAL_SIZES[2:])
"""For a function with a Python loop over time, which must run long enough to be rolled into a scan."""
Trials = Sequence[tuple[int, int]]

SIZE = Op("size", NotImplemented, NotImplemented)
"""Its parameter ``size``, as an int64 scalar."""
RANGE = Op("range", NotImplemented, NotImplemented)
"""``np.arange`` of its parameter ``size``."""


class Coefficients(NamedTuple):
    """The number ``fixed + per_row * B + per_step * T + per_both * T * B``."""

    fixed: int = 0
    per_row: int = 0
    per_step: int = 0
    per_both: int = 0


@dataclass(frozen=True)
class Size:
    """A whole number that depends on T and B. If ``coefficients`` is None, it does so in an unknown way."""

    coefficients: Coefficients | None

    @property
    def name(self) -> str | None:
        """What ONNX calls an axis of this size, if it is just T or just B."""
        return {BATCH: "batch", TIME: "time"}.get(self)


BATCH = Size(Coefficients(per_row=1))
TIME = Size(Coefficients(per_step=1))
UNKNOWN = Size(None)


def merge_graphs(trials: Trials, graphs: Sequence[Graph]) -> Graph:
    """The one graph with free sizes of which these, traced at the sizes ``trials``, are cases."""
    # A trace makes one node of equal constants only if they are small, so the graphs may differ in their
    # numbers of constants. Operations are matched by position, and constants by where they are used.
    operations = [[node for node in graph.nodes if node.op is not CONSTANT] for graph in graphs]
    counts = {(len(graph.inputs), len(nodes), len(graph.outputs)) for graph, nodes in zip(graphs, operations)}
    if len(counts) > 1:
        raise _cannot_stay_free("the sequence of operations")

    merged: dict[tuple[Node, ...], Node] = {}  # from the matching nodes of all the graphs
    for nodes in zip(*[graph.inputs for graph in graphs]):
        merged[nodes] = placeholder(_merge_shapes(trials, nodes), nodes[0].dtype)
    inputs = list(merged.values())

    def merged_operand(nodes: tuple[Node, ...]) -> Node:
        if nodes not in merged:
            if any(node.op is not CONSTANT or node.dtype != nodes[0].dtype for node in nodes):
                raise _cannot_stay_free("the sequence of operations")
            merged[nodes] = _merge_constants(trials, [np.asarray(node.value) for node in nodes])
        return merged[nodes]

    for nodes in zip(*operations):
        if len({(node.op, len(node.args), node.dtype) for node in nodes}) > 1:
            raise _cannot_stay_free("the sequence of operations")
        op, dtype = nodes[0].op, nodes[0].dtype
        args = tuple(merged_operand(operands) for operands in zip(*[node.args for node in nodes]))
        params = {
            key: _merge_parameters(trials, [node.params[key] for node in nodes], op)
            for key in nodes[0].params
        }
        merged[nodes] = Node(op, args, params, _merge_shapes(trials, nodes), dtype)
    return Graph(inputs, [merged_operand(nodes) for nodes in zip(*[graph.outputs for graph in graphs])])


def _cannot_stay_free(what: str) -> Refused:
    """The error for when ``what`` differs between the traces in a way that no formula in T and B fits."""
    return Refused(
        f"{what} depends on the number of steps or rows in a way that cannot be left free; "
        "make all iterations of a loop over time alike, or write it with lg.scan, and pass in any array that "
        "is made from those sizes"
    )


def _fit_size(trials: Trials, numbers: Sequence[int]) -> int | Size:
    """One number from each trial, as that number if they are all equal, and otherwise as a ``Size``."""
    if len(set(numbers)) == 1:
        return numbers[0]
    if not np.isfinite(numbers).all():
        return UNKNOWN
    terms = np.array([(1, B, T, T * B) for T, B in trials])
    unknowns = len(Coefficients._fields)
    solution = np.linalg.solve(terms[:unknowns], np.array(numbers[:unknowns], float))
    coefficients = np.rint(solution).astype(int)
    if not np.array_equal(terms @ coefficients, numbers):
        return UNKNOWN
    return Size(Coefficients(*coefficients.tolist()))


def _merge_shapes(trials: Trials, arrays: Sequence[Node | np.ndarray]) -> tuple[Any, ...]:
    """The shape, of ints and ``Size`` objects, of an array that has these shapes in the trials."""
    if len({len(x.shape) for x in arrays}) > 1:
        raise _cannot_stay_free("the number of an array's axes")
    return tuple(_fit_size(trials, sizes) for sizes in zip(*[x.shape for x in arrays]))


def _merge_parameters(trials: Trials, values: Sequence[Any], op: Op) -> object:
    """One parameter of ``op``, such as a shape or a slice, from its value in each trial."""
    first = values[0]
    if any(type(x) is not type(first) for x in values):
        raise _cannot_stay_free(op.name)
    if isinstance(first, Loop):
        return first.with_step(merge_graphs(trials, [loop.step for loop in values]))
    if isinstance(first, range):  # which cannot hold a Size, though a slice can
        return slice(*[_fit_size(trials, ends) for ends in zip(*[(x.start, x.stop, x.step) for x in values])])
    if isinstance(first, tuple) and len({len(x) for x in values}) == 1:
        return tuple(_merge_parameters(trials, entries, op) for entries in zip(*values))
    if isinstance(first, int):
        return _fit_size(trials, values)
    if any(x != first for x in values):
        raise _cannot_stay_free(op.name)
    return first


def _merge_constants(trials: Trials, values: Sequence[np.ndarray]) -> Node:
    """Nodes that compute a constant from T and B, given its value in each trial. There are three kinds:

    - one fixed array, which may be repeated along free axes, such as a weight or ``np.zeros((B, H))``;
    - a size, repeated likewise, such as the T that a mean over time divides by;
    - a count, such as ``np.arange(T)[:, None]``, or the t of ``for t in range(1, T)``.
    """
    shape, dtype = _merge_shapes(trials, values), values[0].dtype

    def shaped(op: Op, node: Node) -> Node:
        return Node(op, (node,), {"shape": shape}, shape, dtype) if shape else node

    def from_size(op: Op, numbers: list[int]) -> Node:
        size = _fit_size(trials, numbers)
        if size == UNKNOWN:
            raise _cannot_stay_free("a constant")
        node = Node(op, (), {"size": size}, (), ops.INT)
        return node if dtype == ops.INT else Node(ops.CAST, (node,), {"dtype": dtype}, (), dtype)

    first_along_free_axes = tuple(slice(1) if isinstance(n, Size) else slice(None) for n in shape)
    tiles = [x[first_along_free_axes] for x in values]
    is_repeated = all(_equal(x, np.broadcast_to(tile, x.shape)) for x, tile in zip(values, tiles))
    if is_repeated and all(_equal(tile, tiles[0]) for tile in tiles):
        has_free_axes = any(isinstance(n, Size) for n in shape)
        return shaped(ops.BROADCAST, constant(tiles[0])) if has_free_axes else constant(tiles[0])
    if is_repeated and tiles[0].size == 1:
        return shaped(ops.BROADCAST, from_size(SIZE, [tile.item() for tile in tiles]))
    start = values[0].ravel()[:1].astype(ops.INT)
    if all(np.array_equal(x.ravel(), start + np.arange(x.size)) for x in values):
        count = from_size(RANGE, [x.size for x in values])
        if start.any():
            count = Node(ops.ADD, (count, constant(start.astype(dtype))), {}, count.shape, dtype)
        return shaped(ops.RESHAPE, count)
    raise _cannot_stay_free("a constant")


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two constants are the same. NaN equals NaN, or a constant with one could never be merged."""
    return np.array_equal(a, b, equal_nan=True)
