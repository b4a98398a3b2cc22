"""Commit 035d606 wrote the files in format-2, predictions and scores included. Never write them again.

Each model was trained with ``--hidden 4 --epochs 2`` and the options in ``expected.json``, which also has
what that release gave when it resumed the model for a third epoch.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import storage
from loopgrad.readers import read_wav
from loopgrad.tasks import model_file

FOLDER = Path(__file__).parent / "format-2"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


def model_and_data(name):
    return [FOLDER / f"{name}.safetensors", *(FOLDER / file for file in EXPECTED[name]["files"])]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_opens_whole(name):
    path = FOLDER / f"{name}.safetensors"
    model, checkpoint = model_file.read(path)
    arrays, metadata = storage.read_arrays(path)
    opened = {"weights": model.weights, "fitted": model.fitted, "resume": checkpoint.arrays}
    np.testing.assert_equal(storage.named_arrays(opened), arrays)
    assert json.loads(metadata["meta"]).items() <= model.meta.items()
    assert json.loads(metadata["settings"]).items() <= vars(model.settings).items()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_scores_as_it_did(command, name):
    score = command("evaluate --json", *model_and_data(name)).json
    expected = EXPECTED[name]["score"], EXPECTED[name]["baseline"]
    assert (score["value"], score["baseline"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in ("text", "audio")])
def test_a_model_predicts_the_table_that_it_did(command, name):
    now = list(csv.reader(io.StringIO(command("predict", *model_and_data(name)).out)))
    then = list(csv.reader(io.StringIO((FOLDER / f"{name}-predicted.csv").read_text("utf-8"))))
    assert now[0] == then[0] and len(now) == len(then)
    for new, old in zip(np.ravel(now), np.ravel(then), strict=True):
        assert new == old or float(new) == pytest.approx(float(old), rel=1e-4, abs=1e-6)


def test_a_text_model_writes_what_it_did():
    model = model_file.load_model(FOLDER / "text.safetensors")
    assert model.sample("to b", 20, 0.8, seed=1) == EXPECTED["text"]["sample"]


def test_an_audio_model_plays_what_it_did(command):
    command("predict --out now.wav", *model_and_data("audio")[:2])
    now, then = read_wav("now.wav"), read_wav(FOLDER / "audio-predicted.wav")
    np.testing.assert_allclose(now.samples, then.samples, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_model_resumes_as_it_did(command, name):
    (model, *data), expected = model_and_data(name), EXPECTED[name]
    shutil.copyfile(model, "m")
    result = command(f"train {expected['kind']} {expected['options']} --epochs 3 --out m --resume", *data)
    assert result.status == 0, result.err
    last = model_file.read("m")[1].history[-1]
    assert (last.number, last.train_loss) == (3, pytest.approx(expected["third_epoch_loss"], rel=1e-3))
    score = command("evaluate m --json", *data).json
    assert score["value"] == pytest.approx(expected["resumed_score"], rel=1e-3)


def test_saved_layers_run_as_they_did():
    saved = lg.load(FOLDER / "saved.safetensors")
    xs = np.linspace(-1, 1, 10, dtype=np.float32).reshape(5, 1, 2)
    assert [saved[name](xs)[0].sum() for name in ("gru", "lstm")] == pytest.approx(
        [1.9496148, -0.2928823], rel=1e-4
    )
    np.testing.assert_equal(saved["more"], [np.arange(3), (0.5, None), np.array([1 + 2j, 3j])])
