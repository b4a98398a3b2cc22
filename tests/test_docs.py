import linecache
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import loopgrad as lg

ROOT = Path(__file__).parents[1]
PYTHON = re.compile(r"^ *```(?:python|py)\b[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    # The Korean tutorials have the code of the English ones, and test_notebooks.py runs it.
    if page.parent.name != "ko" and PYTHON.search(page.read_text(encoding="utf-8"))
]
QUICK_PAGE = (
    "docs/tutorial-circuit.md"  # named, so that a new page cannot bring a slow one into the quick tier
)


def run_examples(text, name):
    """Runs a page's blocks in order. One whose last line is ``# SomeError: words`` must raise just that."""
    # Pictures name values after the source, and a traceback then gives the page's own lines.
    lines = [""] * (text.count("\n") + 1)
    linecache.cache[name] = (0, None, lines, name)
    namespace = {"__name__": "__main__"}
    for block in PYTHON.finditer(text):
        source, start = textwrap.dedent(block[1]), text.count("\n", 0, block.start(1))
        lines[start : start + source.count("\n")] = source.splitlines(keepends=True)
        code = compile("\n" * start + source, name, "exec")
        if promised := re.search(r"^# (\w+Error): (.*)\n\Z", source, re.MULTILINE):
            # The last digits of a long number are the processor's.
            words = re.sub(r"(?<=[\d.]{7})\d+", r"\\d*", re.escape(promised[2]).replace(r"\.", "."))
            with pytest.raises(Exception, match=words) as raised:
                exec(code, namespace)
            assert promised[1] in [kind.__name__ for kind in raised.type.__mro__]
        else:
            exec(code, namespace)
    return namespace


@pytest.mark.parametrize(
    "page", [page if page == QUICK_PAGE else pytest.param(page, marks=pytest.mark.slow) for page in PAGES]
)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lg.runtime.threads, "_chosen", lg.runtime.threads._chosen)  # a page may set it
    namespace = run_examples((ROOT / page).read_text(encoding="utf-8"), page)
    if page == "docs/mpi.md":  # which leaves the executor to the reader
        with ThreadPoolExecutor(1) as executor:
            assert len({run.score.value for run in namespace["ensemble"](executor)}) == 4


@pytest.mark.parametrize("code", ["assert 0", "1\n# ValueError: no", "int('a')\n# TypeError: invalid"])
def test_a_wrong_example_fails(code):
    assert "README.md" in PAGES
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_examples(f"Words.\n\n```python\n{code}\n```\n", "made-up.md")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", prose):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, name, anchor)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in pages if f"docs/{page.name}" not in readme]
