"""Fixtures that write CSV files, and read what ``loopgrad predict`` prints."""

import csv
import io

import pytest


@pytest.fixture
def write(tmp_path):
    """Writes a dict of columns as a CSV file in the test's folder."""

    def write(name, columns, header=True):
        with open(tmp_path / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns)] * header + list(zip(*columns.values())))

    return write


@pytest.fixture
def predict(command):
    """Runs ``loopgrad predict`` on the model m, and gives the columns that it prints."""

    def predict(file):
        result = command(f"predict m {file}")
        assert result.status == 0, result.err
        names, *rows = csv.reader(io.StringIO(result.out))
        return dict(zip(names, map(list, zip(*rows))))

    return predict
