"""Plain Python loops, as people write them. Each takes the weights ``p`` and ``x`` shaped (T, B, H)."""

import numpy as np

import loopgrad as lg

B, H = 3, 4
LOOPS = {}


def loop(scans=1):
    """Lists a function, with the number of outermost scans that it should become."""

    def listed(f):
        LOOPS[f.__name__] = f, scans
        return f

    return listed


def arguments(T, seed=0):
    rng = np.random.default_rng(seed)
    p = {name: rng.normal(size=(H, H)) / 3 for name in "UVW"}
    p |= {"b": rng.normal(size=H), "a": np.float64(0.8), "E": rng.normal(size=(7, H))}
    return p, rng.normal(size=(T, B, H))


def cell(p, h, x, weights="W"):
    return np.tanh(x @ p["U"] + h @ p[weights] + p["b"])


def ids(T):
    return np.random.default_rng(1).integers(0, H, T).tolist()


@lg.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + abs(v)) ** 2,))


@lg.custom_vjp
def clip_gradient(v):
    return v


clip_gradient.defvjp(lambda v: (v, None), lambda _, g: (np.clip(g, -0.01, 0.01),))


@loop()
def final_state(p, x):
    h = np.zeros((B, H))
    for x_t in x:
        h = cell(p, h, x_t)
    return h @ p["V"]


@loop()
def stacked_list(p, x):
    h, ys = np.zeros((B, H)), []
    for t in range(len(x)):
        h = cell(p, h, x[t])
        ys.append(h @ p["V"].T)
    return np.stack(ys)


@loop()
def batch_first(p, x):
    x, h, ys = x.transpose(1, 0, 2), np.zeros((B, H)), []
    for t in range(x.shape[1]):
        h = cell(p, h, x[:, t])
        ys.append(h)
    return np.stack(ys, axis=1)


@loop()
def kept_time_axis(p, x):
    x, h, ys = x.transpose(1, 0, 2), np.zeros((B, 1, H)), []
    for t in range(x.shape[1]):
        h = cell(p, h, x[:, t : t + 1])
        ys.append(h[..., :2])
    return np.concatenate(ys, axis=1)


@loop()
def running_loss(p, x):
    h, loss = np.zeros((B, H)), 0
    for t in range(len(x) - 1):
        h = cell(p, h, x[t])
        loss += np.mean((h @ p["V"] - x[t + 1]) ** 2) / len(x)
    return loss


@loop()
def states_in_a_dict(p, x):
    hs, loss = {-1: np.zeros((H, 1))}, 0
    for t, (token, target) in enumerate(zip(ids(len(x)), ids(len(x) + 1)[1:])):
        one_hot = np.zeros((H, 1))
        one_hot[token] = 1
        hs[t] = np.tanh(np.dot(p["U"], one_hot) + np.dot(p["W"], hs[t - 1]))
        scores = np.exp(np.dot(p["V"], hs[t]))
        loss += -np.log((scores / np.sum(scores))[target, 0])
    return loss


@loop()
def buffer(p, x):
    h = np.zeros_like(p["W"], shape=(len(x) + 1, B, H))
    for t in range(len(x)):
        h[t] = cell(p, h[t - 1], x[t])
    return h


@loop()
def buffer_by_columns(p, x):
    out, h = np.zeros_like(p["W"], shape=(B, len(x), H)), np.zeros((B, H))
    for t in range(len(x)):
        h = cell(p, h, x[t])
        out[:, t] = h
    return out


@loop()
def buffer_of_layers(p, x):
    h = np.zeros_like(p["W"], shape=(2, len(x) + 1, B, H))
    for t in range(len(x)):
        h[0, t + 1] = cell(p, h[0, t], x[t])
        h[1, t + 1] = cell(p, h[1, t], h[0, t + 1], "V")
    return h[1, 1:]


@loop()
def buffer_of_variables(p, x):
    z = np.ones_like(p["W"], shape=(len(x), 2))
    for t in range(1, len(x)):
        z[t, 0] = p["a"] * z[t - 1, 0] + np.sin(z[t - 1, 1])
        z[t, 1] = z[t - 1, 1] - 0.1 * z[t, 0] + x[t, 0, 0]
    return z


@loop()
def state_changed_in_place(p, x):
    state, out = np.ones_like(p["b"]), []
    for t in range(len(x)):
        state[0] = p["a"] * state[1] + x[t, 0, 0]
        state[1:3] += 0.1 * np.tanh(state @ p["W"])[:2]
        out.append(state.copy())
    return np.stack(out)


@loop()
def growing_array(p, x):
    out = x[:1]
    for t in range(1, len(x)):
        out = np.concatenate([out, cell(p, out[-1], x[t])[None]])
    return out


@loop()
def lags(p, x):
    ys = [x[0], x[1], x[2]]
    for t in range(3, len(x)):
        ys.append(np.tanh(ys[-1] @ p["W"] + p["a"] * ys[-3] + x[t]))
    return np.stack(ys)


@loop()
def window_of_states(p, x):
    y = np.zeros_like(p["b"], shape=len(x))
    for t in range(H, len(x)):
        y[t] = np.tanh(p["b"] @ y[t - H : t]) + x[t, 0, 0]
    return y


@loop()
def windows(p, x):
    h = np.zeros((B, H))
    for t in range(len(x) - 3):
        h = cell(p, h, x[t : t + 3].mean(axis=0))
    return h


@loop()
def strided(p, x):
    h = np.zeros((B, H))
    for t in range(0, len(x) - 1, 2):
        h = cell(p, h, x[t] - x[t : t + 2].max(axis=0))
    return h


@loop()
def shrinking_input(p, x):
    h = np.zeros((B, H))
    while len(x):
        h, x = cell(p, h, x[0]), x[1:]
    return h


@loop()
def changing_numbers(p, x):
    h, total = np.zeros((B, H)), 0.0
    for t in range(len(x)):
        h = cell(p, h, x[t] * np.sin(0.1 * t))
        total = total + 0.9**t * h + p["a"] ** t
    return total


@loop()
def plain_ids(p, x):
    h = np.zeros(H)
    for token in ids(len(x)):
        h = cell(p, h, p["E"][token])
    return h


@loop()
def traced_ids(p, x):
    h, tokens, loss = np.zeros((B, H)), np.argmax(x, axis=-1), 0.0
    for t in range(len(x) - 1):
        h = cell(p, h, p["E"][tokens[t]])
        loss = loss + lg.cross_entropy(h @ p["V"], tokens[t + 1]).mean()
    return loss


@loop()
def first_state_from_elsewhere(p, x):
    hs = []
    for t in range(len(x)):
        hs.append(cell(p, hs[-1] if t else np.tanh(x[0] @ p["V"]), x[t]))
    return np.stack(hs)


@loop()
def first_and_last_differ(p, x):
    for t in range(len(x)):
        h = np.tanh(x[t] @ p["U"]) if t == 0 else cell(p, h, x[t])  # noqa: F821
        if t < len(x) - 1:
            h = 0.9 * h
    return h


@loop(2)
def reset_in_the_middle(p, x):
    h, ys = np.zeros((B, H)), []
    for t in range(len(x)):
        if t == len(x) // 2:
            h = np.zeros((B, H))
        h = cell(p, h, x[t])
        ys.append(h)
    return np.stack(ys)


@loop()
def every_third_differs(p, x):
    h, ys = np.zeros((B, H)), []
    for t in range(len(x)):
        if t % 3 == 2:
            h = lg.stop_gradient(h)
        h = cell(p, h, x[t])
        ys.append(h)
    return np.stack(ys)


@loop(2)
def warm_up(p, x):
    h, loss = np.zeros((B, H)), 0.0
    for t in range(len(x)):
        h = cell(p, h, x[t])
        if t >= 10:
            loss += np.sum(h**2)
    return loss


@loop(2)
def encoder_and_decoder(p, x):
    h, y, ys = np.zeros((B, H)), x[-1], []
    for x_t in x:
        h = cell(p, h, x_t)
    for _ in x:
        h = cell(p, h, y, "V")
        y = np.sin(h)
        ys.append(y)
    return np.stack(ys)


@loop(2)
def time_in_layers(p, x):
    inputs = list(x)
    for weights in "WV":
        h, outputs = np.zeros((B, H)), []
        for x_t in inputs:
            h = cell(p, h, x_t, weights)
            outputs.append(h)
        inputs = outputs
    return np.stack(inputs)


@loop()
def layers_in_time(p, x):
    hs, ys = [np.zeros((B, H))] * 2, []
    for y in x:
        for layer, weights in enumerate("WV"):
            y = hs[layer] = cell(p, hs[layer], y, weights)
        ys.append(y)
    return np.stack(ys)


@loop()
def weights_by_turns(p, x):
    h = np.zeros((B, H))
    for t in range(len(x)):
        h = np.tanh(x[t] + h @ (p["W"] if t % 2 else p["W"].T))
    return h


@loop()
def weights_by_regime(p, x):
    h = np.zeros((B, H))
    for t, regime in enumerate(ids(len(x))):
        h = cell(p, h, x[t], "UVWW"[regime])
    return h


@loop(2)
def bidirectional(p, x):
    forwards, backwards = [np.zeros((B, H))], [np.zeros((B, H))]
    for t in range(len(x)):
        forwards.append(cell(p, forwards[-1], x[t]))
    for t in reversed(range(len(x))):
        backwards.append(cell(p, backwards[-1], x[t], "V"))
    return np.concatenate([np.stack(forwards[1:]), np.stack(backwards[:0:-1])], axis=-1)


@loop()
def substeps(p, x):
    h, ys = np.zeros_like(x[0]), []
    for x_t in x:
        drive = x_t @ p["U"]
        for _ in range(10):
            h = h + 0.1 * (np.tanh(h @ p["W"] + drive) - h)
        ys.append(h)
    return np.stack(ys)


@loop()
def time_in_examples(p, x):
    losses = []
    for i in range(9):
        h = np.zeros(H)
        for t in range(len(x)):
            h = cell(p, h, x[t, i % B])
        losses.append(np.sum(h @ p["V"]))
    return np.stack(losses)


@loop()
def heads_afterwards(p, x):
    hs = [np.zeros((B, H))]
    for x_t in x:
        hs.append(cell(p, hs[-1], x_t))
    ys = [h @ p["V"] for h in hs[1:]]
    return sum([np.mean((y - x_t) ** 2) for y, x_t in zip(ys, x)])


@loop()
def inputs_beforehand(p, x):
    h = np.zeros((B, H))
    for drive in [x_t @ p["U"] for x_t in x]:
        h = np.tanh(drive + h @ p["W"])
    return h


@loop()
def invariant_work(p, x):
    h = np.zeros((B, H))
    for t in range(len(x)):
        h = np.tanh((x @ p["U"])[t] + lg.softplus(p["b"]) * 0.5 * (h @ p["W"].T)) + np.zeros((B, H))
    return h


@loop()
def gates(p, x):
    weights = np.concatenate([p["U"], p["V"], p["W"]], axis=1)
    h = c = np.zeros((B, H))
    for x_t in x:
        i, f, o = np.split((x_t + h) @ weights, 3, axis=1)
        c = lg.sigmoid(f) * c + (1 - lg.sigmoid(f)) * np.tanh(i)
        h = lg.sigmoid(o) * np.tanh(c)
        y = h @ p["V"]
    return y


@loop()
def random_keys(p, x):
    h, key = np.zeros((B, H)), lg.random.key((x[0, 0, 0] > 0).astype(int))
    for x_t in x:
        key, now = lg.random.split(key)
        h = cell(p, h, x_t) * lg.random.bernoulli(now, 0.8, (B, H))
    return h


@loop()
def spiking(p, x):
    v, total = np.zeros_like(x[0]), 0.0
    for x_t in x:
        v = 0.9 * v + x_t @ p["U"]
        fired = spike(v - 1)
        v = np.where(v > 2, 0, v - lg.stop_gradient(fired))
        total = total + fired
    return total


@loop()
def clipped_weight_gradient(p, x):
    h = np.zeros((B, H))
    for x_t in x:
        h = np.tanh(x_t + h @ clip_gradient(p["W"]))
    return h


@loop()
def control_flow_inside(p, x):
    h = x[0]
    for x_t in x:
        h, _ = lg.scan(lambda h, _: (np.tanh(h @ p["W"]), None), h + x_t, steps=3)
        h = lg.while_loop(lambda h: np.sum(h**2) > 1, lambda h: h * p["a"], h)
        h = lg.cond(h[0, 0] > 0, lambda h: h @ p["V"], np.sin, h)
    return h


@loop()
def unused_singular_steps(p, x):
    h, logs = np.zeros((B, H)), []
    for t in range(len(x)):
        h = cell(p, h, x[t])
        logs.append(np.sqrt(h**2 * (t % 2) * p["a"]))
    return np.stack(logs[1::2])
