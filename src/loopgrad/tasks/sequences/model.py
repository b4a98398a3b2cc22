"""The model of whole sequences: a recurrent net reads each both ways, and its outputs are pooled over time.

On sequences of numbers, the net's answer is by default averaged with a linear read-out of random
convolutions.

The meta of a model of texts has a ``vocabulary``. That of a model of numbers has each channel's ``mean``,
``gain`` and ``change_gain``; and with convolutions, their ``dilations`` and the ``net_share`` in the average.

A *case* is one sequence. The net's last layer gives *logits*; its *outputs* are probabilities or standard
scores; and the *results* that users see are probabilities, or values in the target's units.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.readers import Table, columns
from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.show.language import translate
from loopgrad.tasks import ragged
from loopgrad.tasks.model import Data, FlowCase, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.examples import Cases, checked, read_cases, time_first
from loopgrad.tasks.targets.classes import Classifier
from loopgrad.tasks.targets.predictor import Cells, Predictor
from loopgrad.tasks.targets.regression import Regressor

EMBEDDING = 48
UNKNOWN = 0  # the id of every character outside the vocabulary, and of an empty text
LIMIT = 10.0  # standard deviations, at which inputs are clipped
MOST_ROWS = 512  # that are run at once, since each has thousands of features


class SequencesNet(Predictor):
    """What ``train_sequences`` gives: a ``SequencesModel`` for labels, or a ``SequencesRegressor``.

    ``predict``, ``probabilities`` and ``evaluate`` take a list of texts, or of arrays. ``forward`` takes
    numbers ``(T, B, channels)``, or ids ``(T, B)``, where ``meta["vocabulary"][i]`` has the id ``i + 1``.
    """

    kind = "sequences"

    def evaluate(self, sequences: Data, labels: Iterable[object]) -> Score:
        """Scores the model on sequences whose targets are known.

        Args:
            sequences: Texts, or arrays laid out as in training.
            labels: Each one's label or value.

        Returns:
            The accuracy or the RMSE, beside that of the commonest class or the mean in training.

        Raises:
            ValueError: If the sequences are not of the model's kind, or there is no target to score against.
        """
        return self._score(self.results(sequences), Table([as_column("labels", labels)]))

    @property
    def reads_text(self) -> bool:
        """Whether the sequences are texts, and not numbers."""
        return "vocabulary" in self.meta

    @property
    def has_convolutions(self) -> bool:
        """Whether random convolutions give a part of the answer."""
        return "dilations" in self.meta

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """An untrained bidirectional layer and a linear head, and for texts an embedding of the characters.

        On numbers the layer reads two values for each channel: the number, and its change since the step
        before.
        """
        width = EMBEDDING if self.reads_text else 2 * len(self.meta["mean"])
        weights = {
            "rnn": self.settings.recurrent(width, rng, bidirectional=True),
            # It reads the peak and the mean of each unit, in each of two directions.
            "head": nn.Linear(4 * self.settings.hidden, self.output_count, rng=rng),
        }
        if self.reads_text:
            embedding = nn.Embedding(len(self.meta["vocabulary"]) + 1, width, rng=rng)
            weights["embedding"] = embedding.replace(weight=0.2 * embedding.weight)
        return weights

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the random kernels and of their read-out, against which a model file is checked."""
        if not self.has_convolutions:
            return {}
        dilations, outputs = len(self.meta["dilations"]), self.output_count
        read_out = {"weight": (len(kernels.emphasis(dilations)), outputs), "bias": (outputs,)}
        return kernels.shapes(dilations, 2 * len(self.meta["mean"])) | read_out

    def encode(self, weights: Weights, inputs: Array) -> Array:
        """Embeds characters; or gives the standard scores of numbers and their changes, 0 where missing."""
        if self.reads_text:
            return weights["embedding"](inputs)
        mean, gain, change_gain = (
            np.array(self.meta[key], np.float32) for key in ("mean", "gain", "change_gain")
        )
        changes = inputs - np.concatenate([inputs[:1], inputs[:-1]])
        scaled = np.concatenate([(inputs - mean) * gain, changes * change_gain], axis=-1)
        return np.clip(np.where(np.isnan(scaled), np.float32(0), scaled), -LIMIT, LIMIT)

    def pooled(self, ys: Array, lengths: Array | None) -> Array:
        """Each unit's peak and mean over time: from ``(T, B, units)`` to ``(B, 2 * units)``.

        Padded steps are 0. The peak is never taken below 0, so that padding cannot change it.
        """
        if lengths is None:
            mean = np.mean(ys, axis=0)
        else:
            mean = np.sum(ys, axis=0) / lengths.astype(ys.dtype)[:, None]
        return np.concatenate([lg.relu(np.max(ys, axis=0)), mean], axis=-1)

    def logits(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The head's values ``(B, output_count)``, from the recurrent outputs ``ys`` pooled over time."""
        return weights["head"](self.pooled(ys, lengths))

    def net_outputs(self, weights: Weights, inputs: Array, lengths: Array | None) -> Array:
        """The outputs ``(B, output_count)`` of the recurrent net alone.

        Validation needs them apart from those of the convolutions, to choose each one's share of the answer.
        """
        ys, _ = weights["rnn"](self.encode(weights, inputs), None, lengths)
        return self.activation(self.logits(weights, inputs, ys, lengths))

    def kernel_features(self, inputs: Array, lengths: Array | None) -> Array:
        """The convolutions' features, ``(B, features)``."""
        return kernels.features(self.fitted, self.meta["dilations"], self.encode({}, inputs), lengths)

    def kernel_outputs(self, inputs: Array, lengths: Array | None) -> Array:
        """The outputs ``(B, output_count)`` of the convolutions alone.

        No epoch changes them, so training computes them once for the validation cases.
        """
        features = self.kernel_features(inputs, lengths)
        return self.activation(features @ self.fitted["weight"] + self.fitted["bias"])

    def _blended(self, net_outputs: Array, inputs: Array, lengths: Array | None) -> Array:
        """The net's outputs averaged with those of the convolutions, if the model has them."""
        if not self.has_convolutions:
            return net_outputs
        share = self.meta["net_share"]
        return share * net_outputs + (1 - share) * self.kernel_outputs(inputs, lengths)

    def decode(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The last stage of ``forward``: from the recurrent outputs ``ys`` to probabilities or values.

        Any convolutions read ``inputs`` themselves, and their answer is averaged in.
        """
        outputs = self.activation(self.logits(weights, inputs, ys, lengths))
        return self.in_units(self._blended(outputs, inputs, lengths))

    def example_input(self) -> np.ndarray:
        """Zeros of 3 steps and 2 rows, from which exporters take the shape and type of the inputs."""
        if self.reads_text:
            return np.zeros((3, 2), np.int64)
        return np.zeros((3, 2, len(self.meta["mean"])), np.float32)

    @cached_property
    def _ids(self) -> dict[str, int]:
        """The id of each character of the vocabulary. They count from 1, since 0 is the unknown character."""
        return {character: i for i, character in enumerate(self.meta["vocabulary"], 1)}

    def arrays(self, sequences: Data) -> list[np.ndarray]:
        """Checks cases against the model. Gives each as ids (steps,), or as numbers (steps, channels)."""
        arrays = []
        for case in checked(sequences):
            if isinstance(case, str) != self.reads_text:
                raise ValueError(f"this model reads {'texts' if self.reads_text else 'sequences of numbers'}")
            if isinstance(case, str):
                arrays.append(np.array([self._ids.get(c, UNKNOWN) for c in case] or [UNKNOWN], np.int32))
            elif case.shape[1] == len(self.meta["mean"]):
                arrays.append(case)
            else:
                layout = "(channels, steps)" if self.meta.get("channels_first") else "(steps, channels)"
                raise ValueError(
                    f"the sequences have {counted(case.shape[1], 'channel')}, "
                    f"but the model reads {len(self.meta['mean'])}; each is {layout}"
                )
        return arrays

    def results(self, data: Data) -> np.ndarray:
        """The results for cases that a user gives in Python, which are laid out as they were in training."""
        return self._time_first_results(time_first(data, bool(self.meta.get("channels_first"))))

    def _time_first_results(self, sequences: Data) -> np.ndarray:
        """Runs the model on cases whose first axis is time, and gives each one's probabilities or value.

        Cases from files always have time first, so they come straight here, whatever ``channels_first`` was
        in training.
        """

        def outputs(inputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            return self._blended(self.net_outputs(self.weights, inputs, lengths), inputs, lengths)

        return self.reported(each_case(outputs, self.arrays(sequences)))

    def _score(self, results: np.ndarray, targets: Table) -> Score:
        """Scores results against a table's one column, cleaned as a regression's training targets were."""
        if plan := self.meta.get("target_cleaning"):
            targets = cleaned_like(targets, {targets.column().name: plan})
        return self.score_column(results, targets, targets.column())

    def _read(self, source: Source) -> tuple[Cases, Table]:
        """A file's sequences, and a table: for texts the whole one, and for numbers that of their targets."""
        if not self.reads_text:
            return read_cases(source, self.meta)
        table = columns.read_like(source, self.meta["layout"])
        return columns.needed(table, [self.meta["text"]])[0].cells(), table

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores the model on a file of cases with their targets, for ``loopgrad evaluate``.

        ``target`` and ``last`` are for other kinds of model, and are refused.
        """
        self.refuse_options(target, last)
        sequences, table = self._read(source)
        if self.reads_text:
            table = replace(table, columns=columns.needed(table, [self.meta["layout"]["target"]]))
        return self._score(self._time_first_results(sequences), table)

    def predict_file(self, source: Source) -> tuple[dict[str, Cells], list[str]]:
        """The columns that ``loopgrad predict`` writes, and notes on how the file was read."""
        sequences, table = self._read(source)
        copied: dict[str, Cells] = {}
        if self.reads_text:
            copied |= columns.id_columns(table, self.meta["layout"], [])
            copied[self.meta["text"]] = sequences
        return self.prediction_columns(self._time_first_results(sequences), copied), table.notes

    def flow_case(self, source: str | Source) -> FlowCase:
        """The loss on a typed text or a file's first case, whose gradient ``loopgrad flow`` follows back."""
        if not isinstance(source, str):
            return self.flow_on(checked(self._read(source)[0])[0], translate("the file's first case"))
        if not self.reads_text:
            raise ValueError(f"this model reads a .ts file, and there is no file {source!r}")
        return self.flow_on(source)

    def flow_on(self, case: str | np.ndarray, which: str = "") -> FlowCase:
        """The net's loss on the label that it predicts for a case, or the value that it predicts.

        It is returned as a function, whose gradient ``loopgrad flow`` and the report follow back through the
        steps.

        ``which`` names the case in the description, as in "a validation case".
        """
        inputs = self.arrays([case])[0][:, None]
        predicted, names = self.forward(self.weights, inputs)[0].argmax(axis=1), self.meta.get("labels")

        def loss(weights: Weights, inputs: Array) -> Array:
            ys, _ = weights["rnn"](self.encode(weights, inputs))
            logits = self.logits(weights, inputs, ys, None)
            return self.summed_loss(logits, predicted) if names else np.sum(self.in_units(logits))

        description = self._flow_description(which, names[predicted[0]] if names else None)
        characters = list(unicodedata.normalize("NFC", case) or " ") if isinstance(case, str) else None
        unseen = frozenset(characters or ()) - set(self.meta.get("vocabulary", ""))
        return FlowCase(loss, (self.weights, inputs), characters, description, unseen)

    def _flow_description(self, which: str, label: str | None) -> str:
        """What ``flow_on`` differentiates, in words. ``label`` is the predicted one, if there are labels."""
        if label is None and self.has_convolutions:
            words = translate("the recurrent net's prediction")
        elif label is None:
            words = translate("the prediction")
        elif self.has_convolutions:
            words = translate("the recurrent net's loss on the predicted label")
        else:
            words = translate("the loss on the predicted label")
        if which:
            words = translate("{what} of {case}", what=words, case=which)
        return words if label is None else translate("{loss}, {label}", loss=words, label=label)


class SequencesModel(SequencesNet, Classifier):
    """A classifier of sequences, which ``train_sequences`` gives for labels.

    Examples:
        >>> from loopgrad.tasks.sequences import train_sequences
        >>> model = train_sequences(["good", "bad"] * 20, ["yes", "no"] * 20, hidden=8, epochs=10).model
        >>> model.evaluate(["bad", "good"], ["no", "yes"]).value
        1.0
    """


class SequencesRegressor(SequencesNet, Regressor):
    """A regression on sequences, which ``train_sequences`` gives for measurements.

    Examples:
        >>> from loopgrad.tasks.sequences import train_sequences
        >>> texts, stars = ["good", "bad"] * 20, [4.5, 1.5] * 20
        >>> model = train_sequences(texts, stars, classes=False, hidden=8, epochs=10).model
        >>> model.evaluate(["bad", "good"], [1.5, 4.5]).beats_baseline
        True
    """


MODELS: tuple[type[SequencesNet], ...] = (SequencesModel, SequencesRegressor)


def each_case(f: Callable[[np.ndarray, np.ndarray], np.ndarray], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Calls ``f(inputs, lengths)`` on padded batches of the arrays, and gives its rows in their order."""
    order, parts = [], []
    for batch in ragged.of_like_length([len(array) for array in arrays]):
        for rows in np.array_split(batch, 1 + (len(batch) - 1) // MOST_ROWS):
            order.append(rows)
            parts.append(f(*ragged.padded([arrays[row] for row in rows])))
    return np.concatenate(parts)[np.argsort(np.concatenate(order))]
