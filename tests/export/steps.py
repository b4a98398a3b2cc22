"""Steps for every format. Those in ``STEPS`` give ``(step, init, xs)``, without a batch axis."""

import numpy as np

import loopgrad as lg
from tests.support.numpy_calls import NAMES
from tests.support.random_steps import generate


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def echo():
    def step(state, x):
        line, at = state[0].copy(), state[1]
        oldest = line[at]
        line[at] = x[0] + 0.5 * oldest
        return (line, (at + 1) % len(line)), np.stack([oldest, line[at - 2]])

    return step, (np.zeros(7, np.float32), np.int64(0)), normal(20, 1)


def read_after_writing():
    def step(old, x):
        new = old.copy()
        new[np.argmax(x)] = x[0]
        return new, new - old

    return step, normal(3), normal(9, 3)


def swap():
    return lambda s, x: ((s[1][::-1], s[0], x), s[0] - s[2]), (normal(3), -normal(3), normal(3)), normal(6, 3)


def nested():
    w = 0.3 * normal(4, 4)

    def step(h, x):
        h, ys = lg.scan(lambda h, c: (np.tanh(h @ w + c * x), h[0]), h, normal(3000), reverse=True)
        return h, ys[::700]

    return step, normal(4), normal(3, 4)


def pondering():
    def step(h, x):
        turns = 1 + 2 * (x[:1] > 0)
        h = lg.scan(lambda h, _: (np.sin(h + x), None), h, steps=3000, lengths=turns)[0]
        return h, h[0]

    return step, normal(1, 3), normal(6, 3)


def noisy():
    def step(state, x):
        key, (a, b, c) = (keys := lg.random.split(state[0], 4))[0], keys[1:]
        h = 0.5 * state[1] + x * lg.random.normal(a, 3) * lg.random.bernoulli(b, 0.7, 3)
        return (key, h), h + lg.random.categorical(c, x).astype(h.dtype)

    return step, (lg.random.key(7), normal(3)), normal(8, 3)


def unread():
    return lambda h, x: (h + lg.take(np.ones(3, np.float32), np.argmax(x)), h), normal(2), normal(4, 3)


STEPS = {f.__name__: f for f in (pondering, noisy, unread, echo, read_after_writing, swap, nested)}


def rounding_once(h, x):
    """From an integer state, it rounds x in the first step alone."""
    h = h.copy()
    h[0] = x[0]
    return h / 2, h


def random_step(seed):
    """A random trial, its step and that step's arguments."""
    trial = generate(seed)
    scope = NAMES | {"float32": np.float32, "float64": np.float64}
    exec(trial.code, scope)
    w, r, h, x = (dict(sorted((trial.weights[kind] | trial.fixed[kind]).items())) for kind in "wrhx")
    return trial, scope["step"], w, r, h, x
