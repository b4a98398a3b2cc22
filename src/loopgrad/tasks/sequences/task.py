"""Trains a model of one class or number for each sequence."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.table import as_column, counted
from loopgrad.tasks import ragged
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.examples import Examples, checked, time_first
from loopgrad.tasks.sequences.model import (
    UNKNOWN,
    SequencesModel,
    SequencesNet,
    SequencesRegressor,
    each_case,
)
from loopgrad.tasks.sequences.read_out import with_read_out
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.targets.classes import Labelled
from loopgrad.tasks.targets.regression import Measured, holds_labels
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

SHARES = np.linspace(0.025, 0.975, 20)  # that the net may have in the answer
PRIOR = (1 - SHARES) ** 2  # Where validation has too few cases to tell, the net has had too few to learn.
LAST_FIT = 0.25  # of the best epoch's number


MODELS = (SequencesModel, SequencesRegressor)


class SequencesTask(Task):
    model: SequencesNet

    def __init__(self, examples: Examples, choices: dict[str, Any], earlier: Earlier = FROM_SCRATCH) -> None:
        self.items = items = checked(examples.sequences)
        if len(items) != len(examples.table):
            raise ValueError(f"there are {len(items):,} sequences but {len(examples.table):,} labels")
        self.target, meta = _target(examples, Settings(**choices).seed)
        target, meta = self.target, meta | examples.meta
        training = [items[row] for row in target.training]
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
            mean, spread = moments(np.concatenate(training))
            _, change = moments(np.concatenate([np.diff(item, axis=0) for item in training]))
            gains = {"gain": reciprocal(spread), "change_gain": reciprocal(change)}
            meta |= {name: values.tolist() for name, values in {"mean": mean, **gains}.items()}
            meta["dilations"] = kernels.dilations_for(int(np.median([len(item) for item in training])))
            meta["net_share"] = float(np.average(SHARES, weights=PRIOR))
            content = counted(len(mean), "channel") + " of numbers"
        kind = SequencesModel if isinstance(target, Labelled) else SequencesRegressor
        self.model = kind(_recipe(training, choices), meta)
        self.arrays = self.model.arrays(items)
        self.lengths = np.array([len(array) for array in self.arrays])
        self.fingerprint = fingerprint(np.concatenate(self.arrays), self.lengths, target.actual, meta)
        sizes = f"sequences of {self.lengths.min():,} to {self.lengths.max():,} steps, with {content}"
        self.notes = [*examples.table.notes, *examples.notes, sizes, *target.notes]
        self.has_last_fit = not self.model.reads_text
        self._learn_from(target.training)
        self.held = [self.arrays[row] for row in target.validation]
        self.kernel_outputs = each_case(self.model.kernel_outputs, self.held) if self.model.fitted else None

    def _learn_from(self, rows: np.ndarray) -> None:
        # One very long sequence would pad a whole batch to its length, so those go in small batches.
        is_long = self.lengths[rows] > max(1000, 10 * self.lengths.mean())
        self.usual, long = rows[~is_long], rows[is_long]
        self.long_batches = [long[part] for part in ragged.of_like_length(self.lengths[long].tolist())]
        self.steps_per_epoch = math.ceil(len(self.usual) / self.model.settings.batch) + len(self.long_batches)
        if not self.model.reads_text:
            self.model = with_read_out(self.model, self.arrays, self.target, rows)

    def use_all_rows(self, best: Score) -> None:
        self.model = replace(self.model, meta=self.model.meta | {"net_share": best.extra["net_share"]})
        self._learn_from(np.union1d(self.target.training, self.target.validation))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        return math.ceil(LAST_FIT * best_epoch)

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
                {"x": inputs}, {"lengths": lengths, "y": self.target.wanted[part]}, np.ones(len(part))
            )

    def _varied(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Numbers lose up to a tenth at each end, so that a few cases are not simply learned by heart.

        A measurement, such as a total, may depend on every step, so its sequences stay whole.
        """
        if self.model.reads_text or isinstance(self.target, Measured):
            return array
        start, cut = rng.integers(0, len(array) // 10 + 1, 2)
        return array[start : len(array) - cut]

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        model, rate = self.model, self.model.settings.dropout
        xs = model.encode(weights, batch["x"])
        ys, _ = weights["rnn"](xs, None, batch["lengths"], rng=batch.rng, truncate=self._truncate)
        summary = nn.dropout(model.summary(ys, batch["lengths"]), rate, batch.rng)
        return model.summed_loss(weights["head"](summary), batch["y"]), None

    @property
    def _truncate(self) -> int | None:
        window = self.model.settings.window
        return window if window < self.lengths.max() else None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray, float]:
        """The results, the actual targets, and the net's share in those results: its posterior mean."""
        model, actual = self.model, self.target.actual[self.target.validation]
        net, other = each_case(partial(model.net_outputs, weights), self.held), self.kernel_outputs
        if other is None:
            return model.reported(net), actual, 1.0

        def results(share: float) -> np.ndarray:
            return model.reported(share * net + (1 - share) * other)

        surprise = len(actual) * np.array([model.score(results(x), actual).objective for x in SHARES])
        share = float(np.average(SHARES, weights=PRIOR * np.exp(surprise.min() - surprise)))
        return results(share), actual, share

    def validate(self, weights: Weights, world: "World") -> Score:
        results, actual, share = self._validation(weights)
        score = self.model.score(results, actual)
        if self.kernel_outputs is None:
            return score
        remark = f"the recurrent net gives {share:.0%} of the answer, and the convolutions the rest"
        return replace(score, extra=score.extra | {"net_share": share}, remarks=[remark])

    def pictures(self, model: Model, validated: Weights) -> list[Confusion | Curves]:
        return [self.model.picture(*self._validation(validated)[:2])]

    def flow_example(self, model: Model) -> FlowCase:
        assert isinstance(model, SequencesNet)
        rows = self.target.validation
        typical = rows[np.argsort(self.lengths[rows])[len(rows) // 2]]
        return model.flow_on(self.items[typical], " of a validation case")


def _target(examples: Examples, seed: int) -> tuple[Labelled | Measured, dict[str, Any]]:
    """The target, and what the model keeps of it."""
    table, name = examples.table, examples.table.column().name
    if holds_labels(table, table.column()) if examples.classes is None else examples.classes:
        labelled = Labelled(table, table.column(), seed)
        return labelled, labelled.meta
    table = cleaned(table, table.cleaning.get(name, {}).get("codes", ()))
    measured = Measured(table, table.column(), seed)
    return measured, measured.meta | {"target_cleaning": table.cleaning[name]}


def _recipe(training: Sequence[Any], choices: dict[str, Any]) -> Settings:
    batch = Settings(**{"batch": int(np.clip(len(training) // 8, 16, 64)), **choices}).batch
    steps = math.ceil(len(training) / batch)
    epochs = int(np.clip(800 // steps, 6, 200))
    recipe: dict[str, Any] = {"hidden": 64, "batch": batch, "epochs": epochs, "patience": max(3, epochs // 2)}
    recipe |= {"lr": 0.006, "dropout": 0.3, "weight_decay": 0.05, "average": 0.98}
    recipe["window"] = max(1, *map(len, training))  # so that no gradient is cut
    return Settings(**recipe | choices)


def train_sequences(
    sequences: Any,
    labels: Any,
    *,
    classes: bool | None = None,
    channels_first: bool | None = None,
    **options: Any,
) -> Run:
    """Learns a class or a number from texts, or from arrays (steps,) or (steps, channels) of any lengths.

    ``classes`` says whether numbers are labels. With ``channels_first``, arrays are (channels, steps), here
    and for the model. ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    sequences = time_first(sequences if isinstance(sequences, str) else list(sequences), channels_first)
    meta = {"channels_first": True} if channels_first else {}
    examples = Examples(sequences, Table([as_column("labels", labels)]), meta, classes=classes)
    return train(partial(SequencesTask, examples), MODELS, **options)
