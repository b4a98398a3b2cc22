"""The rule of convolutions, which has two forms.

In a loop, a convolution is a product with shifted slices, which the scan's kernel computes. Outside loops
that would copy a large input once for each position of the kernel, so the graph calls PyTorch's own code.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from loopgrad.autodiff.rolling.sweep import LEAST_STEPS
from loopgrad.graph.core import Op, Shape, Shaped, Value
from loopgrad.graph.numpy_api.convolution import convolve
from loopgrad.torch.recording.events import Call, Event, NotCompiled
from loopgrad.torch.translation.rules import along, rule
from loopgrad.torch.translation.signals import MOST_TAPS, padded, per_axis

aten = torch.ops.aten
_INPUT, _KERNEL, _RESULT = range(3)


class _Options(NamedTuple):
    """The arguments of PyTorch's operator that follow its tensors."""

    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int


def _in_pytorch(a: np.ndarray, b: np.ndarray, *, wanted: int, shape: Shape, options: _Options) -> np.ndarray:
    tensors = [torch.from_numpy(np.require(x, requirements=["C", "W"])) for x in (a, b)]
    if wanted == _RESULT:
        return aten.convolution(*tensors, None, *options).numpy()
    tensors.insert(wanted, tensors[0].new_empty(shape))  # only its shape is read
    x, kernel, g = tensors
    is_wanted = [wanted == _INPUT, wanted == _KERNEL, False]
    return aten.convolution_backward(g, x, kernel, None, *options, is_wanted)[wanted].numpy()


def _vjp(i: int, g: Value, y: Value, *args: Value, wanted: int, shape: Shape, options: _Options) -> Value:
    place = [place for place in range(3) if place != wanted][i]
    three = [*args[:wanted], g, *args[wanted:]]
    return CONVOLUTION(
        *three[:place], *three[place + 1 :], wanted=place, shape=args[i].shape, options=options
    )


CONVOLUTION: Op = Op(
    "convolution in PyTorch",
    _in_pytorch,
    lambda a, b, *, wanted, shape, options: (shape, a.dtype),
    _vjp,
    save_for_backward=True,
)
"""The gradient of ``sum(g * convolution(x, kernel))`` for the ``wanted`` one of ``x``, ``kernel`` and ``g``.

It takes the other two. That for ``g`` is the convolution itself, and the derivative of each is another.
"""


def with_repeats_marked(events: list[Event]) -> list[Event]:
    """The events, with ``is_repeated=True`` for each convolution whose kernel is used as in a loop."""
    calls = [x for x in events if type(x) is Call and x.operator is aten.convolution.default]
    uses = Counter(call.args[1] for call in calls)
    marked = {
        id(call): replace(call, kwargs={"is_repeated": True})
        for call in calls
        if uses[call.args[1]] >= LEAST_STEPS
    }
    return [marked.get(id(event), event) for event in events] if marked else events


@rule("convolution")
def _convolution(
    out: Shaped,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    is_repeated: bool = False,
) -> Value:
    stride, padding, dilation, output_padding = (
        per_axis(sizes, x.ndim - 2) for sizes in (stride, padding, dilation, output_padding)
    )
    if not is_repeated:
        options = _Options(stride, padding, dilation, transposed, output_padding, groups)
        y = CONVOLUTION(x, weight, wanted=_RESULT, shape=out.shape, options=options)
        return y if bias is None else y + along(bias, 1, x.ndim)
    if transposed:
        raise NotCompiled("it has a transposed convolution in a loop")
    x = padded(np.moveaxis(x, 1, -1), [(width, width) for width in padding])
    kernel = np.transpose(weight, (*range(2, x.ndim), 1, 0))
    y = convolve(x, kernel, stride, dilation, most_slices=MOST_TAPS, feature_groups=groups)
    if y is None:
        raise NotCompiled(f"it convolves, in a loop, with a kernel of more than {MOST_TAPS} positions")
    return np.moveaxis(y if bias is None else y + bias, -1, 1)
