import pickle

import numpy as np
import pytest

from loopgrad.readers import as_table
from loopgrad.tasks.columns import choose_features, feature_matrix
from loopgrad.tasks.levels import find_levels
from loopgrad.tasks.table import train_table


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
        ("--target grams", "too many to be classes"),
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
