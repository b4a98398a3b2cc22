"""A recurrent net of one unit over three steps, as a scan and in the ways that textbooks write its loop."""

# ruff: noqa: E741
import numpy as np

from examples.bptt import WEIGHTS, X, Y  # noqa: F401
from examples.bptt import rnn_as_scan as with_scan  # noqa: F401


def stacked(w_x, w_H, b1, w2, b2):
    H, outputs = 0.0, []
    for x in X:
        a = w_x * x + w_H * H + b1
        H = np.tanh(a)
        O = w2 * H + b2
        outputs.append(O)
    O = np.stack(outputs)
    l = (O - Y) ** 2 / 2
    L = np.sum(l)
    return L


def running_total(w_x, w_H, b1, w2, b2):
    H, L = 0.0, 0.0
    for x, y in zip(X, Y):
        a = w_x * x + w_H * H + b1
        H = np.tanh(a)
        O = w2 * H + b2
        l = (O - y) ** 2 / 2
        L += l
    return L


def in_dicts(w_x, w_H, b1, w2, b2):
    a, H, O, l = {}, {0: 0.0}, {}, {}
    for t in range(1, 4):
        a[t] = w_x * X[t - 1] + w_H * H[t - 1] + b1
        H[t] = np.tanh(a[t])
        O[t] = w2 * H[t] + b2
        l[t] = (O[t] - Y[t - 1]) ** 2 / 2
    L = sum(l.values())
    return L


def in_lists(w_x, w_H, b1, w2, b2):
    Hs = [0.0]
    for t in range(3):
        Hs.append(np.tanh(w_x * X[t] + w_H * Hs[-1] + b1))
    Os = [w2 * H + b2 for H in Hs[1:]]
    L = sum((Os[t] - Y[t]) ** 2 / 2 for t in range(3))
    return L


def in_an_array(w_x, w_H, b1, w2, b2):
    H = np.zeros_like(w_x, shape=4)
    L = 0
    for t in range(3):
        H[t + 1] = np.tanh(w_x * X[t] + w_H * H[t] + b1)
        O = w2 * H[t + 1] + b2
        L = L + (O - Y[t]) ** 2 / 2
    return L


def with_while(w_x, w_H, b1, w2, b2):
    H_prev, t, losses = 0.0, 0, []
    while t < 3:
        H = np.tanh(w_x * X[t] + w_H * H_prev + b1)
        O = w2 * H + b2
        losses.append((O - Y[t]) ** 2 / 2)
        H_prev = H
        t += 1
    L = np.sum(np.stack(losses))
    return L


def first_step_apart(w_x, w_H, b1, w2, b2):
    H, L = None, 0.0
    for t in range(3):
        H = np.tanh(w_x * X[t] + b1) if H is None else np.tanh(w_x * X[t] + w_H * H + b1)
        O = w2 * H + b2
        L += (O - Y[t]) ** 2 / 2
    return L


LOOPS = [stacked, running_total, in_dicts, in_lists, in_an_array, with_while, first_step_apart]
