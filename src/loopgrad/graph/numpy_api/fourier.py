"""``np.fft``, from one primitive, which runs in NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value
from loopgrad.graph.numpy_api.operands import cast, inexact, real_only
from loopgrad.graph.tracer import HANDLERS

FFT: Op = Op(  # along the last axis, and unscaled, so that each direction is the other's adjoint
    "fft",
    lambda z, *, inverse: np.fft.ifft(z, norm="forward") if inverse else np.fft.fft(z),
    lambda z, *, inverse: (z.shape, z.dtype),
    lambda i, g, y, z, *, inverse: FFT(g, inverse=not inverse),
    save_for_backward=True,
    axes=lambda out, z, *, inverse: ([kept := [*range(len(z.shape) - 1), None]], kept),
)


def _transform(inverse: bool, half: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Value:
    """``half`` says whether the "input" or the "output" is the first half of a Hermitian sequence."""
    a = np.moveaxis(real_only(inexact(a)) if half == "output" else inexact(a), axis, -1)
    n = n if n is not None else 2 * a.shape[-1] - 2 if half == "input" else a.shape[-1]
    if n < 1 or norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(
            f'an FFT needs n >= 1 and norm "backward", "ortho" or "forward", not {n} and {norm!r}'
        )
    a = a[..., : n // 2 + 1 if half == "input" else n]
    if half == "input":  # each entry stands for its mirror image too, unless it is its own
        a = a * np.where(2 * np.arange(a.shape[-1]) % n, 2, 1).astype(np.finfo(a.dtype).dtype)
    a = cast(a, np.promote_types(a.dtype, np.complex64))
    if a.shape[-1] < n:
        a = np.concatenate([a, ops.zeros((*a.shape[:-1], n - a.shape[-1]), a.dtype)], -1)
    y = FFT(a, inverse=inverse)
    y = y.real if half == "input" else y[..., : n // 2 + 1] if half else y
    power = 0.5 if norm == "ortho" else int(inverse != (norm == "forward"))
    return np.moveaxis(y * float(n) ** -power if power else y.copy(), -1, axis)


def _many_axes(inverse: bool, half: str, usual: Any) -> Callable[..., Value]:
    def handler(a: Value, s: Any = None, axes: Any = usual, norm: Any = None) -> Value:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else s
        passes = list(zip(sizes, axes, [*[""] * (len(axes) - 1), half], strict=True))
        for n, axis, own in passes if half == "input" else passes[::-1]:
            a = _transform(inverse, own, a, a.shape[axis] if n == -1 else n, axis, norm)
        return a

    return handler


def _shift(sign: int, x: Value, axes: Any = None) -> Value:
    for axis in range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True):
        x = np.roll(x, sign * (x.shape[axis] // 2), axis)
    return x


_KINDS = {"fft": (False, ""), "ifft": (True, ""), "rfft": (False, "output"), "irfft": (True, "input")}
for _name, _kind in _KINDS.items():
    HANDLERS[getattr(np.fft, _name)] = partial(_transform, *_kind)
    HANDLERS[getattr(np.fft, _name + "2")] = _many_axes(*_kind, (-2, -1))
    HANDLERS[getattr(np.fft, _name + "n")] = _many_axes(*_kind, None)
HANDLERS[np.fft.hfft], HANDLERS[np.fft.ihfft] = (
    partial(_transform, False, "input"),
    partial(_transform, True, "output"),
)
HANDLERS[np.fft.fftshift], HANDLERS[np.fft.ifftshift] = partial(_shift, 1), partial(_shift, -1)
