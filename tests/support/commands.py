import json
from dataclasses import dataclass

import numpy as np
import pytest

from loopgrad.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def overridden(words):
    """The words without the training settings that a later one changes."""
    settings = ("--cell", "--hidden", "--layers", "--epochs", "--batch", "--window", "--out")
    early = [i for i, word in enumerate(words) if word in settings and word in words[i + 1 :]]
    return [word for i, word in enumerate(words) if i not in early and i - 1 not in early]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs ``loopgrad ...`` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main(overridden([*line.split(), *map(str, more)]))
        result = Result(stop.value.code, *capsys.readouterr())
        assert "Traceback" not in result.err, result.err
        return result

    return run


@pytest.fixture(scope="session")
def text():
    """Sentences whose words are quick to learn, in two scripts."""
    rng = np.random.default_rng(0)
    choices = [("the cat", "a dog", "나는"), ("sees", "eats", "밥을"), ("fish.", "birds.", "먹는다.")]
    return "".join(" ".join(rng.choice(words) for words in choices) + "\n" for _ in range(300))


@pytest.fixture
def text_file(text, tmp_path):
    (tmp_path / "in.txt").write_text(text, encoding="utf-8")
    return tmp_path / "in.txt"
