import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNNABLE = ["tour", "derivatives", "layers", "pytorch-jax", "training", "gradient-flow", "nan", "export"]


@pytest.mark.parametrize("page", ["README.md", *[f"docs/{name}.md" for name in RUNNABLE]])
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert "assert" in code or "check_grad" in code
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *pages]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in pages if f"docs/{page.name}" not in readme]
