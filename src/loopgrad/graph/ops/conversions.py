"""Primitives that change the dtype: casts, and taking complex numbers apart and putting them together.

A complex cotangent is that of the real part plus i times that of the imaginary part, as in PyTorch. The
backward pass hands the rules of all other primitives conjugate values, so their real formulas still hold.
"""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.core import Op, ShapeAndType, Shaped
from loopgrad.graph.ops.rules import elementwise, infer_broadcast, per_argument, zeros
from loopgrad.graph.types import Array


def _vjp_cast(i: int, g: Array, y: Array, x: Array, *, dtype: np.dtype) -> Array:
    if dtype.kind == "c" and x.dtype.kind != "c":
        g = REAL(g)
    return g if g.dtype == x.dtype else CAST(g, dtype=x.dtype)


CAST: Op = Op(
    "cast",
    lambda x, *, dtype: x.astype(dtype),
    lambda x, *, dtype: (x.shape, dtype),
    _vjp_cast,
    elementwise=True,
)


def _complex_part(name: str, rule: Callable[..., Array]) -> Op:
    """Define the operation that reads the attribute ``real`` or ``imag`` of a complex array."""
    return Op(
        name,
        attrgetter(name),
        lambda z: (z.shape, np.finfo(z.dtype).dtype),
        per_argument(rule),
        elementwise=True,
    )


def _infer_complex(real: Shaped, imag: Shaped) -> ShapeAndType:
    shape, dtype = infer_broadcast(real, imag)
    return shape, np.promote_types(dtype, np.complex64)


REAL: Op = _complex_part("real", lambda g, y, z: CAST(g, dtype=z.dtype))
IMAG: Op = _complex_part("imag", lambda g, y, z: COMPLEX(zeros(g.shape, g.dtype), g))
CONJ: Op = elementwise("conj", np.conjugate, lambda g, y, z: CONJ(g))
COMPLEX: Op = Op(
    "complex",
    numerics.from_parts,
    _infer_complex,
    per_argument(lambda g, *_: REAL(g), lambda g, *_: IMAG(g)),
    elementwise=True,
)
"""``COMPLEX(real, imag)``. As for every elementwise operation, the two broadcast against each other."""
