"""The base class of every trained model: its settings, what it knows of the data, and its weights.

A ``Task`` makes a model without weights, the training loop fills them in, and ``load_model`` reads one back
from its file. Users, the command and the exporters then work with the model alone.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from loopgrad import storage
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers import Table
from loopgrad.readers.source import Source
from loopgrad.tasks.file_format import Meta, StoredModel, write_file
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings

__all__ = ["Data", "FlowCase", "Meta", "Model", "Weights"]

Weights: TypeAlias = dict[str, PyTree]
"""A model's trainable layers by name, such as ``"rnn"`` and ``"head"``. The dict is itself a pytree."""
Data: TypeAlias = Table | Iterable[Any]
"""What users give in Python: an array, a list, a dict of columns, a DataFrame, or a table that was read."""


@dataclass(frozen=True)
class FlowCase:
    """A loss whose gradient can be followed back through time, by ``gradient_flow(case.loss, *case.args)``.

    Attributes:
        loss: A function from ``args`` to a scalar.
        args: The weights, and then the inputs.
        labels: A name for each time step, such as its character.
        description: Which loss this is, in words.
        unseen: The characters of the input that are not in the model's vocabulary.
    """

    loss: Callable[..., Array]
    args: tuple[PyTree, ...]
    labels: Sequence[str] | None = None
    description: str = ""
    unseen: frozenset[str] = frozenset()


@dataclass(eq=False, repr=False)
class Model(ABC):
    """A model that ``loopgrad train`` or a ``train_*`` function made.

    By default it runs in three stages: ``encode``, the recurrent layer if it has one, and ``decode``.

    Attributes:
        kind: ``"text"``, ``"table"``, ``"series"``, ``"sequences"`` or ``"audio"``.
        settings: Its sizes, and how it was trained.
        meta: What it knows of the data, as plain JSON: columns, scaling, labels or a vocabulary.
        weights: Its layers by name. The recurrent layer, if there is one, is ``weights["rnn"]``.
        fitted: Arrays that gradients do not train, since they were drawn at random or solved for.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> model = train_table(np.arange(20) / 3, ["low"] * 10 + ["high"] * 10, epochs=1).model
        >>> outputs, state = model.forward(model.weights, np.zeros((5, 1), np.float32))
        >>> outputs.shape
        (5, 2)
        >>> model.save("small.safetensors")
    """

    kind: ClassVar[str]

    settings: Settings
    meta: Meta
    weights: Weights = field(default_factory=dict)
    fitted: dict[str, np.ndarray] = field(default_factory=dict)

    def forward(
        self, weights: Weights, inputs: Array, state: PyTree = None, lengths: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Runs the model as a pure function of arrays, which ``lg.grad`` can differentiate.

        Args:
            weights: ``model.weights``, or a pytree like it.
            inputs: In the user's units and shaped like ``example_input()``: ``(T, B, ...)``, or
                ``(rows, inputs)`` for a table.
            state: The state that an earlier call returned, or None to start afresh.
            lengths: ``(B,)``, the steps of each row, if they differ.

        Returns:
            The outputs (probabilities, or values in the user's units), and the state after the last step.
        """
        ys = self.encode(weights, inputs)
        if "rnn" in weights:
            ys, state = weights["rnn"](ys, state, lengths)
        return self.decode(weights, inputs, ys, lengths), state

    def save(self, path: storage.PathLike) -> None:
        """Writes a model file without the optimizer's state, which can be used but not resumed.

        Args:
            path: The file to write. An existing one is replaced.
        """
        write_file(path, self.stored())

    # What each kind of model defines.

    @abstractmethod
    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """Untrained weights, whose shapes follow from the settings and the meta alone."""

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each array of ``fitted``, against which a file is checked."""
        return {}

    def encode(self, weights: Weights, inputs: Array) -> Array:
        """From inputs in the user's units to what the recurrent layer reads."""
        raise NotImplementedError(f"a {self.kind} model runs only as a whole, through forward")

    def decode(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """From the recurrent layer's outputs ``ys`` to probabilities, or to values in the user's units."""
        raise NotImplementedError(f"a {self.kind} model runs only as a whole, through forward")

    @abstractmethod
    def example_input(self) -> np.ndarray:
        """Small, valid ``inputs`` for ``forward``, from which exporters take shapes and types."""

    @abstractmethod
    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores the model on a file, for ``loopgrad evaluate``.

        Args:
            source: The data, with their targets.
            target: The target recording, for an audio model. Other kinds refuse it.
            last: How many of the last rows or samples to score, for series and audio. Other kinds refuse it.
        """

    def flow_case(self, source: str | Source) -> FlowCase:
        """The loss that ``loopgrad flow`` follows back through time, on a typed text or on a file."""
        raise ValueError(f"a {self.kind} model has no time steps for a gradient to flow through")

    # Files and pickles.

    @property
    def format_version(self) -> int:
        """The first format of the model file that can hold this model."""
        return 2 if self.fitted else 1

    @classmethod
    def reads(cls, meta: Meta) -> bool:
        """Whether this class, among those of its kind, is the one for a file with that meta."""
        return True

    def stored(self) -> StoredModel:
        """The model as the plain data that its file holds."""
        arrays = storage.named_arrays({"weights": self.weights, "fitted": self.fitted})
        return StoredModel(self.kind, self.format_version, self.settings, self.meta, arrays)

    @classmethod
    def from_arrays(
        cls, settings: Settings, meta: Meta, arrays: dict[str, np.ndarray], fitted: dict[str, np.ndarray]
    ) -> Self:
        """Rebuilds a pickled model, whose weights are ``arrays`` by their dotted names."""
        model = cls(settings, meta, fitted=fitted)
        model.weights = storage.fill(model.fresh_weights(np.random.default_rng(0)), arrays)
        return model

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        # Layers are pickled as arrays, since another process cannot import a class that came from FILE.py.
        return self.from_arrays, (self.settings, self.meta, storage.named_arrays(self.weights), self.fitted)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.settings})"
