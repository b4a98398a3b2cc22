import unicodedata

import numpy as np
import pytest

from loopgrad.readers import as_table
from loopgrad.tasks.sequences import Examples, SequencesTask, train_sequences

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
    with pytest.raises(ValueError, match="which of title, body holds the texts with --text"):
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
