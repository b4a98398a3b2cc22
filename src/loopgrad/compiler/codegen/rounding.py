"""The bits of floats, ``floor``, ``divmod`` and rounding to float16, as vector code.

LLVM would call the C library for some of these, and our kernels may call nothing outside themselves.
``elementwise.py`` uses the last three, and ``exp_log.py`` and ``trigonometry.py`` use the helpers.
"""

import numpy as np

from loopgrad.compiler.codegen.ir import F32, F64, I32, I64, Register, Variable

F64_MANTISSA = 52  # the stored bits; a normal number has one more, which is implicit
DIVISION_BITS = 10  # found in each pass of a long division: a 53-bit remainder, so shifted, fits an int64


def mantissa_bits(x: Register) -> int:
    """The number of mantissa bits that the dtype of ``x`` stores: 23 or 52."""
    return np.finfo(x.dtype).nmant


def bits_of(x: Register) -> Register:
    """Reinterpret a float as an integer of the same width."""
    return x.convert("bitcast", I32 if x.dtype == F32 else I64)


def power_of_two(biased_exponent: Register, like: Register) -> Register:
    """Build the float whose exponent field is the low bits of this integer, and whose mantissa is 0."""
    return (biased_exponent << mantissa_bits(like)).convert("bitcast", like.dtype)


def nearest_whole(x: Register, factor: float, bias: int = 0) -> tuple[Register, Register]:
    """Round ``x * factor``. Returns it as a float, and as an integer whose low bits hold it plus ``bias``.

    Adding a number so large that its last bit is worth 1 makes the CPU do the rounding.
    """
    large = 1.5 * 2.0 ** mantissa_bits(x) + bias
    shifted = x.fma(factor, large)
    return shifted - large, bits_of(shifted)


def floor(x: Register) -> Register:
    """Round down, by adding and subtracting a large number: the oldest CPUs have no instruction for it."""
    large = 2.0 ** mantissa_bits(x)  # from here on, every float is whole
    nearest = ((abs(x) + large) - large).intrinsic("copysign", x)
    return (abs(x) < large).select((nearest > x).select(nearest - 1, nearest), x)


def to_float16(x: Register) -> Register:
    """Round to the nearest number that a float16 can hold, or to infinity. The result keeps its dtype."""
    half = np.finfo(np.float16)
    size = abs(x).at_least(float(half.smallest_normal)).at_most(float(half.max))
    # Beside this number, the last bit of a sum is worth as much as the last bit of a float16 of that size.
    large = power_of_two((bits_of(size) >> mantissa_bits(x)) + (mantissa_bits(x) - half.nmant), x)
    nearest = (abs(x) + large) - large
    return (nearest > float(half.max)).select(np.inf, nearest).intrinsic("copysign", x)


def floor_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """Emit NumPy's ``divmod``: the quotient is rounded down, and the remainder takes the sign of ``b``."""
    return _float_divmod(a, b) if a.dtype.kind == "f" else _integer_divmod(a, b)


def _integer_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """Emit NumPy's ``divmod`` of integers, from LLVM's division, which rounds towards 0 and not down.

    As in NumPy, dividing by 0 gives 0 for both results.
    """
    # Dividing by 0, or the lowest integer by -1, would stop the process. So those lanes divide by 1.
    by_minus_one = b.equals(-1) & (b < 0)
    divisor = (b.equals(0) | by_minus_one).select(1, b)
    q = a.quotient(divisor)
    r = a - q * divisor
    rounded_up = r.differs(0) & ((r < 0) ^ (b < 0))
    quotient = b.equals(0).select(0, by_minus_one.select(-a, rounded_up.select(q - 1, q)))
    return quotient, rounded_up.select(r + b, r)


def _float_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """Emit NumPy's ``divmod`` of floats: the exact remainder first, and the whole quotient from that."""
    r = _exact_remainder(abs(a).astype(F64), abs(b).astype(F64)).astype(a.dtype).intrinsic("copysign", a)
    q = (a - r) / b
    rounded_up = r.differs(0) & ((r < 0) ^ (b < 0))
    q = rounded_up.select(q - 1, q)
    whole = floor(q)  # the division may have left q just short of a whole number
    quotient = b.equals(0).select(a / b, (q - whole > 0.5).select(whole + 1, whole))
    return quotient, rounded_up.select(r + b, r)


def _exact_remainder(a: Register, b: Register) -> Register:
    """Emit ``fmod(a, b)`` for float64 values that are not negative, by long division of their mantissas."""
    a_mantissa, a_exponent = _mantissa_and_exponent(a)
    b_mantissa, b_exponent = _mantissa_and_exponent(b)
    divisor, gap = b_mantissa.at_least(1), (a_exponent - b_exponent).at_least(0)
    rest = Variable(a_mantissa.modulo(divisor))
    for done in a.function.loop(0, gap.reduce(Register.at_least), DIVISION_BITS):
        rest.set((rest.get() << (gap - done).at_least(0).at_most(DIVISION_BITS)).modulo(divisor))
    exact = rest.get().astype(F64) * 2.0**-F64_MANTISSA * power_of_two(b_exponent, a)
    return ((a < np.inf) & (b > 0)).select((a < b).select(a, exact), np.nan)


def _mantissa_and_exponent(x: Register) -> tuple[Register, Register]:
    """Split a float64 that is not negative into its 53-bit mantissa and its biased exponent, as integers."""
    raw = bits_of(x)
    exponent = (raw >> F64_MANTISSA).at_least(1)  # subnormal numbers have the scale of exponent 1
    return raw - ((exponent - 1) << F64_MANTISSA), exponent
