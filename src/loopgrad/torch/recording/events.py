"""The plain data that a recording is made of. It holds no tensor, so intermediates are freed as usual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.graph.core import Shape

Operator = Any  # one overload of an ATen operator, such as torch.ops.aten.add.Tensor

DTYPES: dict[torch.dtype, np.dtype] = {
    getattr(torch, name): np.dtype(name)
    for name in (
        "float32",
        "float64",
        "complex64",
        "complex128",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "bool",
    )
}
"""The dtypes that are translated."""


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class NotCompiled(Exception):
    """The run cannot be translated with certainty, so the function stays in PyTorch.

    Attributes:
        cause: Why, as a clause that can follow "because".
        line: The user's line, as ``model.py:12``, or None if no one line is at fault.
    """

    def __init__(self, cause: str, line: Line | str | None = None) -> None:
        self.cause = cause
        self.line = None if line is None else str(line)
        super().__init__(cause if line is None else f"{cause} (at {line})")


@dataclass(slots=True, eq=False)
class Variable:
    """One tensor of the run. In-place operators change its entries, but never its shape or strides."""

    shape: Shape
    strides: Shape
    dtype: np.dtype
    tensor: Callable[[], torch.Tensor | None]
    """A weak reference to it, which tells it from a later tensor at the same address."""
    in_backward: bool = False
    """Whether the backward of an ``autograd.Function`` made it."""
    may_have_grad_fn: bool = True
    """False if it was made with no history, and no in-place operator on it has given it one since."""
    has_been_given_history: bool = False
    """Whether autograd has recorded a write to it or to a view of it, which gives all its views a history."""
    is_data: bool = False
    """Whether it came from ``x.data``, so that autograd does not notice writes through it."""
    is_measured: bool = False
    """Whether Python has asked for its size. That is noted only once a size has depended on a mask."""


@dataclass(slots=True)
class Call:
    """One call of an operator. A ``Variable`` stands for each tensor among the arguments.

    A mask that indexes is a ``Read`` instead, since the result's shape may depend on its entries.
    """

    line: Line
    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Variable | None]
    grad_enabled: bool
    """Whether gradients were on. In a backward function they count as on."""
    is_differentiated: bool
    """Whether autograd recorded it: gradients were on, and an argument required one."""
    note: Any = None


@dataclass(slots=True)
class Constant:
    """A tensor that was made from Python's numbers or a NumPy array."""

    line: Line
    variable: Variable
    value: np.ndarray


@dataclass(slots=True)
class Read:
    """Python or a shape depended on a tensor's entries, so the rest of the run holds only for this value."""

    line: Line
    variable: Variable
    value: np.ndarray


@dataclass(slots=True)
class CustomGradient:
    """The end of a call of an ``autograd.Function``, whose forward is the events before this one."""

    line: Line
    name: str
    inputs: list[Variable]
    """The arguments that need a gradient."""
    values: list[Variable]
    """The differentiable results, as the forward made them."""
    results: list[Variable]
    """The same tensors from here on, with the function's backward as their history."""
    cotangents: list[Variable]
    backward: list["Event"]
    """What the backward does with ``cotangents``, one for each result."""
    gradients: list[Variable | None]
    """What it returns for each of ``inputs``."""


Event = Call | Constant | Read | CustomGradient
