from html.parser import HTMLParser

import numpy as np
import pytest

from loopgrad.readers import Sound
from loopgrad.readers.wav import sound_bytes

pytest.importorskip("matplotlib")
MARKUP = "<script>$x^$</script> 값"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("task", "headings"),
    [
        ("table classes.csv", ["Confusion matrix", MARKUP]),
        ("table classes.csv --target x", ["Predictions on the validation part", "RMSE"]),
        ("sequences classes.csv --target x", ["Predictions on the validation part", "Gradient flow"]),
        ("sequences classes.csv", ["Confusion matrix", "Gradient flow", MARKUP]),
        ("series series.csv --horizon 3", ["Forecasts", "forecast from the end", MARKUP]),
        ("audio a.wav a.wav --window 16", ["Waveform", "Gradient flow"]),
        ("text classes.csv", ["Gradient flow"]),
    ],
)
def test_a_report_shows_the_task_and_keeps_users_text_as_text(command, write, tmp_path, task, headings):
    x = np.random.default_rng(0).standard_normal(2500) / 4
    texts = [f"{MARKUP} {value}" for value in x[:60]]
    write("classes.csv", {"x": x[:60], "text": texts, "y": np.where(x[:60] > 0, MARKUP, "b")})
    write("series.csv", {"day": np.datetime64("2024-01-01") + np.arange(60).astype("m8[D]"), MARKUP: x[:60]})
    (tmp_path / "a.wav").write_bytes(sound_bytes(Sound(x[:, None], 8000)))
    result = command(f"train {task} --hidden 8 --layers 1 --epochs 2 --out m --report r.html")
    assert result.status == 0, result.err
    page = Page(tmp_path / "r.html")
    assert all(heading in page.text for heading in ["Learning curve", *headings])
    assert "svg" in page.tags and "script" not in page.tags
    if "Gradient flow" in headings:
        assert command(f"flow m {task.split()[1]}").status == 0
