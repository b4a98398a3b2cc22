"""The primitives: for each, its NumPy meaning, its shape rule and its derivative, in one ``Op`` record.

The handlers in ``numpy_api`` compose the rest of NumPy from these, and every back end reads them. Other code
uses them as ``ops.ADD``, whichever of these modules defines them:

- ``arithmetic``: sums, products, powers and the common functions of one number;
- ``choices``: ``where``, maxima, comparisons, logic and run-time checks;
- ``conversions``: casts and the parts of complex numbers;
- ``contractions``: reductions and matrix products;
- ``layout``: reshapes, slices and joins;
- ``lookups``: reading and writing tables at integer ids;
- ``rules``: the helpers that the others are defined with.
"""

from loopgrad.graph.numerics import Index
from loopgrad.graph.ops.arithmetic import (
    ABS,
    ADD,
    ARCTAN,
    COS,
    COSH,
    DIVIDE,
    EXP,
    EXPM1,
    FLOOR,
    FLOOR_DIVIDE,
    KINK,
    LEFT_SHIFT,
    LOG,
    LOG1P,
    LOG2,
    LOG10,
    LOGADDEXP,
    MULTIPLY,
    NEGATIVE,
    POWER,
    REMAINDER,
    RIGHT_SHIFT,
    SCALE,
    SIGMOID,
    SIGN,
    SIN,
    SINH,
    SOFTPLUS,
    SQRT,
    SUBTRACT,
    TAN,
    TANH,
    TIP,
    WHOLE_POWER,
    scale,
    smooth,
)
from loopgrad.graph.ops.choices import (
    AND,
    CHECK,
    CHECK_INDEX,
    EQUAL,
    LESS,
    LESS_EQUAL,
    MAXIMUM,
    MINIMUM,
    NOT,
    NOT_EQUAL,
    OR,
    PATCH,
    RELU,
    STOP_GRADIENT,
    WHERE,
    XOR,
)
from loopgrad.graph.ops.contractions import CUMSUM, EINSUM, MAX, MIN, SUM
from loopgrad.graph.ops.conversions import CAST, COMPLEX, CONJ, IMAG, REAL
from loopgrad.graph.ops.layout import BROADCAST, CONCATENATE, PLACE, RESHAPE, SLICE, TRANSPOSE
from loopgrad.graph.ops.lookups import GATHER, SCATTER, UPDATE
from loopgrad.graph.ops.rules import BOOL, INT, UFUNCS, Piece, along, elementwise, per_argument, zeros

__all__ = [
    "ABS", "ADD", "AND", "ARCTAN", "BOOL", "BROADCAST", "CAST", "CHECK", "CHECK_INDEX", "COMPLEX",
    "CONCATENATE", "CONJ", "COS", "COSH", "CUMSUM", "DIVIDE", "EINSUM", "EQUAL", "EXP", "EXPM1", "FLOOR",
    "FLOOR_DIVIDE", "GATHER", "IMAG", "INT", "KINK", "LEFT_SHIFT", "LESS", "LESS_EQUAL", "LINEAR", "LOG",
    "LOG1P", "LOG2", "LOG10", "LOGADDEXP", "MAX", "MAXIMUM", "MIN", "MINIMUM", "MULTIPLY", "NEGATIVE", "NOT",
    "NOT_EQUAL", "OR", "PATCH", "PLACE", "POWER", "REAL", "RELU", "REMAINDER", "RESHAPE", "RIGHT_SHIFT",
    "SCALE", "SCATTER", "SIGMOID", "SIGN", "SIN", "SINH", "SLICE", "SOFTPLUS", "SQRT", "STOP_GRADIENT",
    "SUBTRACT", "SUM", "TAN", "TANH", "TIP", "TRANSPOSE", "UFUNCS", "UPDATE", "WHERE", "WHOLE_POWER", "XOR",
    "Index", "Piece", "along", "elementwise", "per_argument", "scale", "smooth", "zeros",
]  # fmt: skip

LINEAR = {
    *(ADD, SUBTRACT, NEGATIVE, WHERE, PATCH, STOP_GRADIENT, CHECK, CAST, SUM, CUMSUM),
    *(RESHAPE, BROADCAST, TRANSPOSE, SLICE, PLACE, CONCATENATE, GATHER, SCATTER, UPDATE),
}
"""The operations that are linear with real coefficients, and so act on real and imaginary parts
separately."""
