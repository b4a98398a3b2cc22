"""The hyperparameters of a training run.

A task fills them in from the user's choices and its own defaults. They are then kept in the model file.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from loopgrad import nn
from loopgrad.tasks.cells import find_cell

Choices: TypeAlias = dict[str, Any]
"""Some of the fields of ``Settings``, by name: those that the user chose, or a task's defaults."""

BUILT_IN: dict[str, type[nn.RNN | nn.GRU | nn.LSTM]] = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}

_MOST_SQUARED_UNITS = 2**25  # layers × hidden², which the memory for training grows with
_WHOLE_NUMBER_RANGES = {
    "hidden": (0, 16_384),
    "layers": (1, 64),
    "epochs": (1, math.inf),
    "batch": (1, math.inf),
    "window": (1, math.inf),
    "seed": (0, math.inf),
}


@dataclass(frozen=True)
class Settings:
    """A model's sizes, and how it is trained. Each task has its own defaults, which replace those below.

    Attributes:
        cell: ``"rnn"``, ``"gru"``, ``"lstm"``, ``"FILE.py:NAME"`` or a subclass of ``lg.nn.Cell``.
        hidden: The units in each layer.
        layers: The stacked layers, up to 64. ``layers * hidden**2`` may be at most 2²⁵.
        epochs: The most passes over the data.
        batch: The rows in a batch, over all MPI ranks.
        window: The time steps that a gradient goes back. A forecaster reads only these steps.
        lr: The first learning rate.
        seed: The seed of the first weights, the validation split, the batches and dropout.
        clip: The limit on the gradient's global norm.
        weight_decay: AdamW's decay.
        dropout: The share of units to drop in training.
        patience: Stop after this many epochs without a better validation score; None never stops early.
        schedule: ``"cosine"``, which takes the learning rate to 0 by the last epoch's end, or ``"constant"``.
        average: If not 0, the decay of a moving average of the weights, which is what is scored and kept.

    Raises:
        ValueError: If a setting is out of its range.

    Examples:
        >>> from loopgrad.tasks.settings import Settings
        >>> Settings(cell="LSTM", hidden=8).cell_name
        'lstm'
    """

    cell: str | type[nn.Cell] = "gru"
    hidden: int = 64
    layers: int = 1
    epochs: int = 20
    batch: int = 32
    window: int = 64
    lr: float = 0.003
    seed: int = 0
    clip: float = 1.0
    weight_decay: float = 0.0
    dropout: float = 0.0
    patience: int | None = None
    schedule: str = "cosine"
    average: float = 0.0

    def __post_init__(self) -> None:
        """Refuses a setting that is out of range, and puts a built-in cell's name in lower case."""
        for name, (least, most) in _WHOLE_NUMBER_RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
                raise ValueError(f"{name} must be a whole number {span}, not {value!r}")
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr must be a finite number above 0, not {self.lr!r}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout!r}")
        if self.schedule not in ("cosine", "constant"):
            raise ValueError(f"schedule must be 'cosine' or 'constant', not {self.schedule!r}")
        if isinstance(self.cell, str) and self.cell.lower() in BUILT_IN:
            object.__setattr__(self, "cell", self.cell.lower())

    @property
    def has_own_cell(self) -> bool:
        """Whether the cell is the user's own, and not a built-in one."""
        return self.cell not in BUILT_IN

    @property
    def cell_name(self) -> str:
        """The built-in cell's name, or the name of the user's class without its file."""
        return self.cell.rpartition(":")[2] if isinstance(self.cell, str) else self.cell.__name__

    def check_size(self) -> None:
        """Raises ``ValueError`` if layers of this size would take many gigabytes to train."""
        if self.layers * self.hidden**2 > _MOST_SQUARED_UNITS:
            raise ValueError(
                f"{self.layers} layer(s) of {self.hidden} units would take many gigabytes to train; "
                f"layers × hidden² may be at most {_MOST_SQUARED_UNITS:,}, as with 2 layers of 4096"
            )

    def recurrent(
        self, input_size: int, rng: np.random.Generator, bidirectional: bool = False
    ) -> nn.Recurrent:
        """An untrained recurrent layer of this cell and these sizes, for inputs ``(T, B, input_size)``."""
        self.check_size()
        sizes = (input_size, self.hidden, self.layers)
        if isinstance(self.cell, str) and self.cell in BUILT_IN:
            return BUILT_IN[self.cell](*sizes, bidirectional=bidirectional, dropout=self.dropout, rng=rng)
        cell = find_cell(self.cell) if isinstance(self.cell, str) else self.cell
        return nn.Recurrent(cell, *sizes, bidirectional=bidirectional, dropout=self.dropout, rng=rng)
