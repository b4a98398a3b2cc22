"""Ordinary models, each as a plain Python loop and as a scan, for the suite ``loops``."""

from dataclasses import dataclass

import numpy as np

import loopgrad as lg

F32 = np.float32


def rnn_step(p, h, x):
    return np.tanh(x @ p["U"] + h @ p["W"] + p["b"])


def rnn_loop(p, xs, targets):
    """A read-out and a running loss in each iteration."""
    h, loss = np.zeros((xs.shape[1], len(p["W"])), F32), 0
    for t in range(len(xs)):
        h = rnn_step(p, h, xs[t])
        loss += np.mean((h @ p["V"] - targets[t]) ** 2)
    return loss / len(xs)


def rnn_scan(p, xs, targets):
    h = np.zeros((xs.shape[1], len(p["W"])), F32)
    _, hs = lg.scan(lambda h, x: (rnn_step(p, h, x),) * 2, h, xs)
    return np.mean((hs @ p["V"] - targets) ** 2)


def buffer_loop(p, xs, targets):
    """The states in an array."""
    h = np.zeros_like(p["W"], shape=(len(xs) + 1, xs.shape[1], len(p["W"])))
    for t in range(len(xs)):
        h[t + 1] = rnn_step(p, h[t], xs[t])
    return np.mean((h[1:] @ p["V"] - targets) ** 2)


def lists_loop(p, xs, targets):
    """The states in a list, and then the read-outs and the losses in loops of their own."""
    hs = [np.zeros((xs.shape[1], len(p["W"])), F32)]
    for x in xs:
        hs.append(rnn_step(p, hs[-1], x))
    ys = [h @ p["V"] for h in hs[1:]]
    return sum([np.mean((y - target) ** 2) for y, target in zip(ys, targets)]) / len(xs)


def lstm_step(p, state, x):
    h, c = state
    i, f, g, o = np.split(x @ p["U"] + h @ p["W"] + p["b"], 4, axis=-1)
    c = lg.sigmoid(f) * c + lg.sigmoid(i) * np.tanh(g)
    h = lg.sigmoid(o) * np.tanh(c)
    return (h, c), h


def rate_step(p, state, x):
    """Its first iteration starts with work on plain zeros, which is not traced, and so differs."""
    h = 0.9 * state[0] + 0.1 * (np.tanh(state[0]) @ p["W"] + x @ p["U"] + p["b"])
    return (h,), h


@lg.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + abs(v)) ** 2,))


def spiking_step(p, state, x):
    v = 0.9 * state[0] + x @ p["U"] + p["b"]
    fired = spike(v - 1)
    return (v - lg.stop_gradient(fired),), fired


def both_forms(step, states):
    """The loss of a step whose outputs are stacked and then read out, as a loop and as a scan."""

    def loop(p, xs, targets):
        state, ys = (np.zeros((xs.shape[1], len(p["V"])), F32),) * states, []
        for x in xs:
            state, y = step(p, state, x)
            ys.append(y)
        return np.mean((np.stack(ys) @ p["V"] - targets) ** 2)

    def scan(p, xs, targets):
        state = (np.zeros((xs.shape[1], len(p["V"])), F32),) * states
        _, ys = lg.scan(lambda state, x: step(p, state, x), state, xs)
        return np.mean((ys @ p["V"] - targets) ** 2)

    return loop, scan


def text_loop(p, ids, labels):
    h, losses = np.zeros((ids.shape[1], len(p["W"])), F32), []
    for t in range(len(ids)):
        h = np.tanh(p["U"][ids[t]] + h @ p["W"] + p["b"])
        losses.append(lg.cross_entropy(h @ p["V"], labels[t]))
    return np.stack(losses).mean()


def text_scan(p, ids, labels):
    h = np.zeros((ids.shape[1], len(p["W"])), F32)
    _, hs = lg.scan(lambda h, x: (np.tanh(x + h @ p["W"] + p["b"]),) * 2, h, p["U"][ids])
    return lg.cross_entropy(hs @ p["V"], labels).mean()


def smoothing_step(p, level, trend, y):
    error = y - level - trend
    return level + trend + lg.sigmoid(p["b"][0]) * error, trend + lg.sigmoid(p["b"][1]) / 9 * error, error


def smoothing_loop(p, xs, _):
    """Holt's method on one series, all in scalars."""
    level, trend, loss = xs[0, 0, 0], 0.0, 0.0
    for y in xs[:, 0, 0]:
        level, trend, error = smoothing_step(p, level, trend, y)
        loss += error**2
    return loss


def smoothing_scan(p, xs, _):
    def step(state, y):
        level, trend, error = smoothing_step(p, *state, y)
        return (level, trend), error

    return np.sum(lg.scan(step, (xs[0, 0, 0], 0.0), xs[:, 0, 0])[1] ** 2)


MODELS = {
    "rnn": (rnn_loop, rnn_scan),
    "rnn-buffer": (buffer_loop, rnn_scan),
    "rnn-lists": (lists_loop, rnn_scan),
    "lstm": both_forms(lstm_step, 2),
    "rate": both_forms(rate_step, 1),
    "spiking": both_forms(spiking_step, 1),
    "text": (text_loop, text_scan),
    "smoothing": (smoothing_loop, smoothing_scan),
}


@dataclass(frozen=True)
class Looped:
    """One of the ``MODELS``, in the form "loop" or "scan"."""

    model: str
    B: int
    H: int
    form: str = "loop"
    T: int = 500
    inputs: int = 8
    family = "loops"

    @property
    def cell(self):
        return self.model if self.form == "loop" else f"{self.model} as a scan"

    @property
    def size(self):
        return f"{self.B},{self.T},{self.inputs},{self.H}"

    def problem(self):
        rng = np.random.default_rng(0)
        width = 4 * self.H if self.model == "lstm" else self.H
        shapes = {"U": (self.inputs, width), "W": (self.H, width), "b": (width,), "V": (self.H, self.inputs)}
        p = {
            name: (rng.normal(size=shape) / np.sqrt(4 * shape[0])).astype(F32)
            for name, shape in shapes.items()
        }
        if self.model == "text":
            data = rng.integers(0, self.inputs, (2, self.T, self.B))
        else:
            data = rng.normal(size=(2, self.T, self.B, self.inputs)).astype(F32)
        return MODELS[self.model][self.form == "scan"], p, tuple(data)


CASES = [
    *[Looped(model, 16, 32) for model in MODELS if model != "smoothing"],
    Looped("rnn", 1, 16),
    Looped("lstm", 32, 64),
    Looped("smoothing", 1, 2),
]
