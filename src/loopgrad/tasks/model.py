"""A task's model: its settings, what it knows of the data, and its weights."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from loopgrad import storage
from loopgrad.readers.source import Source
from loopgrad.tasks.file_format import StoredModel, write_file
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings

Weights = dict[str, Any]
Meta = dict[str, Any]


@dataclass(frozen=True)
class FlowCase:
    """What to hand to ``gradient_flow``: ``gradient_flow(case.loss, *case.args)``."""

    loss: Callable[..., Any]
    args: tuple[Any, ...]
    labels: Sequence[str] | None = None
    """A name for each time step, such as its character."""
    description: str = ""
    """Which loss this is, in words."""
    unseen: frozenset[str] = frozenset()
    """The characters that are not in the model's vocabulary."""


@dataclass(eq=False, repr=False)
class Model(ABC):
    kind: ClassVar[str]

    settings: Settings
    meta: dict[str, Any]
    """Plain JSON with all else that using the model needs: scaling, labels, vocabulary."""
    weights: Weights = field(default_factory=dict)
    """The recurrent layer, if there is one, is ``weights["rnn"]``."""
    fitted: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays that are drawn or solved for, and that gradients do not train."""

    @property
    def format_version(self) -> int:
        """Of the model file: the first that can hold this model."""
        return 2 if self.fitted else 1

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    @abstractmethod
    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """Untrained weights, from the settings and meta alone."""

    def encode(self, weights: Weights, inputs: Any) -> Any:
        """From inputs in the user's units to what the recurrent layer reads."""
        raise NotImplementedError(f"a {self.kind} model runs only as a whole, through forward")

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        """From the recurrent layer's outputs to probabilities, or to values in the user's units."""
        raise NotImplementedError(f"a {self.kind} model runs only as a whole, through forward")

    @abstractmethod
    def example_input(self) -> np.ndarray:
        """Small, valid ``inputs`` for ``forward``."""

    @abstractmethod
    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """The score on a file. ``target`` serves audio and ``last`` series; other kinds refuse them."""

    def flow_case(self, source: str | Source) -> FlowCase:
        """A loss on typed text or on a file, whose gradient can be followed back through time."""
        raise ValueError(f"a {self.kind} model has no time steps for a gradient to flow through")

    def forward(
        self, weights: Weights, inputs: Any, state: Any = None, lengths: Any = None
    ) -> tuple[Any, Any]:
        """``(outputs, state)``, as a pure function of arrays."""
        ys = self.encode(weights, inputs)
        if "rnn" in weights:
            ys, state = weights["rnn"](ys, state, lengths)
        return self.decode(weights, inputs, ys, lengths), state

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a model file that can be used, though not resumed."""
        write_file(path, self.stored())

    def stored(self) -> StoredModel:
        """The model as the plain data that its file holds."""
        arrays = storage.named_arrays({"weights": self.weights, "fitted": self.fitted})
        return StoredModel(self.kind, self.format_version, self.settings, self.meta, arrays)

    @classmethod
    def reads(cls, meta: dict[str, Any]) -> bool:
        """Of the classes of one kind, whether this is the one for a file with that meta."""
        return True

    @classmethod
    def from_arrays(
        cls,
        settings: Settings,
        meta: dict[str, Any],
        arrays: dict[str, np.ndarray],
        fitted: dict[str, np.ndarray],
    ) -> Self:
        model = cls(settings, meta, fitted=fitted)
        model.weights = storage.fill(model.fresh_weights(np.random.default_rng(0)), arrays)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        # By arrays, since another process cannot import a cell's class that was read from FILE.py.
        return self.from_arrays, (self.settings, self.meta, storage.named_arrays(self.weights), self.fitted)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"
