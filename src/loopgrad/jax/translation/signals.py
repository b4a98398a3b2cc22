"""Rules for Fourier transforms and convolutions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from loopgrad.graph.core import Shape, Value
from loopgrad.jax.translation.layout import integers, pad
from loopgrad.jax.translation.rules import Unsupported, rule

MOST_TAPS = 64  # slices of the input that a convolution may stack

_TRANSFORMS: dict[str, Callable[..., Value]] = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}


@rule("fft", takes_complex=True)
def _fft(x: Value, *, fft_type: lax.FftType, fft_lengths: Shape) -> Value:
    """A transform over the last axes, one for each of ``fft_lengths``, scaled as NumPy scales it."""
    return _TRANSFORMS[fft_type.name](x, integers(fft_lengths), range(-len(fft_lengths), 0))


@rule("conv_general_dilated")
def _convolve(
    x: Value,
    kernel: Value,
    *,
    window_strides: Shape,
    padding: Sequence[Shape],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: object,
    preferred_element_type: np.dtype | None,
) -> Value:
    """The product of the kernel with the windows of ``x``.

    In the subscripts, ``n`` is the batch, ``g`` the group, ``i`` and ``o`` a group's input and output
    features, and ``k`` the position in the kernel. The capitals are the position in the result.
    """
    levels = precision if isinstance(precision, tuple) else (precision,)
    is_plain = all(level is None or type(level) is lax.Precision for level in levels)
    if not is_plain or x.dtype.kind != "f" or preferred_element_type not in (None, x.dtype):
        raise Unsupported("loopgrad only translates convolutions in the float type of their operands")
    if 0 in x.shape + kernel.shape:
        raise Unsupported("loopgrad has no translation of a convolution of empty arrays")
    x_order, kernel_order, result_order = map(integers, dimension_numbers)
    # With the features last, the vectors of the machine code run along them.
    x = np.transpose(x, (x_order[0], *x_order[2:], x_order[1]))
    kernel = np.transpose(kernel, (*kernel_order[2:], kernel_order[1], kernel_order[0]))
    widths = [(before, after, spread - 1) for (before, after), spread in zip(padding, lhs_dilation)]
    if np.any(widths):
        x = pad(x, x.dtype.type(0), padding_config=[(0, 0, 0), *widths, (0, 0, 0)])

    *kernel_sizes, inputs, outputs = kernel.shape
    axes = zip(x.shape[1:-1], kernel_sizes, window_strides, rhs_dilation)
    sizes = [int((size - (width - 1) * gap - 1) // stride + 1) for size, width, stride, gap in axes]
    # Entry k of window p is x[p * stride + k * gap]. The two play the same part, so the slices may be taken
    # for whichever has fewer positions. That is the result, where it is the gradient of a kernel.
    positions, groups = "ABCDEFGH"[: len(sizes)], feature_group_count * batch_group_count
    by_kernel = math.prod(kernel_sizes) <= math.prod(sizes)
    if by_kernel:
        windows = _slices(x, kernel_sizes, rhs_dilation, sizes, window_strides)
        kernel = np.reshape(kernel, (-1, inputs, groups, outputs // groups))
        spec = f"{positions}k", "kigo", f"n{positions}go"
    else:
        windows = _slices(x, sizes, window_strides, kernel_sizes, rhs_dilation)
        kernel = np.reshape(kernel, (*kernel_sizes, inputs, groups, outputs // groups))
        spec = f"{positions}k", f"{positions}igo", "nkgo"

    if batch_group_count > 1:
        windows = np.reshape(windows, (groups, -1, *windows.shape[1:]))
        subscripts = f"gn{spec[0]}i,{spec[1]}->{spec[2]}"
    elif groups > 1:
        windows = np.reshape(windows, (*windows.shape[:-1], groups, inputs))
        subscripts = f"n{spec[0]}gi,{spec[1]}->{spec[2]}"
    else:
        kernel, subscripts = kernel[..., 0, :], f"n{spec[0]}i,{spec[1]}->{spec[2]}".replace("g", "")
    y = np.einsum(subscripts, windows, kernel)
    y = np.reshape(y, (y.shape[0], *sizes, outputs))
    return np.transpose(
        y, integers(np.argsort([result_order[0], *result_order[2:], result_order[1]]).tolist())
    )


def _slices(x: Value, counts: Sequence[int], gaps: Shape, sizes: Sequence[int], strides: Shape) -> Value:
    """Shifted slices of ``x``, which is (batch, *space, features), as (batch, *sizes, shifts, features).

    Along each axis of space there are ``counts`` shifts, ``gaps`` apart, and a slice takes ``sizes`` entries,
    ``strides`` apart.
    """
    if math.prod(counts) > MOST_TAPS:
        raise Unsupported(f"it convolves with a kernel of more than {MOST_TAPS} positions")
    slices = []
    for shift in np.ndindex(*counts):
        starts = [int(k * gap) for k, gap in zip(shift, gaps)]
        stops = [int(start + (size - 1) * stride + 1) for start, size, stride in zip(starts, sizes, strides)]
        slices.append(x[(slice(None), *map(slice, starts, stops, integers(strides)))])
    return np.stack(slices, -2)
