"""One step of the search for a NaN: which entries of an operation's operands spoiled entries of its result.

``blame`` calls ``causes`` for each node. Sets of entries are boolean masks. The dependence between entries is
read from the operation's own record (its ``run``, ``vjp`` or ``axes``), so a new operation needs no rule
here.
"""

from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.tap import is_float
from loopgrad.autodiff.tape import unbroadcast
from loopgrad.graph import ops
from loopgrad.graph.core import Labels, Node, axis_labels
from loopgrad.graph.types import Array

# Operations that pass on one of their operands' entries and ignore the others.
_CHOICES = (ops.WHERE, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN)


class Causes(NamedTuple):
    """Why some entries of an operation's result are not finite."""

    operands: dict[int, np.ndarray]
    """The entries to blame, by the operand's position."""
    began: np.ndarray
    """The entries of the result that were computed from finite numbers, so the trouble began here."""
    turned: np.ndarray
    """The entries of the result that are NaN and were computed from infinities."""


def causes(node: Node, mask: np.ndarray, out: Array) -> Causes:
    """Explain the entries ``mask`` of the node's result ``out``.

    NaN operands are blamed first, and infinite ones only for what is left, since an infinity beside a NaN may
    be there on purpose.
    """
    operands: dict[int, np.ndarray] = {}
    unexplained = mask
    for test in (np.isnan, np.isinf):
        flags = {i: found for i, x in enumerate(node.args) if is_float(x) and (found := test(x.value)).any()}
        explained = unexplained & (test(out) if node.op in _CHOICES else _entries_reached(node, flags))
        if test is np.isnan:
            explained = explained & np.isnan(out)
        unexplained = unexplained & ~explained
        if explained.any():
            for i in flags:
                operands[i] = operands.get(i, False) | (flags[i] & _entries_read(node, i, explained, out))
    blamed = {i: entries for i, entries in operands.items() if entries.any()}
    return Causes(blamed, began=unexplained, turned=explained & np.isnan(out))  # explained by infinities


def _moves_entries(node: Node) -> bool:
    """Whether the node only moves and adds entries, as slices and sums do.

    For these, the dependence between entries is found by running the operation itself on marked entries.

    Apart from ``cumsum``, those are the differentiable operations that are neither elementwise nor worth
    saving.
    """
    op = node.op
    return op is ops.CUMSUM or (op.vjp is not None and not op.elementwise and not op.save_for_backward)


def _operands_as_ones(node: Node) -> list[Array]:
    """The node's operands with every float set to 1. Indices and conditions keep their values.

    Running the operation or its ``vjp`` on these shows which entries depend on which, with no NaN, infinity
    or 0 of the real values in the way.
    """
    return [np.broadcast_to(x.dtype.type(1), x.shape) if is_float(x) else x.value for x in node.args]


def _to_other_axes(flags: np.ndarray, labels: Labels, to: Labels) -> np.ndarray:
    """Carry a mask from axes with ``labels`` to axes labelled ``to``, as ``axis_labels`` gives them.

    The mask is kept along the axes that both have, reduced with "any" over the rest, and broadcasts along new
    ones.
    """
    shared = [label for label in to if label is not None and label in labels]
    reduced = np.any(flags, tuple(i for i, label in enumerate(labels) if label not in shared))
    remaining = [label for label in labels if label in shared]
    ordered = np.transpose(reduced, [remaining.index(label) for label in shared])
    return np.expand_dims(ordered, [i for i, label in enumerate(to) if label not in shared])


def _entries_reached(node: Node, flags: dict[int, np.ndarray]) -> np.ndarray | np.bool_:
    """The entries of the result that read a flagged entry. ``flags`` has masks by the operands' positions."""
    if not flags or node.dtype is None:  # with several results, any operand may have reached any entry
        return np.bool_(bool(flags))
    if _moves_entries(node):  # run it with NaN as a dye in the flagged entries
        dyed = _operands_as_ones(node)
        for i, flagged in flags.items():
            dyed[i] = np.where(flagged, np.nan, dyed[i]).astype(dyed[i].dtype)
        return np.isnan(node.op.run(*dyed, **node.params))
    arg_labels, out_labels = axis_labels(node)
    reached = [_to_other_axes(flagged, arg_labels[i], out_labels) for i, flagged in flags.items()]
    return np.any(np.broadcast_arrays(*reached), axis=0)


def _entries_read(node: Node, i: int, mask: np.ndarray, out: Array) -> np.ndarray | np.bool_:
    """The entries of operand ``i`` that the entries ``mask`` of the result read.

    Where it can, this pulls the mask back as a cotangent: the entries that get a nonzero gradient were read.
    """
    if node.dtype is None:
        return np.True_
    if not (node.op in (*_CHOICES, ops.EINSUM) or _moves_entries(node)):
        args, labels = axis_labels(node)
        return _to_other_axes(mask, labels, args[i])
    assert node.op.vjp is not None
    values = [x.value for x in node.args] if node.op in _CHOICES else _operands_as_ones(node)
    for j in set(node.params.get("guard", ())) - {i}:  # a cotangent's zeros hide what they multiply
        values[j] = (node.args[j].value != 0).astype(out.dtype)
    g = node.op.vjp(i, np.asarray(mask, out.dtype), out, *values, **node.params)
    if type(g) is ops.Piece:
        g = ops.PLACE(g.g, shape=values[i].shape, indices=(g.where,))
    return np.False_ if g is None else unbroadcast(g, values[i].shape) != 0
