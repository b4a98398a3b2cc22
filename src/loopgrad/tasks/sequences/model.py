"""A class or a number for each sequence: a net reads both ways, and its outputs are pooled over time.

For sequences of numbers, its answer is averaged with a linear read-out of random convolutions.
"""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table, columns
from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.tasks import ragged
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.examples import checked, read_cases, time_first
from loopgrad.tasks.targets.classes import Classifier
from loopgrad.tasks.targets.predictor import Predictor
from loopgrad.tasks.targets.regression import Regressor

EMBEDDING = 48
UNKNOWN = 0  # the id of every character outside the vocabulary, and of an empty text
LIMIT = 10.0  # standard deviations
MOST_ROWS = 512  # run at once, since each has thousands of features


class SequencesNet(Predictor):
    """Reads ids (T, B), where ``meta["vocabulary"][i]`` has the id i + 1, or numbers (T, B, channels)."""

    kind = "sequences"

    @property
    def reads_text(self) -> bool:
        return "vocabulary" in self.meta

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        size = EMBEDDING if self.reads_text else 2 * len(self.meta["mean"])
        weights = {
            "rnn": self.settings.recurrent(size, rng, bidirectional=True),
            "head": nn.Linear(4 * self.settings.hidden, self.output_count, rng=rng),
        }
        if self.reads_text:
            embedding = nn.Embedding(len(self.meta["vocabulary"]) + 1, size, rng=rng)
            weights["embedding"] = embedding.replace(weight=0.2 * embedding.weight)
        return weights

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        if "dilations" not in self.meta:
            return {}
        dilations, outputs = len(self.meta["dilations"]), self.output_count
        read_out = {"weight": (len(kernels.emphasis(dilations)), outputs), "bias": (outputs,)}
        return kernels.shapes(dilations, 2 * len(self.meta["mean"])) | read_out

    def encode(self, weights: Weights, inputs: Any) -> Any:
        """Characters are embedded. Numbers are scaled and joined by their changes; missing ones give 0."""
        if self.reads_text:
            return weights["embedding"](inputs)
        mean, gain, change_gain = (
            np.array(self.meta[k], np.float32) for k in ("mean", "gain", "change_gain")
        )
        changes = inputs - np.concatenate([inputs[:1], inputs[:-1]])
        scaled = np.concatenate([(inputs - mean) * gain, changes * change_gain], axis=-1)
        return np.clip(np.where(np.isnan(scaled), np.float32(0), scaled), -LIMIT, LIMIT)

    def summary(self, ys: Any, lengths: Any) -> Any:
        """Each unit's peak and mean over time. Padding is 0, so with a floor of 0 it touches neither."""
        mean = (
            np.mean(ys, axis=0) if lengths is None else np.sum(ys, axis=0) / lengths.astype(ys.dtype)[:, None]
        )
        return np.concatenate([lg.relu(np.max(ys, axis=0)), mean], axis=-1)

    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        return weights["head"](self.summary(ys, lengths))

    def net_outputs(self, weights: Weights, inputs: Any, lengths: Any) -> Any:
        ys, _ = weights["rnn"](self.encode(weights, inputs), None, lengths)
        return self.activation(self.logits(weights, inputs, ys, lengths))

    def kernel_features(self, inputs: Any, lengths: Any) -> Any:
        return kernels.features(self.fitted, self.meta["dilations"], self.encode({}, inputs), lengths)

    def kernel_outputs(self, inputs: Any, lengths: Any) -> Any:
        return self.activation(
            self.kernel_features(inputs, lengths) @ self.fitted["weight"] + self.fitted["bias"]
        )

    def _blended(self, outputs: Any, inputs: Any, lengths: Any) -> Any:
        if not self.fitted:
            return outputs
        share = self.meta["net_share"]
        return share * outputs + (1 - share) * self.kernel_outputs(inputs, lengths)

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        outputs = self.activation(self.logits(weights, inputs, ys, lengths))
        return self.in_units(self._blended(outputs, inputs, lengths))

    def example_input(self) -> np.ndarray:
        if self.reads_text:
            return np.zeros((3, 2), np.int64)
        return np.zeros((3, 2, len(self.meta["mean"])), np.float32)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {character: i for i, character in enumerate(self.meta["vocabulary"], 1)}

    def arrays(self, sequences: Any) -> list[np.ndarray]:
        """Each text as ids (T,), or each sequence of numbers as (T, channels)."""
        items = checked(sequences)
        if isinstance(items[0], str) != self.reads_text:
            raise ValueError(f"this model reads {'texts' if self.reads_text else 'sequences of numbers'}")
        if self.reads_text:
            return [
                np.array([self._ids.get(c, UNKNOWN) for c in text] or [UNKNOWN], np.int32) for text in items
            ]
        if items[0].shape[1] != len(self.meta["mean"]):
            raise ValueError(
                f"the sequences have {counted(items[0].shape[1], 'channel')}, "
                f"but the model reads {len(self.meta['mean'])}; each is "
                + ("(channels, steps)" if self.meta.get("channels_first") else "(steps, channels)")
            )
        return items

    def _run(self, sequences: Any) -> np.ndarray:
        def outputs(inputs: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            return self._blended(self.net_outputs(self.weights, inputs, lengths), inputs, lengths)

        return self.reported(each_case(outputs, self.arrays(sequences)))

    def results(self, data: Any) -> np.ndarray:
        return self._run(time_first(data, bool(self.meta.get("channels_first"))))

    def evaluate(self, sequences: Any, labels: Any) -> Score:
        return self._score(self.results(sequences), Table([as_column("labels", labels)]))

    def _score(self, results: np.ndarray, table: Table) -> Score:
        """Against the table's one column."""
        if plan := self.meta.get("target_cleaning"):
            table = cleaned_like(table, {table.column().name: plan})
        return self.score_column(results, table, table.column())

    def _read(self, source: Source) -> tuple[Any, Table]:
        """The file's sequences, and a table with whatever else it says of them."""
        if not self.reads_text:
            return read_cases(source, self.meta)
        table = columns.read_like(source, self.meta["layout"])
        return columns.needed(table, [self.meta["text"]])[0].cells(), table

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        self.refuse_options(target, last)
        sequences, table = self._read(source)
        if self.reads_text:
            table = replace(table, columns=columns.needed(table, [self.meta["layout"]["target"]]))
        return self._score(self._run(sequences), table)

    def predict_file(self, source: Source) -> tuple[dict[str, Any], list[str]]:
        sequences, table = self._read(source)
        ids = {}
        if self.reads_text:
            ids = columns.id_columns(table, self.meta["layout"], []) | {self.meta["text"]: sequences}
        return self.prediction_columns(self._run(sequences), ids), table.notes

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str) and not self.reads_text:
            raise ValueError(f"this model reads a .ts file, and there is no file {source!r}")
        if isinstance(source, str):
            return self.flow_on(source)
        return self.flow_on(self._read(source)[0][0], " of the file's first case")

    def flow_on(self, sequence: Any, which: str = "") -> FlowCase:
        inputs = self.arrays([sequence])[0][:, None]
        outputs = self.forward(self.weights, inputs)[0]
        chosen, names = outputs.argmax(axis=1), self.meta.get("labels")

        def loss(weights: Weights, inputs: np.ndarray) -> Any:
            ys, _ = weights["rnn"](self.encode(weights, inputs))
            logits = self.logits(weights, inputs, ys, None)
            return self.summed_loss(logits, chosen) if names else np.sum(self.in_units(logits))

        labels = list(unicodedata.normalize("NFC", sequence) or " ") if self.reads_text else None
        whose = "the recurrent net's" if self.fitted else "the"
        description = (
            f"{whose} loss on the predicted label{which}, {names[chosen[0]]}"
            if names
            else f"{whose} prediction{which}"
        )
        unseen = frozenset(labels or ()) - set(self.meta.get("vocabulary", ""))
        return FlowCase(loss, (self.weights, inputs), labels, description, unseen)


class SequencesModel(SequencesNet, Classifier):
    pass


class SequencesRegressor(SequencesNet, Regressor):
    pass


def each_case(f: Callable[[np.ndarray, np.ndarray], np.ndarray], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """``f(inputs, lengths)`` on padded batches of the arrays; its rows come in their order."""
    order, parts = [], []
    for batch in ragged.of_like_length([len(array) for array in arrays]):
        for rows in np.array_split(batch, 1 + (len(batch) - 1) // MOST_ROWS):
            order.append(rows)
            parts.append(f(*ragged.padded([arrays[row] for row in rows])))
    return np.concatenate(parts)[np.argsort(np.concatenate(order))]
