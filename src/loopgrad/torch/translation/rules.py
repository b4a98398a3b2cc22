"""The table of translation rules, and the helpers that rules share.

A rule is called as ``rule(out, *args, **kwargs)``. The arguments are the operator's own, with a traced or
plain array for each tensor, and ``out`` has the shape and dtype of the first result. The table is an
allow-list of overloads, and a rule's signature is one of arguments: anything else is not compiled.

In-place operators and those with ``out=`` have no rules of their own. Each is the plain operator and a write.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
import torch

from loopgrad.autodiff.custom import CUSTOM
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Op, Shape, Value
from loopgrad.graph.numpy_api.operands import cast, reshaped
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.recording.events import DTYPES, Operator

Rule = TypeVar("Rule", bound=Callable[..., Any])
Number = bool | int | float | complex
Dims = int | Sequence[int] | None

RULES: dict[str, Callable[..., Any]] = {}
"""The rule of each overload, by a name such as ``add.Tensor``, or ``tanh`` for a default overload."""

_NUMBERS = (bool, int, float, complex)
_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule of these overloads."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@cache
def name_of(operator: Operator) -> str:
    """An overload's name in the tables. Only an operator from outside ATen keeps its namespace."""
    return str(operator).removeprefix("aten.").removesuffix(".default")


def operator_named(name: str) -> Operator:
    """The inverse of ``name_of``."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _plain_arguments(operator: Operator) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in operator._schema.arguments if not x.is_out]


@cache
def without_writes(operator: Operator) -> Operator:
    """The overload that returns what this one writes: ``add.Tensor`` for ``add_.Tensor`` or ``add.out``.

    An operator that writes nothing, or has no such twin, is returned as it is.
    """
    if operator.namespace == "aten" and operator._schema.is_mutable:
        packet = getattr(torch.ops.aten, operator.overloadpacket.__name__.removesuffix("_"), None)
        for overload in [getattr(packet, name) for name in packet.overloads()] if packet else []:
            if not overload._schema.is_mutable and _plain_arguments(overload) == _plain_arguments(operator):
                return overload
    return operator


# Types


def _promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """Unlike NumPy, PyTorch never widens a float because it meets an integer."""
    if _CATEGORIES[a.kind] != _CATEGORIES[b.kind] and {a.kind, b.kind} != {"f", "c"}:
        return max(a, b, key=lambda dtype: _CATEGORIES[dtype.kind])
    return np.promote_types(a, b)


def default_float() -> np.dtype:
    return DTYPES[torch.get_default_dtype()]


def result_type(args: Sequence[Value | Number]) -> np.dtype:
    """PyTorch's type promotion.

    Tensors with axes decide. Those without count only if they are of a higher kind (bool, integer, float),
    and Python numbers only if they are of a higher kind still.
    """
    ranks: list[list[np.dtype]] = [[], [], []]
    for x in args:
        if type(x) in _NUMBERS:
            by_default = {float: default_float(), complex: np.promote_types(default_float(), np.complex64)}
            ranks[2].append(by_default.get(type(x), np.dtype(type(x))))
        else:
            ranks[0 if x.shape else 1].append(x.dtype)  # type: ignore[union-attr]
    candidates = [reduce(_promote, dtypes) for dtypes in ranks if dtypes]
    highest = max(candidates, key=lambda dtype: _CATEGORIES[dtype.kind])  # the first of the highest kind
    inexact = [dtype for dtype in candidates if dtype.kind in "fc"]
    # A complex number of a lower rank makes the result complex, but no more precise.
    return np.promote_types(inexact[0], np.complex64) if highest.kind == "c" else highest


def as_dtype(x: Value | Number, dtype: np.dtype) -> Value:
    """An array or a Python number in ``dtype``."""
    return dtype.type(x) if type(x) in _NUMBERS else cast(x, dtype)


def promoted(*args: Value | Number, to_float: bool = False) -> list[Value]:
    """The arguments in the one dtype that PyTorch computes in. ``to_float`` is for ``exp`` and its kin."""
    dtypes = {x.dtype for x in args if type(x) not in _NUMBERS}  # type: ignore[union-attr]
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype is None or dtype.kind != "f" or complex in map(type, args):
        dtype = result_type(args)
        if to_float and dtype.kind not in "fc":
            dtype = default_float()
    return [as_dtype(x, dtype) for x in args]


# Shapes


def axis_of(x: Value, dim: int) -> int:
    """An axis from 0. PyTorch has checked it, and lets a tensor with no axes pass for one with one."""
    return dim % max(len(x.shape), 1)


def axes_of(x: Value, dims: Dims) -> Shape:
    """The sorted axes that a reduction runs over. None and an empty list mean all."""
    if not x.shape:
        return ()
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted(axis_of(x, dim) for dim in dims))


def argument_of(x: Value, op: Op) -> Value | None:
    """What ``x`` was made from, if it is the traced result of ``op``."""
    if type(x) is Tracer and x.node.op is op:
        return Tracer(x.interpreter, x.node.args[0])
    return None


def reshape(x: Value, shape: Shape) -> Value:
    """``x`` in this shape, by one reshape at most, so that axes merged and split again were never merged."""
    if x.shape == shape:
        return x
    source = argument_of(x, ops.RESHAPE)
    return reshaped(x if source is None else source, shape)


def slice_along(x: Value, axis: int, part: range) -> Value:
    """A part of one axis of ``x``."""
    if part == range(x.shape[axis]):
        return x
    return ops.SLICE(x, index=ops.slice_along(axis, len(x.shape), part))


def along(vector: Value, axis: int, ndim: int) -> Value:
    """A vector, shaped to broadcast along one axis of an array with ``ndim`` axes."""
    return reshape(vector, (*vector.shape, *[1] * (ndim - axis - 1)))


# Derivatives and errors


def stopped(x: Value) -> Value:
    """``x``, with no gradient flowing back through it.

    A spike that is detached becomes the plain comparison again. That is what it is in a loop's first step,
    where the state needs no gradient yet, so that step need not be peeled off.
    """
    if type(x) is not Tracer or x.dtype.kind not in "fc":
        return x
    node = x.node
    if node.op is ITEM and node.args[0].op is CUSTOM:  # which returns its first operands: see gradients.py
        return stopped(Tracer(x.interpreter, node.args[0].args[node.params["index"]]))
    is_from_integers = node.op is ops.CAST and node.args[0].dtype.kind not in "fc"
    return x if is_from_integers or node.op is ops.STOP_GRADIENT else ops.STOP_GRADIENT(x)


def with_gradient_of(value: Value, other: Value) -> Value:
    """``value``, which is differentiated as if it were ``other``."""
    return ops.PATCH(np.True_, stopped(value), other)


def checked(ok: Value, x: Value, what: str) -> Value:
    """``x``, behind a check that ``ok`` holds. If it does not, the call is left to PyTorch."""
    return ops.CHECK(np.broadcast_to(ok, x.shape), x, error=(ValueError, what))
