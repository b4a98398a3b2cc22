"""The first release wrote the files in format-1, predictions included. Never write them again."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from loopgrad.tasks.model_file import Checkpoint, load_model, write

FOLDER = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(("name", "rmse"), [("shops", 107.21778), ("months", 0.563355)])
def test_a_first_format_model_predicts_and_scores_as_it_did(command, name, rmse):
    files = FOLDER / f"{name}.safetensors", FOLDER / f"{name}.csv"
    now = list(csv.reader(io.StringIO(command("predict", *files).out)))
    then = list(csv.reader(io.StringIO((FOLDER / f"{name}-predicted.csv").read_text())))
    assert now[0] == then[0] and [row[:-1] for row in now] == [row[:-1] for row in then]
    np.testing.assert_allclose(*([float(row[-1]) for row in rows[1:]] for rows in (now, then)), rtol=1e-5)
    assert command("evaluate", *files, "--last", 9, "--json").json["value"] == pytest.approx(rmse, rel=1e-4)


def test_a_first_format_model_exports_and_flows_but_does_not_resume(command):
    write("m", load_model(FOLDER / "months.safetensors"), Checkpoint("", [], 0, {}))
    assert command("export m m.onnx").status == command("flow m", FOLDER / "months.csv").status == 0
    assert "earlier release" in command("train series", FOLDER / "months.csv", "--out", "m", "--resume").err
