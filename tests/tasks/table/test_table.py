import pickle

import numpy as np
import pytest

from loopgrad.readers import as_table
from loopgrad.readers.features import choose_features, feature_matrix
from loopgrad.readers.levels import find_levels
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.table import TableTask, train_table


@pytest.fixture
def fruit():
    """The label needs both the number and the category. The ids alone would give it away."""
    rng = np.random.default_rng(0)
    kind = np.sort(rng.integers(0, 3, 150))
    return {
        "id": np.arange(150) + 1000,
        "grams": np.round(np.where(kind == 0, 1e5, 3e5) + 1e4 * rng.standard_normal(150)),
        "colour": np.where(kind == 2, "green", rng.choice(["red", "gold"], 150)),
        "fruit": np.array(["=plum", "사과", "pear"])[kind],
    }


def test_train_evaluate_and_predict(command, write, predict, fruit):
    write("a.csv", fruit | {"grams": ["NA", "heavy", *fruit["grams"][2:]]})
    trained = command("train table a.csv --out m --epochs 20 --json")
    assert trained.json["value"] > 0.95 > 0.5 > trained.json["baseline"]
    for line in ("id: left out (an id)", "grams: number, 2 missing", "colour: category", "'heavy' on line 3"):
        assert line in trained.err
    scored = command("evaluate m a.csv --json").json
    assert (scored["count"], scored["metric"]) == (150, "accuracy")
    assert scored["baseline"] == pytest.approx(np.unique(fruit["fruit"], return_counts=True)[1].max() / 150)

    write(
        "b.csv",
        {"Colour": ["GREEN", "red", "blue"], "x": "abc", "grams": [3e5, 3e5, 1e5], "ID": ["007", 8, 9]},
    )
    columns = predict("b.csv")
    assert list(columns) == ["ID", "prediction", "p(=plum)", "p(pear)", "p(사과)"]
    assert columns["ID"] == ["007", "8", "9"]
    assert columns["prediction"] == ["pear", "사과", "'=plum"]
    np.testing.assert_allclose(np.array(list(columns.values())[2:], float).sum(axis=0), 1, rtol=1e-5)
    assert "'blue' on line 4" in command("predict m b.csv").err


def test_predict_guards_files_and_names_absent_columns(command, write, fruit, tmp_path):
    write("a.csv", fruit)
    write("b.csv", {"colour": ["red"], "id": [1]})
    command("train table a.csv --out m --epochs 1")
    assert "lacks the model's column 'grams'" in command("predict m b.csv").err
    assert "is an input" in command("predict m a.csv --out a.csv --force").err
    assert "is an input" in command("predict m a.csv --out m --force").err
    assert "exists" in command("predict m a.csv --out b.csv").err
    assert command("predict m a.csv --out b.csv --force").status == 0
    assert len((tmp_path / "b.csv").read_text("utf-8").splitlines()) == 151


def test_without_a_header_columns_match_by_position(command, write, predict, fruit):
    write("a.csv", {name: fruit[name] for name in ("fruit", "grams", "colour")}, header=False)
    command("train table a.csv --target 1 --out m --epochs 20")
    write("b.csv", {"grams": [3e5], "colour": ["green"]}, header=False)
    assert predict("b.csv")["prediction"] == ["pear"]


def test_a_model_that_learned_nothing_says_so(command, write, fruit):
    write("a.csv", {"x": np.ones(150), "grams": fruit["grams"], "y": ["a"] * 50 + ["b"] * 100})
    assert "no better than the baseline" in command("train table a.csv --ignore grams --epochs 3").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target grams --classes", "too many to be classes"),
        ("--regression", "has no numbers to predict"),
        ("--hidden 16384 --layers 64", "layers × hidden² may be at most"),
        ("--target weight", "no column 'weight'"),
        ("--ignore grams,colour", "no column to learn from"),
        ("--ignore fruit", "both used and ignored"),
    ],
)
def test_mistakes_name_the_cause(command, write, fruit, options, message):
    write("a.csv", fruit)
    result = command(f"train table a.csv {options}")
    assert result.status == 1 and message in result.err


def test_a_hidden_layer_learns_what_a_line_cannot():
    x = np.random.default_rng(0).standard_normal((400, 2))
    y = (x[:, 0] * x[:, 1] > 0).astype(int) * 7
    assert train_table(x, y, epochs=10).score.value < 0.75
    model = pickle.loads(pickle.dumps(train_table(x, y, hidden=16, epochs=30).model))
    assert model.evaluate(x, y).value > 0.9
    assert model.predict([[2, 2], [2, -2]]).tolist() == [7, 0]


@pytest.mark.parametrize("pair", [(0, 1), (False, True), (0.5, 2.0), ("0", "1")])
def test_labels_come_back_as_they_were_given(pair):
    assert train_table([[0], [1]] * 10, list(pair) * 10, epochs=5).model.predict([[0], [1]]).tolist() == list(
        pair
    )


def test_unlabelled_rows_are_noted_and_unknown_labels_count_as_wrong(fruit):
    model = train_table(fruit, epochs=20).model
    score = model.evaluate(fruit | {"fruit": ["", "fig", *fruit["fruit"][2:]]})
    assert (score.count, score.value) == (149, pytest.approx(148 / 149))
    assert len(score.remarks) == 2


def read_as(values):
    table = as_table({"x": list(values)})
    return choose_features(table, table.columns, np.arange(len(table)))[2][0]


@pytest.mark.parametrize(
    ("values", "reading"),
    [
        (range(50), "row counter"),
        ([i for i in range(50) if i % 5 != 4], "row counter"),
        (np.random.default_rng(0).permutation(50), "row counter"),
        ([f"N{i}x" for i in range(50)], "an id"),
        ([f"some words {i}" for i in range(50)], "free text"),
        ([i * i for i in range(50)], "number"),
        ([i % 24 for i in range(240)], "number"),
        ([0, 1] * 25 + ["oops"], "number, 1 missing"),
        ([1, 2, 3, "more"] * 10, "category"),
        (["2024-01-13", "2024-02-01"] * 10, "date"),
        ([""] * 20, "no values"),
    ],
)
def test_how_a_column_is_read(values, reading):
    assert reading in read_as(values)


def test_spellings_of_a_level_are_one_but_short_codes_keep_their_case():
    table = as_table({"a": ["Male", "male", "MALE.", "Male", "5", "5.0"], "b": ["Aa", "AA", "aa"] * 2})
    assert [find_levels(table, column) for column in table.columns] == [["5", "Male"], ["AA", "Aa", "aa"]]
    features = choose_features(table, table.columns[:1], np.arange(6))[0]
    assert feature_matrix(table, features).argmax(axis=1).tolist() == [1, 1, 1, 1, 0, 0]


def test_an_id_is_not_read_as_a_feature_of_a_model_without_names(command, write, predict):
    x = np.random.default_rng(0).standard_normal(40)
    write("a.csv", {"x": x, "z": -x, "y": (x > 0).astype(int)}, header=False)
    assert command("train table a.csv --out m --epochs 2").status == 0
    write("b.csv", {"id": range(40), "x": x, "z": -x})
    assert "the id 'id' would be read as its column 1" in command("predict m b.csv").err
    write("c.csv", {"x": x, "z": -x})
    assert predict("c.csv") == predict("a.csv")


def test_a_column_too_fine_for_float32_is_named(command, write):
    x = np.random.default_rng(0).standard_normal(40)
    write("a.csv", {"fine": 1.7e9 + x, "coarse": 1e4 + x, "y": (x > 0).astype(int)})
    said = command("train table a.csv --out m --epochs 1").err
    assert "'fine' varies only past" in said and "'coarse' varies" not in said


def test_measurements_give_a_regression(command, write, predict, tmp_path):
    a, b, noise = np.random.default_rng(0).uniform(-1, 1, (3, 400))
    y = 3e7 + 30 * a + 20 * b**2 + noise  # a line leaves 6 of this, and float32 would round it to 2
    write("a.csv", {"a": a, "b": b, "y": ["", *y[1:]]})
    trained = command("train table a.csv --out m --epochs 40 --json")
    assert trained.json["metric"] == "rmse" and trained.json["value"] < 0.75
    assert "want of a target: 1 row" in trained.err
    write("b.csv", {"id": range(400), "b": b, "a": a})
    columns, score = predict("b.csv"), command("evaluate m a.csv --json").json
    errors = (np.array(columns["prediction"], float) - y)[1:]
    assert list(columns) == ["id", "prediction"] and score["count"] == 399
    assert score["value"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert score["baseline"] == pytest.approx(y.std(), rel=0.02)
    model = pickle.loads(pickle.dumps(load_model(tmp_path / "m")))
    assert model.predict({"a": [0.5], "b": [0]}) - 3e7 == pytest.approx([15], abs=2)

    write("c.csv", {"a": a, "y": y, "id": range(400)})
    assert "its last column, 'id', is an id" in command("train table c.csv").err


def test_grades_are_a_regression_on_request():
    x = np.repeat(np.arange(5), 10)
    assert train_table(x, 2 * x + 3, classes=False, epochs=1).model.predict([2.5]) == pytest.approx([8], 1e-3)


@pytest.fixture
def room():
    rng = np.random.default_rng(0)
    return {
        "date": (np.datetime64("2024-01-01T00:00") + np.arange(200)).astype(str),
        "warmth": rng.standard_normal(200).cumsum(),
        "damp": rng.standard_normal(200).cumsum(),
        "busy": np.arange(200) // 10 % 2,
    }


@pytest.mark.parametrize("rows", ["in order", "newest first", "shuffled", "undated"])
@pytest.mark.parametrize("target", ["busy", "damp"])
def test_rows_that_follow_one_another_validate_on_the_latest(room, rows, target):
    order = {"newest first": np.arange(200)[::-1], "shuffled": np.random.default_rng(0).permutation(200)}
    order = order.get(rows, np.arange(200))
    data = {name: x[order] for name, x in room.items() if (name, rows) != ("date", "undated")}
    task = TableTask(as_table(data), target, (), {})
    assert sorted(order[task.target.validation]) == list(range(170, 200))


def test_a_class_that_comes_only_at_the_end_still_trains(room):
    task = TableTask(as_table(room | {"busy": np.arange(200) // 180}), None, ["date"], {})
    assert task.target.validation.tolist() == [*range(153, 180), 197, 198, 199]


def test_a_table_that_is_merely_sorted_validates_at_random():
    x, noise = np.linspace(0, 9, 200), np.random.default_rng(0).standard_normal((2, 200))
    for data in (
        {"x": x, "square": x**2, "y": np.sin(x)},
        {"a": x + 0.1 * noise[0], "b": x + 0.1 * noise[1], "y": x},
        {"a": x // 5 + 0.1 * noise[0], "y": x // 5},
    ):
        assert TableTask(as_table(data), None, (), {}).target.validation.min() < 50
