"""The gradient of ``predation``'s loss, derived by hand and written in C for this processor."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ..predation import DT

SOURCE = """
#include <stddef.h>
typedef struct { double x, y; } pair;

static inline pair moved(pair s, double h, pair k) { return (pair){s.x + h * k.x, s.y + h * k.y}; }

static inline pair velocity(const double *r, pair s) {
    return (pair){r[0] * s.x - r[1] * s.x * s.y, r[3] * s.x * s.y - r[2] * s.y};
}

/* The cotangent of s, given that of the velocity there. The rates' cotangents are added to sums. */
static inline pair pull(const double *r, pair s, pair g, double *sums) {
    sums[0] += g.x * s.x, sums[1] -= g.x * s.x * s.y, sums[2] -= g.y * s.y, sums[3] += g.y * s.x * s.y;
    return (pair){g.x * (r[0] - r[1] * s.y) + g.y * (r[3] * s.y),
                  g.y * (r[3] * s.x - r[2]) - g.x * (r[1] * s.x)};
}

/* saved has room for the four points of each step, and one more. */
double gradient(const double *restrict r, const pair *restrict observed, pair *restrict saved,
                double *restrict out, size_t steps) {
    pair s = {1, 1}, g = {0, 0};
    double loss = 0, sums[4] = {0};
    for (size_t t = 0; t < steps; t++) {
        pair *at = saved + 4 * t;
        pair k1 = velocity(r, at[0] = s);
        pair k2 = velocity(r, at[1] = moved(s, DT / 2, k1));
        pair k3 = velocity(r, at[2] = moved(s, DT / 2, k2));
        pair k4 = velocity(r, at[3] = moved(s, DT, k3));
        s = moved(s, DT / 6, moved(moved(moved(k1, 2, k2), 2, k3), 1, k4));
        pair error = moved(s, -1, observed[t]);
        loss += error.x * error.x + error.y * error.y;
    }
    saved[4 * steps] = s;
    for (size_t t = steps; t-- > 0;) {
        const pair *at = saved + 4 * t;
        g = moved(g, 2, moved(at[4], -1, observed[t]));
        pair sixth = {DT / 6 * g.x, DT / 6 * g.y}, third = {DT / 3 * g.x, DT / 3 * g.y};
        pair g4 = pull(r, at[3], sixth, sums);
        pair g3 = pull(r, at[2], moved(third, DT, g4), sums);
        pair g2 = pull(r, at[1], moved(third, DT / 2, g3), sums);
        pair g1 = pull(r, at[0], moved(sixth, DT / 2, g2), sums);
        g = moved(moved(moved(moved(g, 1, g4), 1, g3), 1, g2), 1, g1);
    }
    for (int i = 0; i < 4; i++) out[i] = sums[i];
    return loss;
}
"""


def gradient(case):
    _, p, (observed,) = case.problem()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "gradient.c").write_text(SOURCE)
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DDT={DT}"]
        subprocess.run(["cc", *flags, "gradient.c", "-o", "gradient.so"], cwd=folder, check=True)
        function = ctypes.CDLL(str(folder / "gradient.so")).gradient
    function.restype = ctypes.c_double
    saved, slopes = np.empty((4 * len(observed) + 1, 2)), np.empty(4)
    # The addresses are taken once, since ctypes needs microseconds to convert an array.
    pointers = [x.ctypes.data_as(ctypes.c_void_p) for x in (p["rates"], observed, saved, slopes)]
    steps = ctypes.c_size_t(len(observed))
    return lambda: function(*pointers, steps), lambda loss: {"loss": loss, "rates": slopes}
