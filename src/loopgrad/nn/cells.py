"""Cells: the weights, the initial state and one time step of a recurrent layer.

``Recurrent`` turns a cell into a layer by running its step under ``scan``. The built-in cells use only what a
user's cell can, so none has a backward pass or a kernel of its own. ``lg.explain`` labels its pictures with
the names of the steps' variables, which is why these are the letters of the usual equations.
"""

from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.functions import relu, sigmoid
from loopgrad.graph.types import Array
from loopgrad.nn.basic import Seed, as_generator, uniform
from loopgrad.nn.checks import check_sizes
from loopgrad.nn.layer import Layer, fixed
from loopgrad.pytree import PyTree


class Cell(Layer):
    """The base class of a cell of your own, which ``Recurrent`` stacks and runs over sequences.

    A subclass declares its fields as any ``Layer`` does. It defines ``initial_state``, ``step`` and
    ``__init__(self, input_size, hidden_size, rng)``, where ``rng`` is a NumPy generator.

    Examples:
        >>> class Smoother(lg.nn.Cell):
        ...     w: np.ndarray
        ...
        ...     def __init__(self, input_size, hidden_size, rng):
        ...         self.w = lg.nn.uniform(rng, (input_size, hidden_size), fan_in=input_size)
        ...
        ...     def initial_state(self, batch_size):
        ...         return np.zeros((batch_size, self.w.shape[1]))
        ...
        ...     def step(self, h, x):
        ...         h = 0.9 * h + x @ self.w
        ...         return h, h
        >>> cell = Smoother(3, 4, np.random.default_rng(0))
        >>> h, y = cell.step(cell.initial_state(2), np.ones((2, 3)))
        >>> y.shape
        (2, 4)
    """

    def initial_state(self, batch_size: int) -> PyTree:
        """Makes the state before the first time step.

        Args:
            batch_size: The number of sequences, ``B``.

        Returns:
            Any pytree of arrays shaped ``(B, ...)``.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method initial_state(self, batch_size)")

    def step(self, state: PyTree, x: Array) -> tuple[PyTree, Array]:
        """Computes one time step.

        To support ``recurrent_dropout``, add an argument ``mask=None``. Where it is not None, multiply the
        state by this ``(B, hidden_size)`` mask as the state enters the recurrent product.

        Args:
            state: The state before the step, with the structure of ``initial_state``.
            x: The step's input, ``(B, input_size)``.

        Returns:
            The new state, and the step's output, ``(B, hidden_size)``.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method step(self, state, x)")


class StandardCell(Cell):
    """The weights that the RNN, GRU and LSTM cells share, in PyTorch's layout: ``H`` rows for each gate."""

    gates: ClassVar[int]
    """The number of blocks of ``H`` rows in each weight."""

    weight_ih: Array
    """The input's weights, ``(gates * H, input_size)``."""
    weight_hh: Array
    """The recurrent weights, ``(gates * H, H)``."""
    bias_ih: Array | None
    """The bias of the input's product, ``(gates * H,)``, or None."""
    bias_hh: Array | None
    """The bias of the recurrent product, ``(gates * H,)``, or None."""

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
        rng = as_generator(rng)
        rows = self.gates * hidden_size
        self.weight_ih = uniform(rng, (rows, input_size), hidden_size, dtype)
        self.weight_hh = uniform(rng, (rows, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform(rng, rows, hidden_size, dtype) if bias else None
        self.bias_hh = uniform(rng, rows, hidden_size, dtype) if bias else None

    def initial_state(self, batch_size: int) -> PyTree:
        """Makes the state before the first time step.

        Args:
            batch_size: The number of sequences, ``B``.

        Returns:
            ``h``: zeros, ``(B, H)``.
        """
        return np.zeros((batch_size, self.weight_hh.shape[1]), self.weight_hh.dtype)

    def _preactivations(self, x: Array, h: Array, mask: Array | None = None) -> Array:
        """Sums the input's product, the recurrent product and both biases, ``(B, gates * H)``.

        The biases are added to the input's product, so that the compiler hoists them out of the loop with it.
        """
        bias = None if self.bias_ih is None or self.bias_hh is None else self.bias_ih + self.bias_hh
        return _affine(x, self.weight_ih, bias) + _masked(h, mask) @ self.weight_hh.T


def _masked(h: Array, mask: Array | None) -> Array:
    """Applies the mask of recurrent dropout, if there is one."""
    return h if mask is None else h * mask


def _affine(x: Array, weight: Array, bias: Array | None) -> Array:
    """Computes ``x @ weight.T``, plus the bias if there is one."""
    return x @ weight.T if bias is None else x @ weight.T + bias


class RNNCell(StandardCell):
    """One step of an Elman RNN: ``h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)``.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units, ``H``.
        rng: A seed or a NumPy generator for the initial weights.
        nonlinearity: ``"tanh"`` or ``"relu"``.
        bias: Whether the cell has biases.
        dtype: The type of the weights.

    Raises:
        ValueError: If a size is not a positive integer, or the nonlinearity is unknown.

    Examples:
        >>> cell = lg.nn.RNNCell(3, 4)
        >>> h, y = cell.step(cell.initial_state(2), np.ones((2, 3)))
        >>> h.shape
        (2, 4)
    """

    gates = 1

    nonlinearity: str = fixed()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        rng: Seed = 0,
        *,
        nonlinearity: str = "tanh",
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, rng, bias=bias, dtype=dtype)
        self.nonlinearity = nonlinearity

    def step(self, h: Array, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
        """Computes one time step.

        Args:
            h: The state, ``(B, H)``.
            x: The input, ``(B, input_size)``.
            mask: Multiplies ``h`` in the recurrent product, ``(B, H)``, for recurrent dropout.

        Returns:
            The new ``h`` twice: as the state and as the output.
        """
        a = self._preactivations(x, h, mask)
        h = np.tanh(a) if self.nonlinearity == "tanh" else relu(a)
        return h, h


class GRUCell(StandardCell):
    """One step of a gated recurrent unit, as in PyTorch.

    The weights' rows are those of the reset gate ``r``, the update gate ``z`` and the candidate ``n``, in
    that order. The reset gate multiplies the recurrent product after its bias has been added.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units, ``H``.
        rng: A seed or a NumPy generator for the initial weights.
        bias: Whether the cell has biases.
        dtype: The type of the weights.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> cell = lg.nn.GRUCell(3, 4)
        >>> h, y = cell.step(cell.initial_state(2), np.ones((2, 3)))
        >>> h.shape, cell.weight_hh.shape
        ((2, 4), (12, 4))
    """

    gates = 3

    def step(self, h: Array, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
        """Computes one time step.

        Args:
            h: The state, ``(B, H)``.
            x: The input, ``(B, input_size)``.
            mask: Multiplies ``h`` in the recurrent product, ``(B, H)``, for recurrent dropout.

        Returns:
            The new ``h`` twice: as the state and as the output.
        """
        from_x = np.split(_affine(x, self.weight_ih, self.bias_ih), 3, axis=-1)
        from_h = np.split(_affine(_masked(h, mask), self.weight_hh, self.bias_hh), 3, axis=-1)
        r = sigmoid(from_x[0] + from_h[0])
        z = sigmoid(from_x[1] + from_h[1])
        n = np.tanh(from_x[2] + r * from_h[2])
        h = (1 - z) * n + z * h
        return h, h


class LSTMCell(StandardCell):
    """One step of a long short-term memory, as in PyTorch.

    The weights' rows are those of the input gate ``i``, the forget gate ``f``, the candidate ``g`` and the
    output gate ``o``, in that order.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units, ``H``.
        rng: A seed or a NumPy generator for the initial weights.
        bias: Whether the cell has biases.
        dtype: The type of the weights.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> cell = lg.nn.LSTMCell(3, 4)
        >>> (h, c), y = cell.step(cell.initial_state(2), np.ones((2, 3)))
        >>> c.shape, cell.weight_hh.shape
        ((2, 4), (16, 4))
    """

    gates = 4

    def initial_state(self, batch_size: int) -> tuple[Array, Array]:
        """Makes the state before the first time step.

        Args:
            batch_size: The number of sequences, ``B``.

        Returns:
            ``(h, c)``: zeros, each ``(B, H)``.
        """
        return super().initial_state(batch_size), super().initial_state(batch_size)

    def step(
        self, state: tuple[Array, Array], x: Array, mask: Array | None = None
    ) -> tuple[tuple[Array, Array], Array]:
        """Computes one time step.

        Args:
            state: ``(h, c)``, each ``(B, H)``.
            x: The input, ``(B, input_size)``.
            mask: Multiplies ``h`` in the recurrent product, ``(B, H)``, for recurrent dropout.

        Returns:
            The new ``(h, c)``, and the new ``h`` as the output.
        """
        h, c = state
        a = np.split(self._preactivations(x, h, mask), 4, axis=-1)
        i = sigmoid(a[0])
        f = sigmoid(a[1])
        g = np.tanh(a[2])
        o = sigmoid(a[3])
        c = f * c + i * g
        h = o * np.tanh(c)
        return (h, c), h
