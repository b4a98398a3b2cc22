"""What the commands make of columns that are easy to misread."""

import subprocess
import sys
import time

import numpy as np
import pytest

from loopgrad.cli import progress
from loopgrad.runtime import activity
from loopgrad.tasks.table import train_table

KIND = np.arange(90) % 3
X = np.round(KIND * 4 + np.random.default_rng(0).uniform(0, 1, 90), 2)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "labels", [["AS", "EU", "NA"], ["1.1", "1.10", "1.2"], ["01", "1", "2"], ["full", "null", "part"]]
)
def test_a_label_is_text(command, write, predict, labels):
    write("a.csv", {"x": X, "y": np.array(labels)[KIND]})
    assert command("train table a.csv --out m --epochs 60").status == 0
    assert predict("a.csv")["prediction"] == list(np.array(labels)[KIND])


def test_a_rare_or_named_missing_label_is_no_class():
    labels = np.array(["male", "female", "NA"])
    assert len(train_table(X, labels[np.r_[KIND[:-2] % 2, 2, 2]], epochs=1).model.labels) == 2
    assert len(train_table(X, labels[KIND], missing=["NA"], epochs=1).model.labels) == 2


@pytest.mark.parametrize("unit", ["{} kg", "{}°C", "{} m/s", "{}m2", "{} sq ft", "USD {}"])
def test_numbers_with_one_unit_are_numbers(unit):
    model = train_table({"w": [unit.format(x) for x in X], "y": KIND}, epochs=1).model
    assert model.matrix({"w": [unit.format(1.5), "2"]}).tolist() == [[1.5], [2]]
    with pytest.raises(ValueError, match="where a number should be"):
        model.matrix({"w": ["3 lb"]})


def test_numbers_in_several_units_are_asked_about():
    data = {"w": [f"{x} {'kg' if x > 3 else 'g'}" for x in X], "x": X, "y": KIND}
    with pytest.raises(ValueError, match=r"several units \(g, kg\).*--ignore"):
        train_table(data, epochs=1)
    assert train_table(data, ignore=["w"], epochs=1).model.meta["inputs"] == ["x"]


@pytest.mark.parametrize("word", ["unknown", "not asked"])
def test_numbers_that_are_mostly_unknown_are_numbers(word):
    model = train_table({"age": np.where(KIND, word, X), "y": KIND}, epochs=1).model
    np.testing.assert_array_equal(model.matrix({"age": ["7.5", word]}), [[7.5], [np.nan]])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("big, huge", [(3000, 6000), (1e5, 3e5)])
def test_far_values_that_training_saw_are_told_apart(big, huge):
    rng = np.random.default_rng(0)
    amounts = np.r_[rng.uniform(10, 120, 3000), np.repeat([big, huge], 20) * rng.uniform(0.97, 1.03, 40)]
    model = train_table(amounts, ["ok"] * 3000 + ["big"] * 20 + ["huge"] * 20).model
    assert model.predict([50, big, huge]).tolist() == ["ok", "big", "huge"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("first", [True, False])
def test_rows_of_numbers_are_sequences(command, predict, tmp_path, first):
    cases = X[:, None] + np.linspace(0, 0.1, 8)
    cases[::2, -2:] = np.nan
    np.savetxt(tmp_path / "a.tsv", np.c_[KIND, cases] if first else np.c_[cases, KIND], "%g", "\t")
    np.savetxt(tmp_path / "b.tsv", cases, "%g", "\t")
    assert "sequences of 6 to 8 steps" in command("train sequences a.tsv --out m --hidden 8 --epochs 2").err
    assert command("evaluate m a.tsv --json").json["count"] == 90
    assert predict("a.tsv") == predict("b.tsv")


def test_a_label_of_texts_may_be_named_as_missing(command, write):
    write("a.csv", {"text": [f"at {x} or so" for x in X], "y": np.array(["EU", "AS", "NA"])[KIND]})
    assert "2 classes (AS, EU)" in command("train sequences a.csv --hidden 4 --epochs 1 --missing NA").err


def test_an_option_given_twice_is_refused(command):
    assert "--target is given 2 times" in command("train table a.csv --target x --target=y").err
    assert "a.csv" in command("train table a.csv --ignore x --ignore y").err


def test_a_silent_command_says_what_it_is_doing(monkeypatch):
    said = []
    monkeypatch.setattr(progress, "say", said.append)
    monkeypatch.setattr(progress, "_FIRST_SIGN", 0)
    with progress.signs_of_life("Predicting"):
        for item in activity.tracked(range(4), "Reading a.csv", 4):
            while item == 1 and not said:
                time.sleep(0.01)
    assert said[0].startswith("Reading a.csv: 25%") and not activity.under_way


@pytest.mark.slow
def test_the_command_starts_without_pandas():
    check = "import sys, loopgrad.cli; assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
