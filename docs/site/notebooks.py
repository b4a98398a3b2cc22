"""Makes the notebooks in src/loopgrad/notebooks from the tutorials. Run it after changing a tutorial.

    python docs/site/notebooks.py

Jupytext splits a page into cells: each Python block is a code cell. Beyond that:

- A solution is a ``<details>`` element that ends in a Python block, and follows the block that it fills in.
  The students' notebook leaves it out. The notebook of solutions has it in place of that block.
- Pictures are left out, since the code before them draws them. So is a region that is tagged "manual".
"""

import re
from collections.abc import Iterator
from pathlib import Path

import jupytext
import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

DOCS = Path(__file__).resolve().parents[1]
SHIPPED = DOCS.parent / "src" / "loopgrad" / "notebooks"
SOURCES = {"en": DOCS, "ko": DOCS / "ko"}
NOTEBOOKS = {
    "1-backpropagation": ["tutorial-circuit.md", "tutorial-softmax.md"],
    "2-through-time": ["tutorial-bptt.md"],
    "3-vanishing-gradient": ["tutorial-vanishing.md"],
}
NOTEBOOK_OF = {page: name for name, pages in NOTEBOOKS.items() for page in pages}
OPENINGS = {
    "en": (
        '> This notebook needs `pip install "loopgrad[explain]"`. Run its cells in order, with Shift+Enter. '
        "In an exercise, replace each `...` and run the cell again to have it marked."
    ),
    "ko": (
        '> 이 노트북을 실행하려면 `pip install "loopgrad[explain]"`이 필요합니다. Shift+Enter로 셀을 '
        "차례대로 실행하세요. 연습 문제에서는 `...`을 답으로 바꾸고 셀을 다시 실행하면 채점됩니다. "
        "한국어 글은 AI 모델이 작성했습니다."
    ),
}
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
SOLUTION = re.compile(r"<details[^>]*>\s*<summary>(?P<title>.*?)</summary>(?P<body>.*?)</details>", re.DOTALL)
# The block to fill in: the last one before a solution.
EXERCISE = re.compile(r"```python\n(?P<code>(?:(?!```).)*)```\s*" + SOLUTION.pattern, re.DOTALL)


def with_exercises(page: str, solved: bool) -> str:
    """Keeps either each exercise's block or its solution, and tags that block "exercise"."""

    def choose(match: re.Match[str]) -> str:
        kept = (
            f"**{match['title']}.** {match['body'].strip()}" if solved else f"```python\n{match['code']}```"
        )
        return kept.replace("```python", '```python tags=["exercise"]')

    return EXERCISE.sub(choose, page)


def for_jupyter(prose: str, name: str, suffix: str) -> str:
    """The manual's Markdown as it should be in the notebook ``name``, whose file ends in ``suffix``."""

    def relink(link: re.Match[str]) -> str:
        target = NOTEBOOK_OF.get(link["page"], name)  # The rest of the manual does not come with the package.
        return link["words"] if target == name else f"[{link['words']}]({target}{suffix})"

    prose = re.sub(r"^!\[.*\n*", "", prose, flags=re.MULTILINE)
    prose = re.sub(r"```math\n(.*?)```", r"$$\n\1$$", prose, flags=re.DOTALL)
    return re.sub(r"\[(?P<words>[^\[\]]*)\]\((?P<page>[^)\s]*\.md)[^)\s]*\)", relink, prose)


def cells(page: Path, name: str, solved: bool) -> Iterator[nbformat.NotebookNode]:
    """The cells of one tutorial. Each heading begins a cell, so that Jupyter can fold its section."""
    text = with_exercises(page.read_text("utf-8"), solved)
    for cell in jupytext.reads(text, "md").cells:
        tags = cell.metadata.get("tags", [])
        if cell.cell_type == "code":
            yield new_code_cell(cell.source, metadata={"tags": tags} if tags else {})
        elif "manual" not in tags:
            prose = for_jupyter(cell.source, name, file_suffix(solved))
            for section in re.split(r"^(?=#+ )", prose, flags=re.MULTILINE):
                if section.strip():
                    yield new_markdown_cell(section.strip())


def file_suffix(solved: bool) -> str:
    """How the name of a notebook's file ends."""
    return "-solutions.ipynb" if solved else ".ipynb"


def notebook_text(language: str, name: str, solved: bool) -> str:
    """The contents of one notebook's file."""
    found = [cell for page in NOTEBOOKS[name] for cell in cells(SOURCES[language] / page, name, solved)]
    found.insert(1, new_markdown_cell(OPENINGS[language]))
    for number, cell in enumerate(found):
        cell.id = f"cell-{number}"  # Random ids would change the file each time that it is made.
    return nbformat.writes(new_notebook(cells=found, metadata=METADATA)) + "\n"


def all_notebooks() -> dict[Path, str]:
    """The contents of every notebook, by its path."""
    return {
        SHIPPED / language / (name + file_suffix(solved)): notebook_text(language, name, solved)
        for language in SOURCES
        for name in NOTEBOOKS
        for solved in (False, True)
    }


if __name__ == "__main__":
    for path, contents in all_notebooks().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents, encoding="utf-8", newline="\n")
