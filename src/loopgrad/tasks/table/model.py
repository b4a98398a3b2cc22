"""The model of a table's rows: scaled inputs, any hidden ReLU layers, and a linear read-out.

A *feature* is a column that the model reads. An *input* is a column of the matrix made from them: one for a
number or a date, and one for each level of a category. The meta has ``layout`` (how to find the columns),
``features``, and for each input its name in ``inputs``, its ``mean``, ``gain``, ``reach`` and ``flagged``.

The last layer gives *logits*. The *outputs* are probabilities or standard scores, and the *results* that
users see are probabilities, or values in the target's units.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.readers import as_table, columns
from loopgrad.readers.features import feature_matrix
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column
from loopgrad.tasks.model import Data, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.targets.classes import Classifier
from loopgrad.tasks.targets.predictor import Cells, Predictor
from loopgrad.tasks.targets.regression import Regressor

LABELS_NAME = "(labels)"  # the name of the column of targets that were given apart from the table
HIDDEN_VALUES_AT_ONCE = 2**22  # rows × hidden units, which bounds the memory for a long table


class TableNet(Predictor):
    """What ``train_table`` gives: a ``TableModel`` for labels, or a ``TableRegressor`` for measurements.

    ``predict``, ``probabilities`` and ``evaluate`` take tables. ``forward`` takes what ``matrix`` makes of
    one.
    """

    kind = "table"

    def matrix(self, data: Data) -> np.ndarray:
        """Makes the ``inputs`` of ``forward`` from a table.

        Args:
            data: A matrix, a dict of columns, a DataFrame or the result of ``read_table``. Columns are found
                by name, or by position where there are no names.

        Returns:
            Float32 ``(rows, inputs)`` in the table's units, NaN where missing. ``meta["inputs"]`` names them.

        Raises:
            ValueError: If a column that the model reads is absent.
        """
        table = columns.named_like(as_table(data), self.meta["layout"])
        return feature_matrix(table, self.meta["features"]).astype(np.float32)

    def evaluate(self, data: Data, labels: Iterable[object] | None = None) -> Score:
        """Scores the model on rows whose targets are known.

        Args:
            data: As for ``matrix``.
            labels: Each row's label or value. By default, the data's target column.

        Returns:
            The accuracy or the RMSE, beside that of the commonest class or the mean in training.

        Raises:
            ValueError: If a column is absent, or there is no target to score against.
        """
        table = columns.named_like(as_table(data), self.meta["layout"])
        if labels is None:
            (column,) = columns.needed(table, [self.meta["layout"]["target"]])
        else:
            column = as_column("labels", labels)
        return self.score_column(self.results(table), table, column)

    @property
    def width(self) -> int:
        """The columns that ``encode`` gives: the inputs, and as many flags if any input has one."""
        count = len(self.meta["inputs"])
        return 2 * count if any(self.meta["flagged"]) else count

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """Untrained hidden layers (none if ``settings.hidden`` is 0), and the linear head."""
        if self.settings.layers > 1:  # One layer has no square matrix, so it is never too large.
            self.settings.check_size()
        sizes = [self.width]
        if self.settings.hidden:
            sizes += [self.settings.hidden] * self.settings.layers
        hidden = tuple(nn.Linear(inputs, outputs, rng=rng) for inputs, outputs in pairwise(sizes))
        return {"hidden": hidden, "head": nn.Linear(sizes[-1], self.output_count, rng=rng)}

    def encode(self, weights: Weights, inputs: Array) -> Array:
        """Standard scores, clipped to ``reach`` and 0 where missing; then a 1 for each flagged input missing.

        An input is flagged if training saw it missing. Past ``bend``, scores grow only as the logarithm.
        """
        mean, gain, reach, flagged = (
            np.array(self.meta[key], np.float32) for key in ("mean", "gain", "reach", "flagged")
        )
        missing = np.isnan(inputs)
        scaled = (np.where(missing, mean, inputs) - mean) * gain
        scaled = np.minimum(np.maximum(scaled, -reach), reach)
        if bend := self.meta["bend"]:
            scaled = bend * np.arcsinh(scaled / bend)
        if not flagged.any():
            return scaled
        return np.concatenate([scaled, np.where(missing, flagged, np.float32(0))], axis=-1)

    def logits(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The logits ``(rows, output_count)``, for ``forward``.

        A table's model has no recurrent layer, so ``ys`` is just the encoded inputs. The other arguments are
        there for models of sequences, which share this interface.
        """
        return self.encoded_logits(weights, ys)

    def encoded_logits(self, weights: Weights, encoded: Array) -> Array:
        """The logits ``(rows, output_count)`` for what ``encode`` gave."""
        for layer in weights["hidden"]:
            encoded = lg.relu(layer(encoded))
        return weights["head"](encoded)

    def outputs(self, weights: Weights, encoded: np.ndarray) -> np.ndarray:
        """The outputs ``(rows, output_count)`` for any number of encoded rows, a part at a time."""
        parts = np.array_split(encoded, 1 + len(encoded) * self.settings.hidden // HIDDEN_VALUES_AT_ONCE)
        return np.concatenate([self.activation(self.encoded_logits(weights, part)) for part in parts])

    def example_input(self) -> np.ndarray:
        """Two rows of the inputs' means, from which exporters take the shape and type of the inputs."""
        return np.array([self.meta["mean"]] * 2, np.float32)

    def results(self, data: Data) -> np.ndarray:
        """Runs the model on a user's table: probabilities ``(rows, classes)``, or values ``(rows,)``."""
        return self.reported(self.outputs(self.weights, self.encode(self.weights, self.matrix(data))))

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores the model on a file, read as its training table was, for ``loopgrad evaluate``.

        ``target`` and ``last`` are for other kinds of model, and are refused.
        """
        self.refuse_options(target, last)
        return self.evaluate(columns.read_like(source, self.meta["layout"]))

    def predict_file(self, source: Source) -> tuple[dict[str, Cells], list[str]]:
        """The columns that ``loopgrad predict`` writes, and notes on how the file was read."""
        table = columns.read_like(source, self.meta["layout"])
        used = [feature["name"] for feature in self.meta["features"]]
        ids = columns.id_columns(table, self.meta["layout"], used)
        return self.prediction_columns(self.results(table), ids), table.notes


class TableModel(TableNet, Classifier):
    """A softmax classifier of a table's rows, which ``train_table`` gives for labels.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> rows = {"size": np.arange(40) / 3, "kind": ["low"] * 20 + ["high"] * 20}
        >>> model = train_table(rows, epochs=20).model
        >>> model.matrix({"size": [2.5]})
        array([[2.5]], dtype=float32)
        >>> model.evaluate({"size": [0, 13], "kind": ["low", "high"]}).value
        1.0
    """

    @property
    def format_version(self) -> int:
        """The oldest format of the model file that can hold this model, which is the one that is written."""
        return 2 if isinstance(self.meta["reach"], list) else 1  # Format 1 had one reach for all inputs.


class TableRegressor(TableNet, Regressor):
    """A ridge regression plus a net that learns its errors, which ``train_table`` gives for measurements.

    The ridge is in ``fitted``. The net's output is scaled by ``meta["left"]``, the size of the ridge's
    errors.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> x = np.arange(40) / 3
        >>> train_table(x, 2 * x + 1, epochs=1).model.evaluate([1, 2], [3, 5]).value < 0.01
        True
    """

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the ridge regression's arrays, against which a model file is checked."""
        return {"weight": (self.width, 1), "bias": (1,)}

    def encoded_logits(self, weights: Weights, encoded: Array) -> Array:
        """The predicted standard scores ``(rows, 1)``: the ridge's, plus the net's scaled correction."""
        ridge = encoded @ self.fitted["weight"] + self.fitted["bias"]
        return ridge + self.meta["left"] * super().encoded_logits(weights, encoded)


MODELS: tuple[type[TableNet], ...] = (TableModel, TableRegressor)
