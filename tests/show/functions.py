"""Functions to explain, by name: each gives the function and its arguments."""

import numpy as np

import loopgrad as lg

CASES = {}


def normal(*shape):
    return np.random.default_rng(sum(shape) * 7 + len(shape)).normal(size=shape).round(2)


def case(*args):
    def register(f):
        CASES[f.__name__] = (f, *args)
        return f

    return register


W, B = np.array([[0.1, 0.2, -0.1], [0.3, -0.2, 0.4]]), np.array([0, 0.1, -0.1])
LABELS = np.array([1, 0, 2, 1])
XS = normal(4, 2, 3)


@case(2.0, 3.0)
def 두번(가중치, 입력):
    곱 = 가중치 * 입력
    손실 = 곱 * np.sin(가중치) + 곱**2
    return 손실


@case(2.0, -3.0, -3.0, -1.0, -2.0)
def one_line(w0, w1, w2, x0, x1):
    return 1 / (1 + np.exp(-(w0 * x0 + w1 * x1 + w2)))


@case(0.5, 0.5)
def ties_and_branches(a, b):
    return np.maximum(a, b) * np.where(a > 0, np.sqrt(a), b) + lg.relu(b - 1) + abs(-a) / b**a


@case(np.array([1.5, -0.5, 2.0]))
def vector_of_weights(p):
    return (p[0] * p[1] - p[2]) ** 2 / p[0]


@case(W, B, normal(4, 2), LABELS)
def softmax_of_a_batch(W, b, x, y):
    f = x @ W + b
    s = np.exp(f)
    q = s / np.sum(s, axis=1, keepdims=True)
    return -np.mean(np.log(q[np.arange(len(y)), y]))


@case(W, normal(4, 2), LABELS)
def softmax_less_its_maximum(W, x, y):
    f = x @ W
    s = np.exp(f - f.max(1, keepdims=True))
    Z = s.sum(1, keepdims=True)
    q = s / Z
    return -np.sum(np.log(np.take_along_axis(q, y[:, None], 1)))


@case(normal(3), 2)
def softmax_built_in(f, y):
    q = lg.softmax(f)
    return -np.log(q[y])


@case(normal(3))
def softmax_of_a_fixed_class(f):
    s = np.exp(f)
    q = s / s.sum()
    return -np.log(q[1])


@case(0.5)
def time_in_the_names(w):
    def step(H_prev, X_t):
        H_new = np.tanh(w * H_prev + X_t)
        O_t = 2 * H_new
        return H_new, O_t

    return np.sum(lg.scan(step, 0.0, np.arange(3.0))[1] ** 2)


@case(normal(3), np.array([0.0, 1, 0]))
def softmax_against_a_distribution(f, p):
    s = np.exp(f)
    q = s / s.sum()
    return -np.sum(p * np.log(q))


@case({"W1": normal(2, 3), "b1": normal(3), "W2": normal(3, 2)}, normal(2), 1)
def two_layers(p, x, y):
    h = np.tanh(x @ p["W1"] + p["b1"])
    return lg.cross_entropy(h @ p["W2"], y)


@case(normal(2, 4), normal(4))
def layer_norm(x, gamma):
    mu = x.mean(-1, keepdims=True)
    sigma = np.sqrt(np.mean((x - mu) ** 2, -1, keepdims=True) + 1e-5)
    return np.sum(np.sin(gamma * (x - mu) / sigma))


@case(normal(3, 2), normal(4, 2), normal(4, 3))
def attention(Q, K, V):
    A = lg.softmax(Q @ K.T / np.sqrt(2))
    return np.sum((A @ V) ** 2)


@case(normal(6))
def parts_and_differences(x):
    return np.sum(np.diff(x[:4]) ** 2) + np.sum(x[4:]) + np.sum(np.sin(np.cumsum(x).reshape(2, 3)[:, ::-1]))


@case(0.5, 0.8)
def python_loop(w, u):
    h, L = 0.0, 0.0
    for x in (1.0, 0.0, -1.0, 2.0, 0.5):
        h = np.tanh(w * x + u * h)
        L = L + (h - x) ** 2
    return L


def squares(net, **options):
    ys, _ = net(XS, **options)
    return np.sum(ys**2)


def layer(kind, **options):
    return kind(3, 2, **options).astype(np.float64)


CASES["lstm"] = squares, layer(lg.nn.LSTM)
CASES["gru"] = squares, layer(lg.nn.GRU)
CASES["stacked_both_ways"] = squares, layer(lg.nn.RNN, num_layers=2, bidirectional=True)
CASES["truncated"] = lambda net: squares(net, truncate=2), layer(lg.nn.RNN)


@case(normal(5, 8), normal(8), XS[:, 0])
def own_lstm(W, b, xs):
    def step(state, x):
        h, c = state
        z = np.concatenate([x, h])
        i, f, g, o = np.split(z @ W + b, 4)
        i, f, g, o = lg.sigmoid(i), lg.sigmoid(f), np.tanh(g), lg.sigmoid(o)
        c = f * c + i * g
        h = o * np.tanh(c)
        return (h, c), None

    (h, _), _ = lg.scan(step, (np.zeros(2), np.zeros(2)), xs)
    return np.sum(h**2)


@case({"E": normal(4, 2), "U": normal(2, 2), "V": normal(2, 4)}, np.array([[0, 1], [3, 1], [1, 2], [2, 0]]))
def characters(p, ids):
    def step(h, pair):
        x, y = pair
        h = np.tanh(lg.take(p["E"], x) + h @ p["U"])
        f = h @ p["V"]
        s = np.exp(f)
        q = s / s.sum(1, keepdims=True)
        return h, -np.log(q[np.arange(2), y])

    return np.mean(lg.scan(step, np.zeros((2, 2)), (ids[:-1], ids[1:]))[1])


@case(0.5, -0.25, 0.3, normal(5))
def delay_line(a1, a2, first, xs):
    def step(state, x):
        y1, y2 = state
        y = x + a1 * y1 + a2 * y2
        return (y, y1), y

    _, ys = lg.scan(step, (first, first), xs, reverse=True)
    return np.sum(ys[1:] ** 2) + ys[-1]


@case(0.3, 1.0)
def store(k, capacity):
    def step(S, rain):
        filled = np.minimum(S + rain, capacity)
        Q = k * filled
        return filled - Q, Q

    S, Q = lg.scan(step, 0.0, np.array([1.0, 0.2, 2.0]))
    return np.sum(Q**2) + S


@case(0.9, 1.0)
def no_inputs(r, h0):
    return lg.scan(lambda h, _: (r * h, None), h0, steps=20)[0]


@case(0.9)
def one_step(r):
    return lg.scan(lambda h, x: (np.sin(r * h + x), h), 1.0, np.array([0.5]))[0] ** 2
