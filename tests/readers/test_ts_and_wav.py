import numpy as np
import pytest

from loopgrad.readers import Sound, read_ts, read_wav
from loopgrad.readers.wav import sound_bytes

HEAD = "# a comment\n@problemName Toy\n@classLabel true Up Down\n@data\n"


@pytest.fixture
def ts(tmp_path):
    def read(text):
        (tmp_path / "a.ts").write_text(text)
        return read_ts(tmp_path / "a.ts")

    return read


def test_channels_lengths_and_missing_values(ts):
    cases = ts(HEAD + "1,2,3:4,?,6:Up\r\n\n7,8,?:9,10,NaN:down\n")
    assert cases.labels == ["Up", "Down"]
    np.testing.assert_array_equal(cases.sequences[0], [[1, 4], [2, np.nan], [3, 6]])
    np.testing.assert_array_equal(cases.sequences[1], [[7, 9], [8, 10]])


def test_time_stamps_and_no_labels(ts):
    cases = ts(
        "@timeStamps true\n@classLabel false\n@DATA\n(2020-01-01 10:00:00,1.5),(2020-01-01 11:00:00,2)\n"
    )
    assert cases.labels is None
    assert cases.sequences[0].tolist() == [[1.5], [2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD, "no cases"),
        ("1,2:Up\n", "line 1.*above @data"),
        (HEAD + "1,x:Up\n", "line 5: 'x' is not a number"),
        (HEAD + "1,2:Up\n1,2:3,4:Up\n", "line 6 has 2 channels"),
        (HEAD + "1,2:Up\n1,2", "line 6 ends in '1,2'"),
        (HEAD + "1,inf:Up\n", "infinite"),
        ("@targetLabel true\n@data\n1,2:3,4\n", "one number to predict"),
    ],
)
def test_a_broken_ts_file_names_the_cause(ts, text, message):
    with pytest.raises(ValueError, match=message):
        ts(text)


@pytest.mark.parametrize(("subtype", "error"), [("PCM_16", 2**-15), ("PCM_24", 2**-23), ("FLOAT", 1e-7)])
def test_every_depth_has_full_scale_at_one(tmp_path, subtype, error):
    samples = np.random.default_rng(0).uniform(-0.9, 0.9, (50, 2))
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", samples, 48_000, subtype)
    sound = read_wav(tmp_path / "a.wav")
    assert sound.rate == 48_000
    np.testing.assert_allclose(sound.samples, samples, atol=error)


def test_written_sound_is_not_clipped(tmp_path):
    (tmp_path / "a.wav").write_bytes(sound_bytes(Sound(np.float32([[1.5], [-2]]), 8000)))
    assert read_wav(tmp_path / "a.wav").samples.tolist() == [[1.5], [-2]]


@pytest.mark.parametrize(
    ("samples", "message"),
    [(None, "cannot be read as sound"), ([], "no samples"), ([0, np.nan], "not a finite")],
)
def test_broken_sound_names_the_cause(tmp_path, samples, message):
    content = (
        b"not sound" if samples is None else sound_bytes(Sound(np.float32(samples).reshape(-1, 1), 8000))
    )
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_wav(tmp_path / "a.wav")


def test_cases_without_labels_may_end_in_a_colon(ts):
    cases = ts("@classLabel false\n@data\n1,2:3,4:\n5,6:7,8:\n")
    assert cases.labels is None and cases.sequences[1].tolist() == [[5, 7], [6, 8]]
