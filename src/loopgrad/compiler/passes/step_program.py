"""The form of a scan after the passes: a ``KERNEL`` node, which runs a ``StepProgram``.

A step program computes one step of one row, so neither T nor B appears in it, and one compiled kernel serves
every length and batch size. ``split.py`` makes step programs, ``absorb.py`` enlarges them, and
``lowering/lower_step.py`` takes them further. The compiler calls a carry a *state*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from loopgrad.graph import check, ops
from loopgrad.graph.core import Graph, Node, Op, Shape, make_node
from loopgrad.graph.loop import Loop


class Scope(Enum):
    """What an operand of a kernel varies with. An output is summed over whatever its scope lacks."""

    SHARED = "neither"
    """The same for all steps and rows: a weight, or as an output a weight's gradient."""
    ROW = "row"
    """Shaped (B, ...)."""
    STEP = "step"
    """Shaped (T, ...)."""
    BOTH = "step and row"
    """Shaped (T, B, ...): the usual xs and ys."""
    STATE = "state"
    """Shaped (B, ...): a carry, which each step replaces."""

    @property
    def by_step(self) -> bool:
        return self in (Scope.STEP, Scope.BOTH)

    @property
    def by_row(self) -> bool:
        return self in (Scope.ROW, Scope.BOTH, Scope.STATE)


@dataclass(frozen=True)
class StepProgram:
    """One step of one row of a scan. Equal programs share their machine code."""

    graph: Graph
    inputs: tuple[Scope, ...]
    outputs: tuple[Scope, ...]
    """The scope of each input and output of the graph. The i-th state output replaces the i-th such input."""
    reverse: bool
    masked: bool
    """Whether each row stops at its own length."""
    one_row: bool
    """Whether the loop has no batch axis, so that its operands lack B."""
    zero_padded: tuple[int, ...]
    """The stacked outputs that must be 0 past a row's length. Nothing reads the padding of the others."""
    stops: bool = False
    """Whether the first state is a flag, and a row's steps do nothing once that is false. The kernel then
    leaves a block of rows as soon as all their flags are."""

    @property
    def sorts_rows(self) -> bool:
        """Whether the kernel runs its rows in the order of their lengths."""
        return self.masked and not self.one_row

    def leading_axes(self, scope: Scope, steps: int, rows: int) -> Shape:
        """Return the axes that a whole operand has before those of one step of one row."""
        time = (steps,) if scope.by_step else ()
        return (*time, rows) if scope.by_row and not self.one_row else time

    def whole_types(
        self, nodes: Sequence[Node], scopes: Sequence[Scope], steps: int, rows: int
    ) -> list[tuple[Shape, np.dtype]]:
        """Return the shape and dtype of the whole operand for each of these inputs or outputs."""
        pairs = zip(nodes, scopes, strict=True)
        return [(self.leading_axes(scope, steps, rows) + node.shape, node.dtype) for node, scope in pairs]


def _kernel_results(*args: Node, program: StepProgram, steps: int, rows: int) -> list[tuple[Shape, np.dtype]]:
    return program.whole_types(program.graph.outputs, program.outputs, steps, rows)


def _repeat_results(*args: Node, step: Loop, steps: int) -> list[tuple[Shape, np.dtype]]:
    return step.result_types(steps)


KERNEL = Op("kernel", NotImplemented, _kernel_results)
"""Runs a ``program`` for T ``steps`` and B ``rows``. Its arguments are the program's inputs, with their
leading axes, and then the lengths if it is masked."""
REPEAT = Op("repeat", NotImplemented, _repeat_results)
"""A scan whose step holds other scans, or that stops. ``step`` is a ``Loop`` with kernels in it, which the
driver calls. If it stops, its flag is a single boolean."""


def _check_kernel(node: Node) -> None:
    """Tell the graph checker what a kernel accepts. ``lower_step`` checks the program's own graph."""
    program, steps, rows = node.params["program"], node.params["steps"], node.params["rows"]
    graph = program.graph
    expected = program.whole_types(graph.inputs, program.inputs, steps, rows)
    if program.masked:
        expected.append(((rows,), ops.INT))
    check.require_operands(node, expected)
    old = [(x.shape, x.dtype) for x, scope in zip(graph.inputs, program.inputs) if scope is Scope.STATE]
    new = [(y.shape, y.dtype) for y, scope in zip(graph.outputs, program.outputs) if scope is Scope.STATE]
    check.require(old == new, "its states leave the step with other types than they enter with")


check.OPERAND_RULES[KERNEL] = _check_kernel
check.OPERAND_RULES[REPEAT] = lambda node: check.check_loop_call(node, node.params["step"])


def widened_total(total: Node) -> Node:
    """Return an output that a kernel sums over steps or rows, in float64 if it is a float32 scatter.

    Any number of look-ups may hit one entry of a table, more than float32 can add one by one.
    """
    if total.op is not ops.SCATTER or total.dtype != np.float32:
        return total
    terms, ids = total.args
    return make_node(ops.SCATTER, make_node(ops.CAST, terms, dtype=np.dtype(np.float64)), ids, **total.params)
