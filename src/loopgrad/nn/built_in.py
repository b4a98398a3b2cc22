"""RNN, GRU and LSTM, which exchange weights with PyTorch's layers of the same names."""

import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.nn.basic import Seed
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell, StandardCell
from loopgrad.nn.checks import checked_weights, shape_of, under
from loopgrad.nn.recurrent import Recurrent, suffix

_KINDS = {1: "an RNN", 3: "a GRU", 4: "an LSTM"}


class _BuiltIn(Recurrent):
    cell: ClassVar[type[StandardCell]]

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
        cell = functools.partial(self.cell, bias=bias, dtype=dtype, **options)
        super().__init__(
            cell,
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
    def from_state_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "", **options: Any) -> Self:
        """The layer with PyTorch's weights. Sizes, directions and biases are read from the keys and shapes.

        ``prefix``, such as ``"rnn."``, picks one layer out of a whole model. ``options`` are what weights
        cannot tell: ``batch_first``, ``dropout``, and an RNN's ``nonlinearity``.
        """
        arrays = under(prefix, arrays)
        if projections := [key for key in arrays if key.startswith("weight_hr_")]:
            raise ValueError(
                f"{projections[0]} belongs to an LSTM with projections (proj_size), which {cls.__name__} "
                "cannot represent: write it as a cell of your own"
            )
        rows, inputs = shape_of(cls, arrays, "weight_ih_l0", 2)
        hidden = shape_of(cls, arrays, "weight_hh_l0", 2)[1]
        kind = _KINDS.get(rows // hidden) if hidden and rows % hidden == 0 else None
        if kind and rows != cls.cell.gates * hidden:
            raise ValueError(
                f"weight_ih_l0 has {rows} rows for {hidden} units, so these are the weights of {kind}, "
                f"not of {_KINDS[cls.cell.gates]}"
            )
        depth = len(
            {match[1] for key in arrays if (match := re.fullmatch(r"\w+_[ih]h_l(\d+)(_reverse)?", key))}
        )
        bidirectional = any(key.endswith("_reverse") for key in arrays)
        bias = any(key.startswith("bias_") for key in arrays)

        directions, rows = 1 + bidirectional, cls.cell.gates * hidden
        names = StandardCell.weight_fields if bias else ("weight_ih", "weight_hh")
        endings = [suffix(index, bidirectional) for index in range(depth * directions)]
        shapes: dict[str, tuple[int, ...]] = {}
        for index, ending in enumerate(endings):
            reads = inputs if index < directions else directions * hidden
            each = [(rows, reads), (rows, hidden), (rows,), (rows,)]
            shapes |= {name + ending: shape for name, shape in zip(names, each)}
        weights = checked_weights(cls, arrays, shapes)

        dtype = options.pop("dtype", None)
        layer = cls(inputs, hidden, depth, bidirectional=bidirectional, bias=bias, **options)
        cells = [
            cell.replace(**{name: weights[name + ending] for name in names})
            for cell, ending in zip(layer.cells, endings)
        ]
        layer = layer.replace(cells=tuple(cells))
        return layer if dtype is None else layer.astype(dtype)


class RNN(_BuiltIn):
    """``h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)``; or ``nonlinearity="relu"``."""

    cell = RNNCell


class GRU(_BuiltIn):
    """Gates r, z, n. The state is ``h``, ``(num_layers * directions, B, hidden_size)``."""

    cell = GRUCell


class LSTM(_BuiltIn):
    """Gates i, f, g, o. The state is ``(h, c)``, each ``(num_layers * directions, B, hidden_size)``."""

    cell = LSTMCell
