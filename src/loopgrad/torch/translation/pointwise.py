"""The rules of operators that work entry by entry. At a kink or a tie, each has PyTorch's own gradient."""

import math
from collections.abc import Callable

import numpy as np

from loopgrad.graph import ops, special
from loopgrad.graph.core import Shaped, Value
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.torch.translation.rules import RULES, Number, as_dtype, checked, promoted, rule, stopped


def _define(names: str, compute: Callable[..., Value], to_float: bool = False) -> None:
    """Define the rules, for the overloads in ``names``, that promote their arguments and call ``compute``."""

    def promoting(out: Shaped, *args: Value | Number) -> Value:
        return compute(*promoted(*args, to_float=to_float))

    RULES.update(dict.fromkeys(names.split(), promoting))


def _with_overloads(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


# Arithmetic


def _add(a: Value, b: Value) -> Value:
    return ops.OR(a, b) if a.dtype == bool else ops.ADD(a, b)


def _multiply(a: Value, b: Value) -> Value:
    return ops.AND(a, b) if a.dtype == bool else ops.MULTIPLY(a, b)


def times(x: Value, factor: Number) -> Value:
    """``x * factor``, with no node for a factor of 1."""
    return x if factor == 1 else _multiply(x, as_dtype(factor, x.dtype))


@rule("add.Tensor", "add.Scalar")
def _add_rule(out: Shaped, a: Value, b: Value, alpha: Number = 1) -> Value:
    """A number goes first. ``total + x`` comes here as ``x + 0`` while the total is still Python's 0, and
    the first step of a loop should be like the others.
    """
    is_number = isinstance(b, Number)
    a, b = promoted(a, b)
    return _add(times(b, alpha), a) if is_number else _add(a, times(b, alpha))


@rule("sub.Tensor", "sub.Scalar")
def _subtract(out: Shaped, a: Value, b: Value, alpha: Number = 1) -> Value:
    a, b = promoted(a, b)
    return ops.SUBTRACT(a, times(b, alpha))


@rule("rsub.Tensor", "rsub.Scalar")
def _subtract_from(out: Shaped, a: Value, b: Value, alpha: Number = 1) -> Value:
    return _subtract(out, b, a, alpha)


def _divisor(b: Value) -> Value:
    """An integer division by 0 is an error in PyTorch."""
    return b if b.dtype.kind == "f" else checked(b != 0, b, "an integer cannot be divided by 0")


@rule("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def _divide(out: Shaped, a: Value, b: Value, *, rounding_mode: str | None = None) -> Value:
    a, b = promoted(a, b, to_float=rounding_mode is None)
    if rounding_mode is None:
        return ops.DIVIDE(a, b)
    b = _divisor(b)
    if rounding_mode == "floor":
        return ops.FLOOR_DIVIDE(a, b)
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@rule("pow.Tensor_Scalar")
def _power_of_number(out: Shaped, x: Value, exponent: Number) -> Value:
    x, n = promoted(x, exponent)
    if exponent in (-1, 0, 1, 2, 3):
        return ops.WHOLE_POWER(x, n=int(exponent.real))
    if exponent in (4, -2):
        return ops.WHOLE_POWER(ops.WHOLE_POWER(x, n=2), n=2 if exponent == 4 else -1)
    if exponent in (0.5, -0.5):
        return ops.SQRT(x) if exponent == 0.5 else _reciprocal_root(x)
    return ops.POWER(x, n)


def _power(a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        b = checked(b >= 0, b, "an integer's exponent must not be negative")
    return ops.POWER(a, b)


def _reciprocal_root(x: Value) -> Value:
    return ops.WHOLE_POWER(ops.SQRT(x), n=-1)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    """From the nearer end, so that the weights 0 and 1 give the ends exactly."""
    span = end - start
    return np.where(abs(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@rule("addcmul")
def _add_product(out: Shaped, x: Value, a: Value, b: Value, *, value: Number = 1) -> Value:
    x, a, b = promoted(x, a, b)
    return _add(x, _multiply(times(a, value), b))


@rule("addcdiv")
def _add_quotient(out: Shaped, x: Value, a: Value, b: Value, *, value: Number = 1) -> Value:
    x, a, b = promoted(x, a, b)
    return x + times(a, value) / b


def _of_floats(compute: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """A rounding, which leaves integers as they are."""
    return lambda x: compute(x) if x.dtype.kind == "f" else x


@rule("round.decimals")
def _round(out: Shaped, x: Value, *, decimals: int) -> Value:
    return np.round(x, decimals)


def _sign(x: Value) -> Value:
    """Unlike NumPy's, it is 0 for NaN."""
    return x if x.dtype == bool else np.where(x == x, np.sign(x), x.dtype.type(0))


_define(_with_overloads("mul"), _multiply)
_define("floor_divide floor_divide.Scalar", lambda a, b: ops.FLOOR_DIVIDE(a, _divisor(b)))
_define(_with_overloads("remainder") + " remainder.Scalar_Tensor", lambda a, b: ops.REMAINDER(a, _divisor(b)))
_define(_with_overloads("fmod"), lambda a, b: np.fmod(a, _divisor(b)))
_define("pow.Tensor_Tensor pow.Scalar", _power)
_define(_with_overloads("lerp"), _lerp)
_define("neg", ops.NEGATIVE)
_define("abs", np.abs)
_define("sign sgn", _sign)
_define("floor", _of_floats(ops.FLOOR))
_define("ceil", _of_floats(np.ceil))
_define("trunc", _of_floats(np.trunc))
_define("round", _of_floats(np.rint))
_define("frac", lambda x: x - np.trunc(x))

# Functions of real numbers

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "logaddexp")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "sigmoid": ops.SIGMOID,
    "rsqrt": _reciprocal_root,
    "reciprocal": lambda x: ops.WHOLE_POWER(x, n=-1),
    "erf": special.UFUNCS["erf"],
    "erfc": special.UFUNCS["erfc"],
    "erfinv": special.UFUNCS["erfinv"],
    "special_log_ndtr": special.UFUNCS["log_ndtr"],
    "lgamma": special.GAMMALN,
    "digamma": special.digamma,
    "xlogy.Tensor": special.UFUNCS["xlogy"],
    "silu": lambda x: x * ops.SIGMOID(x),
    "mish": lambda x: x * ops.TANH(ops.SOFTPLUS(x)),
}
for _name, _function in _FUNCTIONS.items():
    _define(_name, _function, to_float=True)

# Comparisons and logic

_define(_with_overloads("eq"), ops.EQUAL)
_define(_with_overloads("ne"), ops.NOT_EQUAL)
_define(_with_overloads("lt"), ops.LESS)
_define(_with_overloads("le"), ops.LESS_EQUAL)
_define(_with_overloads("gt"), lambda a, b: ops.LESS(b, a))
_define(_with_overloads("ge"), lambda a, b: ops.LESS_EQUAL(b, a))
_define(_with_overloads("bitwise_and"), ops.AND)
_define(_with_overloads("bitwise_or"), ops.OR)
_define(_with_overloads("bitwise_xor"), ops.XOR)
_define("bitwise_not", ops.NOT)
_define("isnan", lambda x: ops.NOT_EQUAL(x, x))
_define("isinf", lambda x: abs(x) == np.inf, to_float=True)
_define("isposinf", lambda x: x == np.inf, to_float=True)
_define("isneginf", lambda x: x == -np.inf, to_float=True)
RULES["logical_not"] = lambda out, x: ops.NOT(cast(x, ops.BOOL))
RULES["logical_and"] = lambda out, a, b: ops.AND(cast(a, ops.BOOL), cast(b, ops.BOOL))
RULES["logical_or"] = lambda out, a, b: ops.OR(cast(a, ops.BOOL), cast(b, ops.BOOL))
RULES["logical_xor"] = lambda out, a, b: ops.XOR(cast(a, ops.BOOL), cast(b, ops.BOOL))

# Choices

_define("maximum", ops.MAXIMUM)
_define("minimum", ops.MINIMUM)
_define("fmax", lambda a, b: np.where((a >= b) | (b != b), a, b))
_define("fmin", lambda a, b: np.where((a <= b) | (b != b), a, b))
_define("relu", ops.RELU)


@rule("where.self")
def _where(out: Shaped, condition: Value, a: Value, b: Value) -> Value:
    return ops.WHERE(cast(condition, ops.BOOL), *promoted(a, b))


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(out: Shaped, x: Value, mask: Value, value: Value | Number) -> Value:
    return ops.WHERE(mask, as_dtype(value, x.dtype), x)


def _bounded(x: Value, bound: Value, is_within: Value, is_beyond: Value) -> Value:
    """``x`` has the whole gradient at the bound itself. With a NaN on either side, neither has any."""
    if x.dtype.kind == "f":
        bound = ops.WHERE(is_beyond, bound, x.dtype.type(np.nan))
    return ops.WHERE(is_within, x, bound)


@rule("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
def _clamp(out: Shaped, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x, *bounds = promoted(x, *[bound for bound in (low, high) if bound is not None])
    if low is not None:
        low = bounds[0]
        if high is not None and stopped(low) is not low:  # PyTorch gives it no gradient if the two are equal
            low = ops.WHERE(low < bounds[-1], low, stopped(low))
        x = _bounded(x, low, x >= low, x < low)
    if high is not None:
        x = _bounded(x, bounds[-1], x <= bounds[-1], x > bounds[-1])
    return x


@rule("clamp_max", "clamp_max.Tensor")
def _clamp_above(out: Shaped, x: Value, high: Value) -> Value:
    return _clamp(out, x, None, high)


@rule("nan_to_num")
def _nan_to_num(
    out: Shaped, x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    return np.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


# Activations


@rule("hardtanh")
def _hardtanh(out: Shaped, x: Value, low: Number = -1, high: Number = 1) -> Value:
    """Unlike ``clamp``, it has no gradient at the bounds."""
    low, high = as_dtype(low, x.dtype), as_dtype(high, x.dtype)
    return ops.WHERE(x <= low, low, ops.WHERE(x >= high, high, x))


@rule("hardsigmoid")
def _hardsigmoid(out: Shaped, x: Value) -> Value:
    return (_hardtanh(out, x, -3, 3) + 3) / 6


@rule("hardswish")
def _hardswish(out: Shaped, x: Value) -> Value:
    return x * _hardsigmoid(out, x)


@rule("threshold")
def _threshold(out: Shaped, x: Value, threshold: Number, value: Number) -> Value:
    return ops.WHERE(x <= as_dtype(threshold, x.dtype), as_dtype(value, x.dtype), x)


@rule("leaky_relu", "_prelu_kernel")
def _leaky_relu(out: Shaped, x: Value, slope: Value | float = 0.01) -> Value:
    return ops.WHERE(x > 0, x, x * slope)


@rule("elu")
def _elu(out: Shaped, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    is_positive = x > 0
    negative = ops.EXPM1(times(np.where(is_positive, 0, x), input_scale))
    return ops.WHERE(is_positive, times(x, scale), times(negative, alpha * scale))


@rule("celu")
def _celu(out: Shaped, x: Value, alpha: float = 1) -> Value:
    return _elu(out, x, alpha, 1, 1 / alpha)


@rule("softplus")
def _softplus(out: Shaped, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = times(x, beta)
    smooth = ops.SOFTPLUS(scaled) if beta == 1 else ops.SOFTPLUS(scaled) / beta
    if x.dtype == np.float32 and threshold >= 20:  # from there on it rounds to x, and its slope to 1
        return smooth
    return ops.WHERE(scaled > threshold, x, smooth)


@rule("log_sigmoid_forward")
def _log_sigmoid(out: Shaped, x: Value) -> list[Value | None]:
    return [-ops.SOFTPLUS(-x), None]


@rule("gelu")
def _gelu(out: Shaped, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + special.UFUNCS["erf"](x * math.sqrt(0.5)))


@rule("glu")
def _glu(out: Shaped, x: Value, dim: int = -1) -> Value:
    value, gate = np.split(x, 2, dim)
    return value * ops.SIGMOID(gate)


# Copies


@rule("copy", "fill.Tensor", "fill.Scalar")
def _copy(out: Shaped, target: Shaped, source: Value | Number, non_blocking: bool = False) -> Value:
    return broadcast(as_dtype(source, target.dtype), target.shape)


@rule("zero")
def _zero(out: Shaped, target: Shaped) -> Value:
    return ops.zeros(target.shape, target.dtype)


@rule("clone", "_to_copy")
def _clone(out: Shaped, x: Value, **options: object) -> Value:
    """The options name the result's dtype, device and strides, which the recording has checked."""
    return cast(x, out.dtype)
