"""For one operation: which entries of its operands made some entries of its result NaN or infinite."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopgrad.autodiff.tape import unbroadcast
from loopgrad.graph import ops
from loopgrad.graph.core import Node

_CHOICES = (ops.WHERE, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN)
_MIXING = (ops.SOLVE, ops.INV, ops.LOGDET, ops.DET_SIGN)


class Causes(NamedTuple):
    operands: dict[int, np.ndarray]
    """The entries to blame, by the operand's position."""
    began: np.ndarray
    """The entries of the result that came of finite numbers."""
    turned: np.ndarray
    """Those that are NaN and came of infinities."""


def causes(node: Node, mask: np.ndarray, out: Any, args: Sequence[Any]) -> Causes:
    """A NaN operand takes all the blame, since an infinity beside it may be there on purpose."""
    operands: dict[int, np.ndarray] = {}
    for test in (np.isnan, np.isinf):
        flags = {i: found for i, x in enumerate(args) if x.dtype.kind == "f" and (found := test(x)).any()}
        fed = mask & (test(out) if node.op in _CHOICES else _reached(node, flags, args))
        if test is np.isnan:
            fed = fed & np.isnan(out)
        mask = mask & ~fed
        for i in flags if fed.any() else ():
            operands[i] = operands.get(i, False) | (flags[i] & _read(node, i, fed, out, args))
    return Causes({i: found for i, found in operands.items() if found.any()}, mask, fed & np.isnan(out))


def _is_opaque(node: Node) -> bool:
    return node.dtype is None or node.op in _MIXING


def _stand_ins(args: Sequence[Any], fill: float) -> list[Any]:
    return [np.broadcast_to(np.float32(fill), x.shape) if x.dtype.kind == "f" else x for x in args]


def _reached(node: Node, flags: dict[int, np.ndarray], args: Sequence[Any]) -> Any:
    """The entries of the result that read a flagged entry. Other operations are linear, so they can count."""
    if not flags or _is_opaque(node):
        return np.bool_(bool(flags))
    if node.op.elementwise:
        return np.any(np.broadcast_arrays(*flags.values()), axis=0)
    counts = {i: found.astype(np.float32) for i, found in flags.items()}
    if node.op is ops.EINSUM:
        trials = [[z if j == i else x for j, x in enumerate(_stand_ins(args, 1))] for i, z in counts.items()]
    else:
        trials = [[counts.get(j, x) for j, x in enumerate(_stand_ins(args, 0))]]
    return sum(node.op.run(*trial, **node.params) for trial in trials) > 0


def _read(node: Node, i: int, mask: np.ndarray, out: Any, args: Sequence[Any]) -> Any:
    """The entries of operand ``i`` that the masked entries of the result read."""
    if _is_opaque(node):
        return np.True_
    g = np.asarray(mask, out.dtype if node.op in _CHOICES else np.float32)
    if node.op in _CHOICES or not node.op.elementwise:
        assert node.op.vjp is not None
        g = node.op.vjp(i, g, out, *(args if node.op in _CHOICES else _stand_ins(args, 1)), **node.params)
    if type(g) is ops.Piece:
        g = ops.PLACE(g.g, shape=args[i].shape, indices=(g.where,))
    return unbroadcast(g, args[i].shape) > 0
