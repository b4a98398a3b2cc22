"""Matrix products and ``einsum``."""

from collections import Counter
from functools import lru_cache, reduce
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numpy_api.operands import (
    cast,
    conjugate,
    handles,
    operand,
    ordinary,
    promoted,
    reshaped,
    transposed,
)
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS

Term = tuple[Value, str]  # an operand and its labels


def _only(term: Term, wanted: str) -> Term:
    """The term summed over every label that is not wanted."""
    x, labels = term
    axes = tuple(i for i, c in enumerate(labels) if c not in wanted)
    return (np.sum(x, axes, x.dtype), "".join(c for c in labels if c in wanted)) if axes else term


@lru_cache(1024)
def _is_primitive(left: str, right: str, out: str, a: Shape, b: Shape) -> bool:
    sizes = set(zip(left + right, a + b))
    twice = all(sum(c in part for part in (left, right, out)) > 1 for c in left + right)
    return (
        twice and len(sizes) == len(set(left + right)) and all(len(set(x)) == len(x) for x in (left, right))
    )


def _contract(terms: list[Term], out: str) -> Value:
    if len(terms) == 2:
        (a, left), (b, right) = terms
        if a.dtype == b.dtype != bool and _is_primitive(left, right, out, a.shape, b.shape):
            return ops.EINSUM(a, b, spec=f"{left},{right}->{out}")
    terms = list(zip(promoted([x for x, _ in terms]), [labels for _, labels in terms]))
    if terms[0][0].dtype == bool:
        return _contract([(cast(x, ops.INT), labels) for x, labels in terms], out) > 0
    size: dict[str, int] = {}
    for x, labels in terms:
        for c, n in zip(labels, x.shape):
            if size.setdefault(c, n) != n and 1 not in (n, size[c]):
                shapes = " and ".join(str(x.shape) for x, _ in terms)
                raise ValueError(f"the operands of a product, {shapes}, do not fit: {size[c]} is not {n}")
            size[c] = size[c] if n == 1 else n
    for i, (x, labels) in enumerate(terms):
        while twice := [c for c in labels if labels.count(c) > 1]:
            first = labels.index(twice[0])
            second = labels.index(twice[0], first + 1)
            x = np.diagonal(x, 0, first, second)
            labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + twice[0]
        labels = "".join(c for c, n in zip(labels, x.shape) if n == size[c])  # the rest are broadcast
        terms[i] = reshaped(x, tuple(size[c] for c in labels)), labels

    a, left = terms.pop(0)
    while terms:  # in an order that does not depend on sizes, so that a new B gives the same graph
        b, right = terms.pop(max(range(len(terms)), key=lambda i: len(set(terms[i][1]) & set(left))))
        later = out + "".join(labels for _, labels in terms)
        (a, left), (b, right) = _only((a, left), later + right), _only((b, right), later + left)
        kept = "".join(c for c in dict.fromkeys(left + right) if c in later) if terms else out
        a, left = ops.EINSUM(a, b, spec=f"{left},{right}->{kept}"), kept
    a, left = _only((a, left), out)
    return transposed(a, [left.index(c) for c in out])


@handles(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Value:
    if not isinstance(subscripts, str):
        raise tracing_error(
            "np.einsum takes traced values only with a string of subscripts, such as 'ij,jk->ik'"
        )
    arrays = [operand(x) for x in operands]
    specs, out = _parsed(subscripts, *[x.ndim for x in arrays])
    return _contract(list(zip(arrays, specs)), out)


@lru_cache(1024)
def _parsed(subscripts: str, *ranks: int) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of the ellipsis."""
    np.einsum(subscripts, *[np.ones((1,) * rank) for rank in ranks])  # for NumPy's own errors
    inputs, arrow, out = subscripts.replace(" ", "").partition("->")
    specs = inputs.split(",")
    hidden = [rank - len(spec) + 3 if "..." in spec else 0 for rank, spec in zip(ranks, specs)]
    spare = "".join(c for c in ascii_letters if c not in subscripts)[: max(hidden)]
    if not arrow:
        out = "..." + "".join(sorted(c for c, n in Counter(inputs).items() if n == 1 and c.isalpha()))
    return [spec.replace("...", spare[len(spare) - n :]) for spec, n in zip(specs, hidden)], out.replace(
        "...", spare
    )


def _factors(name: str, a: Any, b: Any) -> list[Value]:
    a, b = operand(a), operand(b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, len(b.shape))]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} do not fit; the inner sizes must be equal")
    return [a, b] if a.dtype == b.dtype else promoted([a, b])


@handles(np.matmul)
def matmul(a: Any, b: Any) -> Value:
    a, b = _factors("matmul", ordinary(a), ordinary(b))
    if len(a.shape) == len(b.shape) == 2 and a.dtype.kind == "f":
        return ops.EINSUM(a, b, spec="ij,jk->ik")
    stack = "abcdefghlmnopqrstuvwxyz"[: max(a.ndim, b.ndim, 2) - 2]
    i, k = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    return _contract([(a, (stack + i + "j")[-a.ndim :]), (b, (stack + "j" + k)[-b.ndim :])], stack + i + k)


@handles(np.dot)
def dot(a: Any, b: Any) -> Value:
    if not operand(a).ndim or not operand(b).ndim:
        return operand(a) * operand(b)
    a, b = _factors("dot", a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    left, right = ascii_letters[: a.ndim - 1], ascii_letters[a.ndim - 1 : a.ndim + b.ndim - 3]
    return _contract([(a, left + "Y"), (b, right + "YZ")], left + right + "Z")


@handles(np.outer)
def outer(a: Any, b: Any) -> Value:
    return _contract([(np.ravel(operand(a)), "i"), (np.ravel(operand(b)), "j")], "ij")


@handles(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    a, b = operand(a), operand(b)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = (normalize_axis_tuple(part, x.ndim) for part, x in zip(pairs, (a, b), strict=True))
    if [a.shape[i] for i in first] != [b.shape[i] for i in second]:
        raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} do not fit along axes={axes}")
    left, shared = ascii_letters[: a.ndim], dict(zip(second, first))
    right = "".join(ascii_letters[shared.get(i, a.ndim + i)] for i in range(b.ndim))
    return _contract([(a, left), (b, right)], "".join(c for c in left + right if (c in left) != (c in right)))


@handles(np.inner)
def inner(a: Any, b: Any) -> Value:
    a, b = operand(a), operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


HANDLERS[np.vdot] = lambda a, b: inner(np.ravel(conjugate(operand(a))), np.ravel(operand(b)))
HANDLERS[np.vecdot] = lambda a, b: matmul(conjugate(operand(a))[..., None, :], operand(b)[..., None])[
    ..., 0, 0
]


@handles(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Value:
    """From the left, or from the right if that end is a vector."""
    first, *middle, last = arrays = [operand(x) for x in arrays]
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("multi_dot takes matrices; only the first and the last may be vectors")
    return reduce(matmul, arrays) if last.ndim == 2 else reduce(lambda b, a: matmul(a, b), arrays[::-1])


@handles(np.kron)
def kron(a: Any, b: Any) -> Value:
    a, b = operand(a), operand(b)
    sizes = list(zip(*[(1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b)]))
    a = a.reshape([k for m, n in sizes for k in (m, 1)])
    b = b.reshape([k for m, n in sizes for k in (1, n)])
    return (a * b).reshape([m * n for m, n in sizes]).copy()


@handles(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(operand(a), axisa, -1), np.moveaxis(operand(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError(f"cross takes traced vectors of 3 entries, not of {a.shape[-1]} and {b.shape[-1]}")
    return np.stack(
        [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc
    )
