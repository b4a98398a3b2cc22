"""The graph checker: every node must have the type that its operation gives, and operands that it accepts.

Machine code trusts the shapes in a graph, so a wrong one would read or write out of bounds. The compiler and
the C export therefore call ``check_graph`` on every program. The tests also check the result of each rewrite
(``after_rewrite``), which finds a fault where it is made. Users' mistakes are refused earlier, while they are
traced, so a graph that fails here is a bug in loopgrad. For instance::

    v2: float64[3] = ...
    v3: complex128[] = complex(v1, v2)        fails: its operands broadcast to the shape (3,)

Checking takes time in proportion to the nodes, and a loop's step is checked only once.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape, describe
from loopgrad.graph.numerics import Index, labels
from loopgrad.graph.rows import Rows

checks_every_rewrite = False
"""Whether ``after_rewrite`` checks. The test suite sets this."""


class InvalidGraph(RuntimeError):
    """A graph is malformed. The message names the node, and what is wrong with it."""


class _Broken(Exception):
    """What is wrong with the node that is being checked."""


def check_graph(graph: Graph) -> None:
    """Check a graph, and the steps of the loops in it.

    Raises:
        InvalidGraph: At the first node that is wrong.
    """
    if len(set(graph.inputs)) < len(graph.inputs):
        raise _invalid("the graph", "it has one input twice")
    result_types: dict[Node, list[tuple[Shape, np.dtype]]] = {}
    for node in graph.nodes:
        try:
            _check_node(node, result_types)
        except (_Broken, LookupError, TypeError, ValueError) as error:  # the others come from shape rules
            raise _invalid(_node_text(node), str(error)) from error
    if any(x.dtype is None for x in (*graph.inputs, *graph.outputs)):
        raise _invalid("the graph", "an input or output is a list of results, not an array")


def after_rewrite(graph: Graph) -> Graph:
    """Return a graph that a rewrite has just made. In the tests, check it first."""
    if checks_every_rewrite:
        check_graph(graph)
    return graph


def _invalid(subject: str, problem: str) -> InvalidGraph:
    return InvalidGraph(
        f"loopgrad has built a malformed program, and will not run it. In {subject}: {problem}.\n"
        "This is a bug in loopgrad, not in your code; please report it."
    )


def _node_text(node: Node) -> str:
    """Describe a node as in ``float64[3] = add(float64[3], float64[])``."""
    result, *args = ("results" if x.dtype is None else describe(x) for x in (node, *node.args))
    params = [
        f"{name}={value!r}" for name, value in node.params.items() if isinstance(value, int | str | tuple)
    ]
    return f"{result} = {node.op.name}({', '.join(args + params)})"


def require(condition: bool, problem: str) -> None:
    """In a rule of ``OPERAND_RULES``: fail the node unless ``condition`` holds."""
    if not condition:
        raise _Broken(problem)


def require_operands(node: Node, expected: Sequence[tuple[Shape, np.dtype]]) -> None:
    """In a rule of ``OPERAND_RULES``: fail the node unless its operands have these shapes and dtypes."""
    if len(node.args) != len(expected):
        raise _Broken(f"it takes {len(expected)} operands")
    for i, (arg, (shape, dtype)) in enumerate(zip(node.args, expected)):
        if arg.shape != shape or arg.dtype != dtype:
            raise _Broken(f"operand {i} should be {dtype}{list(shape)}")


def _require_type(node: Node, shape: Shape, dtype: np.dtype) -> None:
    if node.dtype is None or node.shape != shape or node.dtype != dtype:
        raise _Broken(f"its result should be {dtype}{list(shape)}")


def _check_node(node: Node, result_types: dict[Node, list[tuple[Shape, np.dtype]]]) -> None:
    """Check one node. ``result_types`` collects the types of the nodes that have several results."""
    op = node.op
    if op is CONSTANT:
        require(isinstance(node.value, np.ndarray | np.generic), "its value is not a NumPy array")
        _require_type(node, node.value.shape, node.value.dtype)
        return
    if op is ITEM:
        (source,), index = node.args, node.params["index"]
        require(source.dtype is None, "its operand is one array, not a list of results")
        if source in result_types:
            require(0 <= index < len(result_types[source]), "its operand has no such result")
            _require_type(node, *result_types[source][index])
        return
    require(bool(node.args) or op.infer is not NotImplemented, "it is not among the graph's inputs")
    for arg in node.args:
        require(arg.dtype is not None, "an operand is a list of results, not an array")
    if op.infer is NotImplemented:  # a marker that some rewrite uses, which nothing can run
        return
    if op.elementwise:
        _check_elementwise(node)
    elif op in OPERAND_RULES:
        OPERAND_RULES[op](node)
    elif "loop" in node.params:
        check_loop_call(node, node.params["loop"])
    inferred = op.infer(*node.args, **node.params)
    if isinstance(inferred, list):
        require(node.dtype is None, "it has several results, but is used as one array")
        result_types[node] = inferred
    else:
        _require_type(node, *inferred)


# Elementwise operations

_TAKE_A_CONDITION = (ops.WHERE, ops.PATCH, ops.CHECK)
_TAKE_ONE_DTYPE = (ops.WHERE, ops.PATCH, ops.SCALE, ops.COMPLEX)  # as NumPy's ufuncs do
_broadcast_shapes = lru_cache(1024)(np.broadcast_shapes)


def _check_elementwise(node: Node) -> None:
    """Check that the operands broadcast to the result's shape, and have been cast to one dtype."""
    shape = _broadcast_shapes(*[arg.shape for arg in node.args])
    if shape != node.shape:
        raise _Broken(f"its operands broadcast to the shape {shape}")
    args = node.args
    if node.op in _TAKE_A_CONDITION:
        require(args[0].dtype == ops.BOOL, "its condition is not boolean")
        args = args[1:]
    if node.op is ops.CHECK_INDEX:
        require(node.dtype == ops.INT, "its indices are not int64")
    # Other operations may mix dtypes. They reach machine code only by a decomposition, which is checked in
    # turn.
    if len(args) > 1 and (node.op in _TAKE_ONE_DTYPE or node.op in ops.UFUNCS.values()):
        _require_one_dtype(args)


def _require_one_dtype(args: Sequence[Node]) -> None:
    for arg in args[1:]:
        require(arg.dtype == args[0].dtype, "its operands differ in dtype")


# Rearrangements, reductions and products


def _check_reshape(node: Node) -> None:
    (x,) = node.args
    require(min(node.shape, default=0) >= 0, "a size is negative")
    require(math.prod(x.shape) == math.prod(node.shape), "the number of entries changes")


def _check_broadcast(node: Node) -> None:
    (x,) = node.args
    require(_broadcast_shapes(x.shape, node.shape) == node.shape, "its operand does not broadcast to it")


def _check_transpose(node: Node) -> None:
    (x,) = node.args
    require(sorted(node.params["axes"]) == list(range(len(x.shape))), "its axes are no permutation")


def _require_axes(x: Node, axes: Sequence[int]) -> None:
    require(all(0 <= axis < len(x.shape) for axis in axes), "an axis is out of range")


def _shape_of_slice(shape: Shape, index: Index) -> Shape:
    """Return the shape of a slice of an array, after checking that the slice lies within it."""
    require(len(index) == len(shape), "an index does not have one range for each axis")
    for size, part in zip(shape, index):
        if part:  # neither the whole axis nor empty
            require(0 <= part[0] < size and 0 <= part[-1] < size, "an index is out of bounds")
    return tuple(size if part is None else len(part) for size, part in zip(shape, index))


def _check_slice(node: Node) -> None:
    (x,) = node.args
    _shape_of_slice(x.shape, node.params["index"])


def _check_place(node: Node) -> None:
    """Check that each piece that ``PLACE`` adds into an array of zeros fits its slice, within bounds."""
    require_operands(
        node, [(_shape_of_slice(node.shape, index), node.dtype) for index in node.params["indices"]]
    )


def _check_concatenate(node: Node) -> None:
    axis = node.params["axis"]
    for part in node.args:
        _require_axes(part, [axis])
    _require_one_dtype(node.args)
    other_axes = {part.shape[:axis] + part.shape[axis + 1 :] for part in node.args}
    require(len(other_axes) == 1, "its operands differ along another axis")


def _check_einsum(node: Node) -> None:
    (a, b), (left, right, out) = node.args, labels(node.params["spec"])
    _require_one_dtype(node.args)
    require((len(left), len(right)) == (len(a.shape), len(b.shape)), "its labels do not match the ranks")
    require(all(len(set(own)) == len(own) for own in (left, right, out)), "a label repeats in one array")
    everywhere = left + right + out
    require(all(everywhere.count(label) > 1 for label in everywhere), "a label is in only one array")
    size = dict(zip(left, a.shape))
    require(all(size.get(label, n) == n for label, n in zip(right, b.shape)), "a label has two sizes")


# Look-ups


def _looked_up_shape(table: Shape, ids: Node, batch: int) -> Shape:
    """Return the shape of what ``ids`` pick from axis ``batch`` of a table, after checking that they fit."""
    require(ids.dtype == ops.INT, "its indices are not int64")
    require(0 <= batch < len(table), "its table has no such axis")
    require(ids.shape[:batch] == table[:batch], "its indices and its table differ in their batch axes")
    return ids.shape + table[batch + 1 :]


def _check_gather(node: Node) -> None:
    table, ids = node.args
    _looked_up_shape(table.shape, ids, node.params["batch"])


def _check_scatter(node: Node) -> None:
    _, ids = node.args
    terms = _looked_up_shape(node.shape, ids, node.params["batch"])
    require_operands(node, [(terms, node.dtype), (ids.shape, ids.dtype)])


def _check_update(node: Node) -> None:
    table, ids, _ = node.args
    new = _looked_up_shape(table.shape, ids, node.params["batch"])
    require_operands(node, [(table.shape, table.dtype), (ids.shape, ids.dtype), (new, table.dtype)])


# Loops


class _Loop(Protocol):
    """What is read here of a ``Loop``. Its module uses rewrites, and so this one, and cannot be imported."""

    step: Graph
    masked: bool
    rows: Rows | None
    memo: dict[Hashable, object]

    def operand_types(self, steps: int) -> list[tuple[Shape, np.dtype]]: ...


def check_loop_call(node: Node, loop: _Loop) -> None:
    """Check that a node's operands fit the ports of its loop, and check the loop's step.

    A ``Loop`` has checked its own ports against one another, when it was made.
    """
    expected = loop.operand_types(node.params["steps"])
    if loop.masked:
        rows = (loop.rows.size,) if loop.rows else node.args[-1].shape
        expected.append((rows, ops.INT))
    require_operands(node, expected)
    if check_graph not in loop.memo:
        check_graph(loop.step)
        loop.memo[check_graph] = True


OPERAND_RULES: dict[Op, Callable[[Node], None]] = {
    ops.RESHAPE: _check_reshape,
    ops.BROADCAST: _check_broadcast,
    ops.TRANSPOSE: _check_transpose,
    ops.SLICE: _check_slice,
    ops.PLACE: _check_place,
    ops.CONCATENATE: _check_concatenate,
    ops.SUM: lambda node: _require_axes(node.args[0], node.params["axes"]),
    ops.MAX: lambda node: _require_axes(node.args[0], node.params["axes"]),
    ops.MIN: lambda node: _require_axes(node.args[0], node.params["axes"]),
    ops.CUMSUM: lambda node: _require_axes(node.args[0], [node.params["axis"]]),
    ops.EINSUM: _check_einsum,
    ops.GATHER: _check_gather,
    ops.SCATTER: _check_scatter,
    ops.UPDATE: _check_update,
}
"""What the operations that are not elementwise ask of their operands, beyond what their shape rules notice.

Every one that has machine code is here; the compiler adds its own. Any other is decomposed, or run by NumPy.
"""
