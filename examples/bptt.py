"""Backpropagation through time, for a net of one unit and for an LSTM. See docs/tutorial-bptt.md.

python examples/bptt.py [FOLDER]    also writes its pictures, its page and its derivation there
"""

# ruff: noqa: E741
import sys
from pathlib import Path

import numpy as np

import loopgrad as lg

X = np.array([1.0, 0.0, -1.0])
Y = np.array([1.0, 0.0, 0.5])
WEIGHTS = {"w_x": 0.5, "w_H": 0.8, "b1": 0.1, "w2": 1.5, "b2": -0.2}


def rnn(w_x, w_H, b1, w2, b2):
    H, L = 0.0, 0.0
    for t in range(3):
        a = w_x * X[t] + w_H * H + b1
        H = np.tanh(a)
        O = w2 * H + b2
        l = (O - Y[t]) ** 2 / 2
        L += l
    return L


def rnn_as_scan(w_x, w_H, b1, w2, b2):
    def step(H, x):
        a = w_x * x + w_H * H + b1
        H = np.tanh(a)
        O = w2 * H + b2
        return H, O

    _, O = lg.scan(step, 0.0, X)
    l = (O - Y) ** 2 / 2
    L = np.sum(l)
    return L


def decay(h0, factor):
    h = h0
    for _ in range(100):
        h = factor * h
    return h


def lstm():
    """Explains the built-in LSTM, on 20 steps of noise."""
    inputs = np.random.default_rng(0).standard_normal((20, 8), np.float32)

    def loss(layer):
        ys, _ = layer(inputs)
        return np.sum(ys[-1] ** 2)

    return lg.explain(loss, lg.nn.LSTM(8, 16))


def main(folder=None):
    work = lg.explain(rnn, **WEIGHTS)
    print(work, work.text(), sep="\n\n")
    print("\nThe deltas are", work["H"].grad.round(6))
    print("With lg.scan they are", lg.explain(rnn_as_scan, **WEIGHTS)["H"].grad.round(6))
    for factor in (0.9, 1.1):
        print(f"After 100 steps of h = {factor} h, dL/dh0 is {lg.explain(decay, 1.0, factor)['h0'].grad:.4g}")
    if folder:
        for suffix in ("svg", "html", "tex"):
            work.save(Path(folder, f"bptt.{suffix}"))
        work.save(Path(folder, "bptt-unrolled.svg"), unroll=True)
        lstm().save(Path(folder, "bptt-lstm.svg"))


if __name__ == "__main__":
    main(*sys.argv[1:])
