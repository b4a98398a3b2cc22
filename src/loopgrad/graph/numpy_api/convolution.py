"""Convolutions along any number of axes, for the translations of JAX's and PyTorch's.

A convolution is a product of its kernel with shifted slices of its input. The features come last, since the
vectors of the machine code then run along them.
"""

import math
from collections.abc import Sequence

import numpy as np

from loopgrad.graph.core import Value


def shifted_slices(
    x: Value, counts: Sequence[int], gaps: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> list[Value]:
    """Slices of ``x``, which is (batch, *space, features), each as (batch, *sizes, features).

    Along each axis of space there are ``counts`` shifts, ``gaps`` apart, and a slice takes ``sizes`` entries,
    ``strides`` apart.
    """
    slices = []
    for shift in np.ndindex(*counts):
        starts = [int(k * gap) for k, gap in zip(shift, gaps)]
        stops = [int(start + (size - 1) * stride + 1) for start, size, stride in zip(starts, sizes, strides)]
        slices.append(x[(slice(None), *map(slice, starts, stops, map(int, strides)))])
    return slices


def convolve(
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    gaps: Sequence[int],
    *,
    most_slices: int,
    feature_groups: int = 1,
    batch_groups: int = 1,
) -> Value | None:
    """The product of a kernel with each window of ``x``, or None if that takes more than ``most_slices``.

    ``x`` is (batch, *space, features) and already padded, and ``kernel`` is (*space, inputs, outputs). The
    result is (batch, *space, outputs). Windows are ``strides`` apart, and their entries ``gaps`` apart.

    In the subscripts, ``n`` is the batch, ``g`` the group, ``i`` and ``o`` a group's input and output
    features, and ``k`` the position in the kernel. The capitals are the position in the result.
    """
    *kernel_sizes, inputs, outputs = kernel.shape
    axes = zip(x.shape[1:-1], kernel_sizes, strides, gaps)
    sizes = [int((size - (width - 1) * gap - 1) // stride + 1) for size, width, stride, gap in axes]
    if min(math.prod(kernel_sizes), math.prod(sizes)) > most_slices:
        return None
    # Entry k of window p is x[p * stride + k * gap]. The two play the same part, so the slices may be taken
    # for whichever has fewer positions. That is the result, where it is the gradient of a kernel.
    positions, groups = "ABCDEFGH"[: len(sizes)], feature_groups * batch_groups
    if math.prod(kernel_sizes) <= math.prod(sizes):
        windows = np.stack(shifted_slices(x, kernel_sizes, gaps, sizes, strides), -2)
        kernel = np.reshape(kernel, (-1, inputs, groups, outputs // groups))
        spec = f"{positions}k", "kigo", f"n{positions}go"
    else:
        windows = np.stack(shifted_slices(x, sizes, strides, kernel_sizes, gaps), -2)
        kernel = np.reshape(kernel, (*kernel_sizes, inputs, groups, outputs // groups))
        spec = f"{positions}k", f"{positions}igo", "nkgo"

    if batch_groups > 1:
        windows = np.reshape(windows, (groups, -1, *windows.shape[1:]))
        subscripts = f"gn{spec[0]}i,{spec[1]}->{spec[2]}"
    elif groups > 1:
        windows = np.reshape(windows, (*windows.shape[:-1], groups, inputs))
        subscripts = f"n{spec[0]}gi,{spec[1]}->{spec[2]}"
    else:
        kernel, subscripts = kernel[..., 0, :], f"n{spec[0]}i,{spec[1]}->{spec[2]}".replace("g", "")
    y = np.einsum(subscripts, windows, kernel)
    return np.reshape(y, (y.shape[0], *sizes, outputs))
