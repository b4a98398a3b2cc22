"""Prints a lowered graph, whose sizes are all fixed, as C loops. ``source`` calls ``print_step``.

Each node becomes a ``View`` or a ``Formula`` (see ``views``). Slices and transposes cost no code, and a chain
of elementwise operations fuses into the loop of whatever reads it:

    a = multiply(h, 0.9)
    b = add(a, x)           ->    for (int i = 0; i < 3; i++)
    y = tanh(b)                       y[i] = tanh_f32((state->h[i] * 0.9f) + v1[i]);
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.export.c.expressions import ERROR_FLAG, elementwise
from loopgrad.export.c.library import function_name
from loopgrad.export.c.printer import Printer
from loopgrad.export.c.products import print_product
from loopgrad.export.c.views import ArrayType, Formula, Index, Operand, View
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import as_slices

LONGEST_FORMULA = 90  # characters of an expression that is written into another
_REDUCES_WITH = {ops.SUM: ops.ADD, ops.MAX: ops.MAXIMUM, ops.MIN: ops.MINIMUM}


def print_step(
    printer: Printer, graph: Graph, args: Sequence[View], carries: Sequence[View], ys: Sequence[View]
) -> None:
    """Prints one step of a loop.

    Args:
        printer: Takes the statements.
        graph: From ``args`` to the new carries and then the ys.
        args: Where each input is stored.
        carries: Those of ``args`` that the step's first outputs overwrite.
        ys: Where its other outputs go.
    """
    new_carries, y_nodes = graph.outputs[: len(carries)], graph.outputs[len(carries) :]
    # Computing the ys first lets a ring buffer be read before it is written, and so be written in place.
    graph = Graph(graph.inputs, [*y_nodes, *new_carries])
    carry_nodes = {node for node, arg in zip(graph.inputs, args) if arg in carries}
    uses = _Uses(graph, carry_nodes)

    def print_node(node: Node, operands: list[Any]) -> Operand | list[View]:
        if node.op is ITEM:
            return operands[0][node.params["index"]]
        if node.op.elementwise:
            return _elementwise(printer, node, operands, may_fuse=uses.may_fuse(node))
        if node.op is ops.UPDATE:
            table = printer.stored(operands[0])
            operands[0] = table if uses.may_update_in_place(node, table) else printer.copy(table)
        return _other_operation(printer, node, operands)

    values = graph.values(args, print_node)
    for y, node in zip(ys, y_nodes):
        printer.assign(y, values[node])
    _overwrite_carries(printer, carries, [values[node] for node in new_carries])


class _Uses:
    """Who reads each node's memory, which decides what may be fused and what may be written in place."""

    def __init__(self, graph: Graph, carries: set[Node]) -> None:
        self._readers = Counter([*graph.outputs, *[arg for node in graph.nodes for arg in node.args]])
        self._owner = {x: x for x in graph.inputs}  # the node whose memory each one is a view of
        self._last_reader: dict[Node, Node | None] = {}  # by owner; None for an output, which outlives all
        for node in graph.nodes:
            if node.op.view:
                self._owner[node] = self._owner[node.args[0]]
            else:
                self._owner[node] = node
                for arg in node.args:
                    self._last_reader[self._owner[arg]] = node
        for y in graph.outputs:
            self._last_reader[self._owner[y]] = None
        updates = [node for node in graph.nodes if node.op is ops.UPDATE]
        self._updated = {self._owner[node.args[0]] for node in updates}
        self._writable = {*carries, *updates}

    def may_fuse(self, node: Node) -> bool:
        """Whether an elementwise node can wait for its reader: it has just one, and no update can change its
        operands in the meantime."""
        return self._readers[node] == 1 and not any(self._owner[arg] in self._updated for arg in node.args)

    def may_update_in_place(self, update: Node, table: View) -> bool:
        """Whether ``table[ids] = new`` needs no copy of the table: the step owns all of its memory, and
        nothing reads the old entries afterwards, not even ``ids`` or ``new``."""
        owner = self._owner[update.args[0]]
        covers_owner_once = np.unique(table.positions).size == table.positions.size == math.prod(owner.shape)
        return (
            covers_owner_once
            and owner in self._writable
            and self._last_reader[owner] is update
            and all(self._owner[arg] is not owner for arg in update.args[1:])
        )


def _overwrite_carries(printer: Printer, carries: Sequence[View], new_values: Sequence[Operand]) -> None:
    """Assigns all the carries as if at once, so that none of the new values reads another's result."""
    carry_names = {carry.name for carry in carries}
    assignments = []
    for carry, new in zip(carries, new_values):
        if (
            isinstance(new, View)
            and new.name == carry.name
            and np.array_equal(new.positions, carry.positions)
        ):
            continue  # it is unchanged, or was updated in place
        if isinstance(new, Formula) or new.name in carry_names:
            new = printer.copy(new)
        assignments.append((carry, new))
    for carry, new in assignments:
        printer.assign(carry, _flushed(new))


def _flushed(x: View) -> Operand:
    """``x`` with subnormal numbers as 0. A decaying state reaches them, and many processors stall on them."""
    flush = function_name("flush", x.dtype)
    return Formula(x.shape, x.dtype, lambda index: f"{flush}({x.at(index)})") if flush else x


def _elementwise(printer: Printer, node: Node, args: list[Operand], may_fuse: bool) -> Operand:
    """An elementwise node, as a formula if it may be fused, is short and has no side effect."""
    size, dtype = math.prod(node.shape), args[-1].dtype
    # A formula that is broadcast would be computed again for each copy.
    args = [x if math.prod(x.shape) == size else printer.stored(x) for x in args]

    def entry(index: Index) -> str:
        return elementwise(node.op, dtype, *[x.at(index) for x in args], **node.params)

    formula, sample = Formula(node.shape, node.dtype, entry), entry(["i"] * len(node.shape))
    if may_fuse and len(sample) < LONGEST_FORMULA and ERROR_FLAG not in sample:
        return formula
    return printer.stored(formula)


def _other_operation(printer: Printer, node: Node, args: list[Operand]) -> View | list[View]:
    """Prints a node that is not elementwise. The first few kinds can read formulas; the rest need views."""
    op = node.op
    if op is CONSTANT:
        return printer.constant(node.value)
    if op in _REDUCES_WITH:
        return _reduction(printer, node, args[0])
    if op is ops.CUMSUM:
        out, axis = printer.variable(node, args[0]), node.params["axis"]
        printer.assign(out.sliced(axis, slice(1, None)), out.sliced(axis, slice(-1)), ops.ADD)
        return out
    if op is ops.CONCATENATE:
        return _concatenation(printer, node, args)
    if op is ops.PLACE:
        out = printer.zeros(node)
        for piece, index in zip(args, node.params["indices"]):
            printer.assign(out[as_slices(index)], piece, ops.ADD)
        return out

    views = [printer.stored(x) for x in args]
    if op.view:
        return _rearranged(printer, node, views[0])
    if op is ops.EINSUM:
        return print_product(printer, node, *views)
    if op in (ops.GATHER, ops.SCATTER, ops.UPDATE):
        return _indexed(printer, node, views)
    if op is SCAN:
        return _scan(printer, node.params["loop"], node.params["steps"], views)
    raise Refused(f"it has no code for {op.name}")


def _reduction(printer: Printer, node: Node, x: Operand) -> View:
    """A sum, max or min. Its result is broadcast back over ``x``, so one loop nest combines every entry."""
    if node.op is ops.SUM:
        out = printer.zeros(node)
    else:  # it starts from the first entry along the reduced axes
        x = printer.stored(x)
        out = printer.variable(node, x[tuple(slice(n) for n in node.shape)])
    printer.assign(out.broadcast_to(x.shape), x, _REDUCES_WITH[node.op])
    return out


def _concatenation(printer: Printer, node: Node, parts: list[Operand]) -> View:
    """Prints a concatenation: a new variable, with each part copied into its slice along the node's axis."""
    out, axis, start = printer.variable(node), node.params["axis"], 0
    for part in parts:
        stop = start + part.shape[axis]
        printer.assign(out.sliced(axis, slice(start, stop)), part)
        start = stop
    return out


def _rearranged(printer: Printer, node: Node, x: View) -> View:
    """A slice, transpose, broadcast or reshape. It is a view of ``x`` wherever NumPy's would be one."""
    positions = np.asarray(node.op.run(x.positions, **node.params))
    if np.may_share_memory(positions, x.positions) or positions.size == 1:
        return replace(x, positions=positions)
    copy = printer.copy(x)  # a reshape that no strides can describe
    return View.contiguous(copy.name, node, is_scalar=copy.is_scalar)


def _indexed(printer: Printer, node: Node, args: list[View]) -> View:
    """A gather, ``entries = table[ids]``; a scatter, ``table[ids] += entries`` into zeros; or an update,
    ``table[ids] = entries``. The ids index the table's axis ``batch``, and have been checked."""
    ids, batch = args[1], node.params["batch"]
    if node.op is ops.GATHER:
        table, entries = args[0], printer.variable(node)
    elif node.op is ops.SCATTER:
        table, entries = printer.zeros(node), args[0]
    else:
        table, entries = args[0], args[2]

    def statement(index: Index) -> str:
        id_axes = len(ids.shape)
        in_table = table.at([*index[:batch], ids.at(index[:id_axes]), *index[id_axes:]])
        entry = entries.at(index)
        if node.op is ops.GATHER:
            return f"{entry} = {in_table}"
        if node.op is ops.SCATTER:
            return f"{in_table} = {elementwise(ops.ADD, node.dtype, in_table, entry)}"
        return f"{in_table} = {entry}"

    printer.for_each(entries.shape, statement)
    return entries if node.op is ops.GATHER else table


def _scan(printer: Printer, loop: Loop, steps: int, args: list[View]) -> list[View]:
    """A scan inside the step, as a C loop. After ``lowering`` it has no totals, and at most one length."""
    consts, init, xs = loop.split_inputs(args)
    carries = [printer.copy(x) for x in init]
    y_types = [ArrayType(*kind) for kind in loop.split_outputs(loop.result_types(steps)).ys]
    lengths = loop.lengths(args)
    if lengths is None:
        ys, stop = [printer.variable(y) for y in y_types], str(steps)
    else:  # the loop stops early, and its ys are 0 from there on
        ys = [printer.zeros(y) for y in y_types]
        checked = elementwise(ops.CHECK_INDEX, ops.INT, lengths.at(["0"]), size=steps + 1, wrap=False)
        stop = "(int)" + printer.stored(Formula((), ops.INT, lambda index: checked)).name

    t = f"t{printer.depth}"
    head = f"int {t} = {stop} - 1; {t} >= 0; {t}--" if loop.reverse else f"int {t} = 0; {t} < {stop}; {t}++"
    with printer.loop(head):
        step_args = [*consts, *carries, *[x.row(t) for x in xs]]
        print_step(printer, loop.step, step_args, carries, [y.row(t) for y in ys])
    return carries + ys
