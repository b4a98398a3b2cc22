"""The handlers of ``np.fft``, all composed from one complex transform.

The spectrum of a real signal is Hermitian, so NumPy stores only its first half. The argument ``half`` says
which side of a transform is such a half: ``"output"`` for ``rfft``, ``"input"`` for ``irfft``, and None for
``fft``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import AxisArg, Op, Shape
from loopgrad.graph.numpy_api.operands import cast, inexact, real_only
from loopgrad.graph.ops.rules import mixing_last_axis
from loopgrad.graph.tracer import HANDLERS
from loopgrad.graph.types import Array

Half = Literal["input", "output"] | None

FFT: Op = Op(
    "fft",
    lambda z, *, inverse: np.fft.ifft(z, norm="forward") if inverse else np.fft.fft(z),
    lambda z, *, inverse: (z.shape, z.dtype),
    lambda i, g, y, z, *, inverse: FFT(g, inverse=not inverse),
    save_for_backward=True,
    axes=mixing_last_axis,
)
"""The transform along the last axis. It is unscaled, so that each direction is the other's adjoint."""


def _transform(
    inverse: bool, half: Half, a: Array, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """Any of NumPy's transforms along one axis. ``n``, ``axis`` and ``norm`` are as there."""
    a = np.moveaxis(real_only(inexact(a)) if half == "output" else inexact(a), axis, -1)
    if n is None:
        n = 2 * a.shape[-1] - 2 if half == "input" else a.shape[-1]
    if n < 1 or norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(
            f'an FFT needs n >= 1 and norm "backward", "ortho" or "forward", not {n} and {norm!r}'
        )
    a = a[..., : n // 2 + 1 if half == "input" else n]
    if half == "input":  # each entry counts for its mirror image too, unless it is its own
        a = a * np.where(2 * np.arange(a.shape[-1]) % n, 2, 1).astype(np.finfo(a.dtype).dtype)
    a = cast(a, np.promote_types(a.dtype, np.complex64))
    if a.shape[-1] < n:
        a = np.concatenate([a, ops.zeros((*a.shape[:-1], n - a.shape[-1]), a.dtype)], -1)

    y = FFT(a, inverse=inverse)
    if half == "input":
        y = y.real
    elif half == "output":
        y = y[..., : n // 2 + 1]

    if norm == "ortho":
        y = y * float(n) ** -0.5
    elif inverse != (norm == "forward"):
        y = y * float(n) ** -1
    else:
        y = y.copy()
    return np.moveaxis(y, -1, axis)


def _over_axes(inverse: bool, half: Half, default_axes: Shape | None) -> Callable[..., Array]:
    """The handler of a transform over several axes, such as ``fft2``. Only the last axis may be a half."""

    def handler(
        a: Array,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default_axes,
        norm: str | None = None,
    ) -> Array:
        if axes is None:
            axes = range(-(a.ndim if s is None else len(s)), 0)
        sizes = [None] * len(axes) if s is None else s
        halves: list[Half] = [*[None] * (len(axes) - 1), half]
        passes = list(zip(sizes, axes, halves, strict=True))
        # The pass from real numbers comes first, and the pass to real numbers last.
        for n, axis, own_half in passes if half == "input" else passes[::-1]:
            a = _transform(inverse, own_half, a, a.shape[axis] if n == -1 else n, axis, norm)
        return a

    return handler


def _shift(sign: int, x: Array, axes: AxisArg = None) -> Array:
    """``fftshift`` for a ``sign`` of 1, and ``ifftshift`` for -1."""
    for axis in range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True):
        x = np.roll(x, sign * (x.shape[axis] // 2), axis)
    return x


_KINDS: dict[str, tuple[bool, Half]] = {  # the arguments `inverse` and `half` of each transform
    "fft": (False, None),
    "ifft": (True, None),
    "rfft": (False, "output"),
    "irfft": (True, "input"),
}
for _name, _kind in _KINDS.items():
    HANDLERS[getattr(np.fft, _name)] = partial(_transform, *_kind)
    HANDLERS[getattr(np.fft, _name + "2")] = _over_axes(*_kind, (-2, -1))
    HANDLERS[getattr(np.fft, _name + "n")] = _over_axes(*_kind, None)
HANDLERS[np.fft.hfft] = partial(_transform, False, "input")
HANDLERS[np.fft.ihfft] = partial(_transform, True, "output")
HANDLERS[np.fft.fftshift] = partial(_shift, 1)
HANDLERS[np.fft.ifftshift] = partial(_shift, -1)
