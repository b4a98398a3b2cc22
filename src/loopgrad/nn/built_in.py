"""``RNN``, ``GRU`` and ``LSTM``: ``Recurrent`` layers that exchange weights with PyTorch's layers.

Each only names its cell. ``Recurrent`` does the stacking, the directions, the lengths and the dropout.
"""

import functools
import re
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.nn.basic import Seed
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell, StandardCell
from loopgrad.nn.checks import StateDict, checked_weights, shape_of, under
from loopgrad.nn.recurrent import Recurrent, weight_suffix

_NAME_BY_GATE_COUNT = {RNNCell.gates: "an RNN", GRUCell.gates: "a GRU", LSTMCell.gates: "an LSTM"}
_WEIGHT_KEY = re.compile(
    r"\w+_[ih]h_l(?P<layer>\d+)(_reverse)?"
)  # such as weight_ih_l0 or bias_hh_l1_reverse


class _BuiltIn(Recurrent):
    """A ``Recurrent`` layer whose cell is fixed by its class and has PyTorch's weights."""

    cell: ClassVar[type[StandardCell]]
    """The class of the layer's cells."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        batch_first: bool = False,
        rng: Seed = 0,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
        **options: Any,
    ) -> None:
        if options.pop("proj_size", 0):
            raise ValueError("proj_size is not built in: write the projection as a cell of your own")
        make_cell = functools.partial(self.cell, bias=bias, dtype=dtype, **options)
        super().__init__(
            make_cell,
            input_size,
            hidden_size,
            num_layers,
            bidirectional=bidirectional,
            dropout=dropout,
            recurrent_dropout=recurrent_dropout,
            batch_first=batch_first,
            rng=rng,
            dtype=dtype,
        )

    @classmethod
    def from_state_dict(cls, arrays: StateDict, *, prefix: str = "", **options: Any) -> Self:
        """Builds the layer from the weights of PyTorch's layer of the same name, or from ``state_dict()``.

        The sizes, the number of layers, the directions and the biases are inferred from the keys and shapes.

        Args:
            arrays: Arrays or tensors by name: ``weight_ih_l0``, ``bias_hh_l1_reverse`` and so on.
            prefix: Picks one layer out of a whole model's weights, such as ``"rnn."``.
            **options: The constructor's options that weights do not show: ``batch_first``, ``dropout``,
                ``recurrent_dropout``, an RNN's ``nonlinearity``, and a ``dtype`` to convert the weights to.

        Returns:
            A layer with copies of the weights.

        Raises:
            ValueError: If a key is missing or unused, a shape is wrong, or the weights are those of another
                kind of layer or of an LSTM with projections.

        Examples:
            >>> arrays = lg.nn.GRU(3, 4, num_layers=2).state_dict()
            >>> layer = lg.nn.GRU.from_state_dict(arrays, batch_first=True)
            >>> layer.input_size, layer.hidden_size, layer.num_layers
            (3, 4, 2)
        """
        arrays = under(prefix, arrays)
        input_size, hidden_size = cls._infer_sizes(arrays)
        num_layers = len({match["layer"] for match in map(_WEIGHT_KEY.fullmatch, arrays) if match})
        bidirectional = any(key.endswith("_reverse") for key in arrays)
        bias = any(key.startswith("bias_") for key in arrays)

        directions = 2 if bidirectional else 1
        rows = cls.cell.gates * hidden_size
        suffixes = [weight_suffix(index, bidirectional) for index in range(num_layers * directions)]
        shapes: dict[str, tuple[int, ...]] = {}
        for index, suffix in enumerate(suffixes):
            in_first_layer = index < directions
            shapes["weight_ih" + suffix] = (rows, input_size if in_first_layer else directions * hidden_size)
            shapes["weight_hh" + suffix] = (rows, hidden_size)
            if bias:
                shapes["bias_ih" + suffix] = shapes["bias_hh" + suffix] = (rows,)
        weights = checked_weights(cls, arrays, shapes)

        dtype = options.pop("dtype", None)
        layer = cls(input_size, hidden_size, num_layers, bidirectional=bidirectional, bias=bias, **options)
        cells = []
        for cell, suffix in zip(layer.cells, suffixes):
            # A bias that the state dict lacks is None.
            cells.append(cell.replace(**{name: weights.get(name + suffix) for name in cell.weight_fields}))
        layer = layer.replace(cells=tuple(cells))
        return layer if dtype is None else layer.astype(dtype)

    @classmethod
    def _infer_sizes(cls, arrays: StateDict) -> tuple[int, int]:
        """Reads the input size and the hidden size from a state dict, refusing another kind of layer's."""
        if projections := [key for key in arrays if key.startswith("weight_hr_")]:
            raise ValueError(
                f"{projections[0]} belongs to an LSTM with projections (proj_size), which {cls.__name__} "
                "cannot represent: write it as a cell of your own"
            )
        rows, input_size = shape_of(cls, arrays, "weight_ih_l0", ndim=2)
        _, hidden_size = shape_of(cls, arrays, "weight_hh_l0", ndim=2)
        for gates, name in _NAME_BY_GATE_COUNT.items():
            if hidden_size and rows == gates * hidden_size and gates != cls.cell.gates:
                raise ValueError(
                    f"weight_ih_l0 has {rows} rows for {hidden_size} units, so these are the weights of "
                    f"{name}, not of {_NAME_BY_GATE_COUNT[cls.cell.gates]}"
                )
        return input_size, hidden_size


class RNN(_BuiltIn):
    """An Elman RNN, as ``torch.nn.RNN``: a ``Recurrent`` layer of ``RNNCell``.

    Its state is ``h``, ``(num_layers * directions, B, H)``.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units in each layer and direction, ``H``.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs from the end to the start.
        dropout: The dropout rate between layers. It acts only in a call that is given ``rng``.
        recurrent_dropout: The dropout rate of ``h`` in the recurrent product, with one mask a sequence.
        batch_first: Whether inputs and outputs are ``(B, T, ...)`` rather than ``(T, B, ...)``.
        rng: A seed or a NumPy generator for the initial weights.
        bias: Whether the cells have biases.
        dtype: The type of the weights, float32 or float64.
        **options: ``nonlinearity``, which is ``"tanh"`` (the default) or ``"relu"``.

    Raises:
        ValueError: If a size, a rate or the nonlinearity is invalid.

    Examples:
        >>> layer = lg.nn.RNN(3, 4, nonlinearity="relu")
        >>> ys, h = layer(np.ones((10, 2, 3), np.float32))
        >>> ys.shape, h.shape
        ((10, 2, 4), (1, 2, 4))
    """

    cell = RNNCell


class GRU(_BuiltIn):
    """A gated recurrent unit, as ``torch.nn.GRU``: a ``Recurrent`` layer of ``GRUCell``.

    Its state is ``h``, ``(num_layers * directions, B, H)``.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units in each layer and direction, ``H``.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs from the end to the start.
        dropout: The dropout rate between layers. It acts only in a call that is given ``rng``.
        recurrent_dropout: The dropout rate of ``h`` in the recurrent product, with one mask a sequence.
        batch_first: Whether inputs and outputs are ``(B, T, ...)`` rather than ``(T, B, ...)``.
        rng: A seed or a NumPy generator for the initial weights.
        bias: Whether the cells have biases.
        dtype: The type of the weights, float32 or float64.
        **options: Passed to the cell. ``GRUCell`` has no further options.

    Raises:
        ValueError: If a size or a rate is invalid.

    Examples:
        >>> layer = lg.nn.GRU(3, 4, bidirectional=True)
        >>> ys, h = layer(np.ones((10, 2, 3), np.float32))
        >>> ys.shape, h.shape
        ((10, 2, 8), (2, 2, 4))
    """

    cell = GRUCell


class LSTM(_BuiltIn):
    """A long short-term memory, as ``torch.nn.LSTM``: a ``Recurrent`` layer of ``LSTMCell``.

    Its state is ``(h, c)``, each ``(num_layers * directions, B, H)``.

    Args:
        input_size: The number of features in each input.
        hidden_size: The number of units in each layer and direction, ``H``.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs from the end to the start.
        dropout: The dropout rate between layers. It acts only in a call that is given ``rng``.
        recurrent_dropout: The dropout rate of ``h`` in the recurrent product, with one mask a sequence.
        batch_first: Whether inputs and outputs are ``(B, T, ...)`` rather than ``(T, B, ...)``.
        rng: A seed or a NumPy generator for the initial weights.
        bias: Whether the cells have biases.
        dtype: The type of the weights, float32 or float64.
        **options: PyTorch's ``proj_size``, which must be 0. Write a projection as a cell of your own.

    Raises:
        ValueError: If a size or a rate is invalid, or ``proj_size`` is not 0.

    Examples:
        >>> layer = lg.nn.LSTM(3, 4)
        >>> ys, (h, c) = layer(np.ones((10, 2, 3), np.float32))
        >>> ys.shape, c.shape
        ((10, 2, 4), (1, 2, 4))
    """

    cell = LSTMCell
