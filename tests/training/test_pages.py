import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["layers.md", "pytorch-jax.md", "training.md"])
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert "assert" in code
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
