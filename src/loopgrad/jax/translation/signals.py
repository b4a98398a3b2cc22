"""Rules for Fourier transforms and convolutions."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numpy_api.convolution import convolve
from loopgrad.jax.translation.arithmetic import names_an_algorithm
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
    if names_an_algorithm(precision) or x.dtype.kind != "f" or preferred_element_type not in (None, x.dtype):
        raise Unsupported("loopgrad only translates convolutions in the float type of their operands")
    if 0 in x.shape + kernel.shape:
        raise Unsupported("loopgrad has no translation of a convolution of empty arrays")
    x_order, kernel_order, result_order = map(integers, dimension_numbers)
    x = np.transpose(x, (x_order[0], *x_order[2:], x_order[1]))
    kernel = np.transpose(kernel, (*kernel_order[2:], kernel_order[1], kernel_order[0]))
    widths = [(before, after, spread - 1) for (before, after), spread in zip(padding, lhs_dilation)]
    if np.any(widths):
        x = pad(x, x.dtype.type(0), padding_config=[(0, 0, 0), *widths, (0, 0, 0)])

    y = convolve(
        x,
        kernel,
        window_strides,
        rhs_dilation,
        most_slices=MOST_TAPS,
        feature_groups=feature_group_count,
        batch_groups=batch_group_count,
    )
    if y is None:
        raise Unsupported(f"it convolves with a kernel of more than {MOST_TAPS} positions")
    return np.transpose(
        y, integers(np.argsort([result_order[0], *result_order[2:], result_order[1]]).tolist())
    )
