"""exp, log and their kin as vector code, since LLVM would call the C library once for each lane.

Each reduces its argument to a short interval and sums a Taylor series there, with as many terms as bring
the remainder under half a unit in the last place (ulp). ``BOUNDS`` has the errors, rounding included.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal, localcontext
from fractions import Fraction
from functools import cache

import numpy as np

from loopgrad.compiler.codegen.ir import F32, F64, I32, I64, Register, Variable

BOUNDS = {
    "exp": 2, "expm1": 3, "log": 3, "log1p": 3, "log2": 3, "log10": 3, "sigmoid": 4, "softplus": 5,
    "tanh": 4, "sinh": 4, "cosh": 4, "sin": 4, "cos": 4, "tan": 7, "arctan": 4,
}  # fmt: skip
"""The largest error in ulp, in float32 and float64, wherever the result is not subnormal."""

with localcontext(prec=60):
    LN2, LN10 = (Fraction(Decimal(base).ln()) for base in (2, 10))


@cache
def pieces(x: Fraction, bits: int, count: int) -> list[float]:
    """``x`` as a sum. All terms but the last have so few bits that their small multiples are exact."""
    if count == 1:
        return [float(x)]
    unit = Fraction(2) ** (math.frexp(x)[1] - bits)
    head = round(x / unit) * unit
    return [float(head), *pieces(x - head, bits, count - 1)]


def mantissa(x: Register) -> int:
    return np.finfo(x.dtype).nmant


def _as_integer(x: Register) -> Register:
    return x.convert("bitcast", I32 if x.dtype == F32 else I64)


def series(x: Register, term: Callable[[int], float], largest: float, bits: int) -> Register:
    """The sum of ``term(k) * x**k`` for ``abs(x) <= largest``, to within ``2**-bits``."""
    count = next(k for k in range(2, 60) if abs(term(k)) * largest**k < 2.0**-bits)
    coefficients = [term(k) for k in range(count)]
    if count < 5:
        return _horner(x, coefficients)
    square = x * x  # even and odd terms apart, which halves the chain that each step waits on
    return _horner(square, coefficients[1::2]).fma(x, _horner(square, coefficients[::2]))


def _horner(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def nearest_whole(x: Register, factor: float, bias: int = 0) -> tuple[Register, Register]:
    """The whole number nearest to ``x * factor``, and an integer whose low bits hold it, plus ``bias``."""
    magic = 1.5 * 2.0 ** mantissa(x) + bias
    shifted = x.fma(factor, magic)
    return shifted - magic, _as_integer(shifted)


def _exp_parts(x: Register, bits: int = 0) -> tuple[Register, Register]:
    """``(n, p)`` with ``exp(x) = 2**k * (1 + p)``. The low bits of ``n`` are k plus the exponent's bias."""
    k, n = nearest_whole(x, 1 / math.log(2), np.finfo(x.dtype).maxexp - 1)
    for piece in pieces(LN2, mantissa(x) - 11, 2):
        x = k.fma(-piece, x)
    tail = series(x, lambda j: 1 / math.factorial(j + 2), 0.3466, bits or mantissa(x))
    return n, (x * x).fma(tail, x)


def _power_of_two(n: Register, like: Register) -> Register:
    return (n << mantissa(like)).convert("bitcast", like.dtype)


def _overflow(x: Register) -> float:
    return np.finfo(x.dtype).maxexp * math.log(2)


def _exp_times(x: Register, factor: float, bits: int = 0) -> Register:
    """``exp(x) * factor``, with the power of two applied in two halves so that neither overflows early."""
    limit, bias = _overflow(x) * 1.2, np.finfo(x.dtype).maxexp - 1
    n, p = _exp_parts(x.at_least(-limit).at_most(limit), bits)
    half = (n + bias) >> 1
    first, second = _power_of_two(half, x), _power_of_two(n + bias - half, x)
    return p.fma(first, first) * (second if factor == 1 else second * factor)


def exp(x: Register) -> Register:
    return _exp_times(x, 1)


def _expm1_near(x: Register) -> Register:
    """For x well within the range of exp."""
    n, p = _exp_parts(x)
    scale = _power_of_two(n, x)
    return p.fma(scale, scale - 1)


def expm1(x: Register) -> Register:
    return (abs(x) < 40).choose(_expm1_near(x).intrinsic("copysign", x), exp(x) - 1)


def sigmoid(x: Register) -> Register:
    # At the upper limit the power of two is infinite, and the result 0.
    n, p = _exp_parts((-x).at_least(-80).at_most(_overflow(x)))
    return 1 / (p + 1).fma(_power_of_two(n, x), 1)


def tanh(x: Register) -> Register:
    e = _expm1_near((x + x).at_least(-40).at_most(40))
    return e / (e + 2)


def cosh(x: Register) -> Register:
    half = _exp_times(abs(x), 0.5)
    return half + 0.25 / half


def sinh(x: Register) -> Register:
    e = _expm1_near(abs(x))
    return (abs(x) < 40).choose((e + e / (e + 1)) * 0.5, _exp_times(abs(x), 0.5)).intrinsic("copysign", x)


def _log_parts(x: Register, bits: int = 0, unit: Fraction = Fraction(1)) -> tuple[Register, Register]:
    """``log(x) / unit`` as a sum, whose first term has at most 26 bits and whose second is below 0.6.

    With ``x = 2**k * m`` and m near 1, ``log(m) = 2 * atanh(s)`` for ``s = (m - 1) / (m + 1)``.
    """
    info = np.finfo(x.dtype)
    tiny = x < float(info.tiny)
    raw = _as_integer(tiny.choose(x * 2.0**64, x))
    k = (raw - _as_integer(x.like(math.sqrt(0.5)))) >> info.nmant
    f = (raw - (k << info.nmant)).convert("bitcast", x.dtype) - 1
    k = k.astype(I32).astype(x.dtype)
    k = tiny.choose(k - 64, k)
    s = f / (f + 2)
    z = s * s
    tail = series(z, lambda j: 2 / (2 * j + 3), 0.0295, (bits or info.nmant) - 4)
    high, low = pieces(LN2 / unit, 15, 2)
    special = x.equals(0).choose(-np.inf, (x < 0).choose(np.nan, x))
    head, slope = ((x > 0) & (x < np.inf)).choose(k * high, special), z.fma(tail, -f)  # 2s = f - sf
    return head, s.fma(slope, k.fma(low, f)) if unit == 1 else s.fma(slope, f).fma(float(1 / unit), k * low)


def log(x: Register, bits: int = 0, unit: Fraction = Fraction(1)) -> Register:
    """With the ``unit`` LN2 or LN10, it is a whole number at each power of that base."""
    head, rest = _log_parts(x, bits, unit)
    return head + rest


def log1p(x: Register) -> Register:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding took from 1 + x
    return u.equals(1).choose(x, log(u) + ((u > 0) & (u < np.inf)).choose(lost, 0))


def softplus(x: Register) -> Register:
    return x.at_least(0) + log1p(exp(-abs(x)))


def logaddexp(a: Register, b: Register) -> Register:
    gap = a.equals(b).choose(0, a - b)  # also for two equal infinities
    return (gap > 0).choose(a, b) + log1p(exp(-abs(gap)))


def floor(x: Register) -> Register:
    """By adding and subtracting a large number, since the oldest CPUs have no instruction for it."""
    large = 2.0 ** mantissa(x)
    nearest = ((abs(x) + large) - large).intrinsic("copysign", x)
    return (abs(x) < large).choose((nearest > x).choose(nearest - 1, nearest), x)


def _positive_power(a: Register, b: Register) -> Register:
    """exp would magnify the rounding of ``b * log(a)``, so that is formed with extra bits."""
    if a.dtype == F32:
        return _exp_times(b.astype(F64) * log(a.astype(F64), 32), 1, 32).astype(F32)
    head, rest = _log_parts(a)
    short = (_as_integer(b) & -(1 << 27)).convert("bitcast", F64)
    exact, small = short * head, b.fma(rest, (b - short) * head)
    total, rough = exact + small, b * (head + rest)
    usual = abs(rough) < 709.7
    return exp(usual.choose(total, rough)) * usual.choose((exact - total) + small + 1, 1)


def _by_squaring(a: Register, b: Register, rough: Register) -> Register:
    """``a**b`` for a whole b, which is exact where it can be. Out of range, ``rough`` stands."""
    bits, square, result = nearest_whole(abs(b), 1)[1], a, a.like(1)
    for bit in range(10):
        result, square = (bits & 1 << bit).differs(0).choose(result * square, result), square * square
    usable = (abs(b) < 1024) & (result > 0) & (result < np.inf)
    return usable.choose((b < 0).choose(1 / result, result), rough)


def power(a: Register, b: Register) -> Register:
    """Within 1 ulp in float32, and within ``4 + abs(b)`` ulp in float64. Exact whole powers stay exact."""
    size = _positive_power(abs(a), b)
    whole = floor(b).equals(b)
    if a.dtype == F64:
        size = whole.choose(_by_squaring(abs(a), b, size), size)
    odd = whole & floor(b * 0.5).differs(b * 0.5)
    size = (b.equals(0) | (abs(a).equals(1) & (whole | (a > 0)))).choose(1, b.equals(1).choose(abs(a), size))
    signed = odd.choose(size.intrinsic("copysign", a), size)
    return ((a < 0) & (a > -np.inf) & ~whole).choose(np.nan, signed)


def _fmod(a: Register, b: Register) -> Register:
    """The exact remainder of two float64 magnitudes, by long division of their mantissas."""

    def parts(x: Register) -> tuple[Register, Register]:
        raw = _as_integer(x)
        exponent = (raw >> 52).at_least(1)
        return raw - (exponent - 1 << 52), exponent

    (top, high), (bottom, low) = parts(a), parts(b)
    divisor, gap = bottom.at_least(1), (high - low).at_least(0)
    rest = Variable(top.modulo(divisor))
    for done in a.function.loop(0, gap.fold(Register.at_least), 10):
        rest.set((rest.get() << (gap - done).at_least(0).at_most(10)).modulo(divisor))
    exact = rest.get().astype(F64) * 2.0**-52 * _power_of_two(low, a)
    return ((a < np.inf) & (b > 0)).choose((a < b).choose(a, exact), np.nan)


def divide_down(a: Register, b: Register) -> tuple[Register, Register]:
    """``divmod`` as NumPy has it: the remainder takes the sign of ``b``."""
    r = _fmod(abs(a).astype(F64), abs(b).astype(F64)).astype(a.dtype).intrinsic("copysign", a)
    q = (a - r) / b
    over = r.differs(0) & ((r < 0) ^ (b < 0))
    q = over.choose(q - 1, q)
    whole = floor(q)
    return b.equals(0).choose(a / b, (q - whole > 0.5).choose(whole + 1, whole)), over.choose(r + b, r)
