"""Cells: weights, a first state and one step. None has a backward pass or a kernel of its own."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.functions import relu, sigmoid
from loopgrad.nn.basic import Seed, generator, uniform
from loopgrad.nn.checks import check_sizes
from loopgrad.nn.layer import Layer, fixed


class Cell(Layer):
    """The base of a user's own cell, which ``Recurrent`` stacks and runs.

    Give it ``__init__(self, input_size, hidden_size, rng)``, where ``rng`` is a NumPy generator, and the
    two methods below. If ``step`` also takes ``mask=None``, it gets the mask of ``recurrent_dropout``.
    """

    def initial_state(self, batch_size: int) -> Any:
        """Any nest of arrays shaped ``(batch_size, ...)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a method initial_state(self, batch_size)")

    def step(self, state: Any, x: Any) -> tuple[Any, Any]:
        """``(state, y)`` from ``x``, ``(B, input_size)``; ``y`` is ``(B, hidden_size)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a method step(self, state, x)")


class StandardCell(Cell):
    """PyTorch's weights: one block of ``H`` rows for each gate."""

    gates: ClassVar[int]

    weight_ih: np.ndarray
    weight_hh: np.ndarray
    bias_ih: np.ndarray | None
    bias_hh: np.ndarray | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        rng: Seed = 0,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        rng, rows = generator(rng), self.gates * hidden_size
        self.weight_ih = uniform(rng, (rows, input_size), hidden_size, dtype)
        self.weight_hh = uniform(rng, (rows, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform(rng, rows, hidden_size, dtype) if bias else None
        self.bias_hh = uniform(rng, rows, hidden_size, dtype) if bias else None

    def initial_state(self, batch_size: int) -> Any:
        return np.zeros((batch_size, self.weight_hh.shape[1]), self.weight_hh.dtype)

    def _both_products(self, x: Any, h: Any, mask: Any = None) -> Any:
        bias = None if self.bias_ih is None or self.bias_hh is None else self.bias_ih + self.bias_hh
        return _affine(x, self.weight_ih, bias) + _masked(h, mask) @ self.weight_hh.T


def _masked(h: Any, mask: Any) -> Any:
    return h if mask is None else h * mask


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.T if bias is None else x @ weight.T + bias


class RNNCell(StandardCell):
    gates = 1

    nonlinearity: str = fixed()

    def __init__(
        self, input_size: int, hidden_size: int, rng: Seed = 0, *, nonlinearity: str = "tanh", **options: Any
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, rng, **options)
        self.nonlinearity = nonlinearity

    def step(self, h: Any, x: Any, mask: Any = None) -> tuple[Any, Any]:
        a = self._both_products(x, h, mask)
        h = np.tanh(a) if self.nonlinearity == "tanh" else relu(a)
        return h, h


class GRUCell(StandardCell):
    gates = 3

    def step(self, h: Any, x: Any, mask: Any = None) -> tuple[Any, Any]:
        from_x = np.split(_affine(x, self.weight_ih, self.bias_ih), 3, axis=-1)
        from_h = np.split(_affine(_masked(h, mask), self.weight_hh, self.bias_hh), 3, axis=-1)
        r = sigmoid(from_x[0] + from_h[0])
        z = sigmoid(from_x[1] + from_h[1])
        n = np.tanh(from_x[2] + r * from_h[2])
        h = (1 - z) * n + z * h
        return h, h


class LSTMCell(StandardCell):
    gates = 4

    def initial_state(self, batch_size: int) -> Any:
        return super().initial_state(batch_size), super().initial_state(batch_size)

    def step(self, state: Any, x: Any, mask: Any = None) -> tuple[Any, Any]:
        h, c = state
        a = np.split(self._both_products(x, h, mask), 4, axis=-1)
        i = sigmoid(a[0])
        f = sigmoid(a[1])
        g = np.tanh(a[2])
        o = sigmoid(a[3])
        c = f * c + i * g
        h = o * np.tanh(c)
        return (h, c), h
