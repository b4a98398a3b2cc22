import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import loopgrad

ROOT = Path(loopgrad.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported(path):
    """Our own modules that a file imports, wherever in it."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in FILES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.slow
def test_no_files_import_each_other_in_a_circle():
    needs = {name: set(imported(path)) & FILES.keys() - {name} for name, path in FILES.items()}
    assert len(list(TopologicalSorter(needs).static_order())) == len(FILES) > 100


def test_importing_the_package_imports_no_framework_or_extra():
    heavy = {"torch", "jax", "sklearn", "scipy", "pandas", "matplotlib", "onnx", "mpi4py"}
    code = f"import sys, loopgrad; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
