"""The rules of pooling and of Fourier transforms, and what convolutions share with pooling."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Shaped, Value
from loopgrad.graph.numpy_api.convolution import shifted_slices
from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.translation.pointwise import times
from loopgrad.torch.translation.rules import reshape, rule

MOST_TAPS = 512
"""The most positions in a kernel or a pooling window. Each is a copy of the input."""

Sizes = Sequence[int]


def per_axis(sizes: Sizes, count: int) -> Shape:
    """An option of which PyTorch takes one number for all the axes, or one for each."""
    return tuple(sizes) * (count // len(sizes))


def padded(x: Value, widths: Sequence[tuple[int, int]], mode: str = "constant") -> Value:
    """``x``, which is (batch, *space, channels), with these widths of padding along the axes of space."""
    return np.pad(x, [(0, 0), *widths, (0, 0)], mode) if np.any(widths) else x  # type: ignore[call-overload]


# Pooling. Along one axis, PyTorch pools an image of one row.


def _pooled_entries(
    out: Shaped, x: Value, window: Sizes, stride: Sizes, padding: Sizes, mode: str
) -> list[Value]:
    """For each position in the window, the entries there of all windows, as (batch, *space, channels)."""
    window, stride, padding = (per_axis(sizes, 2) for sizes in (window, stride or window, padding))
    if math.prod(window) > MOST_TAPS:
        raise NotCompiled(f"it pools over more than {MOST_TAPS} positions")
    x, counts = np.moveaxis(reshape(x, x.shape if x.ndim == 4 else (1, *x.shape)), 1, -1), out.shape[-2:]
    spans = [(count - 1) * step + width for count, step, width in zip(counts, stride, window)]
    widths = [
        (before, max(span - before - size, 0)) for before, span, size in zip(padding, spans, x.shape[1:])
    ]
    return shifted_slices(padded(x, widths, mode), window, (1, 1), counts, stride)


@rule("max_pool2d_with_indices")
def _max_pool(
    out: Shaped,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Value]:
    """The first of the entries that tie gets the gradient. Padding with the edge changes no such choice."""
    if set(dilation) != {1}:
        raise NotCompiled("loopgrad has no translation of pooling with dilation")
    entries = _pooled_entries(out, x, window, stride, padding, "edge")
    best = reduce(lambda best, new: np.where((new > best) | np.isnan(new), new, best), entries)
    return [reshape(np.moveaxis(best, -1, 1), out.shape), None]


@rule("avg_pool2d")
def _average_pool(
    out: Shaped,
    x: Value,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> Value:
    if ceil_mode or (any(padding) and not counts_padding):
        raise NotCompiled("it averages over windows of different sizes")
    entries = _pooled_entries(out, x, window, stride, padding, "constant")
    return reshape(np.moveaxis(reduce(ops.ADD, entries) / len(entries), -1, 1), out.shape)


# Fourier transforms


def _normalized(y: Value, shape: Sizes, dims: Sizes, normalization: int) -> Value:
    """An unscaled transform, left so, divided by the root of its length, or divided by its length."""
    return times(y, math.prod(shape[dim] for dim in dims) ** (-normalization / 2))


@rule("_fft_c2c")
def _fft(out: Shaped, z: Value, dims: Sizes, normalization: int, forward: bool) -> Value:
    y = np.fft.fftn(z, axes=dims) if forward else np.fft.ifftn(z, axes=dims, norm="forward")
    return _normalized(y, z.shape, dims, normalization)


@rule("_fft_r2c")
def _fft_of_reals(out: Shaped, x: Value, dims: Sizes, normalization: int, is_one_sided: bool) -> Value:
    y = np.fft.rfftn(x, axes=dims) if is_one_sided else np.fft.fftn(x, axes=dims)
    return _normalized(y, x.shape, dims, normalization)


@rule("_fft_c2r")
def _fft_to_reals(out: Shaped, z: Value, dims: Sizes, normalization: int, last_size: int) -> Value:
    y = np.fft.irfftn(z, [out.shape[dim] for dim in dims], dims, norm="forward")
    return _normalized(y, out.shape, dims, normalization)
