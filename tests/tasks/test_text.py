import collections
import math
import pickle
import unicodedata

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.tasks.text import UNKNOWN, TextTask, built_in_text, train_text

SMALL = {"cell": "gru", "hidden": 16, "layers": 1, "batch": 8, "window": 16, "lr": 0.02, "dropout": 0.0}


@pytest.fixture(scope="module")
def run(text):
    return train_text(text, epochs=4, **SMALL)


def test_it_learns_the_language(run, text):
    # Three choices of three in each line are all the surprise that there is.
    least = 3 * math.log(3) * text.count("\n") / len(text)
    assert least * 0.9 < run.score.value < least * 1.5
    assert set(run.model.sample("the cat", 200, temperature=0.3, seed=1).splitlines()[1:-1]) <= set(
        text.splitlines()
    )


def test_the_score_is_of_the_last_tenth_and_the_baseline_is_letter_frequencies(run, text):
    split = len(text) * 9 // 10
    counts = collections.Counter(text[:split])
    assert run.score == run.model.evaluate(text[split:])
    assert run.score.count == len(text) - split - 1
    baseline = np.mean([-math.log(counts[character] / split) for character in text[split + 1 :]])
    assert run.score.baseline == pytest.approx(baseline, abs=1e-3)


def test_scoring_in_stretches_equals_reading_straight_through(run, text):
    model, ids = run.model, run.model.ids(text * 2)
    probabilities, _ = model.forward(model.weights, ids[:-1, None])
    straight = -np.log(probabilities[np.arange(len(ids) - 1), 0, ids[1:]]).mean(dtype=float)
    assert model.evaluate(text * 2).value == pytest.approx(straight, rel=1e-5)


def test_decomposed_hangul_is_the_same_text(run, text):
    decomposed = unicodedata.normalize("NFD", text)
    assert decomposed != text
    assert TextTask(decomposed, {}).fingerprint == TextTask(text, {}).fingerprint
    assert run.model.evaluate(decomposed) == run.model.evaluate(text)


def test_unseen_characters_have_a_place_but_are_never_written(run):
    assert run.model.ids("a😀")[1] == UNKNOWN
    score = run.model.evaluate("the 😀 eats Ω")
    assert math.isfinite(score.value) and math.isfinite(score.baseline) and score.extra["unseen"] == 2
    assert len(run.model.sample("😀", 300, temperature=1000, seed=0)) == 300


def test_validation_does_not_reach_the_vocabulary(text):
    assert "Ω" not in TextTask(text + "Ω", {}).model.meta["vocabulary"]


def test_samples_are_drawn_from_the_models_probabilities(run):
    model = run.model
    expected = model.forward(model.weights, model.ids("a dog ")[:, None])[0][-1, 0] ** (1 / 3)
    expected[UNKNOWN] = 0
    drawn = "".join(model.sample("a dog ", 1, temperature=3, seed=seed) for seed in range(400))
    shares = np.bincount(model.ids(drawn), minlength=len(expected)) / 400
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.06)
    assert model.sample("a", 30, temperature=0, seed=1) == model.sample("a", 30, temperature=0, seed=2)


def test_rows_read_on_from_batch_to_batch_and_cover_the_text():
    task = TextTask("".join(map(chr, range(0x4E00, 0x4E00 + 500))) * 2 + "a" * 112, SMALL)
    batches = list(task.batches(np.random.default_rng(0)))
    inputs, targets = (np.concatenate([batch[name] for batch in batches]) for name in ("inputs", "targets"))
    assert [batch.fresh for batch in batches] == [True] + [False] * (task.steps_per_epoch - 1)
    np.testing.assert_array_equal(inputs[1:], targets[:-1])
    assert np.bincount(targets.ravel())[1:].min() == 2 and targets.max() == 500


def test_a_run_pickles(run, text):
    twin = pickle.loads(pickle.dumps(run))
    assert twin.history == run.history and twin.model.evaluate(text) == run.model.evaluate(text)


def test_the_flow_case_is_the_last_characters_loss(run):
    model, case = run.model, run.model.flow_case("나는 밥을")
    probabilities, _ = model.forward(model.weights, model.ids("나는 밥")[:, None])
    value, _ = lg.value_and_grad(case.loss)(*case.args)
    assert value == pytest.approx(-math.log(probabilities[-1, 0, model.ids("을")[0]]), abs=1e-5)
    assert case.labels == list("나는 밥")


@pytest.mark.slow
def test_the_shortest_text_trains_whatever_the_sizes():
    run = train_text("abcd" * 5, epochs=1, **SMALL | {"batch": 10**9, "window": 10**9})
    assert (run.model.settings.batch, run.model.settings.window, run.score.count) == (2, 17, 1)


def test_every_python_has_text():
    assert len(built_in_text()) > 100_000
