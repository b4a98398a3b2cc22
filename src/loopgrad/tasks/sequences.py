"""One label for each sequence, of numbers or of characters: a net reads it both ways and pools over time."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table, read_ts
from loopgrad.readers.table import as_column, counted
from loopgrad.tasks import columns, ragged
from loopgrad.tasks.classes import Classifier, Labelled
from loopgrad.tasks.loop import Run, train
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.source import Source
from loopgrad.tasks.task import Batch, Score, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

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
        items = _checked(sequences)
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
            return _read_cases(source)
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
        return FlowCase(loss, (self.weights, inputs), labels, description)


@dataclass(frozen=True)
class Examples:
    """Sequences, the table whose last column has their labels, and what a model keeps of their file."""

    sequences: Any
    table: Table
    meta: dict[str, Any]
    notes: Sequence[str] = ()

    @classmethod
    def from_ts(cls, source: Source) -> "Examples":
        return cls(*_read_cases(source), {})

    @classmethod
    def from_table(
        cls,
        table: Table,
        target: str | int | None = None,
        text: str | int | None = None,
        ignore: Iterable[str] = (),
    ) -> "Examples":
        """The text is the one column of free text. The labels are in the last of the others."""
        named = [table.column(wanted) for wanted in (text, target) if wanted is not None]
        others, ignored = columns.other_columns(table, named, ignore)
        if text is None:
            worded = [c for c in others if c.holds == "words" and not columns.has_id_name(c.name)]
            varied = [c for c in worded if len(c.distinct) > len(c) / 4]
            texts = [c for c in varied if not columns.id_kind(table, c)] or varied or worded
            if len(texts) != 1:
                choice = f"which of {', '.join(c.name for c in texts)}" if texts else "which column"
                raise ValueError(f"{table.origin}: say {choice} holds the texts with --text COLUMN")
        column = texts[0] if text is None else named[0]
        others = [c for c in others if c is not column]
        ids = [c.name for c in others if columns.id_kind(table, c)]
        labels = named[-1:] if target is not None else [c for c in others if c.name not in ids]
        if not labels or labels[-1] is column:
            raise ValueError(f"{table.origin} needs a column of labels beside the texts in {column.name!r}")
        notes = [f"{column.name}: the text, read by character"]
        notes += [f"{c.name}: left out{' (an id)' * (c.name in ids)}" for c in others if c is not labels[-1]]
        notes += [f"{name}: ignored" for name in ignored]
        meta = {"layout": columns.layout_of(table, labels[-1], ids + ignored), "text": column.name}
        return cls(
            column.cells(), Table(labels[-1:], table.lines, table.origin, notes=table.notes), meta, notes
        )


class SequencesTask(Task):
    model: SequencesModel

    def __init__(self, examples: Examples, choices: dict[str, Any]) -> None:
        self.items = items = _checked(examples.sequences)
        if len(items) != len(examples.table):
            raise ValueError(f"there are {len(items):,} sequences but {len(examples.table):,} labels")
        self.labelled = labelled = Labelled(examples.table, examples.table.column(), Settings(**choices).seed)
        training = [items[row] for row in labelled.training]
        meta: dict[str, Any] = labelled.meta | examples.meta
        if isinstance(items[0], str):
            # Characters seen once stand in for the unseen ones, so that their shared id is trained too.
            counts = Counter("".join(training))
            meta["vocabulary"] = "".join(sorted(c for c, count in counts.items() if count > 1))
            meta.setdefault("text", "text")
            meta.setdefault(
                "layout", {"names": ["text", "label"], "has_header": True, "target": "label", "ids": []}
            )
            content = f"{len(meta['vocabulary']):,} different characters"
        else:
            mean, spread = columns.moments(np.concatenate(training))
            _, change = columns.moments(np.concatenate([np.diff(item, axis=0) for item in training]))
            gains = {"gain": columns.reciprocal(spread), "change_gain": columns.reciprocal(change)}
            meta |= {name: values.tolist() for name, values in {"mean": mean, **gains}.items()}
            content = counted(len(mean), "channel") + " of numbers"
        settings = _recipe(training, choices)
        self.model = SequencesModel(settings, meta)
        self.arrays = self.model.arrays(items)
        self.lengths = np.array([len(array) for array in self.arrays])
        self.steps_per_epoch = math.ceil(len(training) / settings.batch)
        self.fingerprint = fingerprint(np.concatenate(self.arrays), self.lengths, labelled.codes, meta)
        sizes = f"sequences of {self.lengths.min():,} to {self.lengths.max():,} steps, with {content}"
        self.notes = [*examples.table.notes, *examples.notes, sizes, *labelled.notes]

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        rows = rng.permutation(self.labelled.training)
        # Rows of like length go together, which saves padding; the noise keeps each batch a mixed one.
        rows = rows[np.argsort(self.lengths[rows] * rng.lognormal(0, 0.3, len(rows)))]
        parts = np.array_split(rows, self.steps_per_epoch)
        for part in (parts[i] for i in rng.permutation(len(parts))):
            inputs, lengths = ragged.padded([self._varied(self.arrays[row], rng) for row in part])
            if self.model.reads_text:
                inputs = np.where(rng.random(inputs.shape) < 0.05, UNKNOWN, inputs)
            yield Batch(
                {"x": inputs}, {"lengths": lengths, "y": self.labelled.codes[part]}, np.ones(len(part))
            )

    def _varied(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Numbers lose up to a tenth at each end, so that a few cases are not simply learned by heart."""
        if self.model.reads_text:
            return array
        start, cut = rng.integers(0, len(array) // 10 + 1, 2)
        return array[start : len(array) - cut]

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        model, rate = self.model, self.model.settings.dropout
        xs = model.encode(weights, batch["x"])
        ys, _ = weights["rnn"](xs, None, batch["lengths"], rng=batch.rng, truncate=self._truncate)
        summary = nn.dropout(model.summary(ys, batch["lengths"]), rate, batch.rng)
        return np.sum(lg.cross_entropy(weights["head"](summary), batch["y"])), None

    @property
    def _truncate(self) -> int | None:
        window = self.model.settings.window
        return window if window < self.lengths.max() else None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        rows = self.labelled.validation
        return self.model.run(weights, [self.arrays[row] for row in rows]), self.labelled.codes[rows]

    def validate(self, weights: Weights, world: "World") -> Score:
        return self.model.score(*self._validation(weights))

    def pictures(self, weights: Weights) -> list[Confusion]:
        return [self.model.confusion(*self._validation(weights))]

    def flow_example(self, model: SequencesModel) -> FlowCase:
        rows = self.labelled.validation
        typical = rows[np.argsort(self.lengths[rows])[len(rows) // 2]]
        return model.flow_on(self.items[typical], " of a validation case")


def _recipe(training: Sequence[Any], choices: dict[str, Any]) -> Settings:
    batch = Settings(**{"batch": int(np.clip(len(training) // 8, 16, 64)), **choices}).batch
    steps = math.ceil(len(training) / batch)
    epochs = int(np.clip(800 // steps, 6, 200))
    recipe: dict[str, Any] = {"hidden": 64, "batch": batch, "epochs": epochs, "patience": max(3, epochs // 2)}
    recipe |= {"lr": 0.006, "dropout": 0.3, "weight_decay": 0.05, "average": 0.98}
    recipe["window"] = max(1, *map(len, training))  # so that no gradient is cut
    return Settings(**recipe | choices)


def is_ts(path: Path) -> bool:
    return path.suffix.lower() == ".ts"


def _read_cases(source: Source) -> tuple[list[np.ndarray], Table]:
    cases = read_ts(source.path, source.encoding)
    labels = as_column("class", cases.labels or [""] * len(cases.sequences))
    return cases.sequences, Table([labels], origin=str(source.path))


def _checked(sequences: Any) -> list[Any]:
    """Texts in NFC, or float32 arrays (T, channels)."""
    items = [] if isinstance(sequences, str) else list(sequences)
    if not items:
        raise ValueError(
            "give a list of texts, or of arrays (steps,) or (steps, channels), with at least one"
        )
    if any(isinstance(item, str) for item in items):
        return [unicodedata.normalize("NFC", item) if isinstance(item, str) else "" for item in items]
    arrays = [np.asarray(item, np.float32) for item in items]
    for number, array in enumerate(arrays):
        if array.ndim not in (1, 2) or not array.size or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"sequence {number} has the shape {array.shape}; each must be (steps,) or (steps, channels), "
                "with at least one step and the same channels"
            )
        if np.isinf(array).any():
            raise ValueError(f"sequence {number} has an infinite value; use NaN for a missing one")
    return [array.reshape(len(array), -1) for array in arrays]


def train_sequences(sequences: Any, labels: Any, **options: Any) -> Run:
    """Trains a classifier on texts, or on arrays (steps,) or (steps, channels) of any lengths.

    ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    examples = Examples(sequences, Table([as_column("labels", labels)]), {})
    return train(partial(SequencesTask, examples), **options)
