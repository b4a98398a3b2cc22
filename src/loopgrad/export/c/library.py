"""C's types and literals, and the small ``static inline`` functions that printed code calls.

A function has one version for each type, such as ``maximum_f32`` and ``maximum_i64``. ``definitions`` writes
out just those that some code calls. The tables below give each as ``result(parameters) body``, where:

- ``T`` is the type, and ``U`` an unsigned type that holds its bits, in which arithmetic wraps round;
- ``$s`` ends the names of its other functions, as in ``pick_$s``, and ``$f`` those of libm, as in ``fabs$f``;
- the other ``$words`` are facts about the type, listed in ``_template_words``.
"""

import re
from string import Template

import numpy as np

from loopgrad.export.program import Refused

_TYPE_NAMES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double", np.dtype(bool): "bool"}

_LIBM_NAMES = {  # for each of our operations that libm has, its name there
    **{name: name for name in ("exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "sqrt", "cbrt")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "erf", "erfc")},
    **{name: name for name in ("floor", "ceil", "trunc", "rint")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "abs": "fabs",
    "power": "pow",
}

_WHOLE_NUMBERS = {  # for booleans and integers, unless the next three tables say otherwise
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
    "add": _WHOLE_NUMBERS["or"],
    "multiply": _WHOLE_NUMBERS["and"],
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
    "from_double": """T(double x) if (x >= 0 && x < 18446744073709551616.0) return (T)(uint64_t)x;
return (T)from_double_i64(x);""",
}
_SIGNED = _UNSIGNED | {
    "abs": "T(T x) return x < 0 ? negative_$s(x) : x;",
    "sign": "T(T x) return (T)((x > 0) - (x < 0));",
    "floor_divide": """T(T a, T b) if (b == 0 || b == -1) return multiply_$s(a, b);
return (T)(a / b - (a % b != 0 && (a < 0) != (b < 0)));""",
    "remainder": "T(T a, T b) return b ? subtract_$s(a, multiply_$s(floor_divide_$s(a, b), b)) : 0;",
    "right_shift": """T(T a, T n) const int by = (U)n < 8 * sizeof a ? (int)n : (int)(8 * sizeof a) - 1;
return (T)(a < 0 ? ~(~a >> by) : a >> by);""",
    "from_double": "T(double x) return x >= $least.0 && x < -($least.0) ? (T)x : INT${bits}_MIN;",
    "check_index": """T(int *error, T i, T least, T size) const bool ok = least <= i && i < size;
*error |= !ok;
return !ok ? 0 : i < 0 ? i + size : i;""",
}
_EVERY_ENTRY = """bool(const T *x, size_t n) U all = 1;
for (size_t i = 0; i < n; i++)
    all &= {};
return all;"""
_FLOATING = {
    "check": _WHOLE_NUMBERS["check"],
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
    # These look at the bits, since -ffast-math lets a compiler assume that every number is finite.
    "magnitude": "U(T x) return (U)(bits_$s(x) << 1) >> 1;",
    "all_finite": _EVERY_ENTRY.format("magnitude_$s(x[i]) < $infinity_bits"),
    "no_infinity": _EVERY_ENTRY.format("magnitude_$s(x[i]) != $infinity_bits"),
    "no_nan": _EVERY_ENTRY.format("magnitude_$s(x[i]) <= $infinity_bits"),
    "fill_nan": "void(T *x, size_t n) for (size_t i = 0; i < n; i++)\n    x[i] = from_bits_$s($nan_bits);",
}
_FLOAT32 = {  # in place of libm's, whose calls a compiler cannot vectorise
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
_CALL = re.compile(r"\b([a-z_]+)_([biuf])(8|16|32|64)\(")  # such as pick_f32(
_PLAIN_CHARACTER = re.compile(r"[\w .,:;=()+-]", re.ASCII)


def c_type(dtype: np.dtype) -> str:
    """C's name for a dtype, such as ``float`` or ``int64_t``. One that C lacks is refused."""
    if dtype.kind in "iu":
        return f"{dtype}_t"
    if dtype not in _TYPE_NAMES:
        raise Refused(f"values of type {dtype}; use float32, float64, integers or bool")
    return _TYPE_NAMES[dtype]


def literal(x: np.number | np.bool_) -> str:
    """A NumPy scalar as a C literal of exactly its value."""
    if x.dtype.kind == "b":
        return "true" if x else "false"
    if x.dtype.kind == "u":
        return f"{x}u"
    if x.dtype.kind == "i":  # C would read the least int64 as minus a number that is too large
        return "INT64_MIN" if int(x) == -(2**63) else str(x)
    if np.isfinite(x):
        return f"{x!s}f" if x.itemsize == 4 else repr(float(x))
    macro = "NAN" if np.isnan(x) else "-INFINITY" if x < 0 else "INFINITY"
    return macro if x.itemsize == 4 else f"(double){macro}"


def string(text: str) -> str:
    """A user's text as a UTF-8 string literal. Any byte that could end it, start a comment or form a trigraph
    is written in octal."""
    escaped = [
        chr(byte) if _PLAIN_CHARACTER.match(chr(byte)) else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    ]
    return '"' + "".join(escaped) + '"'


def function_name(name: str, dtype: np.dtype) -> str | None:
    """What to call in C for this operation on this type: a function of ours, one of libm, or None."""
    if name in _templates(dtype):
        return f"{name}_{_suffix(dtype)}"
    if dtype.kind == "f" and name in _LIBM_NAMES:
        return _LIBM_NAMES[name] + ("f" if dtype.itemsize == 4 else "")
    return None


def definitions(code: str) -> list[str]:
    """The definitions of our functions that some code needs, each after those that it calls.

    No others are written, since an unused function would draw a warning.
    """
    defined: dict[str, str] = {}

    def define_calls(code: str) -> None:
        for name, kind, bits in _CALL.findall(code):
            full_name = f"{name}_{kind}{bits}"
            if full_name not in defined:
                result, parameters, body = _instantiate(name, np.dtype(f"{kind}{int(bits) // 8}"))
                define_calls(body)
                lines = [line if line.startswith("#") else f"    {line}" for line in body.splitlines()]
                head = f"static inline {result} {full_name}({parameters}) {{"
                defined[full_name] = "\n".join([head, *lines, "}"])

    define_calls(code)
    return list(defined.values())


def _suffix(dtype: np.dtype) -> str:
    """The ending that names a C function's version for one type, such as the ``f32`` of ``pick_f32``."""
    return f"{dtype.kind}{8 * dtype.itemsize}"


def _templates(dtype: np.dtype) -> dict[str, str]:
    """The templates of our C functions for one type, by operation. Specific tables override general ones."""
    if dtype.kind != "f":
        return _WHOLE_NUMBERS | {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED}[dtype.kind]
    return _FLOATING | _FLOAT32 if dtype.itemsize == 4 else _FLOATING


def _template_words(dtype: np.dtype) -> dict[str, object]:
    """What each ``$word`` of the tables stands for, for one type."""
    bits = 8 * dtype.itemsize
    if dtype.kind != "f":
        return {"s": _suffix(dtype), "bits": bits, "least": -(2 ** (bits - 1))}
    infinity_bits, nan_bits = np.array([np.inf, np.nan], dtype).view(f"u{dtype.itemsize}")
    return {
        "s": _suffix(dtype),
        "f": "f" if bits == 32 else "",
        "F": "F" if bits == 32 else "",
        "tiny": "FLT_MIN" if bits == 32 else "DBL_MIN",
        "infinity_bits": f"{infinity_bits:#x}u",
        "nan_bits": f"{nan_bits:#x}u",
    }


def _instantiate(name: str, dtype: np.dtype) -> list[str]:
    """The result type, the parameters and the body of one function for one type."""
    text = Template(_templates(dtype)[name]).substitute(_template_words(dtype))
    # U has at least 32 bits, or C would promote it to a signed int.
    text = re.sub(r"\bU\b", f"uint{max(8 * dtype.itemsize, 32)}_t", text)
    text = re.sub(r"\bT\b", c_type(dtype), text)
    return re.split(r"\(|\) ", text, maxsplit=2)
