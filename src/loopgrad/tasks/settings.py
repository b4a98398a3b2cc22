"""The recipe of a training run."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from loopgrad import nn
from loopgrad.tasks.cells import find_cell

BUILT_IN: dict[str, Any] = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
SIZES = ("hidden", "layers", "batch", "window", "seed")
"""The settings that, with the cell, must stay as they were when a run is resumed."""

_LARGEST = 2**25
_WHOLE_NUMBERS = {
    "hidden": (0, 16_384),
    "layers": (1, 64),
    "epochs": (1, math.inf),
    "batch": (1, math.inf),
    "window": (1, math.inf),
    "seed": (0, math.inf),
}


@dataclass(frozen=True)
class Settings:
    cell: str | type[nn.Cell] = "gru"
    """``rnn``, ``gru``, ``lstm``, ``FILE.py:NAME`` or a cell's class."""
    hidden: int = 64
    layers: int = 1
    epochs: int = 20
    batch: int = 32
    window: int = 64
    """Steps that a gradient goes back."""
    lr: float = 0.003
    seed: int = 0
    clip: float = 1.0
    """The limit on the gradient's global norm."""
    weight_decay: float = 0.0
    dropout: float = 0.0
    patience: int | None = None
    """Stop after this many epochs without a better validation score."""
    schedule: str = "cosine"
    """``cosine``, which takes the rate to 0 by the last epoch's end, or ``constant``."""
    average: float = 0.0
    """If not 0, the decay of a moving average of the weights, which is what is scored and kept."""

    def __post_init__(self) -> None:
        for name, (least, most) in _WHOLE_NUMBERS.items():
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
        return self.cell not in BUILT_IN

    @property
    def cell_name(self) -> str:
        return self.cell.rpartition(":")[2] if isinstance(self.cell, str) else self.cell.__name__

    def check_size(self) -> None:
        if self.layers * self.hidden**2 > _LARGEST:
            raise ValueError(
                f"{self.layers} layer(s) of {self.hidden} units would take many gigabytes to train; "
                f"layers × hidden² may be at most {_LARGEST:,}, as with 2 layers of 4096"
            )

    def recurrent(
        self, input_size: int, rng: np.random.Generator, bidirectional: bool = False
    ) -> nn.Recurrent:
        self.check_size()
        sizes = (input_size, self.hidden, self.layers)
        options: dict[str, Any] = {"bidirectional": bidirectional, "dropout": self.dropout, "rng": rng}
        if isinstance(self.cell, str) and self.cell in BUILT_IN:
            return BUILT_IN[self.cell](*sizes, **options)
        cell = find_cell(self.cell) if isinstance(self.cell, str) else self.cell
        return nn.Recurrent(cell, *sizes, **options)
