"""An extended Kalman filter that tracks vehicles by radar, and learns its noise levels from the likelihood.

The filter is written for one track, and takes the Jacobians of the motion and of the radar in each step.
"""

import numpy as np

import loopgrad as lg

from .kalman import update
from .training import fit

DT = 0.5
TRUE_SD = np.array([0.05, 0.2, 0.5, 0.02])  # of a step's turn and change of speed; of range and bearing


def weights(rng):
    return {"log_sd": np.log([0.2, 0.5, 1.0, 0.1], dtype=np.float32)}


def move(state):
    """The motion model: one step straight ahead at constant speed."""
    x, y, heading, speed = state
    return np.stack([x + DT * speed * np.cos(heading), y + DT * speed * np.sin(heading), heading, speed])


def radar(state):
    """The measurement model: range and bearing from the origin."""
    return np.stack([np.hypot(state[0], state[1]), np.arctan2(state[1], state[0])])


def batch(rng, T=100, B=32):
    """Each track's first state (B, 4), and its ranges and bearings (T, B, 2)."""
    state = start = np.array([[100], [0], [0], [2]]) + [[10], [10], [1], [0.2]] * rng.standard_normal((4, B))
    ys = np.empty((T, B, 2), np.float32)
    for t in range(T):
        noise = TRUE_SD[:, None] * rng.standard_normal((4, B))
        state = move(state) + np.concatenate([np.zeros((2, B)), noise[:2]])
        ys[t] = (radar(state) + noise[2:]).T
    return start.T.astype(np.float32), ys


def track(p, start, ys):
    """The filtered states (T, 4) of one track, and each measurement's negative log-likelihood."""
    variances = np.exp(2 * p["log_sd"])
    Q, R = np.diag(np.pad(variances[:2], (2, 0))), np.diag(variances[2:])

    def step(state, y):
        m, P = state
        F = lg.jacobian(move)(m)
        m, P = move(m), F @ P @ F.T + Q
        v = y - radar(m)
        v[1] = (v[1] + np.pi) % (2 * np.pi) - np.pi  # Wrap the bearing's error into [-π, π).
        m, P, surprise = update(m, P, lg.jacobian(radar)(m), R, v)
        return (m, P), (m, surprise)

    return lg.scan(step, (start, 1e-3 * np.eye(4, dtype=start.dtype)), ys)[1]


def loss(p, starts, ys):
    return np.mean(lg.vmap(track, (None, 0, 1))(p, starts, ys)[1])


def main():
    rng = np.random.default_rng(0)
    data = batch(rng)
    sd = np.exp(fit(loss, weights(rng), lambda: data, steps=100, lr=0.1)["log_sd"])
    print(f"noise {sd.round(3)}\ntruly {TRUE_SD}")
    return sd


if __name__ == "__main__":
    main()
