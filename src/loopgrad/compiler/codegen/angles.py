"""The trigonometric functions as vector code, for angles of any size."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from loopgrad.compiler.codegen.elementary import mantissa, nearest_whole, pieces, series
from loopgrad.compiler.codegen.ir import F64, I32, I64, POINTER, Module, Register, Type, Variable

LARGE_ANGLE = 8e8  # past this, multiples of the pieces of pi / 2 are no longer exact
LARGEST_SCALE = 971  # a float64 is a 53-bit integer times at most 2**971


@cache
def _half_pi() -> Fraction:
    """To 1,280 bits, by Machin's formula."""
    one = 1 << 1300

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _define_far_reduction(module: Module) -> None:
    """Payne and Hanek's reduction of one angle, in place: only 192 bits of 2 / pi matter at its scale."""
    f = module.function("far_reduction", [POINTER, POINTER])
    angle, turns = f.parameters
    x = angle.load(Type(F64))
    raw = abs(x).convert("bitcast", I64)
    huge, wide = np.dtype("V152"), np.dtype("V24")  # integers of so many bytes
    inverse = f.constant(math.floor(2 ** (LARGEST_SCALE + 190) / _half_pi()), Type(huge))
    window = inverse >> (LARGEST_SCALE + 1075 - (raw >> 52)).convert("zext", huge)
    product = window.convert("trunc", wide) * (raw & (1 << 52) - 1 | 1 << 52).convert("zext", wide)
    n = (product + (1 << 189) >> 190).convert("trunc", I64)
    high, low = ((product >> shift).convert("trunc", I64) for shift in (126, 62))
    r = (high.astype(F64) + low.convert("uitofp", F64) * 2.0**-64) * (math.pi * 2.0**-65)
    angle.store((x < 0).choose(-r, r))
    turns.store((x < 0).choose(-n, n))


def _reduced(x: Register) -> tuple[Register, Register]:
    """What is left of a float64 ``x`` without its n quarter turns, and n in the low bits of an integer."""
    f, r = x.function, x
    k, n = nearest_whole(x, 2 / math.pi)
    for piece in pieces(_half_pi(), 23, 4):
        r = k.fma(-piece, r)
    results = Variable(r), Variable(n)
    far = (abs(x) > LARGE_ANGLE) & (abs(x) < np.inf)
    with f.when(far.any()):
        if "far_reduction" not in f.module.functions:
            _define_far_reduction(f.module)
        lanes = Variable(far.choose(x, LARGE_ANGLE)), Variable(n)
        for lane in f.loop(0, x.lanes):
            f.call(None, "far_reduction", *[variable.slot.at(lane, I64) for variable in lanes])
        for result, exact in zip(results, lanes):
            result.set(far.choose(exact.get(), result.get()))
    return results[0].get(), results[1].get()


def _quadrant(x: Register) -> tuple[Register, Register, Register]:
    r, n = _reduced(x.astype(F64))
    r = r.astype(x.dtype)
    z = r * r
    sine = series(z, lambda j: (-1) ** (j + 1) / math.factorial(2 * j + 3), 0.617, mantissa(x) + 2)
    cosine = series(z, lambda j: (-1) ** (j + 1) / math.factorial(2 * j + 2), 0.617, mantissa(x) + 2)
    return r.fma(z * sine, r), z.fma(cosine, 1), n.astype(I32)


def sin(x: Register, quarter_turns: int = 0) -> Register:
    sine, cosine, n = _quadrant(x)
    n = n + quarter_turns
    result = (n & 1).differs(0).choose(cosine, sine)
    return (n & 2).differs(0).choose(-result, result)


def cos(x: Register) -> Register:
    return sin(x, 1)


def tan(x: Register) -> Register:
    sine, cosine, n = _quadrant(x)
    odd = (n & 1).differs(0)
    return odd.choose(-cosine, sine) / odd.choose(sine, cosine)


def arctan(x: Register) -> Register:
    a = abs(x)
    far, middle = a > math.tan(3 * math.pi / 8), a > math.tan(math.pi / 8)
    r = far.choose(-1, middle.choose(a - 1, a)) / far.choose(a, middle.choose(a + 1, 1))
    z = r * r
    near = r.fma(z * series(z, lambda j: (-1) ** (j + 1) / (2 * j + 3), 0.1716, mantissa(x)), r)
    return (far.choose(math.pi / 2, middle.choose(math.pi / 4, a.like(0))) + near).intrinsic("copysign", x)
