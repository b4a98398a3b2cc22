"""Keeping the rows in view while the step of a scan with ``lengths`` is traced.

There, a sum over the batch axis covers only the rows that are still running. That happens by itself to any
value that is computed from the state or from x. But some NumPy functions read only an array's shape:
``np.ones_like(x)`` is a constant, and ``np.mean(x)`` divides by one. Rows that have ended would count in
those. So their handlers in ``numpy_api`` ask here, and the constant is **tied** to an array that has rows:

    np.ones_like(x)     ->      where(x == x, 1, 1)
    np.mean(x)          ->      sum(x) / sum(where(x == x, 1, 1))

A tie changes no value. Outside such a step nothing is tied.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value, ancestors, axis_labels
from loopgrad.graph.trace import Trace, innermost_trace


class _RowTracker:
    """Follows the batch axis forward from a step's inputs, through the nodes that have been traced so far.

    ``rows.py`` decides what the rows of a finished step are. This only has to name every axis that may be.
    """

    def __init__(self, trace: Trace, inputs: Sequence[Node]) -> None:
        self.trace = trace
        self._axes: dict[Node, set[int]] = {x: {0} for x in inputs}

    def row_axes(self, node: Node) -> set[int]:
        """The axes of a node of the step whose size depends on the number of rows."""
        for x in ancestors([node], self._axes):
            self._axes[x] = self._from_arguments(x)
        return self._axes[node]

    def _from_arguments(self, node: Node) -> set[int]:
        """The axes of ``node`` that may hold rows: those that run along such an axis of an argument."""
        if node.dtype is None:  # it has several results, and any axis of those may hold rows
            return {0}
        if not any(self._axes[arg] for arg in node.args):
            return set()
        of_args, own = axis_labels(node)
        labels: set[Hashable] = set()
        for arg, names in zip(node.args, of_args):
            labels |= {None} if arg.dtype is None else {names[axis] for axis in self._axes[arg]}
        # The label None stands for rows that are mixed into other axes, as by ravel.
        return {axis for axis, label in enumerate(own) if label in labels and node.shape[axis] > 1}


_tracker: ContextVar[_RowTracker | None] = ContextVar("row tracker", default=None)


@contextmanager
def tracking_rows(trace: Trace, inputs: Sequence[Node]) -> Iterator[None]:
    """A context in which ``trace`` records a step with lengths, whose ``inputs`` have their rows first."""
    token = _tracker.set(_tracker.get() or _RowTracker(trace, inputs))
    try:
        yield
    finally:
        _tracker.reset(token)


def _row_axes(x: Value) -> set[int]:
    """The axes of ``x`` that may hold the rows of a scan with lengths."""
    tracker = _tracker.get()
    if tracker is None:
        return set()
    if tracker.trace.owns(x):
        return tracker.row_axes(x.node)
    trace = innermost_trace([x])
    if trace is None or trace.level < tracker.trace.level:  # the step closes over it
        return set()
    # Axes are not followed into a scan, a custom function or a transformation inside the step.
    return set(range(len(x.shape)))


def with_rows_of(value: Value, x: Value, axes: Sequence[int] | None = None) -> Value:
    """``value``, tied to ``x`` if that has the rows of a scan with lengths, and otherwise as it is.

    Args:
        value: An array that has the shape of ``x``, or to whose shape ``x`` broadcasts.
        x: The array whose shape it was made from.
        axes: If given, the tie is made only if the rows are among these axes of ``x``.
    """
    found = _row_axes(x)
    if not found or (axes is not None and found.isdisjoint(axes)):
        return value
    return ops.WHERE(ops.EQUAL(x, x), value, value)


def count_entries(x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    """How many entries a sum of ``x`` over ``axes`` adds: a Python integer, or a traced count of rows."""
    if not x.size or _row_axes(x).isdisjoint(axes):
        return math.prod(x.shape[axis] for axis in axes)
    count = np.sum(with_rows_of(np.int64(1), x), tuple(axes), keepdims=keepdims)
    return np.maximum(count, 1)  # a step in which no row runs may still be computed, and thrown away
