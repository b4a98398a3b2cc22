"""The four standard cells, as a user writes them. JAX runs this same source."""

import numpy as np

import loopgrad as lg

GATES = {"rnn": 1, "gru": 3, "lstm": 4, "ln_lstm": 4}


def rnn(p, h, x):
    h = np.tanh(x @ p["wx"] + p["b"] + h @ p["wh"])
    return h, h


def gru(p, h, x):
    xr, xz, xn = np.split(x @ p["wx"] + p["b"], 3, axis=-1)
    hr, hz, hn = np.split(h @ p["wh"] + p["bh"], 3, axis=-1)
    r, z = lg.sigmoid(xr + hr), lg.sigmoid(xz + hz)
    h = (1 - z) * np.tanh(xn + r * hn) + z * h
    return h, h


def lstm(p, state, x):
    h, c = state
    i, f, g, o = np.split(x @ p["wx"] + p["b"] + h @ p["wh"], 4, axis=-1)
    c = lg.sigmoid(f) * c + lg.sigmoid(i) * np.tanh(g)
    h = lg.sigmoid(o) * np.tanh(c)
    return (h, c), h


def normalise(a):
    centred = a - a.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def ln_lstm(p, state, x):
    """Ba, Kiros and Hinton's cell: each product and the cell state are normalised."""
    h, c = state
    gates = normalise(x @ p["wx"]) * p["gain_x"] + p["b"] + normalise(h @ p["wh"]) * p["gain_h"]
    i, f, g, o = np.split(gates, 4, axis=-1)
    c = lg.sigmoid(f) * c + lg.sigmoid(i) * np.tanh(g)
    h = lg.sigmoid(o) * np.tanh(normalise(c) * p["gain_c"] + p["b_c"])
    return (h, c), h


STEPS = {"rnn": rnn, "gru": gru, "lstm": lstm, "ln_lstm": ln_lstm}


def weights(cell, rng, inputs, H):
    """Uniform in ±1/√H, as PyTorch draws them.

    So are the gains: at 1 the normalised cell is chaotic, and no two float32 gradients of it agree.
    """
    wide = GATES[cell] * H
    shapes = {"wx": (inputs, wide), "wh": (H, wide), "b": (wide,)}
    if cell == "gru":
        shapes["bh"] = (wide,)
    if cell == "ln_lstm":
        shapes |= {"gain_x": (wide,), "gain_h": (wide,), "gain_c": (H,), "b_c": (H,)}
    return {name: (rng.uniform(-1, 1, shape) / H**0.5).astype(np.float32) for name, shape in shapes.items()}


def first_state(cell, B, H):
    h = np.zeros((B, H), np.float32)
    return (h, h) if GATES[cell] == 4 else h


def unroll(cell, p, xs, **options):
    """The final state and the outputs (T, B, H), from a state of zeros."""
    h = np.zeros((xs.shape[1], p["wh"].shape[0]), xs.dtype)
    init = (h, h) if GATES[cell] == 4 else h
    return lg.scan(lambda state, x: STEPS[cell](p, state, x), init, xs, **options)


def loss(cell, p, xs, **options):
    _, ys = unroll(cell, p, xs, **options)
    return np.sum(ys * ys)
