"""The likelihood of a Kalman filter, written in the ways that people write it."""

import numpy as np

import loopgrad as lg


def by_solve(m, P, H, R, y):
    v = y - H @ m
    S = H @ P @ H.T + R
    K = np.linalg.solve(S, H @ P).T
    nll = (np.linalg.slogdet(S)[1] + v @ np.linalg.solve(S, v)) / 2
    return m + K @ v, P - K @ S @ K.T, nll


def by_inverse(m, P, H, R, y):
    v = y - H @ m
    S = H @ P @ H.T + R
    K = P @ H.T @ np.linalg.inv(S)
    nll = 0.5 * (np.log(np.linalg.det(S)) + v.T @ np.linalg.inv(S) @ v)
    return m + K @ v, (np.eye(len(m)) - K @ H) @ P, nll


def by_cholesky(m, P, H, R, y):
    v = y - H @ m
    S = H @ P @ H.T + R
    C = np.linalg.cholesky(S)
    z = lg.solve_triangular(C, v, lower=True)
    W = lg.solve_triangular(C, H @ P, lower=True)
    nll = np.sum(np.log(np.diag(C))) + z @ z / 2
    return m + W.T @ z, P - W.T @ W, nll


def joseph_form(m, P, H, R, y):
    v = y - H @ m
    S = H @ P @ H.T + R
    S = (S + S.T) / 2
    K = np.linalg.solve(S.T, H @ P.T).T
    J = np.eye(len(m)) - K @ H
    _, logdet = np.linalg.slogdet(S)
    nll = logdet + np.trace(np.linalg.solve(S, np.outer(v, v)))
    return m + K @ v, J @ P @ J.T + K @ R @ K.T, nll


def on_stacks(m, P, H, R, y):
    v = y - m @ H.T
    S = H @ P @ H.T + R
    K = P @ H.T @ np.linalg.inv(S)
    nll = np.linalg.slogdet(S)[1] + np.sum(v * np.linalg.solve(S, v[..., None])[..., 0], -1)
    return m + np.einsum("nij,nj->ni", K, v), P - K @ H @ P, nll


def likelihood(update, steps=3, batch=(), observed=2, mapped=False):
    """A filter's loss and its arguments. With ``mapped``, ``vmap`` runs it on each series of the batch."""
    rng = np.random.default_rng(0)
    ys = rng.normal(size=(steps, *batch, observed))

    def run(A, H, q, r, ys):
        Q, R = q * np.eye(3), np.diag(np.exp(r))

        def step(state, y):
            m, P = state
            m_pred = A @ m if m.ndim == 1 else m @ A.T
            P_pred = A @ P @ A.T + Q
            m, P, nll = update(m_pred, P_pred, H, R, y)
            return (m, P), nll

        stack = ys.shape[1:-1]
        return lg.scan(step, (np.zeros((*stack, 3)), np.zeros((*stack, 3, 3)) + 2 * np.eye(3)), ys)[1]

    def kalman(A, H, q, r):
        if mapped:
            return np.sum(lg.vmap(run, (None, None, None, None, 1))(A, H, q, r, ys))
        return np.sum(run(A, H, q, r, ys))

    A, H = 0.8 * np.eye(3) + 0.2 * rng.normal(size=(3, 3)), rng.normal(size=(observed, 3))
    return kalman, A, H, 0.3, 0.3 * rng.normal(size=observed)


FILTERS = {
    "solve": likelihood(by_solve),
    "inverse": likelihood(by_inverse),
    "cholesky": likelihood(by_cholesky),
    "joseph": likelihood(joseph_form),
    "one observation": likelihood(by_cholesky, observed=1),
    "stacks": likelihood(on_stacks, batch=(4,)),
    "vmap": likelihood(by_cholesky, batch=(4,), mapped=True),
}
