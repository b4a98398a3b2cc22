"""A Kalman filter with any number of observed series, in the two usual forms. JAX runs this same source."""

import numpy as np

import loopgrad as lg

STATES, T = 8, 100


def by_solves(m, P, H, R, v):
    S = H @ P @ H.T + R
    K = np.linalg.solve(S, H @ P).T
    return m + K @ v, P - K @ H @ P, (np.linalg.slogdet(S)[1] + v @ np.linalg.solve(S, v)) / 2


def by_cholesky(m, P, H, R, v):
    L = np.linalg.cholesky(H @ P @ H.T + R)
    solved = lg.solve_triangular(L, np.column_stack([H @ P, v]), lower=True)
    W, z = solved[:, :-1], solved[:, -1]
    return m + W.T @ z, P - W.T @ W, np.log(np.diag(L)).sum() + z @ z / 2


UPDATES = {"solve": by_solves, "cholesky": by_cholesky}


def problem(series):
    """The weights, and the other arguments of the loss."""
    rng = np.random.default_rng(0)
    A = 0.7 * np.eye(STATES) + 0.03 * rng.standard_normal((STATES, STATES))
    p = {"A": A, "H": rng.standard_normal((series, STATES)), "log_variances": np.zeros(series)}
    return p, (rng.standard_normal((T, series)),)


def loss(form, p, ys):
    A, H, R = p["A"], p["H"], np.diag(np.exp(p["log_variances"]))

    def step(state, y):
        m, P = state
        m, P, surprise = UPDATES[form](m, P, H, R, y - H @ m)
        return (A @ m, A @ P @ A.T + np.eye(STATES)), surprise

    return np.mean(lg.scan(step, (np.zeros(STATES), np.eye(STATES)), ys)[1])
