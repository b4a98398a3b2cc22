"""The first release wrote the files in format-1, predictions included. Never write them again."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.readers import read_wav
from loopgrad.tasks.file_format import Checkpoint, write_file
from loopgrad.tasks.model_file import load_model

FOLDER = Path(__file__).parent / "format-1"


@pytest.mark.parametrize(("name", "rmse"), [("shops", 107.21778), ("months", 0.563355)])
def test_a_first_format_model_predicts_and_scores_as_it_did(command, name, rmse):
    files = FOLDER / f"{name}.safetensors", FOLDER / f"{name}.csv"
    now = list(csv.reader(io.StringIO(command("predict", *files).out)))
    then = list(csv.reader(io.StringIO((FOLDER / f"{name}-predicted.csv").read_text())))
    assert now[0] == then[0] and [row[:-1] for row in now] == [row[:-1] for row in then]
    np.testing.assert_allclose(*([float(row[-1]) for row in rows[1:]] for rows in (now, then)), rtol=1e-5)
    assert command("evaluate", *files, "--last", 9, "--json").json["value"] == pytest.approx(rmse, rel=1e-4)


@pytest.mark.slow
def test_a_first_format_model_exports_and_flows_but_does_not_resume(command):
    write_file("m", load_model(FOLDER / "months.safetensors").stored(), Checkpoint("", [], 0, {}))
    assert command("export m m.onnx").status == command("flow m", FOLDER / "months.csv").status == 0
    assert "earlier release" in command("train series", FOLDER / "months.csv", "--out", "m", "--resume").err


@pytest.mark.parametrize(
    ("file", "accuracy", "loss"),
    [("fruit.csv", 0.4, 1.079951), ("reviews.csv", 1, 0.608309), ("signals.ts", 0.45, 0.707081)],
)
def test_a_first_format_classifier_predicts_and_scores_as_it_did(command, file, accuracy, loss):
    data = FOLDER / file
    model = data.with_suffix(".safetensors")
    now = np.array(list(csv.reader(io.StringIO(command("predict", model, data).out))))
    then = (FOLDER / f"{data.stem}-predicted.csv").read_text("utf-8")
    then = np.array(list(csv.reader(io.StringIO(then))))
    chances = np.char.startswith(then[0], "p(")
    assert now[0].tolist() == then[0].tolist() and now[:, ~chances].tolist() == then[:, ~chances].tolist()
    np.testing.assert_allclose(now[1:, chances].astype(float), then[1:, chances].astype(float), rtol=1e-5)
    score = command("evaluate", model, data, "--json").json
    assert (score["value"], score["cross_entropy"]) == pytest.approx((accuracy, loss), rel=1e-5)


def test_a_first_format_audio_model_keeps_its_equal_channels_and_its_delay(command, tmp_path):
    pytest.importorskip("soundfile")
    model, dry = FOLDER / "dry.safetensors", FOLDER / "dry.wav"
    command("predict", model, dry, "--out", "now.wav")
    now, then = read_wav(tmp_path / "now.wav"), read_wav(FOLDER / "dry-predicted.wav")
    np.testing.assert_allclose(now.samples, then.samples, atol=1e-6)
    score = command("evaluate", model, dry, FOLDER / "wet.wav", "--json").json
    assert score["value"] == pytest.approx(1.62612, rel=1e-5)


def test_layers_that_the_first_release_saved_run_as_they_did():
    path, xs = FOLDER / "saved.safetensors", np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 1, 2)
    layers = {"gru": lg.nn.GRU(2, 3, rng=7), "lstm": lg.nn.LSTM(2, 3, 2, bidirectional=True, rng=7)}
    for nest in (lg.load(path), lg.load(path, like=layers | {"more": [np.zeros(3, int), (0.0, None)]})):
        assert [nest[name](xs)[0].sum() for name in layers] == pytest.approx([-3.64194, -0.2519015], rel=1e-4)
        assert nest["more"][0].tolist() == [0, 1, 2] and nest["more"][1] == (0.5, None)
