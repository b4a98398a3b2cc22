"""The rules of operators that combine the entries along an axis: sums, extremes, norms, softmax and sorts."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from loopgrad import functions
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, Node, Op, Shape, Shaped, Value
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.numpy_api.reductions import NORM
from loopgrad.graph.numpy_api.sorting import ORDER
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.translation.rules import (
    RULES,
    Dims,
    along,
    axes_of,
    axis_of,
    checked,
    promoted,
    reshape,
    rule,
    slice_along,
    stopped,
)

Reduce = Callable[[Value, Shape], Value]
"""``reduce(x, axes)`` gives the result, with or without those axes."""


def _define(names: str, reduce: Reduce, in_result_dtype: bool = True) -> None:
    """Define the rules of a reduction. ``keepdim`` and ``dtype`` go unread, since ``out`` reflects them."""

    def reducing(
        out: Shaped, x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Value:
        x = cast(x, out.dtype) if in_result_dtype else x
        return reshape(cast(reduce(x, axes_of(x, dim)), out.dtype), out.shape)

    RULES.update(dict.fromkeys(names.split(), reducing))


def _over(op: Op, x: Value, axes: Shape) -> Value:
    return op(x, axes=axes) if axes else x


def _count(x: Value, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Value, axes: Shape) -> Value:
    return np.any(x, axes) if x.dtype == bool else _over(ops.SUM, x, axes)


def mean(x: Value, axes: Shape) -> Value:
    """The mean over ``axes``, which are kept with size 1."""
    return _over(ops.SUM, x, axes) / x.dtype.type(_count(x, axes))


_define("sum sum.dim_IntList", _sum)
_define("nansum", lambda x, axes: _sum(np.where(x == x, x, x.dtype.type(0)), axes))
_define("mean mean.dim", mean)
_define("prod prod.dim_int", lambda x, axes: np.prod(x, axes))
_define("max amax", partial(_over, ops.MAX))
_define("min amin", partial(_over, ops.MIN))
_define("logsumexp", lambda x, axes: functions.logsumexp(x, axes, keepdims=True) if axes else x)
_define("any any.dim", lambda x, axes: np.any(x, axes), in_result_dtype=False)
_define("all all.dim _is_all_true", lambda x, axes: np.all(x, axes), in_result_dtype=False)
_define("_is_any_true", lambda x, axes: np.any(x, axes), in_result_dtype=False)
_define("count_nonzero count_nonzero.dim_IntList", np.count_nonzero, in_result_dtype=False)


@rule("any.dims")
def _any_of_dims(out: Shaped, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Here an empty list means no axis, and not all of them."""
    return reshape(cast(np.any(x, () if dim == [] else axes_of(x, dim)), out.dtype), out.shape)


@rule("all.dims")
def _all_of_dims(out: Shaped, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reshape(cast(np.all(x, () if dim == [] else axes_of(x, dim)), out.dtype), out.shape)


def _are_alike(a: Node, b: Node, depth: int = 4) -> bool:
    """Whether two nodes plainly compute the same, as when a mask such as ``v > 1`` is written out twice."""
    if a is b:
        return True
    if depth == 0 or a.op is not b.op or a.op is INPUT or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.op is CONSTANT:
        return a.value.tobytes() == b.value.tobytes()
    if a.params != b.params or len(a.args) != len(b.args):
        return False
    return all(_are_alike(x, y, depth - 1) for x, y in zip(a.args, b.args))


@rule("equal")
def _equal(out: Shaped, a: Value, b: Value) -> Value:
    if a.dtype == bool and type(a) is type(b) is Tracer and _are_alike(a.node, b.node):
        return np.True_
    return np.all(ops.EQUAL(*promoted(a, b))) if a.shape == b.shape else np.False_


@rule("allclose")
def _allclose(
    out: Shaped, a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    return np.all(np.isclose(a, b, rtol, atol, equal_nan))


@rule("_assert_async", "_assert_async.msg")
def _assert(out: None, x: Value, message: str = "") -> Value:
    return checked(x != 0, x, "an assertion failed")


# Extremes with their positions


def _position(find: Callable[..., Value], out: Shaped, x: Value, dim: int | None = None, *_: bool) -> Value:
    return reshape(find(x, None if dim is None or not x.shape else dim), out.shape)


def _extreme(op: Op, out: Shaped, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    """``x.max(dim)``. Unlike ``amax``, it gives all of the gradient to the first of the entries that tie."""
    x = reshape(x, x.shape or (1,))
    axis = axis_of(x, dim)
    position = (np.argmax if op is ops.MAX else np.argmin)(x, axis, keepdims=True)
    if x.dtype.kind == "f":
        is_chosen = position == along(np.arange(x.shape[axis]), axis, x.ndim)
        value = ops.SUM(np.where(is_chosen, x, 0), axes=(axis,))
    else:
        value = op(x, axes=(axis,))
    return [reshape(value, out.shape), reshape(position, out.shape)]


RULES["argmax"] = partial(_position, np.argmax)
RULES["argmin"] = partial(_position, np.argmin)
RULES["max.dim"] = partial(_extreme, ops.MAX)
RULES["min.dim"] = partial(_extreme, ops.MIN)


@rule("aminmax")
def _both_extremes(out: Shaped, x: Value, *, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [reshape(_over(op, x, axes_of(x, dim)), out.shape) for op in (ops.MIN, ops.MAX)]


def _sorted_rows(x: Value, descending: bool) -> tuple[Value, Value]:
    """The entries along the last axis in order, and their positions. Equal ones keep their order."""
    if descending:
        order = x.shape[-1] - 1 - np.flip(ORDER(np.flip(stopped(x), -1), how="stable"), -1)
    else:
        order = ORDER(stopped(x), how="stable")
    return ops.GATHER(x, order, batch=x.ndim - 1), order


@rule("sort", "sort.stable")
def _sort(
    out: Shaped, x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Value]:
    return [np.moveaxis(y, -1, dim) for y in _sorted_rows(np.moveaxis(x, dim, -1), descending)]


@rule("topk")
def _top(out: Shaped, x: Value, k: int, dim: int = -1, largest: bool = True) -> list[Value]:
    """Which of two equal entries PyTorch takes first is not defined, so a call with a tie is left to it."""
    values, order = _sorted_rows(np.moveaxis(x, dim, -1), largest)
    last, count = x.ndim - 1, min(k + 1, values.shape[-1])
    if count > 1:
        earlier, later = (slice_along(values, last, range(i, count - 1 + i)) for i in (0, 1))
        is_strict = np.all((earlier < later) | (later < earlier), -1, keepdims=True)
        order = checked(is_strict, order, "entries tie in topk")
    return [np.moveaxis(slice_along(y, last, range(k)), -1, dim) for y in (values, order)]


# Spreads and norms


def _spread(
    take_root: bool,
    with_mean: bool,
    out: Shaped,
    x: Value,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    axes = axes_of(x, dim)
    spread = (np.std if take_root else np.var)(x, axes, ddof=1 if correction is None else correction)
    spread = reshape(spread, out.shape)
    return [spread, reshape(mean(x, axes), out.shape)] if with_mean else spread


RULES["var.correction"] = partial(_spread, False, False)
RULES["std.correction"] = partial(_spread, True, False)
RULES["var_mean.correction"] = partial(_spread, False, True)
RULES["std_mean.correction"] = partial(_spread, True, True)


@rule("linalg_vector_norm")
def _norm(
    out: Shaped, x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
) -> Value:
    x = reshape(cast(x, out.dtype), x.shape or (1,))
    axes = axes_of(x, dim)
    if ord == 0:
        norm = ops.SUM(cast(x != 0, out.dtype), axes=axes)
    elif ord in (1, math.inf, -math.inf):
        norm = {1: ops.SUM, math.inf: ops.MAX, -math.inf: ops.MIN}[ord](abs(x), axes=axes)
    else:
        norm = NORM(x, axes=axes, ord=float(ord), count=1.0)
    return reshape(norm, out.shape)


# Operators that keep the axis


def _define_along(name: str, compute: Callable[[Value, int], Value]) -> None:
    def along_axis(
        out: Shaped, x: Value, dim: int, half_to_float: bool = False, dtype: object = None
    ) -> Value:
        return reshape(compute(reshape(cast(x, out.dtype), x.shape or (1,)), axis_of(x, dim)), out.shape)

    RULES[name] = along_axis


_define_along("cumsum", lambda x, axis: ops.CUMSUM(x, axis=axis))
_define_along("cumprod", lambda x, axis: np.cumprod(x, axis, x.dtype))
_define_along("_softmax", functions.softmax)
_define_along("_log_softmax", functions.log_softmax)
