"""``exp``, ``log`` and the functions built on them, as vector code for ``elementwise.py``.

LLVM would call the C library once for each lane. Here each function reduces its argument to a short interval
and sums a Taylor series there, with as many terms as bring the remainder under half a unit in the last place
(ulp). ``BOUNDS`` has the errors, rounding included, and the tests hold the functions to them.

Where a function takes ``bits``, that is the accuracy wanted of the series. 0 means that of the dtype.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal, localcontext
from fractions import Fraction
from functools import cache

import numpy as np

from loopgrad.compiler.codegen.ir import F32, F64, I32, Register
from loopgrad.compiler.codegen.rounding import bits_of, floor, mantissa_bits, nearest_whole, power_of_two

BOUNDS = {
    "exp": 2, "expm1": 3, "log": 3, "log1p": 3, "log2": 3, "log10": 3, "sigmoid": 4, "softplus": 5,
    "tanh": 4, "sinh": 4, "cosh": 4, "sin": 4, "cos": 4, "tan": 7, "arctan": 4,
}  # fmt: skip
"""The largest error in ulp, in float32 and float64, wherever the result is not subnormal."""

with localcontext(prec=60):
    LN2, LN10 = (Fraction(Decimal(base).ln()) for base in (2, 10))

HALF_LN2 = 0.3466  # rounded up: the largest argument that the series for exp sees
LARGEST_S_SQUARED = 0.0295  # likewise for log: ((sqrt(2) - 1) / (sqrt(2) + 1)) ** 2
SATURATED = 40  # past this, exp(-x) is too small to change 1, even in float64
LARGEST_EXP_ARGUMENT = 709.7  # just short of where a float64 exp overflows
SQUARINGS = 10  # whole powers below 2**SQUARINGS are multiplied out


@cache
def split_constant(x: Fraction, bits: int, count: int) -> list[float]:
    """Write ``x`` as a sum of ``count`` floats, all but the last of which have only ``bits`` bits.

    Small whole multiples of those are exact, so ``k * x`` can be subtracted piece by piece with no loss of
    accuracy (Cody and Waite's argument reduction).
    """
    if count == 1:
        return [float(x)]
    unit = Fraction(2) ** (math.frexp(x)[1] - bits)
    head = round(x / unit) * unit
    return [float(head), *split_constant(x - head, bits, count - 1)]


def series(x: Register, term: Callable[[int], float], largest: float, bits: int) -> Register:
    """Emit the sum of ``term(k) * x**k``, with enough terms for ``2**-bits`` where ``abs(x) <= largest``."""
    count = next(k for k in range(2, 60) if abs(term(k)) * largest**k < 2.0**-bits)
    coefficients = [term(k) for k in range(count)]
    if count < 5:
        return _horner(x, coefficients)
    square = x * x  # summing odd and even terms apart halves the chain of dependent instructions
    return _horner(square, coefficients[1::2]).fma(x, _horner(square, coefficients[::2]))


def _horner(x: Register, coefficients: Sequence[float]) -> Register:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


# Exponentials


def _exponent_bias(x: Register) -> int:
    return np.finfo(x.dtype).maxexp - 1


def _overflow_threshold(x: Register) -> float:
    """The argument at which ``exp`` overflows, in the dtype of ``x``."""
    return np.finfo(x.dtype).maxexp * math.log(2)


def _exp_parts(x: Register, bits: int = 0) -> tuple[Register, Register]:
    """Find ``(n, p)`` with ``exp(x) = 2**k * (1 + p)``. The low bits of ``n`` are k as a biased exponent."""
    k, n = nearest_whole(x, 1 / math.log(2), _exponent_bias(x))
    for piece in split_constant(LN2, mantissa_bits(x) - 11, 2):  # k has at most 11 bits
        x = k.fma(-piece, x)
    tail = series(x, lambda j: 1 / math.factorial(j + 2), HALF_LN2, bits or mantissa_bits(x))
    return n, (x * x).fma(tail, x)


def _scaled_exp(x: Register, factor: float, bits: int = 0) -> Register:
    """Emit ``exp(x) * factor``. The power of two is applied in two halves, so that none overflows early."""
    limit = _overflow_threshold(x) * 1.2  # past this, the result is infinite or 0 anyway
    bias = _exponent_bias(x)
    n, p = _exp_parts(x.at_least(-limit).at_most(limit), bits)
    half = (n + bias) >> 1
    first, second = power_of_two(half, x), power_of_two(n + bias - half, x)
    return p.fma(first, first) * (second if factor == 1 else second * factor)


def exp(x: Register) -> Register:
    return _scaled_exp(x, 1)


def _expm1_in_range(x: Register) -> Register:
    """Emit ``exp(x) - 1`` for an ``x`` that is far from making ``exp`` overflow or underflow."""
    n, p = _exp_parts(x)
    scale = power_of_two(n, x)
    return p.fma(scale, scale - 1)


def expm1(x: Register) -> Register:
    return (abs(x) < SATURATED).select(_expm1_in_range(x).intrinsic("copysign", x), exp(x) - 1)


def sigmoid(x: Register) -> Register:
    """Emit ``1 / (1 + exp(-x))``."""
    # At the upper limit the power of two is infinite, and the result 0.
    n, p = _exp_parts((-x).at_least(-2 * SATURATED).at_most(_overflow_threshold(x)))
    return 1 / (p + 1).fma(power_of_two(n, x), 1)


def tanh(x: Register) -> Register:
    """Emit ``e / (e + 2)`` with ``e = expm1(2 * x)``, which stays accurate near 0."""
    e = _expm1_in_range((x + x).at_least(-SATURATED).at_most(SATURATED))
    return e / (e + 2)


def cosh(x: Register) -> Register:
    """Emit ``(exp(x) + exp(-x)) / 2`` from one exponential, which is halved before it can overflow."""
    half_exp = _scaled_exp(abs(x), 0.5)
    return half_exp + 0.25 / half_exp


def sinh(x: Register) -> Register:
    """Emit ``sinh`` from ``expm1``, so that nothing cancels near 0, and far out as ``exp(abs(x)) / 2``."""
    e = _expm1_in_range(abs(x))
    size = (abs(x) < SATURATED).select((e + e / (e + 1)) * 0.5, _scaled_exp(abs(x), 0.5))
    return size.intrinsic("copysign", x)


# Logarithms


def _log_parts(x: Register, bits: int = 0, log_of_base: Fraction = Fraction(1)) -> tuple[Register, Register]:
    """Emit ``log(x) / log_of_base`` as two terms. The first has at most 26 bits; the second is below 0.6.

    With ``x = 2**k * m`` and m near 1, ``log(m) = 2 * atanh(s)`` for ``s = (m - 1) / (m + 1)``.
    """
    info = np.finfo(x.dtype)
    subnormal = x < float(info.tiny)
    raw = bits_of(subnormal.select(x * 2.0**64, x))
    k = (raw - bits_of(x.like(math.sqrt(0.5)))) >> info.nmant  # so that m is from sqrt(0.5) to sqrt(2)
    f = (raw - (k << info.nmant)).convert("bitcast", x.dtype) - 1  # m - 1
    k = k.astype(I32).astype(x.dtype)
    k = subnormal.select(k - 64, k)
    s = f / (f + 2)
    z = s * s
    tail = series(z, lambda j: 2 / (2 * j + 3), LARGEST_S_SQUARED, (bits or info.nmant) - 4)
    high, low = split_constant(LN2 / log_of_base, 15, 2)
    outside_domain = x.equals(0).select(-np.inf, (x < 0).select(np.nan, x))
    head = ((x > 0) & (x < np.inf)).select(k * high, outside_domain)
    slope = z.fma(tail, -f)  # log(m) = f + s * slope, since 2s = f - sf
    if log_of_base == 1:
        return head, s.fma(slope, k.fma(low, f))
    return head, s.fma(slope, f).fma(float(1 / log_of_base), k * low)


def log(x: Register, bits: int = 0, log_of_base: Fraction = Fraction(1)) -> Register:
    """Emit the natural logarithm, or with ``LN2`` or ``LN10`` one that is exact at powers of that base."""
    head, rest = _log_parts(x, bits, log_of_base)
    return head + rest


def log1p(x: Register) -> Register:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding took from 1 + x, times the slope of log there
    return u.equals(1).select(x, log(u) + ((u > 0) & (u < np.inf)).select(lost, 0))


def softplus(x: Register) -> Register:
    return x.at_least(0) + log1p(exp(-abs(x)))


def logaddexp(a: Register, b: Register) -> Register:
    gap = a.equals(b).select(0, a - b)  # also for two equal infinities
    return (gap > 0).select(a, b) + log1p(exp(-abs(gap)))


# Powers


def power(a: Register, b: Register) -> Register:
    """Emit ``a**b`` for floats: within 1 ulp in float32, and within ``4 + abs(b)`` ulp in float64.

    Exact whole powers stay exact. Signs, zeros and NaN follow C's ``pow``.
    """
    size = _positive_power(abs(a), b)
    whole = floor(b).equals(b)
    if a.dtype == F64:
        size = whole.select(_power_by_squaring(abs(a), b, size), size)
    odd = whole & floor(b * 0.5).differs(b * 0.5)
    is_one = b.equals(0) | (abs(a).equals(1) & (whole | (a > 0)))
    size = is_one.select(1, b.equals(1).select(abs(a), size))
    signed = odd.select(size.intrinsic("copysign", a), size)
    return ((a < 0) & (a > -np.inf) & ~whole).select(np.nan, signed)


def _positive_power(a: Register, b: Register) -> Register:
    """Emit ``exp(b * log(a))``. ``exp`` magnifies the rounding of its argument, so that gets extra bits."""
    if a.dtype == F32:
        return _scaled_exp(b.astype(F64) * log(a.astype(F64), bits=32), 1, bits=32).astype(F32)
    head, rest = _log_parts(a)
    b_head = (bits_of(b) & -(1 << 27)).convert("bitcast", F64)  # 26 bits, so that b_head * head is exact
    exact, small = b_head * head, b.fma(rest, (b - b_head) * head)
    total, rough = exact + small, b * (head + rest)
    in_range = abs(rough) < LARGEST_EXP_ARGUMENT
    # The second factor is exp of what rounding took from the total.
    return exp(in_range.select(total, rough)) * in_range.select((exact - total) + small + 1, 1)


def _power_by_squaring(a: Register, b: Register, fallback: Register) -> Register:
    """Emit ``a**b`` for a whole ``b`` by multiplying. Where either is too large, give ``fallback``."""
    _, exponent = nearest_whole(abs(b), 1)
    square, result = a, a.like(1)
    for bit in range(SQUARINGS):
        result = (exponent & (1 << bit)).differs(0).select(result * square, result)
        square = square * square
    usable = (abs(b) < 2**SQUARINGS) & (result > 0) & (result < np.inf)
    return usable.select((b < 0).select(1 / result, result), fallback)
