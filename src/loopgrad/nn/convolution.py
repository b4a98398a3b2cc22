"""Convolution through time."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.functions import mask
from loopgrad.nn.basic import Seed, generator, uniform
from loopgrad.nn.checks import as_array, check_features, check_sizes, checked_weights, shape_of, under
from loopgrad.nn.layer import Layer, fixed


class Conv1d(Layer):
    """PyTorch's ``Conv1d`` on time-major sequences. ``weight`` is ``(out, in / groups, kernel_size)``.

    ``padding`` is a number of zeros for each end, ``"valid"`` or ``"same"``. With ``causal``, zeros go
    before the start alone, so that no output sees a later input.
    """

    weight: np.ndarray
    bias: np.ndarray | None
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
        reach = int(dilation * (kernel_size - 1))
        if padding in (0, "valid"):
            self.padding = (reach if causal else 0, 0)
        elif causal:
            raise ValueError("causal=True chooses the padding, so leave padding out")
        elif padding == "same" and stride == 1:
            self.padding = (reach // 2, reach - reach // 2)
        elif isinstance(padding, int | np.integer) and padding > 0:
            self.padding = (int(padding), int(padding))
        else:
            raise ValueError(f"padding is a whole number, 'valid', or 'same' with stride 1, not {padding!r}")
        self.stride, self.dilation, self.groups = int(stride), int(dilation), int(groups)
        self.batch_first = bool(batch_first)
        rng, fan_in = generator(rng), in_channels // groups * kernel_size
        self.weight = uniform(rng, (out_channels, in_channels // groups, kernel_size), fan_in, dtype)
        self.bias = uniform(rng, out_channels, fan_in, dtype) if bias else None

    def __call__(self, xs: Any, lengths: Any = None) -> Any:
        """``(T', B, out_channels)`` from ``(T, B, in_channels)``, or the same without B.

        Past its entry in ``lengths``, a row counts as zeros.
        """
        xs, (outputs, each, size) = as_array(xs), self.weight.shape
        if xs.ndim not in (2, 3) or (lengths is not None and xs.ndim == 2):
            raise ValueError(
                f"Conv1d takes (T, B, channels) or, without lengths, (T, channels), not {xs.shape}"
            )
        check_features(self, xs, each * self.groups)
        swap = self.batch_first and xs.ndim == 3
        xs = np.swapaxes(xs, 0, 1) if swap else xs
        if lengths is not None:
            if (real := mask(lengths, len(xs))).shape != xs.shape[:2]:
                raise ValueError(f"lengths has {real.shape[1]} rows, but xs has {xs.shape[1]}")
            xs = np.where(real[..., None], xs, 0)
        xs = np.pad(xs, [self.padding] + [(0, 0)] * (xs.ndim - 1)) if any(self.padding) else xs
        if (starts := len(xs) - self.dilation * (size - 1)) < 1:
            raise ValueError(f"the kernel spans {len(xs) - starts + 1} steps, but xs has {len(xs)}, padded")
        taps = [xs[k * self.dilation : k * self.dilation + starts : self.stride] for k in range(size)]
        if each == 1 and outputs == self.groups:
            ys = sum(
                (x * self.weight[:, 0, k] for k, x in enumerate(taps) if k), taps[0] * self.weight[:, 0, 0]
            )
        else:
            lead = taps[0].shape[:-1]
            windows = np.concatenate([x.reshape(*lead, self.groups, each) for x in taps], axis=-1)
            weight = np.swapaxes(self.weight, 1, 2).reshape(self.groups, -1, size * each)
            if self.groups == 1:
                ys = windows[..., 0, :] @ weight[0].T
            else:
                ys = np.einsum("...gi,goi->...go", windows, weight).reshape(*lead, outputs)
        ys = ys if self.bias is None else ys + self.bias
        return np.swapaxes(ys, 0, 1) if swap else ys

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "", **options: Any) -> Self:
        """``options`` are what weights cannot tell, such as ``stride``, ``groups`` and ``causal``."""
        arrays = under(prefix, arrays)
        outputs, each, size = shape = shape_of(cls, arrays, "weight", 3)
        shapes = {"weight": shape} | ({"bias": shape[:1]} if "bias" in arrays else {})
        layer = cls(each * options.get("groups", 1), outputs, size, bias="bias" in arrays, **options)
        layer = layer.replace(**checked_weights(cls, arrays, shapes))
        return layer.astype(options["dtype"]) if "dtype" in options else layer
