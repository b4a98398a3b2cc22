"""Convolution through time, written as slices and products so that it needs no operation of its own.

A *tap* is one position of the kernel. Tap ``k`` multiplies the input shifted by ``k * dilation`` steps.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from loopgrad.functions import mask
from loopgrad.graph.types import Array
from loopgrad.nn.basic import Seed, as_generator, uniform
from loopgrad.nn.checks import (
    StateDict,
    as_array,
    check_features,
    check_sizes,
    checked_weight_and_bias,
    shape_of,
    under,
)
from loopgrad.nn.layer import Layer, fixed


class Conv1d(Layer):
    """A convolution through time, with the weights of ``torch.nn.Conv1d``.

    Unlike PyTorch's, it takes sequences as the recurrent layers do: time first and channels last.

    Args:
        in_channels: The number of features in each input step.
        out_channels: The number of features in each output step.
        kernel_size: The number of input steps that each output reads.
        stride: The number of input steps from one output to the next.
        padding: The number of zeros to add at each end; ``"valid"`` for none; or ``"same"`` to keep the
            length, which needs a stride of 1.
        dilation: The spacing of the steps that the kernel reads.
        groups: Splits the channels into this many groups, which are convolved separately.
        bias: Whether to add a bias.
        causal: Whether to pad only the start, so that no output sees a later input. Leave ``padding`` out.
        batch_first: Whether inputs and outputs are ``(B, T, ...)`` rather than ``(T, B, ...)``.
        rng: A seed or a NumPy generator for the initial weights.
        dtype: The type of the weights.

    Attributes:
        weight: ``(out_channels, in_channels // groups, kernel_size)``.
        bias: ``(out_channels,)``, or None.
        padding: The numbers of zeros before the start and after the end.

    Raises:
        ValueError: If a size or the padding is invalid, or ``groups`` does not divide the channels.

    Examples:
        >>> conv = lg.nn.Conv1d(3, 8, kernel_size=5, causal=True)
        >>> conv(np.ones((20, 2, 3))).shape
        (20, 2, 8)
    """

    weight: Array
    bias: Array | None
    stride: int = fixed()
    padding: tuple[int, int] = fixed()
    dilation: int = fixed()
    groups: int = fixed()
    batch_first: bool = fixed()

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | str = 0,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        causal: bool = False,
        batch_first: bool = False,
        rng: Seed = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(in_channels=in_channels, out_channels=out_channels, kernel_size=kernel_size)
        check_sizes(stride=stride, dilation=dilation, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        self.padding = _resolve_padding(padding, int(dilation * (kernel_size - 1)), stride, causal)
        self.stride = int(stride)
        self.dilation = int(dilation)
        self.groups = int(groups)
        self.batch_first = bool(batch_first)
        rng = as_generator(rng)
        fan_in = in_channels // groups * kernel_size
        self.weight = uniform(rng, (out_channels, in_channels // groups, kernel_size), fan_in, dtype)
        self.bias = uniform(rng, out_channels, fan_in, dtype) if bias else None

    def __call__(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Convolves a batch of sequences, or one sequence.

        Args:
            xs: ``(T, B, in_channels)``; ``(B, T, in_channels)`` with ``batch_first``; or one sequence,
                ``(T, in_channels)``.
            lengths: The number of real steps in each sequence, ``(B,)``. Later steps are read as zeros.

        Returns:
            The outputs in the layout of ``xs``, with ``out_channels`` features. Their number of steps is
                ``(T + sum(padding) - dilation * (kernel_size - 1) - 1) // stride + 1``.

        Raises:
            ValueError: If a shape is wrong, or the padded sequence is shorter than the kernel's span.
        """
        xs = as_array(xs)
        if xs.ndim not in (2, 3) or (lengths is not None and xs.ndim == 2):
            raise ValueError(
                f"Conv1d takes (T, B, channels) or, without lengths, (T, channels), not {xs.shape}"
            )
        out_channels, group_channels, _ = self.weight.shape
        check_features(self, xs, group_channels * self.groups)
        swap_axes = self.batch_first and xs.ndim == 3
        if swap_axes:
            xs = np.swapaxes(xs, 0, 1)
        if lengths is not None:
            real = mask(lengths, len(xs))
            if real.shape != xs.shape[:2]:
                raise ValueError(f"lengths has {real.shape[1]} rows, but xs has {xs.shape[1]}")
            xs = np.where(real[..., None], xs, 0)

        taps = self._inputs_by_tap(xs)
        is_depthwise = group_channels == 1 and out_channels == self.groups
        ys = self._depthwise_sum(taps) if is_depthwise else self._grouped_product(taps)
        if self.bias is not None:
            ys = ys + self.bias
        return np.swapaxes(ys, 0, 1) if swap_axes else ys

    def _inputs_by_tap(self, xs: Array) -> list[Array]:
        """Pads the time-major input, and slices out for each tap the step that it reads for each output."""
        if any(self.padding):
            xs = np.pad(xs, [self.padding] + [(0, 0)] * (xs.ndim - 1))
        kernel_size = self.weight.shape[2]
        span = self.dilation * (kernel_size - 1) + 1
        if len(xs) < span:
            raise ValueError(f"the kernel spans {span} steps, but xs has {len(xs)}, padded")
        positions = len(xs) - span + 1
        shifts = [k * self.dilation for k in range(kernel_size)]
        return [xs[shift : shift + positions : self.stride] for shift in shifts]

    def _depthwise_sum(self, taps: list[Array]) -> Array:
        """Convolves each channel with a filter of its own, which takes only elementwise products."""
        ys = taps[0] * self.weight[:, 0, 0]
        for k in range(1, len(taps)):
            ys = ys + taps[k] * self.weight[:, 0, k]
        return ys

    def _grouped_product(self, taps: list[Array]) -> Array:
        """Lays the taps side by side (im2col), so that each group's convolution is one matrix product."""
        out_channels, group_channels, kernel_size = self.weight.shape
        leading = taps[0].shape[:-1]
        # windows is (..., groups, kernel_size * group_channels), and weight's last axis has the same order.
        windows = np.concatenate([x.reshape(*leading, self.groups, group_channels) for x in taps], axis=-1)
        weight = np.swapaxes(self.weight, 1, 2).reshape(self.groups, -1, kernel_size * group_channels)
        if self.groups == 1:
            return windows[..., 0, :] @ weight[0].T
        return np.einsum("...gi,goi->...go", windows, weight).reshape(*leading, out_channels)

    @classmethod
    def from_state_dict(cls, arrays: StateDict, *, prefix: str = "", **options: Any) -> Self:
        """Builds the layer from the weights of a ``torch.nn.Conv1d``, or from ``state_dict()``.

        Args:
            arrays: ``weight``, ``(out_channels, in_channels // groups, kernel_size)``, and optionally
                ``bias``, by name.
            prefix: Picks one layer out of a whole model's weights, such as ``"conv."``.
            **options: The constructor's options that weights do not show, such as ``stride``, ``groups`` and
                ``causal``, and a ``dtype`` to convert the weights to.

        Returns:
            A layer with copies of the weights.

        Raises:
            ValueError: If a key is missing or unused, a weight has the wrong shape, or an option is invalid.

        Examples:
            >>> difference = lg.nn.Conv1d.from_state_dict({"weight": [[[-1.0, 1.0]]]}, causal=True)
            >>> difference([[1.0], [4.0], [9.0]]).ravel()
            array([1., 3., 5.])
        """
        arrays = under(prefix, arrays)
        out_channels, group_channels, kernel_size = shape_of(cls, arrays, "weight", ndim=3)
        in_channels = group_channels * options.get("groups", 1)
        layer = cls(in_channels, out_channels, kernel_size, bias="bias" in arrays, **options)
        layer = layer.replace(**checked_weight_and_bias(cls, arrays, ndim=3))
        return layer.astype(options["dtype"]) if "dtype" in options else layer


def _resolve_padding(padding: int | str, lost_steps: int, stride: int, causal: bool) -> tuple[int, int]:
    """Turns ``Conv1d``'s options into the numbers of zeros to add before the start and after the end.

    ``lost_steps`` is how much shorter than its input the output would be with no padding and a stride of 1.
    """
    if padding in (0, "valid"):
        return (lost_steps, 0) if causal else (0, 0)
    if causal:
        raise ValueError("causal=True chooses the padding, so leave padding out")
    if padding == "same" and stride == 1:
        return lost_steps // 2, lost_steps - lost_steps // 2
    if isinstance(padding, int | np.integer) and padding > 0:
        return int(padding), int(padding)
    raise ValueError(f"padding is a whole number, 'valid', or 'same' with stride 1, not {padding!r}")
