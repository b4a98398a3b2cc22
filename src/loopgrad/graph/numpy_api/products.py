"""The handlers of ``matmul``, ``dot``, ``einsum`` and NumPy's other products.

Each is stated as an einsum and handed to ``_contract``, which reduces it to the primitive ``ops.EINSUM``.
That primitive takes two operands, with no repeated label, no broadcasting, and no label that only one operand
has.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from loopgrad.graph import ops
from loopgrad.graph.core import Shape
from loopgrad.graph.numpy_api.operands import (
    cast,
    conjugate,
    handles,
    operand,
    promoted,
    refuse_foreign_array,
    reshaped,
    transposed,
)
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS
from loopgrad.graph.types import Array

Term = tuple[Array, str]
"""An operand of an einsum, and a label for each of its axes."""


def _summed_to(term: Term, wanted: str) -> Term:
    """The term, summed over every axis whose label is not in ``wanted``."""
    x, labels = term
    axes = tuple(i for i, c in enumerate(labels) if c not in wanted)
    if not axes:
        return term
    return np.sum(x, axes, x.dtype), "".join(c for c in labels if c in wanted)


@lru_cache(1024)
def _is_primitive(left: str, right: str, out: str, a: Shape, b: Shape) -> bool:
    """Whether ``ops.EINSUM`` takes this product of arrays of shapes ``a`` and ``b`` as it is."""
    each_twice = all(sum(c in part for part in (left, right, out)) > 1 for c in left + right)
    one_size_each = len(set(zip(left + right, a + b))) == len(set(left + right))
    no_repeats = len(set(left)) == len(left) and len(set(right)) == len(right)
    return each_twice and one_size_each and no_repeats


def _label_sizes(terms: list[Term]) -> dict[str, int]:
    """The size of each label. An axis of size 1 broadcasts against any other."""
    size: dict[str, int] = {}
    for x, labels in terms:
        for c, n in zip(labels, x.shape):
            if size.setdefault(c, n) != n and 1 not in (n, size[c]):
                shapes = " and ".join(str(x.shape) for x, _ in terms)
                raise ValueError(f"the operands of a product, {shapes}, do not fit: {size[c]} is not {n}")
            if n != 1:
                size[c] = n
    return size


def _normalized(term: Term, size: dict[str, int]) -> Term:
    """The term with each repeated label replaced by a diagonal, and without the axes that broadcast."""
    x, labels = term
    while repeated := [c for c in labels if labels.count(c) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = np.diagonal(x, 0, first, second)
        labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + repeated[0]
    labels = "".join(c for c, n in zip(labels, x.shape) if n == size[c])
    return reshaped(x, tuple(size[c] for c in labels)), labels


def _contract(terms: list[Term], out: str) -> Array:
    """The einsum of any number of terms, with the result's axes labelled ``out``."""
    if len(terms) == 2:
        (a, left), (b, right) = terms
        if a.dtype == b.dtype != bool and _is_primitive(left, right, out, a.shape, b.shape):
            return ops.EINSUM(a, b, spec=f"{left},{right}->{out}")
    terms = list(zip(promoted([x for x, _ in terms]), [labels for _, labels in terms]))
    if terms[0][0].dtype == bool:
        return _contract([(cast(x, ops.INT), labels) for x, labels in terms], out) > 0
    size = _label_sizes(terms)
    terms = [_normalized(term, size) for term in terms]

    # Multiply next by the term that shares the most labels. Sizes play no part in that order, so that a new
    # batch size gives the same graph.
    a, left = terms.pop(0)
    while terms:
        shared = [len(set(labels) & set(left)) for _, labels in terms]
        b, right = terms.pop(shared.index(max(shared)))
        later = out + "".join(labels for _, labels in terms)
        (a, left), (b, right) = _summed_to((a, left), later + right), _summed_to((b, right), later + left)
        kept = "".join(c for c in dict.fromkeys(left + right) if c in later) if terms else out
        a, left = ops.EINSUM(a, b, spec=f"{left},{right}->{kept}"), kept
    a, left = _summed_to((a, left), out)
    return transposed(a, [left.index(c) for c in out])


@handles(np.einsum)
def einsum(subscripts: object, *operands: ArrayLike, optimize: object = False) -> Array:
    if not isinstance(subscripts, str):
        raise tracing_error(
            "np.einsum takes traced values only with a string of subscripts, such as 'ij,jk->ik'"
        )
    arrays = [operand(x) for x in operands]
    specs, out = _parse_subscripts(subscripts, *[x.ndim for x in arrays])
    return _contract(list(zip(arrays, specs)), out)


@lru_cache(1024)
def _parse_subscripts(subscripts: str, *ranks: int) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of the ellipsis."""
    np.einsum(subscripts, *[np.ones((1,) * rank) for rank in ranks])  # for NumPy's own errors
    inputs, arrow, out = subscripts.replace(" ", "").partition("->")
    specs = inputs.split(",")
    hidden = [rank - len(spec) + 3 if "..." in spec else 0 for rank, spec in zip(ranks, specs)]
    spare = "".join(c for c in ascii_letters if c not in subscripts)[: max(hidden)]
    if not arrow:  # NumPy's implicit result: the labels that occur once, in alphabetical order
        out = "..." + "".join(sorted(c for c, n in Counter(inputs).items() if n == 1 and c.isalpha()))
    specs = [spec.replace("...", spare[len(spare) - n :]) for spec, n in zip(specs, hidden)]
    return specs, out.replace("...", spare)


def _factors(name: str, a: ArrayLike, b: ArrayLike) -> list[Array]:
    """The operands of ``matmul`` or ``dot`` in one dtype, or an error if their inner sizes differ."""
    a, b = operand(a), operand(b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, len(b.shape))]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} do not fit; the inner sizes must be equal")
    return [a, b] if a.dtype == b.dtype else promoted([a, b])


@handles(np.matmul)
def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = _factors("matmul", refuse_foreign_array(a), refuse_foreign_array(b))
    if len(a.shape) == len(b.shape) == 2 and a.dtype.kind == "f":
        return ops.EINSUM(a, b, spec="ij,jk->ik")
    stack = "abcdefghlmnopqrstuvwxyz"[: max(a.ndim, b.ndim, 2) - 2]
    i = "i" if a.ndim > 1 else ""  # a vector has no rows or columns
    k = "k" if b.ndim > 1 else ""
    return _contract([(a, (stack + i + "j")[-a.ndim :]), (b, (stack + "j" + k)[-b.ndim :])], stack + i + k)


@handles(np.dot)
def dot(a: ArrayLike, b: ArrayLike) -> Array:
    if not operand(a).ndim or not operand(b).ndim:
        return operand(a) * operand(b)
    a, b = _factors("dot", a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    left, right = ascii_letters[: a.ndim - 1], ascii_letters[a.ndim - 1 : a.ndim + b.ndim - 3]
    return _contract([(a, left + "Y"), (b, right + "YZ")], left + right + "Z")


@handles(np.outer)
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    return _contract([(np.ravel(operand(a)), "i"), (np.ravel(operand(b)), "j")], "ij")


@handles(np.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Array:
    a, b = operand(a), operand(b)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = (normalize_axis_tuple(part, x.ndim) for part, x in zip(pairs, (a, b), strict=True))
    if [a.shape[i] for i in first] != [b.shape[i] for i in second]:
        raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} do not fit along axes={axes}")
    left, shared = ascii_letters[: a.ndim], dict(zip(second, first))
    right = "".join(ascii_letters[shared.get(i, a.ndim + i)] for i in range(b.ndim))
    return _contract([(a, left), (b, right)], "".join(c for c in left + right if (c in left) != (c in right)))


@handles(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = operand(a), operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


HANDLERS[np.vdot] = lambda a, b: inner(np.ravel(conjugate(operand(a))), np.ravel(operand(b)))


@handles(np.vecdot)
def vecdot(a: ArrayLike, b: ArrayLike) -> Array:
    rows, columns = conjugate(operand(a))[..., None, :], operand(b)[..., None]
    return matmul(rows, columns)[..., 0, 0]


@handles(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Array]) -> Array:
    """``np.linalg.multi_dot``: the product of a chain of matrices, of which the ends may be vectors.

    It multiplies from the left, or from the right if that end is a vector. NumPy picks the order by the
    sizes; here they play no part, so that a new batch size gives the same graph.
    """
    first, *middle, last = arrays = [operand(x) for x in arrays]
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("multi_dot takes matrices; only the first and the last may be vectors")
    return reduce(matmul, arrays) if last.ndim == 2 else reduce(lambda b, a: matmul(a, b), arrays[::-1])


@handles(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """``np.kron``, the Kronecker product: a copy of ``b`` scaled by each entry of ``a``, laid out as blocks.

    It is a product with broadcasting, so it needs no einsum. For matrices the shapes are ``(m, 1, p, 1) * (1,
    n, 1, q)``, which is then reshaped to ``(m * n, p * q)``.
    """
    a, b = operand(a), operand(b)
    sizes = list(zip(*[(1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b)]))
    a = a.reshape([k for m, n in sizes for k in (m, 1)])
    b = b.reshape([k for m, n in sizes for k in (1, n)])
    return (a * b).reshape([m * n for m, n in sizes]).copy()  # marks it as a new array, and not a view


@handles(np.cross)
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(operand(a), axisa, -1), np.moveaxis(operand(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise ValueError(f"cross takes traced vectors of 3 entries, not of {a.shape[-1]} and {b.shape[-1]}")
    return np.stack(
        [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc
    )
