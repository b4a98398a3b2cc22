"""The examples in docstrings run, and print what they say. They may take ``np`` and ``lg`` as imported."""

import doctest
import importlib

import numpy as np
import pytest

import loopgrad as lg
from tests.test_imports import FILES

WITH_EXAMPLES = sorted(name for name, path in FILES.items() if ">>> " in path.read_text("utf-8"))


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_in_a_module_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lg.runtime.threads, "_chosen", lg.runtime.threads._chosen)  # an example may set it
    failed, attempted = doctest.testmod(
        importlib.import_module(name),
        globs={"np": np, "lg": lg, "__name__": "__main__"},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert attempted and not failed
