"""``sin``, ``cos``, ``tan`` and ``arctan`` as vector code for ``elementwise.py``, for angles of any size.

An angle is reduced to ``r + n * pi / 2`` with ``abs(r) <= pi / 4``. Taylor series give the sine and cosine of
``r``, and the number of quarter turns ``n`` picks one of them and its sign. ``exp_log.BOUNDS`` has the
errors.
"""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from loopgrad.compiler.codegen.exp_log import series, split_constant
from loopgrad.compiler.codegen.ir import F64, I32, I64, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.codegen.rounding import F64_MANTISSA, mantissa_bits, nearest_whole

LARGE_ANGLE = 8e8  # past this, multiples of the pieces of pi / 2 are no longer exact
# A float64 is a 53-bit integer times 2**scale, where scale is its exponent field minus SCALE_BIAS.
SCALE_BIAS, LARGEST_SCALE = 1075, 971
FRACTION_BITS = 190  # of a number of quarter turns in fixed point; two more bits hold the quadrant
I192, I1216 = np.dtype("V24"), np.dtype("V152")  # these stand for LLVM's integers of so many bits
QUARTER_PI_SQUARED = 0.617  # rounded up: the largest argument that the series for sin and cos see
TAN_EIGHTH_PI_SQUARED = 0.1716  # likewise for arctan


@cache
def _half_pi() -> Fraction:
    """Compute pi / 2 to 1,280 bits, by Machin's formula."""
    one = 1 << 1300

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _define_far_reduction(module: Module) -> None:
    """Define ``far_reduction(&angle, &turns)``, which reduces one large angle in place (Payne and Hanek).

    It multiplies the angle's mantissa by 2 / pi in fixed point. At any one scale only a window of 192 bits of
    2 / pi matters: higher bits add whole turns, and lower ones are lost in rounding.
    """
    f = module.function("far_reduction", [POINTER, POINTER])
    angle, turns = f.parameters
    x = angle.load(Type(F64))
    raw = abs(x).convert("bitcast", I64)
    two_over_pi = f.constant(math.floor(2 ** (LARGEST_SCALE + FRACTION_BITS) / _half_pi()), Type(I1216))
    shift = LARGEST_SCALE + SCALE_BIAS - (raw >> F64_MANTISSA)
    window = (two_over_pi >> shift.convert("zext", I1216)).convert("trunc", I192)
    implicit_bit = 1 << F64_MANTISSA
    mantissa = (raw & (implicit_bit - 1)) | implicit_bit
    quarter_turns = window * mantissa.convert("zext", I192)
    one_half = 1 << (FRACTION_BITS - 1)
    n = ((quarter_turns + one_half) >> FRACTION_BITS).convert("trunc", I64)
    # The first 128 bits of the fraction. Read as signed, they are the distance from the nearest n.
    high = (quarter_turns >> (FRACTION_BITS - 64)).convert("trunc", I64)
    low = (quarter_turns >> (FRACTION_BITS - 128)).convert("trunc", I64)
    r = (high.astype(F64) + low.convert("uitofp", F64) * 2.0**-64) * (math.pi * 2.0**-65)
    angle.store((x < 0).select(-r, r))
    turns.store((x < 0).select(-n, n))


def _reduce_angle(x: Register) -> tuple[Register, Register]:
    """Write a float64 ``x`` as ``r + n * pi / 2``. Returns r, and an integer whose low bits are n's."""
    f, r = x.function, x
    k, n = nearest_whole(x, 2 / math.pi)
    for piece in split_constant(_half_pi(), 23, 4):
        r = k.fma(-piece, r)
    results = Variable(r), Variable(n)
    far = (abs(x) > LARGE_ANGLE) & (abs(x) < np.inf)
    with f.when(far.any()):  # rarely: reduce the lanes one by one
        if "far_reduction" not in f.module.functions:
            _define_far_reduction(f.module)
        far_results = Variable(far.select(x, LARGE_ANGLE)), Variable(n)
        for lane in f.loop(0, x.lanes):
            f.call_void("far_reduction", *[variable.slot.at(lane, I64) for variable in far_results])
        for result, exact in zip(results, far_results):
            result.set(far.select(exact.get(), result.get()))
    return results[0].get(), results[1].get()


def _sin_cos_and_turns(x: Register) -> tuple[Register, Register, Register]:
    """Return ``sin(r)``, ``cos(r)`` and n, where ``x = r + n * pi / 2``."""
    r, n = _reduce_angle(x.astype(F64))
    r = r.astype(x.dtype)
    z, bits = r * r, mantissa_bits(x) + 2
    sine = series(z, lambda j: (-1) ** (j + 1) / math.factorial(2 * j + 3), QUARTER_PI_SQUARED, bits)
    cosine = series(z, lambda j: (-1) ** (j + 1) / math.factorial(2 * j + 2), QUARTER_PI_SQUARED, bits)
    return r.fma(z * sine, r), z.fma(cosine, 1), n.astype(I32)


def sin(x: Register, quarter_turns: int = 0) -> Register:
    """Emit ``sin(x + quarter_turns * pi / 2)``."""
    sine, cosine, n = _sin_cos_and_turns(x)
    n = n + quarter_turns
    result = (n & 1).differs(0).select(cosine, sine)
    return (n & 2).differs(0).select(-result, result)


def cos(x: Register) -> Register:
    return sin(x, quarter_turns=1)


def tan(x: Register) -> Register:
    sine, cosine, n = _sin_cos_and_turns(x)
    odd = (n & 1).differs(0)
    return odd.select(-cosine, sine) / odd.select(sine, cosine)


def arctan(x: Register) -> Register:
    """Emit ``arctan`` as the nearest of 0, pi / 4 and pi / 2, plus a series for the small angle left over."""
    a = abs(x)
    far, middle = a > math.tan(3 * math.pi / 8), a > math.tan(math.pi / 8)
    r = far.select(-1, middle.select(a - 1, a)) / far.select(a, middle.select(a + 1, 1))  # its tangent
    z = r * r
    tail = series(z, lambda j: (-1) ** (j + 1) / (2 * j + 3), TAN_EIGHTH_PI_SQUARED, mantissa_bits(x))
    left_over = r.fma(z * tail, r)
    nearest = far.select(math.pi / 2, middle.select(math.pi / 4, a.like(0)))
    return (nearest + left_over).intrinsic("copysign", x)
