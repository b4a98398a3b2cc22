"""Rules for elementwise operations, casts, reductions and products.

The operands of an elementwise primitive already share one dtype. Where XLA and NumPy disagree, the rule says
so and follows XLA.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from string import ascii_letters

import jax
import numpy as np

from loopgrad.graph import ops, special
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.jax.translation.rules import Unsupported, rule

AxisPair = tuple[Sequence[int], Sequence[int]]


def _as_in_numpy(functions: dict[str, Callable[..., Value]], takes_complex: bool = False) -> None:
    """Register primitives that have no parameters, and mean just what these functions do."""
    for name, function in functions.items():
        rule(name, takes_complex=takes_complex)(lambda *args, function=function: function(*args))


_as_in_numpy(
    {
        "add": np.add,
        "add_any": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "neg": np.negative,
        "square": lambda x: x * x,
        "exp": np.exp,
        "real": np.real,
        "imag": np.imag,
        "complex": ops.COMPLEX,
        "copy": lambda x: x,
        "stop_gradient": ops.STOP_GRADIENT,
        "eq": np.equal,
        "ne": np.not_equal,
        "abs": np.abs,
    },
    takes_complex=True,
)
_as_in_numpy(
    {
        **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        **{name: getattr(np, name) for name in ("exp2", "expm1", "log", "log1p", "sqrt", "cbrt")},
        **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
        "atan2": np.arctan2,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "logistic": ops.SIGMOID,
        "erf": special.UFUNCS["erf"],
        "erfc": special.UFUNCS["erfc"],
        "erf_inv": special.UFUNCS["erfinv"],
        "lgamma": lambda x: np.where(x == -np.inf, np.inf, special.GAMMALN(x)),
        "digamma": lambda x: np.where(x == 0, np.nan, special.digamma(x)),
        "floor": np.floor,
        "ceil": np.ceil,
        "sign": lambda x: np.where(x == 0, ops.STOP_GRADIENT(x), np.sign(x)),  # NumPy's drops the sign of -0
        "is_finite": np.isfinite,
        "max": np.maximum,
        "min": np.minimum,
        "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "not": np.invert,
        "shift_left": np.left_shift,
    }
)


@rule("conj", takes_complex=True, ignores=["input_dtype"])
def _conjugate(x: Value) -> Value:
    return np.conj(cast(x, np.promote_types(x.dtype, np.complex64)))


def _shift_right(kind: str, x: Value, n: Value) -> Value:
    """Shift as if ``x`` were signed (kind "i") or unsigned ("u"), whichever it is."""
    dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
    return cast(np.right_shift(cast(x, dtype), cast(n, dtype)), x.dtype)


rule("shift_right_arithmetic")(partial(_shift_right, "i"))
rule("shift_right_logical")(partial(_shift_right, "u"))


@rule("div", takes_complex=True)
def _divide(a: Value, b: Value) -> Value:
    """Integers round towards zero, and dividing them by 0 sets every bit."""
    if a.dtype.kind in "fc":
        return a / b
    rounded_down = (a % b != 0) & ((a < 0) != (b < 0))
    return np.where(b == 0, ~a.dtype.type(0), a // b + cast(rounded_down, a.dtype))


@rule("rem")
def _remainder(a: Value, b: Value) -> Value:
    """It has the sign of ``a``, as in C. An integer modulo 0 is itself."""
    if a.dtype.kind == "f":
        return np.copysign(abs(a) % abs(b), a)
    return a - _divide(a, b) * b


@rule("pow")
def _power(a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        raise Unsupported("loopgrad has no translation of pow for integers")
    return ops.POWER(a, cast(b, a.dtype))


@rule("integer_pow", takes_complex=True)
def _integer_power(x: Value, *, y: int) -> Value:
    """By repeated squaring, as in JAX."""
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else np.ones_like(x)
    even_part = _integer_power(x * x, y=y // 2)
    return x * even_part if y % 2 else even_part


@rule("round")
def _round(x: Value, *, rounding_method: jax.lax.RoundingMethod) -> Value:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@rule("select_n", takes_complex=True)
def select(which: Value, *cases: Value) -> Value:
    """Case number ``which``, entry by entry. A number out of range means the nearest case."""
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = np.where(which >= i, case, result)
    return result


@rule("convert_element_type", takes_complex=True, ignores=["weak_type"])
def _convert(x: Value, *, new_dtype: np.dtype) -> Value:
    """A float that is out of an integer type's range becomes the nearest integer, and NaN becomes 0."""
    if x.dtype.kind == "c" and new_dtype.kind != "c":
        if new_dtype.kind == "b":
            raise Unsupported("loopgrad has no translation of a cast from complex values to booleans")
        x = np.real(x)
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return cast(x, new_dtype)
    limits = np.iinfo(new_dtype)
    too_low, too_high = x <= float(limits.min), x >= float(limits.max + 1)
    inside = cast(np.where(too_low | too_high | (x != x), 0, x), new_dtype)
    return np.where(
        too_low, new_dtype.type(limits.min), np.where(too_high, new_dtype.type(limits.max), inside)
    )


# Reductions


def _reduction(name: str, function: Callable[..., Value], takes_complex: bool = False) -> None:
    @rule(name, takes_complex=takes_complex)
    def translated(x: Value, *, axes: Sequence[int]) -> Value:
        # NumPy would widen a sum of small integers. Narrowing it again wraps round, as XLA does.
        return cast(function(x, axis=tuple(map(int, axes))), x.dtype) if len(axes) else x


_reduction("reduce_sum", np.sum, takes_complex=True)
_reduction("reduce_prod", np.prod)
_reduction("reduce_max", np.max)
_reduction("reduce_min", np.min)


def _logical_reduction(function: Callable[..., Value], x: Value, axis: tuple[int, ...]) -> Value:
    if x.dtype != bool:
        raise Unsupported("loopgrad has no translation of a bitwise reduction of integers")
    return function(x, axis=axis)


_reduction("reduce_or", partial(_logical_reduction, np.any))
_reduction("reduce_and", partial(_logical_reduction, np.all))


def _position(
    function: Callable[..., Value], x: Value, *, axes: Sequence[int], index_dtype: np.dtype
) -> Value:
    (axis,) = axes
    return cast(function(x, axis=int(axis)), index_dtype)


rule("argmax")(partial(_position, np.argmax))
rule("argmin")(partial(_position, np.argmin))


def _running(combine: Callable[..., Value], x: Value, *, axis: int, reverse: bool) -> Value:
    """A running reduction, such as a product. Each pass doubles the span that an entry covers."""
    x = np.moveaxis(np.flip(x, axis) if reverse else x, axis, 0)
    span = 1
    while span < len(x):
        x = np.concatenate([x[:span], combine(x[:-span], x[span:])])
        span *= 2
    x = np.moveaxis(x, 0, axis)
    return np.flip(x, axis) if reverse else x


rule("cumprod")(partial(_running, np.multiply))
rule("cumlogsumexp")(partial(_running, np.logaddexp))
rule("cummax")(partial(_running, np.maximum))
rule("cummin")(partial(_running, np.minimum))


@rule("cumsum")
def _running_sum(x: Value, *, axis: int, reverse: bool) -> Value:
    if reverse:
        return np.flip(ops.CUMSUM(np.flip(x, axis), axis=axis), axis)
    return ops.CUMSUM(x, axis=axis)


def names_an_algorithm(precision: object) -> bool:
    """Whether a product's ``precision`` is an algorithm, which may compute in a narrower type.

    Otherwise it is a level, such as ``HIGHEST``, and on a CPU every level means the operands' own type.
    """
    levels = precision if isinstance(precision, tuple) else (precision,)
    return not all(level is None or type(level) is jax.lax.Precision for level in levels)


@rule("dot_general", takes_complex=True)
def _dot(
    a: Value,
    b: Value,
    *,
    dimension_numbers: tuple[AxisPair, AxisPair],
    precision: object,
    preferred_element_type: np.dtype | None,
) -> Value:
    """The result has the batch axes, then the free axes of ``a``, then those of ``b``."""
    if names_an_algorithm(precision):
        raise Unsupported("loopgrad has no translation of dot_general with a chosen algorithm")
    dtypes = [a.dtype, b.dtype] + ([] if preferred_element_type is None else [preferred_element_type])
    dtype = reduce(np.promote_types, dtypes)
    if dtype.kind == "b":
        raise Unsupported("loopgrad has no translation of dot_general for booleans")

    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    left, right = list(ascii_letters[: a.ndim]), list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for i, j in zip([*a_summed, *a_batch], [*b_summed, *b_batch]):
        right[j] = left[i]
    free = [label for label in left + right if (label in left) != (label in right)]
    out = [left[i] for i in a_batch] + free
    if 0 in a.shape + b.shape:
        size_of = dict(zip(left + right, a.shape + b.shape))
        return np.zeros([size_of[label] for label in out], dtype)
    return np.einsum(f"{''.join(left)},{''.join(right)}->{''.join(out)}", cast(a, dtype), cast(b, dtype))
