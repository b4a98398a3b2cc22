import unicodedata

import numpy as np
import pytest

from loopgrad.readers import as_table
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.sequences import Examples, SequencesTask, kernels, train_sequences

SMALL = "--out m --hidden 8 --lr 0.03 --json"


def ramps(count, seed=0):
    """Only the order of the values tells up from down."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(["up", "down"], count)
    cases = [np.sort(rng.standard_normal((rng.integers(5, 12), 2)), axis=0) for _ in labels]
    return [case if label == "up" else case[::-1] for case, label in zip(cases, labels)], labels


def write_ts(path, cases, labels):
    lines = [":".join(",".join(map(str, channel)) for channel in case.T) for case in cases]
    head = "@classLabel true up down\n@data\n"
    path.write_text(head + "".join(f"{line}:{label}\n" for line, label in zip(lines, labels)))


def reviews(count):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, count)
    fillers = ["".join(rng.choice(list("abc "), rng.integers(3, 9))) for _ in labels]
    return [f"x{filler} {['별로', '좋다'][label]}" for filler, label in zip(fillers, labels)], labels


@pytest.mark.slow
def test_a_ts_file(command, predict, tmp_path):
    write_ts(tmp_path / "a.ts", *ramps(60))
    cases, labels = ramps(20, seed=1)
    cases[0][2, 1] = np.nan
    write_ts(tmp_path / "b.ts", cases, labels)
    assert command(f"train sequences a.ts --epochs 8 {SMALL}").json["value"] == 1
    assert command("evaluate m b.ts --json").json["value"] == 1
    assert predict("b.ts")["prediction"] == list(labels)
    write_ts(tmp_path / "c.ts", [case[:, :1] for case in cases], labels)
    assert "have 1 channel, but the model reads 2" in command("predict m c.ts").err


@pytest.mark.slow
def test_a_table_of_texts(command, write, predict):
    texts, labels = reviews(100)
    write("a.csv", {"label": labels, "text": texts, "id": np.arange(100) * 7})
    assert command(f"train sequences a.csv --epochs 8 {SMALL}").json["value"] == 1
    new = [unicodedata.normalize("NFD", "좋다"), "=☃ 별로", ""]
    write("b.csv", {"id": [1, 2, 3], "text": new})
    columns = predict("b.csv")
    assert (columns["id"], columns["prediction"][:2]) == (["1", "2", "3"], ["1", "0"])
    assert columns["text"][1] == "'=☃ 별로"


def test_a_case_gets_the_same_answer_alone_and_among_longer_ones():
    cases, labels = ramps(30)
    model = train_sequences(cases, labels, hidden=8, epochs=1).model
    alone = [model.forward(model.weights, case[:, None].astype(np.float32))[0][0] for case in cases[:4]]
    np.testing.assert_allclose(model.probabilities(cases)[:4], alone, atol=1e-6)


def test_one_long_text_pads_no_other():
    texts, labels = reviews(100)
    examples = Examples([*texts, "a" * 50_000], as_table([*labels, 0]), {})
    task = SequencesTask(examples, {"batch": 32})
    batches = list(task.batches(np.random.default_rng(0)))
    assert len(batches) == task.steps_per_epoch
    assert 50_000 < sum(batch["x"].size for batch in batches) < 52_000


def test_two_text_columns_need_a_choice():
    texts, labels = reviews(40)
    table = as_table({"title": texts, "body": texts, "label": labels})
    with pytest.raises(ValueError, match="which of title, body holds the texts with text="):
        Examples.from_table(table)
    assert Examples.from_table(table, text="body").meta["layout"]["target"] == "label"


@pytest.mark.parametrize(
    ("cases", "labels", "message"),
    [
        ([[1.0], [2.0]], [0], "2 sequences but 1 labels"),
        ([[1.0], []], [0, 1], "sequence 1 has the shape"),
        ([[1.0], [np.inf]], [0, 1], "infinite"),
        ([[1.0]] * 4, [0] * 4, "two classes are needed"),
    ],
)
def test_mistakes_name_the_cause(cases, labels, message):
    with pytest.raises(ValueError, match=message):
        train_sequences(cases, labels)


def waves(count, seed=0):
    """Noisy waves of any phase, (cases, 1, 40), and their frequencies."""
    rng = np.random.default_rng(seed)
    frequency, phase = rng.uniform(0.3, 1.2, (count, 1, 1)), rng.uniform(0, 7, (count, 1, 1))
    return np.sin(frequency * np.arange(40) + phase) + 0.1 * rng.standard_normal(
        (count, 1, 40)
    ), frequency.ravel()


@pytest.mark.slow
def test_an_array_in_aeons_layout_is_a_question():
    (x, frequency), (new, other) = waves(40), waves(40, seed=1)
    for cases in (x, [case[:, : 30 + i % 5] for i, case in enumerate(x)]):
        with pytest.raises(ValueError, match=r"1 channel of \d+ steps, as in aeon.*channels_first=True"):
            train_sequences(cases, frequency > 0.75)
    # One epoch of a small net learns nothing, so this is the convolutions' work.
    model = train_sequences(x, frequency > 0.75, channels_first=True, hidden=4, epochs=1).model
    assert model.evaluate(new, other > 0.75).value >= 0.9
    with pytest.raises(ValueError, match=r"40 channels, but the model reads 1; each is \(channels, steps\)"):
        model.predict(new.transpose(0, 2, 1))


def test_kernel_features_are_those_of_plain_convolutions():
    rng, lengths = np.random.default_rng(0), np.array([20, 7])
    xs = rng.standard_normal((20, 2, 3)).astype(np.float32)
    drawn = kernels.draw(xs, lengths, [1, 3], rng)
    found = kernels.features(drawn, [1, 3], xs, lengths).reshape(2, 2, 2 * kernels.LEVELS + 1, -1)
    for row, T in enumerate(lengths):
        x = np.pad(xs[:T, row] @ drawn["mix"][1], [(12, 12), (0, 0)])
        responses = np.array([x[t : t + 25 : 3].ravel() @ drawn["kernels"][1] for t in range(T)])
        above = np.clip(responses[:, None] - drawn["levels"][1], 0, 1)
        early = np.tensordot((T - 1 - 2 * np.arange(T)) / (T + 1), above, 1) / T
        expected = [*above.mean(axis=0), *early, responses.max(axis=0).clip(0) / kernels.STEEPNESS]
        np.testing.assert_allclose(found[row, 1], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ts", "csv"])
def test_measurements_give_a_regression(command, write, predict, tmp_path, form):
    (x, frequency), (new, other) = waves(60), waves(20, seed=1)
    for name, cases, targets in (("a", x[:, 0], frequency), ("b", new[:, 0], other), ("c", new[:, 0], [])):
        lines = [f"{','.join(map(str, case))}:{y}" for case, y in zip(cases, [*targets] or [""] * 20)]
        (tmp_path / f"{name}.ts").write_text("\n".join(["@targetLabel true", "@data", *lines]))
        extra = {"speed": targets, "batch": [7] * len(cases)} if len(targets) else {}
        write(f"{name}.csv", extra | {f"v{t}": column for t, column in enumerate(cases.T)})
    options = "--target speed --ignore batch" * (form == "csv")
    assert command(f"train sequences a.{form} {options} --epochs 2 {SMALL}").json["metric"] == "rmse"
    score = command(f"evaluate m b.{form} --json").json
    errors = np.array(predict(f"c.{form}")["prediction"], float) - other
    assert score["value"] == pytest.approx(np.sqrt(np.mean(errors**2)), 1e-4)
    assert score["value"] < 0.4 * score["baseline"]
    assert "the recurrent net's prediction" in command(f"flow m b.{form}").out


def test_a_number_for_each_text(command, write, predict):
    texts, labels = reviews(100)
    stars = 2 + 2 * labels + np.random.default_rng(0).uniform(-0.2, 0.2, 100)
    write("a.csv", {"text": texts, "stars": [-999, *stars[1:]]})
    assert command(f"train sequences a.csv --epochs 12 {SMALL}").json["value"] < 0.4
    assert command("evaluate m a.csv --json").json["count"] == 99
    assert np.allclose(np.array(predict("a.csv")["prediction"], float), stars, atol=0.9)


@pytest.mark.slow
def test_a_model_comes_whole_from_its_file_and_resumes(tmp_path):
    cases, labels = ramps(30)
    options = {"out": tmp_path / "m", "hidden": 4}
    model = train_sequences(cases, labels, epochs=1, **options).model
    np.testing.assert_array_equal(load_model(tmp_path / "m").probabilities(cases), model.probabilities(cases))
    resumed = train_sequences(cases, labels, epochs=2, resume=True, **options)
    assert len(resumed.history) == 2 and resumed.model.evaluate(cases, labels).value == 1


def test_a_model_without_convolutions_is_small_and_resumes(command, tmp_path):
    write_ts(tmp_path / "a.ts", *ramps(60))
    trained = command(f"train sequences a.ts --no-convolutions --epochs 8 {SMALL}").json
    assert trained["value"] == 1 and "net_share" not in trained
    assert command("train sequences a.ts --out m --resume --epochs 9 --json").json["epochs"] == 9
    assert not load_model("m").fitted and command("evaluate m a.ts --json").json["value"] == 1
