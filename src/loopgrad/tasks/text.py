"""A character-level language model, trained by truncated BPTT with the state carried from batch to batch.

This is the simplest kind of task, and shows the shape of the others: a ``Model`` that users keep, a ``Task``
that feeds the training loop, and a ``train_*`` function that joins the two.

A model's *meta* is the plain JSON that it keeps about its data. ``start`` is the earlier model that
``--from`` names, and a *rank* is one MPI process of the ``world``.
"""

import functools
import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Unpack

import numpy as np

from loopgrad import nn
from loopgrad.autodiff import scan
from loopgrad.functions import cross_entropy, logsumexp, softmax
from loopgrad.graph.types import Array
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.readers.arguments import option
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted
from loopgrad.show.language import translate
from loopgrad.tasks.continuing import grown
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import FlowCase, Meta, Model, Weights
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.run import Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Choices, Settings
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

UNKNOWN = 0
"""The id of every character that training did not see."""
SHORTEST = 20  # characters that can be trained on
EMBEDDING = 64
_FLOW_LENGTH = 300  # the last characters of a file, which `loopgrad flow` follows

# A long text is scored as stretches side by side, so that the scan has a batch to work on.
_MOST_STRETCHES = 48
_SHORTEST_STRETCH = 2000
_CONTEXT = 100  # characters before a stretch, which warm its state up and are not scored
_STEPS_AT_ONCE = 4096


class TextModel(Model):
    """Predicts the next character: an embedding, the recurrent layers and a softmax.

    ``forward`` reads ids ``(T, B)`` and gives probabilities ``(T, B, vocabulary)``. For each id,
    ``meta["vocabulary"]`` has its character ("" for the unknown), and ``meta["counts"]`` its count in
    training.

    Examples:
        >>> from loopgrad.tasks.text import train_text
        >>> model = train_text("abc" * 100, hidden=16, epochs=30).model
        >>> model.sample("ab", 7, temperature=0)
        'cabcabc'
        >>> model.evaluate("abcabcabc").beats_baseline
        True
        >>> model.ids("cab!").tolist()
        [3, 1, 2, 0]
    """

    kind = "text"

    def sample(
        self, prompt: str = "", length: int = 500, temperature: float = 0.8, seed: int | None = None
    ) -> str:
        """Writes text, drawing one character at a time. It never writes the unknown character.

        Args:
            prompt: The text to go on from.
            length: The characters to write.
            temperature: At 0 each character is the likeliest; higher is bolder.
            seed: The same seed gives the same text.

        Returns:
            The new characters, without the prompt.

        Raises:
            ValueError: If the length, the temperature or the seed is negative.
        """
        return "".join(self.characters(prompt, length, temperature, seed))

    def evaluate(self, text: str) -> Score:
        """Scores the prediction of every character but the first.

        Args:
            text: At least two characters.

        Returns:
            The mean loss in nats, beside that of the training text's letter frequencies.
        """
        return self.score(self.weights, self.ids(text), World())

    def ids(self, text: str) -> np.ndarray:
        """Turns a text into what ``forward`` reads.

        Args:
            text: Any text. It is normalised to NFC first.

        Returns:
            Each character's id, ``(characters,)``; 0 for one that training did not see.
        """
        known = np.array([ord(character) for character in self.meta["vocabulary"][1:]])
        id_of_point = np.full(sys.maxunicode + 1, UNKNOWN, np.int32)
        id_of_point[known] = np.arange(1, len(known) + 1)
        return id_of_point[_code_points(text)]

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        size, width = len(self.meta["vocabulary"]), self.meta["embedding"]
        return {
            "embedding": nn.Embedding(size, width, rng=rng),
            "rnn": self.settings.recurrent(width, rng),
            "head": nn.Linear(self.settings.hidden, size, rng=rng),
        }

    def encode(self, weights: Weights, inputs: Array) -> Array:
        return weights["embedding"](inputs)

    def decode(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        return softmax(weights["head"](ys))

    def example_input(self) -> np.ndarray:
        """Ids of 3 steps and 2 rows, from which exporters take the shape and type of the inputs."""
        return np.ones((3, 2), np.int64)

    def log_frequencies(self) -> np.ndarray:
        """The logarithm of each id's share of the training text, which is the baseline's prediction."""
        counts = np.array(self.meta["counts"], float)
        return np.log(counts / counts.sum())

    def losses(
        self,
        weights: Weights,
        inputs: Array,
        targets: Array,
        state: PyTree = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Array, PyTree]:
        """The cross-entropy of each target, ``(T, B)``, and the state after the last step.

        ``inputs`` and ``targets`` are ids, ``(T, B)``. Given an ``rng``, each row gets dropout masks, which
        it keeps for all T steps. Everything is in one scan, so that the embedding, the read-out and the loss
        are compiled with the cell.
        """
        rnn, rows, rate = weights["rnn"], inputs.shape[1], self.settings.dropout
        masks = []  # one for the embedding, then one for each layer's output
        if rate and rng is not None:
            sizes = [rnn.input_size] + [rnn.hidden_size] * rnn.num_layers
            masks = [nn.dropout(np.ones((rows, size), np.float32), rate, rng) for size in sizes]

        def step(state: PyTree, ids: tuple[Array, Array]) -> tuple[PyTree, Array]:
            read, target = ids
            x = weights["embedding"](read)
            state, y = rnn.step(state, x * masks[0] if masks else x, masks[1:])
            return state, cross_entropy(weights["head"](y), target)

        state, losses = scan(step, rnn.cell_states(rows) if state is None else state, (inputs, targets))
        return losses, state

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores the model on a text file, for ``loopgrad evaluate``.

        ``target`` and ``last`` are for other kinds of model, and are refused.
        """
        if target is not None or last is not None:
            raise ValueError(
                f"a text model is scored on the whole of one file: {option('last')} and TARGET do not apply"
            )
        return self.evaluate(read_text(source))

    def score(self, weights: Weights, ids: np.ndarray, world: World) -> Score:
        """The mean loss in nats a character on a text's ``ids``, beside that of the letter frequencies.

        It takes any ``weights``, so that validation can score each epoch's. The ranks of ``world`` share the
        work.
        """
        count = len(ids) - 1
        if count < 1:
            raise ValueError("scoring needs at least two characters: one to read and one to predict")
        total = float(world.sum(np.float64(self._summed_loss(weights, ids, world))))
        counts = np.bincount(ids[1:], minlength=len(self.meta["vocabulary"]))
        baseline, unseen = float(-(counts * self.log_frequencies()).sum() / count), int(counts[UNKNOWN])
        remarks = (
            [f"{unseen:,} of them were not seen in training, and count as one unknown"] if unseen else []
        )
        extra = {"unseen": unseen}
        return Score(
            "nats_per_char",
            total / count,
            baseline,
            count,
            "letter frequencies",
            extra=extra,
            remarks=remarks,
        )

    def _summed_loss(self, weights: Weights, ids: np.ndarray, world: World) -> float:
        """Cuts the text into stretches, runs this rank's side by side, and sums their losses.

        That gives the scan a batch to work on, which is faster than one long row. Each stretch first reads a
        little of the text before it, unscored, to warm its state up.
        """
        count = len(ids) - 1
        stretches = min(max(1, count // _SHORTEST_STRETCH), _MOST_STRETCHES)
        edges, own = np.linspace(0, count, stretches + 1).astype(int), world.rows(stretches)
        scored_from, scored_to = edges[:-1][own], edges[1:][own]
        read_from = np.maximum(scored_from - _CONTEXT, 0)
        total, state, steps = 0.0, None, int((scored_to - read_from).max(initial=0))
        for step in range(0, steps, _STEPS_AT_ONCE):
            places = read_from + np.arange(step, min(step + _STEPS_AT_ONCE, steps))[:, None]
            inputs, targets = ids.take([places, places + 1], mode="clip")
            losses, state = self.losses(weights, inputs, targets, state)
            total += losses[(scored_from <= places) & (places < scored_to)].sum(dtype=np.float64)
        return total

    def characters(self, prompt: str, length: int, temperature: float, seed: int | None) -> Iterator[str]:
        """Yields ``length`` characters after ``prompt`` as they are drawn, so the command can print them.

        At a ``temperature`` of 0 each is the likeliest. This is no generator itself, so that bad arguments
        raise on the call.
        """
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if length < 0 or (seed or 0) < 0:
            raise ValueError("length and seed must be 0 or more")
        if not prompt:  # The model must read something first: a line's end, or else the commonest character.
            vocabulary = self.meta["vocabulary"]
            prompt = "\n" if "\n" in vocabulary else vocabulary[1 + int(np.argmax(self.meta["counts"][1:]))]
        return self._draw(self.ids(prompt), length, temperature, np.random.default_rng(seed))

    def _draw(
        self, unread: np.ndarray, length: int, temperature: float, rng: np.random.Generator
    ) -> Iterator[str]:
        """Reads the prompt's ids, and then draws characters, reading each one back in."""
        weights, state = self.weights, self.weights["rnn"].cell_states(1)
        for _ in range(length):
            with np.errstate(all="ignore"):
                for read in unread[:, None]:
                    state, y = weights["rnn"].step(state, weights["embedding"](read))
                logits = weights["head"](y)[0, 1:]  # without the unknown character's
            if not np.isfinite(logits).all():
                raise FloatingPointError("the model's scores became NaN or infinite while sampling")
            # The largest of logits plus Gumbel noise is a draw from their softmax, at any temperature.
            unread = 1 + np.argmax(logits + temperature * rng.gumbel(size=len(logits)), keepdims=True)
            yield self.meta["vocabulary"][unread[0]]

    def flow_case(self, source: str | Source) -> FlowCase:
        """The loss on the last character, whose gradient ``loopgrad flow`` follows back in time.

        ``source`` is a typed text, or a file, of which only the end is used.
        """
        if isinstance(source, str):
            text = unicodedata.normalize("NFC", source)
        else:
            text = unicodedata.normalize("NFC", read_text(source).rstrip())[-_FLOW_LENGTH:]
        if len(text) < 2:
            raise ValueError("gradient flow needs at least two characters: one to read and one to predict")

        def loss(weights: Weights, ids: Array) -> Array:
            ys, _ = weights["rnn"](self.encode(weights, ids[:-1]))
            return np.sum(cross_entropy(weights["head"](ys[-1]), ids[-1]))

        description = translate(
            "the loss of predicting the last character, {character}, from those before it",
            character=repr(text[-1]),
        )
        unseen = frozenset(text) - set(self.meta["vocabulary"])
        return FlowCase(loss, (self.weights, self.ids(text)[:, None]), list(text[:-1]), description, unseen)


MODELS = (TextModel,)


class TextTask(Task):
    """Trains on the first 90% of a text, and validates on the rest."""

    model: TextModel
    unit = "characters"

    def __init__(self, text: str, choices: Choices, earlier: Earlier = FROM_SCRATCH) -> None:
        points = _code_points(text)
        if len(points) < SHORTEST:
            size = f"has only {len(points)} characters" if len(points) else "is empty"
            raise ValueError(
                f"the text {size}; training needs at least {SHORTEST}, and thousands to learn much"
            )
        self.start, split = earlier.start, len(points) * 9 // 10
        meta, self.is_rare = _vocabulary(points[:split], self.start)
        wanted = _default_settings(split) | choices
        window = min(wanted["window"], split - 1)
        fitting = {"window": window, "batch": min(wanted["batch"], math.ceil(split / window))}
        self.model = TextModel(Settings(**wanted | fitting), meta)
        self.training, self.validation = np.split(self.model.ids(text), [split])
        self.ending = "".join(map(chr, points[-_FLOW_LENGTH:])).rstrip().rjust(2)
        self.fingerprint = fingerprint(points)
        self.steps_per_epoch = math.ceil(split / (fitting["batch"] * window))

        distinct = np.count_nonzero(np.bincount(self.training))
        notes = [f"{len(points):,} characters, {distinct:,} distinct; the last 10% validate"]
        if self.start and (added := len(meta["vocabulary"]) - len(self.start.meta["vocabulary"])):
            notes.append(f"the vocabulary gains {counted(added, 'new character')}")
        for name, value in fitting.items():
            if choices.get(name, value) != value:
                notes.append(f"the text is too short for {option(name, choices[name])}, so it is {value}")
        self.notes = notes

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """Random weights whose read-out already predicts the letter frequencies; or the earlier model's."""
        weights = self.model.fresh_weights(rng)
        if self.start is not None:
            return self._with_new_characters(self.start.weights, weights)
        bias = self.model.log_frequencies().astype(np.float32)
        return weights | {"head": weights["head"].replace(bias=bias)}

    def _with_new_characters(self, earlier: Weights, fresh: Weights) -> Weights:
        """The earlier model's weights, with rows for the characters that it lacks.

        A new character gets a fresh embedding, and a constant logit at which it is about as likely as it is
        frequent. Among the old characters, the odds stay as they were.
        """
        head, size = earlier["head"], len(self.model.meta["vocabulary"])
        old = len(head.bias)
        table = grown(earlier["embedding"].weight, size, fresh["embedding"].weight[old:])
        embedding = earlier["embedding"].replace(weight=table)
        ys, _ = earlier["rnn"](embedding(self.training[:_SHORTEST_STRETCH, None]))
        usual_normalizer = np.mean(logsumexp(head(ys), axis=-1))
        frequencies = self.model.log_frequencies()
        new_logits = usual_normalizer + frequencies[old:] - np.logaddexp.reduce(frequencies[:old])
        head = head.replace(weight=grown(head.weight, size), bias=grown(head.bias, size, new_logits))
        return earlier | {"embedding": embedding, "head": head}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Rows read on from evenly spaced places, which shift each epoch, in the text taken as a ring."""
        rows, window, size = self.model.settings.batch, self.model.settings.window, len(self.training)
        ids = self.training.copy()
        # Half of the rare characters stand in for unseen ones, so that the model learns to expect those.
        rare = np.flatnonzero(self.is_rare[ids])
        ids[rare[rng.random(len(rare)) < 0.5]] = UNKNOWN
        places = rng.integers(size) + np.arange(rows) * size // rows + np.arange(window + 1)[:, None]
        for step in range(self.steps_per_epoch):
            stretch = ids[(places + step * window) % size]
            arrays = {"inputs": stretch[:-1], "targets": stretch[1:]}
            yield Batch(arrays, {}, np.full(rows, window), fresh=step == 0)

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, PyTree]:
        """The cross-entropy summed over the batch's characters, and the state for the next window."""
        losses, state = self.model.losses(weights, batch["inputs"], batch["targets"], state, batch.rng)
        return np.sum(losses), state

    def validate(self, weights: Weights, world: World) -> Score:
        """The score of these weights on the last tenth of the text, by which the best epoch is chosen."""
        return self.model.score(weights, self.validation, world)

    def flow_example(self, model: Model) -> FlowCase:
        """The loss on the text's last character, whose gradient the report follows back in time."""
        return model.flow_case(self.ending)


def _code_points(text: str) -> np.ndarray:
    """The Unicode code points of the text in NFC, in which a Hangul syllable is one character."""
    return np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le", "surrogatepass"), "<u4")


def _vocabulary(points: np.ndarray, start: Model | None) -> tuple[Meta, np.ndarray]:
    """The model's meta for a training text, and for each id whether its character is new and occurs once.

    An earlier model's characters keep their ids, and new ones follow them.
    """
    tally = np.bincount(points)
    counts = {chr(point): int(tally[point]) for point in np.flatnonzero(tally)}
    earlier = dict.fromkeys(start.meta["vocabulary"][1:] if start else ())
    characters = [*earlier, *(character for character in counts if character not in earlier)]
    is_rare = [character not in earlier and counts[character] == 1 for character in characters]
    meta = {
        "vocabulary": ["", *characters],
        # Characters seen once tell how often unknown ones will come (Good and Turing's estimate).
        "counts": [max(1, sum(is_rare)), *(counts.get(character, 1) for character in characters)],
        "embedding": start.meta["embedding"] if start else EMBEDDING,
    }
    return meta, np.array([False, *is_rare])


def _default_settings(characters: int) -> Choices:
    """The defaults for a text of that length: a short one gets more passes, smaller batches and dropout."""
    is_short = characters < 50_000
    return {
        "cell": "lstm",
        "hidden": 128,
        "layers": 1 if is_short else 2,
        "epochs": min(max(round(5e6 / characters), 2), 15 if characters > 10_000 else 40),
        "batch": min(max(characters // 5000, 8), 50),
        "window": 50,
        "lr": 0.008,
        "dropout": 0.3 if is_short else 0.2 if characters < 500_000 else 0.0,
        "patience": 5,
    }


def read_text(source: Source) -> str:
    """A file's text, which must not be blank."""
    text = source.text()
    if not text.strip():
        raise ValueError(f"{source.path} is empty")
    return text


def built_in_text() -> str:
    """Gives a text to try training on, which needs no download.

    Returns:
        The language reference that every Python carries for ``help()``, without its drawn tables.

    Examples:
        >>> from loopgrad.tasks.text import built_in_text
        >>> len(built_in_text()) > 100_000
        True
    """
    from pydoc_data.topics import topics

    text = "\n".join(dict.fromkeys(topics.values()))  # Some topics repeat others.
    return re.sub(r"(?m)^ *(\||\+[-=]).*\n", "", text)


def train_text(text: str, **options: Unpack[TrainOptions]) -> Run[TextModel]:
    """Trains a model of the next character on the first 90% of a text, and validates it on the rest.

    Args:
        text: At least 20 characters; thousands, to learn much.
        **options: The settings and outputs that all tasks share; see ``TrainOptions``.

    Returns:
        The run, with the trained ``model`` and its validation ``score`` in nats per character.

    Raises:
        ValueError: If the text is too short, or an option is wrong.
        FloatingPointError: If the loss or its gradient stops being finite.

    Examples:
        >>> from loopgrad.tasks.text import train_text
        >>> run = train_text("abc" * 100, hidden=16, epochs=30)
        >>> run.model.sample("ab", 4, temperature=0)
        'cabc'
    """
    return train(functools.partial(TextTask, text), MODELS, **options)
