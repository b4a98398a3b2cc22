"""For one operation: which entries of its operands made some entries of its result NaN or infinite."""

from typing import Any, NamedTuple

import numpy as np

from loopgrad.autodiff.tap import is_float
from loopgrad.autodiff.tape import unbroadcast
from loopgrad.graph import ops
from loopgrad.graph.core import Node, axis_labels

_CHOICES = (ops.WHERE, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN)


class Causes(NamedTuple):
    operands: dict[int, np.ndarray]
    """The entries to blame, by the operand's position."""
    began: np.ndarray
    """The entries of the result that came of finite numbers."""
    turned: np.ndarray
    """Those that are NaN and came of infinities."""


def causes(node: Node, mask: np.ndarray, out: Any) -> Causes:
    """A NaN operand takes all the blame, since an infinity beside it may be there on purpose."""
    operands: dict[int, np.ndarray] = {}
    for test in (np.isnan, np.isinf):
        flags = {i: found for i, x in enumerate(node.args) if is_float(x) and (found := test(x.value)).any()}
        fed = mask & (test(out) if node.op in _CHOICES else _reached(node, flags))
        if test is np.isnan:
            fed = fed & np.isnan(out)
        mask = mask & ~fed
        for i in flags if fed.any() else ():
            operands[i] = operands.get(i, False) | (flags[i] & _read(node, i, fed, out))
    return Causes({i: found for i, found in operands.items() if found.any()}, mask, fed & np.isnan(out))


def _moves_entries(node: Node) -> bool:
    """Whether it only moves and adds entries, as do the operations whose result is not worth saving."""
    op = node.op
    return op is ops.CUMSUM or (op.vjp is not None and not op.elementwise and not op.save_for_backward)


def _ones(node: Node) -> list[Any]:
    return [np.broadcast_to(x.dtype.type(1), x.shape) if is_float(x) else x.value for x in node.args]


def _along(flags: np.ndarray, labels: Any, to: Any) -> np.ndarray:
    """``flags`` on other axes: kept apart along those that run side by side, and spread over the others."""
    shared = [x for x in to if x is not None and x in labels]
    found = np.any(flags, tuple(i for i, x in enumerate(labels) if x not in shared))
    found = np.transpose(found, [[x for x in labels if x in shared].index(x) for x in shared])
    return np.expand_dims(found, [i for i, x in enumerate(to) if x not in shared])


def _reached(node: Node, flags: dict[int, np.ndarray]) -> Any:
    """The entries of the result that read a flagged entry."""
    if not flags or node.dtype is None:
        return np.bool_(bool(flags))
    if _moves_entries(node):
        marked = [
            np.where(flags[i], np.nan, x).astype(x.dtype) if i in flags else x
            for i, x in enumerate(_ones(node))
        ]
        return np.isnan(node.op.run(*marked, **node.params))
    args, out = axis_labels(node)
    return np.any(np.broadcast_arrays(*[_along(found, args[i], out) for i, found in flags.items()]), axis=0)


def _read(node: Node, i: int, mask: np.ndarray, out: Any) -> Any:
    """The entries of operand ``i`` that the masked entries of the result read."""
    if node.dtype is None:
        return np.True_
    if not (node.op in (*_CHOICES, ops.EINSUM) or _moves_entries(node)):
        args, labels = axis_labels(node)
        return _along(mask, labels, args[i])
    assert node.op.vjp is not None
    values = [x.value for x in node.args] if node.op in _CHOICES else _ones(node)
    for j in set(node.params.get("guard", ())) - {i}:  # a cotangent's zeros hide what they multiply
        values[j] = (node.args[j].value != 0).astype(out.dtype)
    g = node.op.vjp(i, np.asarray(mask, out.dtype), out, *values, **node.params)
    if type(g) is ops.Piece:
        g = ops.PLACE(g.g, shape=values[i].shape, indices=(g.where,))
    return np.False_ if g is None else unbroadcast(g, values[i].shape) != 0
