from pathlib import Path

import pytest

import loopgrad

SHIPPED = Path(loopgrad.__file__).parent / "notebooks"
NAMES = ["1-backpropagation", "2-through-time", "3-vanishing-gradient"]


@pytest.mark.parametrize(
    ("options", "language", "suffix"),
    [("", "en", ".ipynb"), ("--language ko", "ko", ".ipynb"), ("--solutions", "en", "-solutions.ipynb")],
)
def test_the_notebooks_are_written_to_a_new_folder(command, tmp_path, options, language, suffix):
    assert command(f"notebooks class/week1 {options}").status == 0
    written = {path.name: path.read_bytes() for path in (tmp_path / "class" / "week1").iterdir()}
    assert written == {name + suffix: (SHIPPED / language / (name + suffix)).read_bytes() for name in NAMES}


def test_a_students_work_is_kept(command, tmp_path):
    (tmp_path / "2-through-time.ipynb").write_text("my answers")
    result = command("notebooks .")
    assert result.status == 0 and "Kept 2-through-time.ipynb" in result.err
    assert (tmp_path / "2-through-time.ipynb").read_text() == "my answers"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("line", "words"), [("new --language fr", "must be en or ko, not 'fr'"), ("file", "file is a file")]
)
def test_bad_arguments_write_nothing(command, tmp_path, line, words):
    (tmp_path / "file").touch()
    result = command(f"notebooks {line}")
    assert result.status == 1 and words in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
