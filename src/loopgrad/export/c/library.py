"""C's types and literals, and the small functions that printed code calls."""

import re
from string import Template
from typing import Any

import numpy as np

from loopgrad.export.program import Refused

_FLOATS = {np.dtype(np.float32): "float", np.dtype(np.float64): "double", np.dtype(bool): "bool"}

_SAME = "exp expm1 exp2 log log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc rint hypot"
LIBM = {name: name for name in [*_SAME.split(), "erf", "erfc"]} | {"abs": "fabs", "power": "pow"}
LIBM |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}

# Each entry is "result(parameters) body", and is defined for a type only where that version is called.
# T is the type, U the unsigned type in which its arithmetic wraps round, and $s ends its functions' names.
_ANY = {
    "maximum": "T(T a, T b) return pick_$s(a < b, b, a);",
    "minimum": "T(T a, T b) return pick_$s(b < a, b, a);",
    "pick": "T(bool c, T a, T b) return c ? a : b;",
    "less": "bool(T a, T b) return a < b;",
    "less_equal": "bool(T a, T b) return a <= b;",
    "equal": "bool(T a, T b) return a == b;",
    "not_equal": "bool(T a, T b) return a != b;",
    "check": "T(int *error, bool ok, T x) *error |= !ok;\nreturn x;",
    "and": "T(T a, T b) return a & b;",
    "or": "T(T a, T b) return a | b;",
    "xor": "T(T a, T b) return a ^ b;",
    "floor": "T(T x) return x;",
    "abs": "T(T x) return x;",
    "sign": "T(T x) return x != 0;",
}
_BOOLEAN = {
    "add": _ANY["or"],
    "multiply": _ANY["and"],
    "not": "T(T x) return !x;",
}
_UNSIGNED = {
    "add": "T(T a, T b) return (T)((U)a + (U)b);",
    "subtract": "T(T a, T b) return (T)((U)a - (U)b);",
    "multiply": "T(T a, T b) return (T)((U)a * (U)b);",
    "negative": "T(T x) return (T)(0u - (U)x);",
    "not": "T(T x) return (T)~(U)x;",
    "floor_divide": "T(T a, T b) return b ? a / b : 0;",
    "remainder": "T(T a, T b) return b ? a % b : 0;",
    "left_shift": "T(T a, T n) return (U)n < 8 * sizeof a ? (T)((U)a << n) : 0;",
    "right_shift": "T(T a, T n) return (U)n < 8 * sizeof a ? a >> n : 0;",
    "whole": """T(double x) if (x >= 0 && x < 18446744073709551616.0) return (T)(uint64_t)x;
return (T)whole_i64(x);""",
}
_SIGNED = _UNSIGNED | {
    "abs": "T(T x) return x < 0 ? negative_$s(x) : x;",
    "sign": "T(T x) return (T)((x > 0) - (x < 0));",
    "floor_divide": """T(T a, T b) if (b == 0 || b == -1) return multiply_$s(a, b);
return (T)(a / b - (a % b != 0 && (a < 0) != (b < 0)));""",
    "remainder": "T(T a, T b) return b ? subtract_$s(a, multiply_$s(floor_divide_$s(a, b), b)) : 0;",
    "right_shift": """T(T a, T n) const int by = (U)n < 8 * sizeof a ? (int)n : (int)(8 * sizeof a) - 1;
return (T)(a < 0 ? ~(~a >> by) : a >> by);""",
    "whole": "T(double x) return x >= $least.0 && x < -($least.0) ? (T)x : INT${bits}_MIN;",
    "check_index": """T(int *error, T i, T least, T size) const bool ok = least <= i && i < size;
*error |= !ok;
return !ok ? 0 : i < 0 ? i + size : i;""",
}
_FLOATING = {
    "bits": "U(T x) U u;\nmemcpy(&u, &x, sizeof u);\nreturn u;",
    "from_bits": "T(U u) T x;\nmemcpy(&x, &u, sizeof x);\nreturn x;",
    "pick": """T(bool c, T a, T b) /* c ? a : b, with no branch to keep a loop from being vectorised */
const U mask = 0u - (U)c;
return from_bits_$s((bits_$s(a) & mask) | (bits_$s(b) & ~mask));""",
    "maximum": "T(T a, T b) return pick_$s((a > b) | (a != a), a, b);",
    "minimum": "T(T a, T b) return pick_$s((a < b) | (a != a), a, b);",
    "sign": "T(T x) return pick_$s(x > 0, 1, pick_$s(x < 0, -1, x));",
    "remainder": """T(T a, T b) const T rest = fmod$f(a, b);
return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;""",
    "floor_divide": "T(T a, T b) return b == 0 ? a / b : rint$f((a - remainder_$s(a, b)) / b);",
    "madd": """T(T a, T b, T c) #if defined(FP_FAST_FMA$F) || defined(__FP_FAST_FMA$F)
return fma$f(a, b, c);
#else
return a * b + c;
#endif""",
    "flush": """T(T x) #ifdef FLUSHES_ITSELF
return x;
#else
return pick_$s(fabs$f(x) < $tiny, 0, x);
#endif""",
    "sigmoid": "T(T x) return 1 / (1 + exp(-x));",
}
_SINGLE = {
    "exp_plus": """T(T x, T c) /* exp(x) + c, for x within 88 of 0, as 2^n exp(r) with a series in r */
const T inside = pick_f32(x > 88, 88, pick_f32(x < -88, -88, x));
const U n = bits_f32(madd_f32(inside, 1.44269504f, 12582912.0f)) - 0x4B400000u;
const T k = (T)(int32_t)n, scale = from_bits_f32((n + 127) << 23);
const T r = madd_f32(k, 2.12194440e-4f, madd_f32(k, -0.693359375f, inside)), r2 = r * r;
const T high = madd_f32(r2, madd_f32(r, 1 / 5040.0f, 1 / 720.0f), madd_f32(r, 1 / 120.0f, 1 / 24.0f));
const T rest = madd_f32(r2, madd_f32(r2, high, madd_f32(r, 1 / 6.0f, 0.5f)), r);
return madd_f32(scale, rest, scale + c);""",
    "exp": """T(T x) const bool large = x > 1;
return exp_plus_f32(x - pick_f32(large, 1, 0), 0) * pick_f32(large, 2.71828183f, 1);""",
    "sigmoid": "T(T x) return 1 / exp_plus_f32(-x, 1);",
    "tanh": "T(T x) const T e = exp_plus_f32(2 * x, -1);\nreturn e / (e + 2);",
}
_CALL = re.compile(r"\b([a-z_]+)_([biuf])(8|16|32|64)\(")


def c_type(dtype: np.dtype) -> str:
    if dtype.kind not in "iu" and dtype not in _FLOATS:
        raise Refused(f"values of type {dtype}; use float32, float64, integers or bool")
    return _FLOATS.get(dtype, f"{dtype}_t")


def suffix(dtype: np.dtype) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def literal(x: Any) -> str:
    """A NumPy scalar, exactly."""
    if x.dtype.kind == "f":
        special = "NAN" if x != x else "-INFINITY" if x < 0 else "INFINITY"
        if not np.isfinite(x):
            return special if x.itemsize == 4 else f"(double){special}"
        return f"{x!s}f" if x.itemsize == 4 else repr(float(x))
    if x.dtype.kind == "b":
        return str(x).lower()
    return f"{x}u" if x.dtype.kind == "u" else "INT64_MIN" if int(x) == -(2**63) else str(x)


def string(text: str) -> str:
    """A literal in which nothing can end it, start a comment or form a trigraph."""
    plain = re.compile(r"[\w .,:;=()+-]", re.ASCII).match
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if plain(chr(byte)) else f"\\{byte:03o}" for byte in data) + '"'


def _table(dtype: np.dtype) -> dict[str, str]:
    if dtype.kind != "f":
        return _ANY | {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED}[dtype.kind]
    return {"check": _ANY["check"], **_FLOATING, **(_SINGLE if dtype.itemsize == 4 else {})}


def function(name: str, dtype: np.dtype) -> str | None:
    """The name in C of this operation on this type, if there is one."""
    if name in _table(dtype):
        return f"{name}_{suffix(dtype)}"
    return LIBM[name] + ("f" if dtype.itemsize == 4 else "") if dtype.kind == "f" and name in LIBM else None


def definitions(code: str, found: dict[str, str] | None = None) -> dict[str, str]:
    """Our functions that the code needs, each after those that it calls. Unused ones would draw warnings."""
    found = {} if found is None else found
    for name, kind, bits in dict.fromkeys(_CALL.findall(code)):
        dtype, full = np.dtype(f"{kind}{int(bits) // 8}"), f"{name}_{kind}{bits}"
        if full in found:
            continue
        words = {"s": suffix(dtype), "bits": bits, "least": -(2 ** (int(bits) - 1))}
        words |= (
            {"f": "f", "F": "F", "tiny": "FLT_MIN"} if bits == "32" else {"f": "", "F": "", "tiny": "DBL_MIN"}
        )
        text = Template(_table(dtype)[name]).substitute(words)
        text = re.sub(r"\bT\b", c_type(dtype), re.sub(r"\bU\b", f"uint{max(int(bits), 32)}_t", text))
        result, parameters, body = re.split(r"\(|\) ", text, maxsplit=2)
        definitions(body, found)
        body = "\n".join(line if line[0] == "#" else f"    {line}" for line in body.splitlines())
        found[full] = f"static inline {result} {full}({parameters}) {{\n{body}\n}}"
    return found
