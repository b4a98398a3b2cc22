import numpy as np
import pytest

from loopgrad.readers import read_wav
from loopgrad.tasks import audio
from loopgrad.tasks.audio import train_audio

soundfile = pytest.importorskip("soundfile")
SMALL = {"hidden": 8, "window": 32, "batch": 8}


def effect(count=6000):
    """An echo one sample late, whose level follows a control."""
    sound = np.random.default_rng(0).uniform(-0.3, 0.3, count)
    control = 0.5 + 0.5 * np.sin(np.arange(count) / 90)
    return np.stack([sound, control], axis=1), 0.5 * sound + control * np.roll(sound, 1)


def test_train_evaluate_and_predict(command, tmp_path):
    inputs, target = effect()
    soundfile.write(tmp_path / "in.wav", inputs, 8000, "PCM_24")
    soundfile.write(tmp_path / "out.wav", target, 8000, "PCM_16")
    options = "--hidden 8 --window 32 --batch 8 --epochs 15 --lr 0.03"
    assert command(f"train audio in.wav out.wav --out m {options} --json").json["value"] < 0.05
    score = command("evaluate m in.wav out.wav --json").json
    assert "in-predicted.wav" in command("predict m in.wav").err
    predicted = read_wav(tmp_path / "in-predicted.wav")
    assert (predicted.rate, predicted.samples.shape, score["count"]) == (8000, (6000, 1), 6000)
    energy, dry = np.sum(target**2), inputs[:, 0]
    assert score["value"] == pytest.approx(np.sum((predicted.samples[:, 0] - target) ** 2) / energy, rel=1e-2)
    assert score["baseline"] == pytest.approx(1 - (dry @ target) ** 2 / (dry @ dry) / energy, rel=1e-3)

    soundfile.write(tmp_path / "fast.wav", target, 16_000)
    soundfile.write(tmp_path / "short.wav", target[1:], 8000)
    for line, message in {
        "train audio in.wav fast.wav": "8000 Hz for the input and 16000 Hz for the target",
        "train audio in.wav short.wav": "6,000 samples of input and 5,999 of target",
        "predict m fast.wav": "sampled at 16000 Hz",
        "predict m out.wav": "has 1 channel, but the model reads 2",
        "evaluate m in.wav": "two files",
    }.items():
        result = command(line)
        assert result.status == 1 and message in result.err


@pytest.mark.parametrize("silent", [slice(None), slice(0, 3000), slice(4500, None)])
def test_silence_keeps_the_score_finite(silent):
    inputs, target = effect()
    inputs[silent], target[silent] = 0, 0
    run = train_audio(inputs, target, epochs=2, **SMALL)
    assert all(np.isfinite([epoch.train_loss, epoch.score.value]).all() for epoch in run.history)
    assert run.score.value < 2


def test_a_long_recording_is_run_in_pieces_with_the_state_carried(monkeypatch):
    inputs, target = effect(2500)
    model = train_audio(inputs, target, epochs=1, **SMALL).model
    whole = model.predict(inputs)
    monkeypatch.setattr(audio, "CHUNK", 333)
    np.testing.assert_allclose(model.predict(inputs), whole, atol=1e-6)


def test_integer_samples_are_refused():
    with pytest.raises(ValueError, match="divide 16-bit integers"):
        train_audio(np.zeros(3000, np.int16), np.zeros(3000, np.int16))
