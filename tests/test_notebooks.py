"""The notebooks that come with the package: made from the tutorials, alike in both languages, and running."""

import ast
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHIPPED = ROOT / "src" / "loopgrad" / "notebooks"
NAMES = ["1-backpropagation", "2-through-time", "3-vanishing-gradient"]
HANGUL = re.compile("[가-힣]")
# What the text of a notebook says of its results. It is asserted after the last cell.
CLAIMS = {
    "3-vanishing-gradient": """
flows = {name: lg.gradient_flow(loss, net, xs, labels)[0] for name, net in nets.items()}
assert [name for name in nets if flows[name].trend == "vanishes"] == ["rnn", "lstm", "gru"]
assert flows["rnn"].reach == 8 and 1e-12 < flows["rnn"].norms[0] / flows["rnn"].norms[-1] < 3e-12
large = changed(rnn, "weight_hh_l0", lambda W: 8 * W)
assert lg.gradient_flow(loss, large, xs, labels)[0].trend == "explodes"
assert max(accuracies["lstm"], accuracies["gru"]) < 0.6
assert min(accuracies["open_lstm"], accuracies["open_gru"]) > 0.95
"""
}

nbformat = pytest.importorskip("nbformat")


def read(language, name):
    return nbformat.read(SHIPPED / language / f"{name}.ipynb", as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def is_exercise(cell):
    return "exercise" in cell.metadata.get("tags", [])


@pytest.mark.slow
def test_the_notebooks_are_up_to_date_with_the_tutorials():
    pytest.importorskip("jupytext")
    made = runpy.run_path(str(ROOT / "docs" / "site" / "notebooks.py"))["all_notebooks"]()
    assert sorted(made) == sorted(SHIPPED.glob("*/*.ipynb"))
    stale = [path.name for path, text in made.items() if path.read_text("utf-8") != text]
    assert not stale, "run python docs/site/notebooks.py"


@pytest.mark.parametrize("name", [*NAMES, *(f"{name}-solutions" for name in NAMES)])
def test_a_korean_notebook_has_the_code_and_the_formulas_of_the_english(name):
    english, korean = read("en", name), read("ko", name)
    assert [cell.cell_type for cell in english.cells] == [cell.cell_type for cell in korean.cells]
    for original, translated in zip(english.cells, korean.cells):
        if original.cell_type == "code":
            tree = ast.parse(translated.source)
            for call in ast.walk(tree):
                if isinstance(call, ast.Call) and ast.unparse(call.func) in (
                    "lg.explain",
                    "lg.gradient_flow",
                ):
                    assert ast.unparse(call.keywords.pop()) == "language='ko'"
            assert ast.unparse(tree) == ast.unparse(ast.parse(original.source))
        else:
            assert HANGUL.search(translated.source)
            assert formulas(translated.source) == formulas(original.source)


def formulas(prose):
    """The displayed formulas without their words, and the rows of tables."""
    return re.findall(r"\$\$.*?\$\$|^\|[^\n]*", re.sub(r"\\text\{.*?\}", "", prose), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("language", ["en", "ko"])
def test_a_notebook_needs_nothing_from_the_repository(language):
    for path in (SHIPPED / language).glob("*.ipynb"):
        for cell in read(language, path.stem).cells:
            if cell.cell_type == "code":
                imported = re.findall(r"^ *(?:import|from) (\w+)", cell.source, re.MULTILINE)
                assert set(imported) <= {"numpy", "loopgrad", "IPython", "matplotlib"}
            else:
                assert not re.search("examples/|<details|<!--|```", cell.source)
                for link in re.findall(r"\]\((.*?)\)", cell.source):
                    assert (path.parent / link).is_file() and ("solutions" in link) == (
                        "solutions" in path.name
                    )


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", "ko"])
@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_with_blank_exercises_and_its_solutions_pass(name, language, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    blank, solved = code_cells(read(language, name)), code_cells(read(language, f"{name}-solutions"))
    assert sum(map(is_exercise, blank)) >= 3

    # The two notebooks differ only in their exercises, so one kernel runs each solution after its blank.
    cells = []
    for cell, solution in zip(blank, solved, strict=True):
        cells.append(cell)
        if is_exercise(cell):
            cells += [asserting("_.wrong and _.first_slip is None"), solution, asserting("_.passed")]
        else:
            assert cell.source == solution.source
    cells.append(nbformat.v4.new_code_cell(CLAIMS.get(name, "")))
    for number, cell in enumerate(cells):
        cell.id = str(number)
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3", timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    shown = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]
    assert any("<iframe" in html for html in shown)
    if language == "ko":
        assert all(HANGUL.search(html) for html in shown)
    assert list(tmp_path.iterdir()) == []


def asserting(condition):
    """A cell that asserts something of the marks that the cell before it showed, which are ``_``."""
    return nbformat.v4.new_code_cell(f"assert {condition}, _")
