"""What the exports need of a model that ``loopgrad train`` made.

These are protocols and not the classes of ``loopgrad.tasks``, so that ``import loopgrad`` need not load the
tasks and their readers.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree


class ModelSettings(Protocol):
    """The settings that describe a model's recurrent layer."""

    @property
    def cell(self) -> object:
        """``"lstm"``, ``"gru"`` or ``"rnn"``, or else a cell of the user's."""

    @property
    def cell_name(self) -> str:
        """The cell's name, for messages."""

    @property
    def hidden(self) -> int:
        """The units of each layer."""

    @property
    def layers(self) -> int:
        """How many layers are stacked."""


class TrainedModel(Protocol):
    """A model from ``load_model``, or the ``model`` of a training run."""

    @property
    def kind(self) -> str:
        """The task: text, table, series, sequences or audio."""

    @property
    def settings(self) -> ModelSettings:
        """The settings that it was trained with."""

    @property
    def meta(self) -> Mapping[str, Any]:
        """Plain JSON with what it knows of the data, such as scaling, labels and vocabulary."""

    @property
    def weights(self) -> PyTree:
        """A dict of layers. The recurrent one, if there is one, is ``"rnn"``."""

    def example_input(self) -> np.ndarray:
        """A small, valid input for ``forward``."""

    def forward(
        self, weights: PyTree, inputs: Array, state: PyTree, lengths: Array | None, /
    ) -> tuple[Array, PyTree]:
        """The outputs and the final state, as a pure function of arrays in the user's units."""
