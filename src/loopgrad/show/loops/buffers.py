"""Seeing through an array that a loop fills row by row, as in ``H[t] = np.tanh(w * H[t - 1])``.

Each assignment is recorded as a new array: the rows before, the new row, and the rows after, concatenated.
Here a read of a row becomes the value that was written, and the filled array one stack of those values. The
loop then looks as if it had kept its rows in a list.
"""

from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, constant
from loopgrad.show.loops.places import Place
from loopgrad.show.loops.program import Program, before_reshapes


class _Buffer(NamedTuple):
    """An array that is ``base``, but for the ``rows`` along ``axis`` that have been written."""

    base: Node
    axis: int
    rows: dict[int, Node]


def forward_rows(program: Program) -> None:
    """Rewrite the reads of each array that is assigned into, a row at a time, inside a loop."""
    _forward_deferred(program)
    buffers: dict[Node, _Buffer] = {}
    for node in program.nodes:
        if program.places[node].turns and (write := _written_row(node)):
            array, position, row = write
            axis = node.params["axis"]
            if (
                array not in buffers
                and program.places.get(array, Place()).turns
                and (first := _first_write(array, axis))
            ):
                buffers[array] = first
            before = (
                buffers[array]
                if array in buffers and buffers[array].axis == axis
                else _Buffer(array, axis, {})
            )
            buffers[node] = _Buffer(before.base, axis, before.rows | {position: row})
            if node.name and not before_reshapes(row).name:
                before_reshapes(row).name = f"{node.name}[{position}]"
    if not buffers:
        return
    program.keep_grads()
    program.filled.update(buffers)
    readable = {x.base: _Buffer(x.base, x.axis, {}) for x in buffers.values()} | buffers
    for node in program.nodes:
        if node.op is ops.SLICE and node.args[0] in readable and not _only_feeds(program, node, buffers):
            _forward_read(program, node, readable[node.args[0]])
    program.removed.update(buffers)
    program.survey()  # which keeps only the arrays that are still read
    for node in program.nodes:
        if node in buffers and node.op is ops.CONCATENATE:
            _stack_rows(program, node, buffers[node])
    program.survey()


def _forward_deferred(program: Program) -> None:
    """Make each read of a deferred write (``filling``), which only gives a row its shape back, the row."""
    rows: dict[Node, Node] = {}
    for node in program.nodes:
        if node.op is ops.CONCATENATE and len(node.args) == 1 and program.places[node].turns:
            row = before_reshapes(node.args[0])
            rows[node] = rows.get(row, row)
        elif node.op is ops.RESHAPE and node.args[0] in rows:
            rows[node] = rows[node.args[0]]
    if same := {node: row for node, row in rows.items() if row.shape == node.shape}:
        program.keep_grads()
        program.replace(same)
        program.survey()


def _only_feeds(program: Program, node: Node, buffers: dict[Node, _Buffer]) -> bool:
    """Whether a slice is just the part of an array that an assignment leaves as it is."""
    users = program.users[node]
    return bool(users) and all(user in buffers and node not in buffers[user].rows.values() for user in users)


def _written_row(node: Node) -> tuple[Node, int, Node] | None:
    """If ``node`` is an array with one row replaced: the old array, the row's position and the new row."""
    if node.op is not ops.CONCATENATE or len(node.args) > 3:
        return None
    axis, start, kept, new = node.params["axis"], 0, set(), []
    for part in node.args:
        span = range(start, start + part.shape[axis])
        in_place = tuple(span if i == axis else None for i in range(len(node.shape)))
        if part.op is ops.SLICE and part.args[0].shape == node.shape and part.params["index"] == in_place:
            kept.add(part.args[0])
        else:
            new.append((start, part))
        start = span.stop
    if len(kept) != 1 or len(new) != 1 or new[0][1].shape[axis] != 1:
        return None
    return kept.pop(), *new[0]


def _first_write(array: Node, axis: int) -> _Buffer | None:
    """``array`` as a buffer, if it is a plain array with one row written into it, as PyTorch allows."""
    if array.op is not ops.CONCATENATE or array.params["axis"] != axis:
        return None
    written = [i for i, part in enumerate(array.args) if part.op is not CONSTANT]
    if len(written) != 1 or array.args[written[0]].shape[axis] != 1:
        return None
    position = sum(part.shape[axis] for part in array.args[: written[0]])
    return _Buffer(constant(array.value), axis, {position: array.args[written[0]]})


def _forward_read(program: Program, read: Node, buffer: _Buffer) -> None:
    """Make a slice that lies within one row read that row's value, and not the whole array."""
    index = list(read.params["index"])
    positions = index[buffer.axis]
    if positions is None or len(positions) != 1:
        return
    if positions[0] not in buffer.rows:
        read.args = (buffer.base,)
        if _is_filled_with_constant(buffer.base):
            views = [read, *[user for user in program.users[read] if user.op is ops.RESHAPE]]
            program.replace({view: constant(view.value) for view in views})
        return
    row = buffer.rows[positions[0]]
    index[buffer.axis] = None
    if any(part is not None for part in index):
        read.args, read.params = (row,), {"index": tuple(index)}
        return
    written = before_reshapes(row)
    same = [user for user in program.users[read] if user.op is ops.RESHAPE and user.shape == written.shape]
    program.replace({read: row} | dict.fromkeys(same, written))


def _is_filled_with_constant(array: Node) -> bool:
    """Whether an array is plain, or only traced so that it can be assigned into, as by ``np.zeros_like``."""
    return array.op is CONSTANT or (array.op is ops.BROADCAST and array.args[0].op is CONSTANT)


def _stack_rows(program: Program, array: Node, buffer: _Buffer) -> None:
    """Make ``array`` one concatenation of all its rows."""
    base = buffer.base.value if _is_filled_with_constant(buffer.base) else program.value(buffer.base)
    rows = []
    for position in range(array.shape[buffer.axis]):
        index = (*[np.s_[:]] * buffer.axis, np.s_[position : position + 1])
        rows.append(buffer.rows.get(position) or program.node(base[index]))
    array.args = tuple(rows)
    array.line = None  # it no longer belongs to the iteration that wrote last, but to its first reader
    program.removed.discard(array)
