"""Trains the sequence classifier."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.table import as_column, counted
from loopgrad.tasks import columns, ragged
from loopgrad.tasks.classes import Labelled
from loopgrad.tasks.loop import Run, train
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.sequences.examples import Examples, checked
from loopgrad.tasks.sequences.model import UNKNOWN, SequencesModel
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Score, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World


class SequencesTask(Task):
    model: SequencesModel

    def __init__(self, examples: Examples, choices: dict[str, Any]) -> None:
        self.items = items = checked(examples.sequences)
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
        # One very long sequence would pad a whole batch to its length, so those go in small batches.
        is_long = self.lengths[labelled.training] > max(1000, 10 * self.lengths.mean())
        self.usual, long = labelled.training[~is_long], labelled.training[is_long]
        self.long_batches = [long[rows] for rows in ragged.of_like_length(self.lengths[long].tolist())]
        self.steps_per_epoch = math.ceil(len(self.usual) / settings.batch) + len(self.long_batches)
        self.fingerprint = fingerprint(np.concatenate(self.arrays), self.lengths, labelled.codes, meta)
        sizes = f"sequences of {self.lengths.min():,} to {self.lengths.max():,} steps, with {content}"
        self.notes = [*examples.table.notes, *examples.notes, sizes, *labelled.notes]

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        rows = rng.permutation(self.usual)
        # Rows of like length go together, which saves padding; the noise keeps each batch a mixed one.
        rows = rows[np.argsort(self.lengths[rows] * rng.lognormal(0, 0.3, len(rows)))]
        parts = np.array_split(rows, math.ceil(len(rows) / self.model.settings.batch)) + self.long_batches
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


def train_sequences(sequences: Any, labels: Any, **options: Any) -> Run:
    """Trains a classifier on texts, or on arrays (steps,) or (steps, channels) of any lengths.

    ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    examples = Examples(sequences, Table([as_column("labels", labels)]), {})
    return train(partial(SequencesTask, examples), **options)
