"""The manual's calls of the training functions pass a type checker, and wrong calls do not."""

import re
from pathlib import Path

import pytest

from tests.test_docs import PYTHON

ROOT = Path(__file__).parents[2]
PAGES = ("tasks", "training", "series", "text")
MISTAKES = """
from loopgrad.tasks.series import train_series
from loopgrad.tasks.table import train_table
from loopgrad.tasks.text import train_text

train_series([1.0, 2.0], hiden=4)
train_text("abc", epochs="4")
train_table([[1.0]], [1]).model.sample()
"""


@pytest.mark.slow
def test_the_documented_calls_pass_mypy(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    sources = {
        page: "\n".join(PYTHON.findall((ROOT / "docs" / f"{page}.md").read_text("utf-8"))) for page in PAGES
    }
    assert "train_series(" in sources["tasks"]
    for name, source in (sources | {"mistakes": MISTAKES}).items():
        (tmp_path / f"page_{name}.py").write_text(f"# mypy: allow-untyped-defs\n{source}", "utf-8")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    report = api.run([str(path) for path in tmp_path.glob("page_*.py")])[0]
    errors = re.findall(r"page_(\w+)\.py:(\d+): error", report)
    assert errors == [("mistakes", line) for line in ("7", "8", "9")], report
