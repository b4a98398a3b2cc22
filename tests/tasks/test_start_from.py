"""``--from`` and ``start_from=``: new data update an earlier model."""

from pathlib import Path

import numpy as np
import pytest

from loopgrad import pytree
from loopgrad.tasks.audio import train_audio
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.run import Watcher
from loopgrad.tasks.sequences import train_sequences
from loopgrad.tasks.table import train_table
from loopgrad.tasks.text import train_text

HERE = Path(__file__).parent
FROZEN = {"epochs": 1, "lr": 1e-12}  # The result is the model that training starts with.


def fruit(count, seed, kinds=("apple", "pear"), colours=("red", "green")):
    """The weight tells the first two kinds apart, and only the colour tells a third."""
    rng = np.random.default_rng(seed)
    kind = np.arange(count) % len(kinds)
    rng.shuffle(kind)
    colour = np.where(kind == 2, colours[-1], rng.choice(colours[:2], count))
    weight = np.round(100 + 50 * (kind == 1) + rng.normal(0, 5, count), 1)
    return {"colour": colour, "weight": weight, "kind": np.array(kinds)[kind]}


def test_a_table_gains_a_class_and_a_category_and_keeps_its_columns(command, write, predict):
    old, new = fruit(60, 0), fruit(90, 1, ("apple", "pear", "lemon"), ("red", "green", "yellow"))
    write("old.csv", {"kind": old["kind"], "shelf": old["weight"]} | old)
    write("new.csv", new | {"price": new["weight"]})
    assert (
        command("train table old.csv --target kind --ignore shelf --hidden 8 --epochs 40 --out old").status
        == 0
    )
    before = Path("old").read_bytes()
    result = command("train table new.csv --from old --lr 0.03 --out m")
    assert all(
        words in result.err for words in ("new to the model: lemon", "model: yellow", "price: left out")
    )
    assert predict("new.csv")["prediction"] == list(new["kind"])
    model = load_model("m")
    assert model.meta["inputs"] == ["colour=green", "colour=red", "colour=yellow", "weight"]
    assert (model.settings.hidden, model.settings.epochs, Path("old").read_bytes()) == (8, 40, before)


@pytest.mark.parametrize("hidden", [0, 4])
def test_a_grown_table_model_starts_with_the_earlier_answers(hidden):
    old, new = fruit(60, 0), fruit(60, 1, ("apple", "pear", "lemon"), ("red", "green", "yellow"))
    old["weight"][::7] = np.nan
    first = train_table(old, hidden=hidden, epochs=10).model
    chances = train_table(new, start_from=first, **FROZEN).model.probabilities(old)[:, :2]
    np.testing.assert_allclose(
        chances / chances.sum(axis=1, keepdims=True), first.probabilities(old), atol=1e-5
    )


def test_rows_of_one_class_update_a_model_with_a_warning():
    class Notes(Watcher):
        def start(self, task, epochs_done):
            self.notes = task.notes

    first, watcher = train_table(fruit(60, 0), epochs=10).model, Notes()
    model = train_table(fruit(10, 1, ("PEAR",)), start_from=first, watcher=watcher).model
    assert model.labels.tolist() == ["apple", "pear"] and any("may forget" in note for note in watcher.notes)


def test_labels_may_be_given_apart_in_one_run_and_as_a_column_in_the_other():
    rows = fruit(60, 0)
    features = {name: rows[name] for name in ("colour", "weight")}
    apart, together = train_table(features, rows["kind"], epochs=20), train_table(rows, epochs=20)
    for run in (
        train_table(rows, target="kind", start_from=apart.model, epochs=1),
        train_table(features, rows["kind"], start_from=together.model, epochs=1),
    ):
        assert run.model.evaluate(features, rows["kind"]).value == 1


def test_a_few_rows_shift_a_regression_without_undoing_it():
    rng = np.random.default_rng(0)
    x, slopes = rng.standard_normal((420, 20)), rng.standard_normal(20)
    y = x @ slopes + rng.normal(0, 0.1, 420)
    first = train_table(x[:300], y[:300], epochs=1).model
    updated = train_table(x[300:312], y[300:312] + 5, start_from=first).model
    alone = train_table(x[300:312], y[300:312] + 5, epochs=1).model
    errors = [model.evaluate(x[320:], y[320:] + 5).value for model in (updated, alone, first)]
    assert errors[0] < 0.3 < 2 < min(errors[1:])


def test_new_codes_for_missing_values_and_other_units(command, write):
    write("old.csv", fruit(60, 0))
    new = fruit(60, 1)
    write("coded.csv", new | {"weight": np.where(np.arange(60) % 6, new["weight"], 5)})
    write("kilos.csv", new | {"weight": new["weight"] * 1000})
    command("train table old.csv --epochs 1 --out old")
    assert (
        "5.0 is taken as missing"
        in command("train table coded.csv --from old --missing weight=5 --out m").err
    )
    assert np.isnan(load_model("m").matrix({"colour": ["red"], "weight": [5]})[0, -1])
    assert "weight: far from the earlier model's values" in command("train table kilos.csv --from old").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("table a.csv --hidden 3", "--hidden is 3 here, but 0 in the model of --from"),
        ("table a.csv --target colour", "--target is colour here, but kind"),
        ("table a.csv --regression", "is a classifier; leave --regression out"),
        ("table a.csv --ignore weight", "--ignore names weight"),
        ("table b.csv", "lacks the model's column 'weight'"),
        ("table a.csv --out old --force", "is an input"),
        ("table a.csv --out other --resume", "did not start from the model of --from"),
        ("text a.csv", "it is a table model, not a text model"),
    ],
)
def test_what_contradicts_the_earlier_model_is_refused(command, write, line, message):
    rows = fruit(20, 0)
    write("a.csv", rows)
    write("b.csv", {name: rows[name] for name in ("colour", "kind")})
    command("train table a.csv --epochs 1 --out old")
    Path("other").write_bytes(before := Path("old").read_bytes())
    result = command(f"train {line} --from old")
    assert result.status == 1 and message in result.err
    assert Path("old").read_bytes() == Path("other").read_bytes() == before


def test_an_update_resumes_to_the_bit_without_the_earlier_file(tmp_path):
    class Stop(Watcher):
        def epoch(self, epoch, is_best, path):
            if epoch.number == 1:
                raise KeyboardInterrupt

    x = np.random.default_rng(0).standard_normal((80, 2))
    train_table(x[:40], x[:40, 0] ** 2, hidden=4, epochs=3, out=tmp_path / "old")
    new, options = (x[40:], x[40:, 1] ** 2), {"start_from": tmp_path / "old"}
    whole = train_table(*new, **options).model
    with pytest.raises(KeyboardInterrupt):
        train_table(*new, out=tmp_path / "m", watcher=Stop(), **options)
    (tmp_path / "old").unlink()
    resumed = train_table(*new, out=tmp_path / "m", resume=True).model
    np.testing.assert_equal(*(pytree.leaves((m.weights, m.fitted)) for m in (resumed, whole)))


@pytest.mark.slow
def test_a_text_model_starts_as_it_was_and_learns_new_characters():
    first = train_text("abc" * 200, hidden=16, epochs=20).model
    frozen = train_text("ab나다" * 200, start_from=first, **FROZEN).model
    assert frozen.meta["vocabulary"] == ["", "a", "b", "c", "나", "다"]
    before, after = (model.forward(model.weights, first.ids("abca")[:, None])[0] for model in (first, frozen))
    np.testing.assert_allclose(after[..., :4] / after[..., :4].sum(axis=-1, keepdims=True), before, atol=1e-5)
    assert 0.25 < after[..., 4:].sum(axis=-1).mean() < 0.75
    assert train_text("ab나다" * 200, start_from=first, epochs=40).model.sample("ab", 6, 0) == "나다ab나다"


@pytest.mark.slow
def test_labelled_texts_gain_a_class_in_another_script(command, write, predict):
    def reviews(words):
        labels = np.arange(60) % len(words)
        return {
            "label": np.array(list(words))[labels],
            "text": [f"{list(words.values())[k]} {i}" for i, k in enumerate(labels)],
        }

    write("old.csv", reviews({"yes": "good", "no": "bad"}))
    write("new.csv", new := reviews({"yes": "good", "no": "bad", "maybe": "글쎄"}))
    command("train sequences old.csv --hidden 8 --lr 0.03 --epochs 15 --out old")
    assert "gains 2 new characters" in command("train sequences new.csv --from old --out m").err
    assert predict("new.csv")["prediction"] == list(new["label"])
    assert "--text is label here" in command("train sequences new.csv --from old --text label").err


def waves(frequencies, seed):
    rng = np.random.default_rng(seed)
    return [np.sin(f * np.arange(24) + rng.uniform(0, 6)) for f in frequencies]


@pytest.mark.slow
def test_convolutions_keep_their_kernels_and_learn_a_new_class():
    names, speeds = np.array(["slow", "fast", "faster"]), np.array([0.3, 1.0, 2.0])
    old, new = np.arange(30) % 2, np.arange(30) % 3
    first = train_sequences(waves(speeds[old], 0), names[old], hidden=4, epochs=2).model
    model = train_sequences(waves(speeds[new], 1), names[new], start_from=first).model
    np.testing.assert_array_equal(model.fitted["kernels"], first.fitted["kernels"])
    assert model.evaluate(waves(speeds[new], 2), names[new]).value == 1
    with pytest.raises(ValueError, match="has convolutions; leave convolutions=False out"):
        train_sequences(waves(speeds[new], 1), names[new], start_from=first, convolutions=False)
    with pytest.raises(ValueError, match="reads sequences of numbers"):
        train_sequences(["a", "b"] * 5, names[old[:10]], start_from=first)


@pytest.mark.slow
def test_a_regression_on_sequences_keeps_its_predictions_about_a_new_mean():
    speeds = np.linspace(0.3, 2, 40)
    first = train_sequences(waves(speeds, 0), speeds, hidden=4, epochs=2).model
    model = train_sequences(waves(speeds[-10:], 1), speeds[-10:], start_from=first, **FROZEN).model
    assert model.meta["target_mean"] > 1.7 and model.evaluate(waves(speeds, 2), speeds).value < 0.15


def test_an_audio_model_follows_a_new_delay_and_level():
    sound = np.random.default_rng(0).uniform(-0.3, 0.3, 6000)
    target, small = np.tanh(4 * sound) / 2, {"hidden": 8, "window": 32, "lr": 0.03}
    first = train_audio(sound, target, 8000, epochs=10, **small)
    run = train_audio(sound, np.r_[np.zeros(40), target / 50], 8000, start_from=first.model, **FROZEN)
    assert run.model.meta["delay"] == 40 and run.score.value < 2 * first.score.value < 0.01
    with pytest.raises(ValueError, match="sampled at 16000 Hz, but the model at 8000"):
        train_audio(sound, target, 16_000, start_from=first.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "files"),
    [
        ("text", "format-1/text", "format-2/text.txt"),
        ("table", "format-1/fruit", "format-1/fruit.csv"),
        ("sequences", "format-1/reviews", "format-1/reviews.csv"),
        ("sequences", "format-1/signals", "format-1/signals.ts"),
        ("audio", "format-1/dry", "format-1/dry.wav format-1/wet.wav"),
        ("table", "format-2/table-classes", "format-2/fruit.csv"),
        ("table", "format-2/table-regression", "format-2/fruit.csv"),
        ("sequences", "format-2/texts-regression", "format-2/reviews.csv"),
        ("sequences", "format-2/signals", "format-2/signals.ts"),
        ("audio", "format-2/audio", "format-2/dry.wav format-2/wet.wav"),
    ],
)
def test_files_of_earlier_releases_are_a_start(command, kind, model, files):
    model, files = HERE / f"{model}.safetensors", [HERE / file for file in files.split()]
    result = command(f"train {kind} --epochs 1 --lr 1e-12 --out m --from", model, *files)
    assert result.status == 0, result.err
    after, before = (command("evaluate --json", path, *files).json for path in ("m", model))
    score, after, before = after["metric"], after["value"], before["value"]
    assert after >= 0.95 * before if score == "accuracy" else after <= 1.05 * before
