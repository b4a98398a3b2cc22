"""Elementwise primitives that compare, choose or check, and those that only change a derivative.

A choice gives the branch that it did not take a cotangent of exactly 0, and its ``selects`` rule says where.
"""

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.ops.rules import BOOL, elementwise, per_argument
from loopgrad.graph.types import Array


def _share(g: Array, loses: Array, ties: Array) -> Array:
    """The cotangent of one side of a maximum or minimum: all of ``g``, half at a tie, or none."""
    return np.where(loses, 0, np.where(ties, 0.5 * g, g))


MAXIMUM = elementwise(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _share(g, a < b, a == b),
    lambda g, y, a, b: _share(g, b < a, a == b),
    selects=per_argument(lambda y, a, b: ~(a < b), lambda y, a, b: ~(b < a)),
)
MINIMUM = elementwise(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _share(g, b < a, a == b),
    lambda g, y, a, b: _share(g, a < b, a == b),
    selects=per_argument(lambda y, a, b: ~(b < a), lambda y, a, b: ~(a < b)),
)
RELU = elementwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda g, y, x: np.where(y <= 0, 0, g),
    decompose=lambda x: np.maximum(x, 0),
    selects=lambda i, y, x: ~(y <= 0),
)
WHERE = elementwise(
    "where",
    numerics.where,
    None,
    lambda g, y, c, a, b: np.where(c, g, 0),
    lambda g, y, c, a, b: np.where(c, 0, g),
    selects=per_argument(None, lambda y, c, a, b: c, lambda y, c, a, b: ~c),
)

LESS = elementwise("less", np.less, dtype=BOOL)
LESS_EQUAL = elementwise("less_equal", np.less_equal, dtype=BOOL)
EQUAL = elementwise("equal", np.equal, dtype=BOOL)
NOT_EQUAL = elementwise("not_equal", np.not_equal, dtype=BOOL, decompose=lambda a, b: ~EQUAL(a, b))
AND = elementwise("and", np.bitwise_and)
OR = elementwise("or", np.bitwise_or)
XOR = elementwise("xor", np.bitwise_xor)
NOT = elementwise("not", np.invert)

PATCH = elementwise("patch", numerics.where, None, None, lambda g, *_: g, decompose=WHERE)
"""``PATCH(c, a, b)`` has the value of ``where(c, a, b)``, and the derivative of ``b`` everywhere.

It serves where one formula rounds better and another differentiates better.
"""
STOP_GRADIENT = elementwise("stop_gradient", lambda x: x.copy())

CHECK_INDEX = elementwise("check_index", numerics.checked_index)
"""Indices from 0 to ``size - 1``, or an ``IndexError``. With ``wrap``, negative ones count from the end."""
CHECK = elementwise("check", numerics.check, None, lambda g, *_, error: g)
"""``CHECK(ok, x, error=(exception class, message))`` is ``x`` if all of ``ok`` is true, and else raises.

``ok`` is shaped like ``x``.
"""
