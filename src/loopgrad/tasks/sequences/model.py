"""The sequence classifier: a net reads both ways, and its outputs are pooled over time."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.table import as_column, counted
from loopgrad.tasks import columns, ragged
from loopgrad.tasks.classes import Classifier
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.sequences.examples import checked, read_cases
from loopgrad.tasks.source import Source
from loopgrad.tasks.task import Score

EMBEDDING = 48
UNKNOWN = 0  # the id of every character outside the vocabulary, and of an empty text
LIMIT = 10.0  # standard deviations


class SequencesModel(Classifier):
    """Reads ids (T, B), where ``meta["vocabulary"][i]`` has the id i + 1, or numbers (T, B, channels)."""

    kind = "sequences"

    @property
    def reads_text(self) -> bool:
        return "vocabulary" in self.meta

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        size = EMBEDDING if self.reads_text else 2 * len(self.meta["mean"])
        weights = {
            "rnn": self.settings.recurrent(size, rng, bidirectional=True),
            "head": nn.Linear(4 * self.settings.hidden, len(self.meta["labels"]), rng=rng),
        }
        if self.reads_text:
            embedding = nn.Embedding(len(self.meta["vocabulary"]) + 1, size, rng=rng)
            weights["embedding"] = embedding.replace(weight=0.2 * embedding.weight)
        return weights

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
                f"but the model reads {len(self.meta['mean'])}"
            )
        return items

    def run(self, weights: Weights, arrays: Sequence[np.ndarray]) -> np.ndarray:
        probabilities = np.empty((len(arrays), len(self.meta["labels"])), np.float32)
        for rows in ragged.of_like_length([len(array) for array in arrays]):
            inputs, lengths = ragged.padded([arrays[row] for row in rows])
            probabilities[rows] = self.forward(weights, inputs, None, lengths)[0]
        return probabilities

    def probabilities(self, data: Any) -> np.ndarray:
        return self.run(self.weights, self.arrays(data))

    def evaluate(self, sequences: Any, labels: Any) -> Score:
        column = as_column("labels", labels)
        return self.score_column(self.probabilities(sequences), Table([column]), column)

    def _read(self, source: Source) -> tuple[Any, Table]:
        """The file's sequences, and a table with whatever else it says of them."""
        if not self.reads_text:
            return read_cases(source, self.meta["labels"])
        table = columns.read_like(source, self.meta["layout"])
        return columns.needed(table, [self.meta["text"]])[0].cells(), table

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        self.refuse_options(target, last)
        sequences, table = self._read(source)
        column = (
            columns.needed(table, [self.meta["layout"]["target"]])[0] if self.reads_text else table.column()
        )
        return self.score_column(self.probabilities(sequences), table, column)

    def predict_file(self, source: Source) -> tuple[dict[str, Any], list[str]]:
        sequences, table = self._read(source)
        ids = {}
        if self.reads_text:
            ids = columns.id_columns(table, self.meta["layout"], []) | {self.meta["text"]: sequences}
        return self.prediction_columns(self.probabilities(sequences), ids), table.notes

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str) and not self.reads_text:
            raise ValueError(f"this model reads a .ts file, and there is no file {source!r}")
        if isinstance(source, str):
            return self.flow_on(source)
        return self.flow_on(self._read(source)[0][0], " of the file's first case")

    def flow_on(self, sequence: Any, which: str = "") -> FlowCase:
        inputs = self.arrays([sequence])[0][:, None]
        chosen = self.forward(self.weights, inputs)[0].argmax(axis=1)

        def loss(weights: Weights, inputs: np.ndarray) -> Any:
            ys, _ = weights["rnn"](self.encode(weights, inputs))
            return np.sum(lg.cross_entropy(self.logits(weights, inputs, ys, None), chosen))

        labels = list(unicodedata.normalize("NFC", sequence) or " ") if self.reads_text else None
        description = f"the loss on the predicted label{which}, {self.meta['labels'][chosen[0]]}"
        unseen = frozenset(labels or ()) - set(self.meta.get("vocabulary", ""))
        return FlowCase(loss, (self.weights, inputs), labels, description, unseen)
