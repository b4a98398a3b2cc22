"""Cells that may or may not stand for a missing value."""

from pathlib import Path

import numpy as np
import pytest

from loopgrad.readers import as_table, read_table
from loopgrad.readers.cleaning import cleaned, cleaned_like
from loopgrad.readers.features import choose_features, feature_matrix
from loopgrad.readers.levels import find_levels
from loopgrad.tasks.table import train_table

TEMPERATURES = np.round(np.linspace(-12, 90, 400), 1)
PRICES = np.round(np.linspace(5, 120, 400), 2)


def matrix(table, name):
    features, _, _ = choose_features(table, [table.column(name)], np.ones(len(table), bool))
    return feature_matrix(table, features)


def test_dashes_among_a_few_numbers_are_missing():
    rain = matrix(cleaned(read_table(Path(__file__).parent / "files" / "dashes.csv")), "rain")
    assert np.isnan(rain).sum() == 39 and rain[:4].tolist() == [[0.6], [0], [0.6], [0]]


@pytest.mark.parametrize("placeholder", ["----", "--.-", "***", "///", "n.d.", "No data"])
def test_other_placeholders_are_missing_too(placeholder):
    rain = matrix(as_table({"rain": ["0", "0.5", placeholder] * 10}), "rain")
    np.testing.assert_array_equal(rain[:3], [[0], [0.5], [np.nan]])


def test_marks_without_numbers_stay_categories():
    assert matrix(as_table({"stars": ["*", "**", "***"] * 10}), "stars").shape == (30, 3)


def test_null_is_a_label_beside_a_word_and_numbers():
    labels = ["null", "free", "2.5", "3.5"]
    model = train_table(np.arange(80.0) % 4, labels * 20, epochs=1).model
    assert sorted(model.labels) == sorted(labels)


def test_na_among_labels_that_are_all_numbers_is_missing():
    table = as_table({"y": ["0", "1", "NA"] * 20})
    assert find_levels(table, table.column(), labels=True) == ["0", "1"]


@pytest.mark.parametrize(
    "values, code, rows",
    [
        (TEMPERATURES, -99, 1),
        (TEMPERATURES, -99.9, 30),
        (TEMPERATURES * 12, -999, 1),
        (PRICES, 999, 75),
        (PRICES, 999.99, 75),
        (PRICES * 10, 9999, 75),
        (PRICES, 999, 1),
    ],
)
def test_a_doubtful_code_is_asked_about_and_either_answer_is_kept(values, code, rows):
    table = as_table({"v": np.r_[values[:200], [code] * rows, values[200:]]})
    for unrelated in ([], ["NA"]):
        with pytest.raises(ValueError, match=f"--missing {code} "):
            cleaned(table, unrelated)
    for answer, blanks in ((code, rows), (f"v={code}", rows), ("", 0), ("v=", 0)):
        plans = cleaned(table, [answer]).cleaning
        assert np.isnan(cleaned_like(table, plans).column().numbers).sum() == blanks


def test_all_doubts_are_asked_at_once_and_may_have_different_answers():
    table = as_table({"t": np.r_[TEMPERATURES, -99], "price": np.r_[PRICES[:326], [999] * 75]})
    with pytest.raises(ValueError, match="'t' has -99 in 1 row; column 'price' has 999 in 75 rows"):
        cleaned(table)
    assert [np.isnan(c.numbers).sum() for c in cleaned(table, ["-99", "price="]).columns] == [1, 0]


def test_the_end_of_a_long_tail_is_no_doubt():
    values = np.r_[-99, -70, -45, -30, np.arange(-10, 10)]
    np.testing.assert_array_equal(cleaned(as_table(values)).column().numbers, values)
