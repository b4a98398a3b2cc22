import numpy as np
import pytest

from loopgrad.readers import read_wav
from loopgrad.tasks.audio import train_audio
from loopgrad.tasks.audio.alignment import measure_delay
from loopgrad.tasks.model_file import load_model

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
    soundfile.write(tmp_path / "short.wav", target[:2999:-1], 8000)
    for line, message in {
        "train audio in.wav fast.wav": "8000 Hz for the input and 16000 Hz for the target",
        "train audio in.wav short.wav": "6,000 samples of input and 3,000 of target",
        "predict m fast.wav": "sampled at 16000 Hz",
        "predict m out.wav": "has 1 channel, but the model reads 2",
        "train audio in.wav out.wav --delay 6000": "within the recordings",
        "predict m in.wav --out o.mp4": "written as .wav, .flac",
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
    monkeypatch.setattr("loopgrad.tasks.audio.model.CHUNK", 333)
    np.testing.assert_allclose(model.predict(inputs), whole, atol=1e-6)


def test_integer_samples_are_refused():
    with pytest.raises(ValueError, match="divide 16-bit integers"):
        train_audio(np.zeros(3000, np.int16), np.zeros(3000, np.int16))


def plucks(count=12_000):
    """Decaying notes: mostly periodic, with little above a few harmonics."""
    rng, t = np.random.default_rng(0), np.arange(count)
    pitch = rng.uniform(0.02, 0.1, 1 + count // 1500)[t // 1500]
    return 0.3 * np.exp(-(t % 1500) / 500) * sum(np.sin(k * pitch * t) / k for k in (1, 2, 3))


def late(x, delay):
    return np.r_[np.zeros(delay), x] if delay >= 0 else x[-delay:]


@pytest.mark.quick_cases(9)
@pytest.mark.parametrize("delay", [0, 64, -13, 2500])
@pytest.mark.parametrize(
    "through",
    [
        lambda x: np.tanh(4 * x),
        lambda x: -np.tanh(40 * x),
        lambda x: 0.5 * x + 0.7 * late(x, 700)[: len(x)],
    ],
    ids=["drive", "inverted fuzz", "louder echo"],
)
def test_the_delay_is_where_the_response_starts(through, delay):
    assert measure_delay(plucks(), late(through(plucks()), delay), 8000) == pytest.approx(delay, abs=1)


def test_no_delay_is_made_up():
    tone, noise = np.sin(np.arange(60_000) / 7), np.random.default_rng(0).standard_normal(12_000)
    for sound, target in [(tone, np.tanh(3 * tone)), (plucks(), noise), (plucks(), 0 * noise)]:
        assert measure_delay(sound, target, 8000) is None


def test_recordings_are_lined_up_and_equal_channels_are_one(command, tmp_path):
    sound = effect()[0][:, 0]
    target = np.tanh(4 * sound) / 2
    files = {"in": np.c_[sound, sound], "mono": sound, "lead": late(target, -13), "loud": 9 * sound}
    files["lag"] = np.tile(np.r_[late(target, 64), np.zeros(300)][:, None], 2)
    for name, samples in files.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 8000, "FLOAT")
    options = "--hidden 8 --window 32 --batch 8 --lr 0.03 --json"
    trained = command(f"train audio in.wav lag.wav --out m --epochs 10 {options}")
    assert trained.json["delay"] == 64 and trained.json["value"] < 0.005
    assert "lags by 64 samples" in trained.err and "controls" not in trained.err
    for pair, delay in {"in.wav lag.wav": 64, "mono.wav lead.wav": -13}.items():
        score = command(f"evaluate m {pair} --json").json
        assert score["delay"] == delay and score["value"] < 0.005
    kept = command(f"train audio in.wav lead.wav --delay 0 --epochs 1 {options}").json
    assert kept["delay"] == 0 and kept["value"] > 0.9

    assert "clipped" not in command("predict m in.wav --out o.flac").err
    assert (tmp_path / "o.flac").read_bytes()[:4] == b"fLaC"
    np.testing.assert_allclose(read_wav(tmp_path / "o.flac").samples[:, 0], target, atol=0.1)
    assert "are clipped" in command("predict m loud.wav --out loud.FLAC").err


def low_pass(x, samples):
    """A smooth filter, whose response begins at once but creeps in over some samples."""
    t = np.arange(1, 12 * samples)
    response = t**3 * np.exp(-t / samples)
    return np.convolve(x, response / response.sum())[: len(x)]


@pytest.mark.quick_cases(8)
@pytest.mark.parametrize("delay", [0, 64, -30])
@pytest.mark.parametrize(
    "through",
    [
        lambda x: np.convolve(np.tanh(4 * x), 0.7 ** np.arange(30))[: len(x)],
        lambda x: low_pass(x, 2),
        lambda x: np.tanh(30 * low_pass(x, 1)),
        lambda x: low_pass(np.tanh(30 * x), 1),
    ],
    ids=["drive then decay", "filter", "filter then fuzz", "fuzz then filter"],
)
def test_no_more_delay_is_removed_than_there_is(through, delay):
    found = measure_delay(plucks(), late(through(plucks()), delay), 8000)
    assert found == 0 if delay == 0 else delay - 8 <= found <= delay


@pytest.mark.parametrize("delay", [0, 64])
def test_no_more_delay_is_removed_from_an_amplifier_than_there_is(data, delay):
    sound, target = (read_wav(data(f"audio/amp-{name}.wav")).samples[:, 0] for name in ("input", "target"))
    assert max(0, delay - 6) <= measure_delay(sound, late(target, delay), 8000) <= delay


@pytest.mark.parametrize(("sound_level", "target_level"), [(1, 1 / 50), (1, 1e-5), (1 / 50, 1), (1e-5, 1e-5)])
def test_the_recording_levels_do_not_matter(sound_level, target_level, tmp_path):
    sound = effect()[0][:, 0]
    recordings = sound_level * sound, target_level * np.tanh(8 * sound) / 4
    run = train_audio(*recordings, epochs=10, lr=0.03, out=tmp_path / "m", **SMALL)
    errors = load_model(tmp_path / "m").predict(recordings[0])[:, 0] - recordings[1]
    assert max(run.score.value, np.mean(errors**2) / np.mean(recordings[1] ** 2)) < 0.005
    assert run.score.baseline == pytest.approx(0.0496, abs=0.001)
