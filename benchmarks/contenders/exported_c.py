"""The step as ``step_to_c`` prints it, compiled for this processor and called once for the whole sequence."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import loopgrad as lg

from .. import cells

WRAPPER = """
#include "net.h"
void predict(const float *xs, float *ys, size_t steps) {
    net_state state;
    net_reset(&state);
    net_run(&state, xs, ys, steps);
}
"""


def prediction(case, compiler):
    _, p, (xs,) = case.problem()
    init, _ = cells.unroll(case.cell, p, xs[:0])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lg.export.step_to_c(partial(cells.STEPS[case.cell], p), init, xs, folder / "net.c")
        (folder / "wrapper.c").write_text(WRAPPER)
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run(
            [compiler, *flags, "net.c", "wrapper.c", "-lm", "-o", "net.so"], cwd=folder, check=True
        )
        predict = ctypes.CDLL(str(folder / "net.so")).predict
    predict.argtypes = [np.ctypeslib.ndpointer(np.float32)] * 2 + [ctypes.c_size_t]
    ys = np.empty((case.T, 1, case.H), np.float32)
    return partial(predict, xs, ys, case.T), lambda _: {"ys": ys}
