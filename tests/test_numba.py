"""Numba shares llvmlite, and so LLVM's global state, with us. Whichever compiles first, both must work."""

import subprocess
import sys

import pytest

pytest.importorskip("numba")

OURS = """
import loopgrad as lg
total, _ = lg.scan(lambda h, x: (h + np.exp(x), None), 0.0, xs)
print(round(float(total), 6))
"""
THEIRS = """
import numba
print(round(numba.njit(lambda xs: np.exp(xs).sum())(xs), 6))
"""


@pytest.mark.parametrize("parts", [(OURS, THEIRS), (THEIRS, OURS)], ids=["ours first", "Numba first"])
def test_both_compile_in_one_process(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPGRAD_CACHE", str(tmp_path))  # An empty cache, so that we do compile.
    code = "import numpy as np\nxs = np.log(np.arange(1.0, 101))" + "".join(parts)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["5050.0", "5050.0"]
