"""Recognising the functions of matrices that the engine composes from primitives, such as ``np.diag``.

The engine takes a diagonal as a slice of the flattened matrix, and a triangle as a ``where`` with a mask.
``circuit.wiring`` passes each operation through ``recognised``, which gives one gate in place of those, so
that a formula reads ``S[k,k]`` or ``tril(L)``.

A *gate* is a graph node with its value, as the circuit holds it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopgrad.graph import linalg, ops
from loopgrad.graph.core import CONSTANT, Node, Op
from loopgrad.graph.types import Array
from loopgrad.show.circuit import gates as kinds

Operation = tuple[Op, Sequence[Node], Mapping[str, Any]]


def _diagonal_matrix(v: Array) -> Array:
    return np.where(np.eye(v.shape[-1], dtype=bool), v[..., None], v.dtype.type(0))


DIAGONAL = kinds.Composite("diagonal", lambda x: np.diagonal(x, 0, -2, -1), NotImplemented)
DIAG = kinds.Composite("diag", _diagonal_matrix, NotImplemented)
TRIL = kinds.Composite("tril", np.tril, NotImplemented)
TRIU = kinds.Composite("triu", np.triu, NotImplemented)


def recognised(node: Node, op: Op, args: Sequence[Node], params: Mapping[str, Any]) -> Operation:
    """What the gate for ``node`` computes, given its operation and the gates of its arguments.

    An idiom skips the gates inside it, so it applies only if the user has named none of them.
    """
    found = None
    if op is ops.WHERE:
        found = _triangle(node, *args)
    elif args and not args[0].name:
        inner = args[0]
        if op is ops.SLICE and inner.op is ops.RESHAPE:
            found = _diagonal(inner, params["index"])
        elif op is ops.RESHAPE and inner.op is ops.PLACE:
            found = _diag(node, inner)
        elif op is linalg.CHOLESKY and inner.op is TRIL:  # the factor reads only that triangle anyway
            found = op, inner.args, {}
    return found or (op, args, params)


def _takes_diagonal(index: Sequence[range | None], n: int) -> bool:
    """Whether ``index`` picks the whole diagonal from each flattened matrix of ``n`` rows."""
    *stack, entries = index
    taken = range(n * n) if entries is None else entries
    return all(part is None for part in stack) and taken == range(0, n * n, n + 1)


def _diagonal(flat: Node, index: Sequence[range | None]) -> Operation | None:
    (x,) = flat.args
    if len(x.shape) < 2 or not index:
        return None
    n = x.shape[-1]
    is_flattened = x.shape[-2] == n and flat.shape == (*x.shape[:-2], n * n)
    return (DIAGONAL, [x], {}) if is_flattened and _takes_diagonal(index, n) else None


def _diag(node: Node, placed: Node) -> Operation | None:
    v, *others = placed.args
    if others or not v.shape or node.shape != (*v.shape, v.shape[-1]):
        return None
    return (DIAG, [v], {}) if _takes_diagonal(placed.params["indices"][0], v.shape[-1]) else None


def _triangle(node: Node, mask: Node, x: Node, zero: Node) -> Operation | None:
    while mask.op is ops.RESHAPE and mask.args[0].shape[-2:] == mask.shape[-2:]:
        mask = mask.args[0]
    if any(gate.op is not CONSTANT or gate.name for gate in (mask, zero)) or np.any(zero.value):
        return None
    if x.shape != node.shape or len(x.shape) < 2 or mask.shape[-2:] != (x.shape[-1],) * 2:
        return None
    for triangle in (TRIL, TRIU):
        if np.array_equal(mask.value, triangle.run(np.ones(mask.shape, bool))):
            return triangle, [x], {}
    return None


def _reverses_matrices(gate: Node) -> bool:
    """Whether ``gate`` reverses rows and columns, by which the engine makes a lower triangle an upper one."""
    if gate.op is not ops.SLICE or gate.shape != gate.args[0].shape:
        return False
    return list(gate.params["index"][-2:]) == [range(gate.shape[-1] - 1, -1, -1)] * 2


def _keeps_matrices(gate: Node) -> bool:
    """Whether ``gate`` only transposes each matrix of a stack, takes a triangle, or rearranges the stack."""
    if gate.op is ops.TRANSPOSE:
        return min(gate.params["axes"][-2:]) == len(gate.shape) - 2
    if gate.op is ops.BROADCAST:
        return gate.args[0].shape[-2:] == gate.shape[-2:]
    return gate.op in (TRIL, TRIU)


def matrix_operand(gate: Node) -> Node:
    """The gate that must be a variable for a solve, an inverse or the like to be written: the S of S⁻ᵀ."""
    x = gate.args[0]
    is_solve = gate.op is linalg.SOLVE_UPPER
    while _keeps_matrices(x) or x.op is kinds.CURRENT or (is_solve and _reverses_matrices(x)):
        x = x.args[0]
    return x


def is_identity(gate: Node) -> bool:
    """Whether ``gate`` is a constant identity matrix."""
    if gate.op is not CONSTANT or len(gate.shape) != 2 or not gate.shape[0] == gate.shape[1] > 1:
        return False
    return bool(np.count_nonzero(gate.value) == gate.shape[0] and np.all(np.diagonal(gate.value) == 1))
