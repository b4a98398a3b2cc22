"""The next character of a text, learned by truncated BPTT with the state carried on."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from loopgrad import nn
from loopgrad.autodiff import scan
from loopgrad.functions import cross_entropy, softmax
from loopgrad.parallel import World
from loopgrad.readers.source import Source
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.run import Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

UNKNOWN = 0
"""The id of every character that training did not see."""
SHORTEST = 20
EMBEDDING = 64
# A text is scored as up to _STREAMS stretches side by side, each with _WARM_UP characters of context.
_STREAMS, _STRETCH, _WARM_UP, _CHUNK = 48, 2000, 100, 4096
_FLOW_LENGTH = 300


def train_text(text: str, **options: Any) -> Run:
    """Trains on the first 90% of ``text`` and validates on the rest. ``options`` are those of ``train``."""
    return train(functools.partial(TextTask, text), MODELS, **options)


def built_in_text() -> str:
    """The language reference that every Python carries for ``help()``, without its drawn tables."""
    from pydoc_data.topics import topics

    text = "\n".join(dict.fromkeys(topics.values()))  # Some topics repeat others.
    return re.sub(r"(?m)^ *(\||\+[-=]).*\n", "", text)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le", "surrogatepass"), "<u4")


class TextModel(Model):
    """``meta`` has, for each id, its character in ``vocabulary`` ("" for the unknown) and its ``counts``."""

    kind = "text"

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        size, width = len(self.meta["vocabulary"]), self.meta["embedding"]
        return {
            "embedding": nn.Embedding(size, width, rng=rng),
            "rnn": self.settings.recurrent(width, rng),
            "head": nn.Linear(self.settings.hidden, size, rng=rng),
        }

    def encode(self, weights: Weights, inputs: Any) -> Any:
        return weights["embedding"](inputs)

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        return softmax(weights["head"](ys))

    def example_input(self) -> np.ndarray:
        return np.ones((3, 2), np.int64)

    def ids(self, text: str) -> np.ndarray:
        known = np.array([ord(character) for character in self.meta["vocabulary"][1:]])
        table = np.full(0x110000, UNKNOWN, np.int32)
        table[known] = np.arange(1, len(known) + 1)
        return table[_code_points(text)]

    def log_frequencies(self) -> np.ndarray:
        counts = np.array(self.meta["counts"], float)
        return np.log(counts / counts.sum())

    def losses(
        self,
        weights: Weights,
        inputs: Any,
        targets: Any,
        state: Any = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Any, Any]:
        """Each target's loss, ``(T, B)``, and the state after. Given an ``rng``, rows get dropout masks.

        All is one scan, so that the look-up, the read-out and the loss are compiled too.
        """
        rnn, rows, rate = weights["rnn"], inputs.shape[1], self.settings.dropout
        sizes = [rnn.input_size] + [rnn.hidden_size] * rnn.num_layers if rate and rng is not None else []
        masks = [nn.dropout(np.ones((rows, size), np.float32), rate, rng) for size in sizes]

        def step(state: Any, ids: Any) -> tuple[Any, Any]:
            x = weights["embedding"](ids[0])
            state, y = rnn.step(state, x * masks[0] if masks else x, masks[1:])
            return state, cross_entropy(weights["head"](y), ids[1])

        state, losses = scan(step, rnn.cell_states(rows) if state is None else state, (inputs, targets))
        return losses, state

    def evaluate(self, text: str) -> Score:
        """The mean loss of every character but the first."""
        return self.score(self.weights, self.ids(text), World())

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        if target is not None or last is not None:
            raise ValueError(
                "a text model is scored on the whole of one file: --last and TARGET do not apply"
            )
        return self.evaluate(read_text(source))

    def score(self, weights: Weights, ids: np.ndarray, world: World) -> Score:
        count = len(ids) - 1
        if count < 1:
            raise ValueError("scoring needs at least two characters: one to read and one to predict")
        streams = min(max(1, count // _STRETCH), _STREAMS)
        edges = np.linspace(0, count, streams + 1).astype(int)
        firsts, ends = edges[:-1][world.rows(streams)], edges[1:][world.rows(streams)]
        starts = np.maximum(firsts - _WARM_UP, 0)
        total, state, steps = 0.0, None, int((ends - starts).max(initial=0))
        for step in range(0, steps, _CHUNK):
            places = starts + np.arange(step, min(step + _CHUNK, steps))[:, None]
            inputs, targets = ids.take([places, places + 1], mode="clip")
            losses, state = self.losses(weights, inputs, targets, state)
            total += losses[(firsts <= places) & (places < ends)].sum(dtype=np.float64)
        counts = np.bincount(ids[1:], minlength=len(self.meta["vocabulary"]))
        unseen = int(counts[UNKNOWN])
        return Score(
            "nats_per_char",
            float(world.sum(np.float64(total))) / count,
            float(-(counts * self.log_frequencies()).sum() / count),
            count,
            "letter frequencies",
            extra={"unseen": unseen},
            remarks=[f"{unseen:,} of them were not seen in training, and count as one unknown"]
            * bool(unseen),
        )

    def sample(
        self, prompt: str = "", length: int = 500, temperature: float = 0.8, seed: int | None = None
    ) -> str:
        """``length`` characters that follow ``prompt``. At temperature 0 each is the likeliest."""
        return "".join(self.characters(prompt, length, temperature, seed))

    def characters(self, prompt: str, length: int, temperature: float, seed: int | None) -> Iterator[str]:
        """As ``sample``, one character at a time."""
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if length < 0 or (seed or 0) < 0:
            raise ValueError("length and seed must be 0 or more")
        vocabulary = self.meta["vocabulary"]
        start = "\n" if "\n" in vocabulary else vocabulary[1 + int(np.argmax(self.meta["counts"][1:]))]
        return self._draw(self.ids(prompt or start), length, temperature, np.random.default_rng(seed))

    def _draw(
        self, ids: np.ndarray, length: int, temperature: float, rng: np.random.Generator
    ) -> Iterator[str]:
        weights, state = self.weights, self.weights["rnn"].cell_states(1)
        for _ in range(length):
            with np.errstate(all="ignore"):
                for read in ids[:, None]:
                    state, y = weights["rnn"].step(state, weights["embedding"](read))
                known = weights["head"](y)[0, 1:]
            if not np.isfinite(known).all():
                raise FloatingPointError("the model's scores became NaN or infinite while sampling")
            # The largest of scores plus Gumbel noise is a draw from their softmax, at any temperature.
            ids = 1 + np.argmax(known + temperature * rng.gumbel(size=len(known)), keepdims=True)
            yield self.meta["vocabulary"][ids[0]]

    def flow_case(self, source: str | Source) -> FlowCase:
        text = unicodedata.normalize("NFC", source if isinstance(source, str) else read_text(source).rstrip())
        text = text if isinstance(source, str) else text[-_FLOW_LENGTH:]
        if len(text) < 2:
            raise ValueError("gradient flow needs at least two characters: one to read and one to predict")

        def loss(weights: Weights, ids: np.ndarray) -> Any:
            ys, _ = weights["rnn"](self.encode(weights, ids[:-1]))
            return np.sum(cross_entropy(weights["head"](ys[-1]), ids[-1]))

        description = f"the loss of predicting the last character, {text[-1]!r}, from those before it"
        unseen = frozenset(text) - set(self.meta["vocabulary"])
        return FlowCase(loss, (self.weights, self.ids(text)[:, None]), list(text[:-1]), description, unseen)


def read_text(source: Source) -> str:
    text = source.text()
    if not text.strip():
        raise ValueError(f"{source.path} is empty")
    return text


def recipe(characters: int) -> dict[str, Any]:
    """Default settings by the text's length: a short one gets more passes, smaller batches and dropout."""
    short = characters < 50_000
    return {
        "cell": "lstm",
        "hidden": 128,
        "layers": 1 if short else 2,
        "epochs": min(max(round(5e6 / characters), 2), 15 if characters > 10_000 else 40),
        "batch": min(max(characters // 5000, 8), 50),
        "window": 50,
        "lr": 0.008,
        "dropout": 0.3 if short else 0.2 if characters < 500_000 else 0.0,
        "patience": 5,
    }


MODELS = (TextModel,)


class TextTask(Task):
    model: TextModel
    unit = "characters"

    def __init__(self, text: str, choices: dict[str, Any], earlier: Earlier = FROM_SCRATCH) -> None:
        points = _code_points(text)
        if len(points) < SHORTEST:
            size = f"has only {len(points)} characters" if len(points) else "is empty"
            raise ValueError(
                f"the text {size}; training needs at least {SHORTEST}, and thousands to learn much"
            )
        split = len(points) * 9 // 10
        tally = np.bincount(points[:split])
        known = np.flatnonzero(tally)
        self.rare = np.concatenate([[False], tally[known] == 1])
        meta = {
            "vocabulary": ["", *map(chr, known)],
            # Characters seen once tell how often new ones will come (Good and Turing's estimate).
            "counts": [max(1, int(self.rare.sum())), *tally[known].tolist()],
            "embedding": EMBEDDING,
        }
        wanted = recipe(split) | choices
        window = min(wanted["window"], split - 1)
        fitted = {"window": window, "batch": min(wanted["batch"], math.ceil(split / window))}
        self.model = TextModel(Settings(**wanted | fitted), meta)
        self.training, self.validation = np.split(self.model.ids(text), [split])
        self.ending = "".join(map(chr, points[-_FLOW_LENGTH:])).rstrip().rjust(2)
        self.fingerprint = fingerprint(points)
        self.steps_per_epoch = math.ceil(split / (fitted["batch"] * window))
        self.notes = [
            f"{len(points):,} characters, {len(known):,} distinct; the last 10% validate",
            *(
                f"the text is too short for --{name} {choices[name]}, so it is {size}"
                for name, size in fitted.items()
                if choices.get(name, size) != size
            ),
        ]

    def first_weights(self, rng: np.random.Generator) -> Weights:
        weights = self.model.fresh_weights(rng)
        return weights | {
            "head": weights["head"].replace(bias=self.model.log_frequencies().astype(np.float32))
        }

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Rows read on from evenly spaced places, which shift each epoch, in the text taken as a ring."""
        rows, window, size = self.model.settings.batch, self.model.settings.window, len(self.training)
        ids = self.training.copy()
        # Rare characters sometimes stand in for unseen ones, so that the model learns to expect those.
        rare = np.flatnonzero(self.rare[ids])
        ids[rare[rng.random(len(rare)) < 0.5]] = UNKNOWN
        places = rng.integers(size) + np.arange(rows) * size // rows + np.arange(window + 1)[:, None]
        for step in range(self.steps_per_epoch):
            stretch = ids[(places + step * window) % size]
            yield Batch(
                {"inputs": stretch[:-1], "targets": stretch[1:]}, {}, np.full(rows, window), step == 0
            )

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        losses, state = self.model.losses(weights, batch["inputs"], batch["targets"], state, batch.rng)
        return np.sum(losses), state

    def validate(self, weights: Weights, world: World) -> Score:
        return self.model.score(weights, self.validation, world)

    def flow_example(self, model: Model) -> FlowCase:
        return model.flow_case(self.ending)
