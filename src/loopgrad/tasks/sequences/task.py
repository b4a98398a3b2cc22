"""Trains a model of one class or number for each sequence: scales and batches the cases, and validates.

The convolutions' read-out is solved before the first epoch. Gradients train the recurrent net alone, and
validation decides what share of the answer the net gets.

A *case* is one sequence, and the *meta* is the plain JSON that a model keeps about its data. ``start`` is the
earlier model that ``--from`` names. The *last fit* goes on from the best epoch, with the validation cases
too.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np

from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import cleaned, cleaned_like
from loopgrad.readers.table import as_column, counted
from loopgrad.show.language import translate
from loopgrad.tasks import ragged
from loopgrad.tasks.continuing import grown, kept, kept_kind
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import Data, FlowCase, Meta, Model, Weights
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.pictures import Picture
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import continued_gain, far_note, moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.examples import Examples, checked, time_first
from loopgrad.tasks.sequences.model import (
    MODELS,
    UNKNOWN,
    SequencesModel,
    SequencesNet,
    SequencesRegressor,
    each_case,
)
from loopgrad.tasks.sequences.read_out import with_read_out
from loopgrad.tasks.settings import Choices, Settings
from loopgrad.tasks.targets.classes import Labelled
from loopgrad.tasks.targets.regression import Measured, holds_labels
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

NET_SHARES = np.linspace(0.025, 0.975, 20)  # the shares of the answer that the net may have
# Their prior favours the convolutions: where validation has too few cases to tell, the net has had too few
# too.
NET_SHARE_PRIOR = (1 - NET_SHARES) ** 2
LAST_FIT_SHARE = 0.25  # of the best epoch's number
HIDDEN_CHARACTERS = 0.05  # the share of a training text that is replaced by the unknown character
UPDATES = 800  # that the default epochs add up to


class _Validation(NamedTuple):
    """The results on the validation cases, their actual targets, and the net's share in those results."""

    results: np.ndarray
    actual: np.ndarray
    net_share: float


class SequencesTask(Task):
    """Trains on ``Examples``. ``convolutions`` is as for ``train_sequences``."""

    model: SequencesNet

    def __init__(
        self,
        examples: Examples,
        choices: Choices,
        earlier: Earlier = FROM_SCRATCH,
        convolutions: bool | None = None,
    ) -> None:
        self.start = start = earlier.start
        self.cases = cases = checked(examples.sequences)
        if len(cases) != len(examples.table):
            raise ValueError(f"there are {len(cases):,} sequences but {len(examples.table):,} labels")
        if isinstance(start, SequencesNet):
            start.arrays(cases[:1])  # Refuses texts in place of numbers, or other channels.
        self.target, meta = _read_target(examples, Settings(**choices).seed, start)
        meta |= examples.meta
        training = [cases[row] for row in self.target.training]
        texts = [case for case in training if isinstance(case, str)]
        numbers = [case for case in training if not isinstance(case, str)]
        if texts and convolutions:
            raise ValueError(
                f"{option('convolutions')} is for sequences of numbers; a model of texts has none"
            )
        if texts:
            meta, notes = _text_meta(meta, texts, start)
        else:
            meta, notes = _number_meta(meta, numbers, _has_convolutions(convolutions, earlier), start)

        kind = SequencesModel if isinstance(self.target, Labelled) else SequencesRegressor
        self.model = kind(_settings([len(case) for case in training], choices), meta)
        self.arrays = self.model.arrays(cases)
        self.lengths = np.array([len(array) for array in self.arrays])
        self.fingerprint = fingerprint(np.concatenate(self.arrays), self.lengths, self.target.actual, meta)
        notes[0] = f"sequences of {self.lengths.min():,} to {self.lengths.max():,} steps, with {notes[0]}"
        self.notes = [*examples.table.notes, *examples.notes, *notes, *self.target.notes]
        self.has_last_fit = not self.model.reads_text
        self._learn_from(self.target.training)
        self.held_out = [self.arrays[row] for row in self.target.validation]
        self.held_out_kernel_outputs = None
        if self.model.has_convolutions:
            self.held_out_kernel_outputs = each_case(self.model.kernel_outputs, self.held_out)

    def _learn_from(self, rows: np.ndarray) -> None:
        """Makes those the cases that batches draw on, and fits the convolutions' read-out to them."""
        # One very long sequence would pad a whole batch to its length, so those go in small batches.
        is_long = self.lengths[rows] > max(1000, 10 * self.lengths.mean())
        self.usual_rows, long_rows = rows[~is_long], rows[is_long]
        self.long_batches = [
            long_rows[part] for part in ragged.of_like_length(self.lengths[long_rows].tolist())
        ]
        self.usual_batches = math.ceil(len(self.usual_rows) / self.model.settings.batch)
        self.steps_per_epoch = self.usual_batches + len(self.long_batches)
        if self.model.has_convolutions:
            self.model = with_read_out(self.model, self.arrays, self.target, rows, self.start)

    def use_all_rows(self, best: Score) -> None:
        """Prepares the last fit: the validation cases join those that train, and any read-out is refitted.

        The net's share of the answer is fixed at the one in ``best``, the best epoch's score.
        """
        if self.model.has_convolutions:
            self.model = replace(self.model, meta=self.model.meta | {"net_share": best.extra["net_share"]})
        self._learn_from(np.union1d(self.target.training, self.target.validation))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """The length of the last fit: a fixed share of the epochs that it took to reach the best score."""
        return math.ceil(LAST_FIT_SHARE * best_epoch)

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """Random weights; or the earlier model's, in which each new character starts as the unknown one."""
        if self.start is None:
            return self.model.fresh_weights(rng)
        weights = self.start.weights | {"head": self.target.continued(self.start.weights["head"])}
        if self.model.reads_text:
            old, size = weights["embedding"], len(self.model.meta["vocabulary"]) + 1
            weights["embedding"] = old.replace(weight=grown(old.weight, size, old.weight[UNKNOWN]))
        return weights

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch's padded batches, shuffled, with the cases varied so that none is learned by heart.

        Some characters of a text are replaced by the unknown one, and a classifier's numbers are trimmed at
        the ends.
        """
        rows = rng.permutation(self.usual_rows)
        # Rows of like length go together, which saves padding; the noise keeps each batch a mixed one.
        rows = rows[np.argsort(self.lengths[rows] * rng.lognormal(0, 0.3, len(rows)))]
        batches = np.array_split(rows, self.usual_batches) + self.long_batches
        for index in rng.permutation(len(batches)):
            rows = batches[index]
            inputs, lengths = ragged.padded([self._trimmed(self.arrays[row], rng) for row in rows])
            if self.model.reads_text:
                inputs = np.where(rng.random(inputs.shape) < HIDDEN_CHARACTERS, UNKNOWN, inputs)
            yield Batch(
                {"x": inputs}, {"lengths": lengths, "y": self.target.wanted[rows]}, np.ones(len(rows))
            )

    def _trimmed(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Cuts up to a tenth off each end of a sequence of numbers, so that it is not learned by heart.

        Texts stay whole. So do the sequences of a regression, whose target (a total, say) may need every
        step.
        """
        if self.model.reads_text or isinstance(self.target, Measured):
            return array
        from_start, from_end = rng.integers(0, len(array) // 10 + 1, 2)
        return array[from_start : len(array) - from_end]

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, PyTree]:
        """The recurrent net's own loss, with dropout, summed over the batch. No state is carried on.

        The convolutions have no part in it, since gradients do not train them.
        """
        model, settings, lengths = self.model, self.model.settings, batch["lengths"]
        truncate = settings.window if settings.window < self.lengths.max() else None
        xs = model.encode(weights, batch["x"])
        ys, _ = weights["rnn"](xs, None, lengths, rng=batch.rng, truncate=truncate)
        pooled = nn.dropout(model.pooled(ys, lengths), settings.dropout, batch.rng)
        return model.summed_loss(weights["head"](pooled), batch["y"]), None

    def _validation(self, weights: Weights) -> _Validation:
        """Runs the validation cases. The net's share is its posterior mean, given their likelihood."""
        model, actual = self.model, self.target.actual[self.target.validation]
        net, convolutions = (
            each_case(partial(model.net_outputs, weights), self.held_out),
            self.held_out_kernel_outputs,
        )
        if convolutions is None:
            return _Validation(model.reported(net), actual, 1.0)

        def results(share: float) -> np.ndarray:
            return model.reported(share * net + (1 - share) * convolutions)

        losses = np.array([model.score(results(share), actual).objective for share in NET_SHARES])
        log_likelihoods = -len(actual) * losses
        posterior = NET_SHARE_PRIOR * np.exp(log_likelihoods - log_likelihoods.max())
        share = float(np.average(NET_SHARES, weights=posterior))
        return _Validation(results(share), actual, share)

    def validate(self, weights: Weights, world: World) -> Score:
        """The score of these weights on the validation cases, with the net's share for the last fit."""
        results, actual, share = self._validation(weights)
        score = self.model.score(results, actual)
        if not self.model.has_convolutions:
            return score
        remark = f"the recurrent net gives {share:.0%} of the answer, and the convolutions the rest"
        return replace(score, extra=score.extra | {"net_share": share}, remarks=[remark])

    def pictures(self, model: Model, validated: Weights) -> list[Picture]:
        """The report's picture of the validation cases: a confusion matrix, or predictions and targets.

        It uses ``validated``, the best epoch's weights, since any last fit has trained the final ``model`` on
        those cases.
        """
        results, actual, _ = self._validation(validated)
        return [self.model.picture(results, actual)]

    def flow_example(self, model: Model) -> FlowCase:
        """The loss on a validation case of median length, whose gradient the report follows back in time."""
        assert isinstance(model, SequencesNet)
        rows = self.target.validation
        of_median_length = rows[np.argsort(self.lengths[rows])[len(rows) // 2]]
        return model.flow_on(self.cases[of_median_length], translate("a validation case"))


def _read_target(examples: Examples, seed: int, start: Model | None) -> tuple[Labelled | Measured, Meta]:
    """Reads the column to predict as labels or as measurements, and splits its rows by ``seed``.

    Also gives the model's meta so far: that of any earlier model, with what must be kept of this target, such
    as its classes or its scaling.
    """
    table, name = examples.table, examples.table.column().name
    earlier = start.meta if start else {}
    classes = examples.classes if start is None else kept_kind(examples.classes, start)
    if holds_labels(table, table.column()) if classes is None else classes:
        labelled = Labelled(table, table.column(), seed, earlier=earlier)
        return labelled, earlier | labelled.meta
    codes = table.cleaning.get(name, {}).get("codes", [])
    if plan := earlier.get("target_cleaning"):
        table = cleaned_like(table, {name: plan | {"codes": [*plan["codes"], *codes]}})
    else:
        table = cleaned(table, codes)
    measured = Measured(table, table.column(), seed, earlier=earlier)
    return measured, earlier | measured.meta | {"target_cleaning": table.cleaning[name]}


def _text_meta(meta: Meta, texts: Sequence[str], start: Model | None) -> tuple[Meta, list[str]]:
    """The meta with the training texts' vocabulary, and notes, the first of which describes the steps."""
    # Characters seen once stand in for the unseen ones, so that their shared id is trained too.
    common = {character for character, count in Counter("".join(texts)).items() if count > 1}
    old = start.meta["vocabulary"] if start else ""
    new = "".join(sorted(common - set(old)))
    meta = meta | {"vocabulary": old + new}
    # A model that is trained in Python expects these columns of a file.
    meta.setdefault("text", "text")
    meta.setdefault("layout", {"names": ["text", "label"], "has_header": True, "target": "label", "ids": []})
    notes = [f"{len(old + new):,} different characters"]
    if start and new:
        notes.append(f"the vocabulary gains {counted(len(new), 'new character')}")
    return meta, notes


def _number_meta(
    meta: Meta, cases: Sequence[np.ndarray], convolutions: bool, start: Model | None
) -> tuple[Meta, list[str]]:
    """The meta with the training cases' scaling, and notes, the first of which describes the steps."""
    steps = np.concatenate(cases)
    mean, spread = moments(steps)
    gain = reciprocal(spread)
    change_gain = reciprocal(moments(np.concatenate([np.diff(case, axis=0) for case in cases]))[1])
    notes = [f"{counted(len(mean), 'channel')} of numbers"]
    if start is not None:
        mean, gain = np.array(start.meta["mean"]), continued_gain(start.meta["gain"], gain)
        change_gain = continued_gain(start.meta["change_gain"], change_gain)
        notes += far_note([f"channel {i + 1}" for i in range(len(mean))], (steps - mean) * gain)
    meta = meta | {"mean": mean.tolist(), "gain": gain.tolist(), "change_gain": change_gain.tolist()}
    if convolutions and start is None:
        meta["dilations"] = kernels.dilations_for(int(np.median([len(case) for case in cases])))
        meta["net_share"] = float(np.average(NET_SHARES, weights=NET_SHARE_PRIOR))
    return meta, notes


def _has_convolutions(wanted: bool | None, earlier: Earlier) -> bool:
    """Whether a model of numbers gets convolutions: as the earlier model has them, or else unless refused."""
    before = earlier.start or earlier.resumed
    if not isinstance(before, SequencesNet):
        return wanted is not False
    if wanted is not None and wanted != before.has_convolutions:
        has, given = "no convolutions" if wanted else "convolutions", option("convolutions", bool(wanted))
        raise ValueError(f"the earlier model has {has}; leave {given} out, or train a new model")
    return before.has_convolutions


def _settings(lengths: Sequence[int], choices: Choices) -> Settings:
    """The user's choices, completed by the defaults for training cases of those lengths."""
    batch = choices.get("batch", int(np.clip(len(lengths) // 8, 16, 64)))
    epochs = int(np.clip(UPDATES // math.ceil(len(lengths) / batch), 6, 200))
    defaults: Choices = {
        "hidden": 64,
        "batch": batch,
        "epochs": epochs,
        "patience": max(3, epochs // 2),
        "window": max(1, *lengths),  # so that no gradient is cut
        "lr": 0.006,
        "dropout": 0.3,
        "weight_decay": 0.05,
        "average": 0.98,
    }
    return Settings(**defaults | choices)


def train_sequences(
    sequences: Data,
    labels: Iterable[object],
    *,
    classes: bool | None = None,
    channels_first: bool | None = None,
    convolutions: bool | None = None,
    **options: Unpack[TrainOptions],
) -> Run[SequencesNet]:
    """Trains a model that gives each sequence one class or one number.

    Args:
        sequences: Texts, or arrays ``(steps,)`` or ``(steps, channels)``, of any lengths. NaN is missing.
        labels: Each sequence's label or value.
        classes: Whether targets that are numbers are labels or measurements; by default guessed.
        channels_first: Whether arrays are ``(channels, steps)``, as in aeon, here and whenever the model is
            used. By default they are not, and arrays that look so are refused.
        convolutions: Whether random convolutions help the net on numbers, as they do by default. Without them
            the model is far smaller to export, and on few cases less accurate.
        **options: The settings and outputs that all tasks share; see ``TrainOptions``.

    Returns:
        The run, with the trained ``model`` and its validation ``score``: the accuracy, or the RMSE.

    Raises:
        ValueError: If the sequences differ in their channels, the targets do not fit them, or an option is
            wrong.
        FloatingPointError: If the loss or its gradient stops being finite.

    Examples:
        >>> from loopgrad.tasks.sequences import train_sequences
        >>> run = train_sequences(["good", "bad"] * 20, ["yes", "no"] * 20, hidden=8, epochs=10)
        >>> run.model.predict(["bad"]).tolist()
        ['no']
    """

    def build(choices: Choices, earlier: Earlier) -> SequencesTask:
        transposed = channels_first
        if earlier.start is not None:
            transposed = kept("channels_first", transposed, bool(earlier.start.meta.get("channels_first")))
        meta = {"channels_first": True} if transposed else {}
        targets = Table([as_column("labels", labels)])
        examples = Examples(time_first(sequences, transposed), targets, meta, classes=classes)
        return SequencesTask(examples, choices, earlier, convolutions)

    return train(build, MODELS, **options)
