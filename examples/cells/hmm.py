"""A hidden Markov model fitted through its forward pass, in logarithms, with -inf for what cannot happen.

The K states form a ring: a sequence starts in state 0, and each step stays or moves on by one.
"""

import numpy as np

import loopgrad as lg

from .training import fit

K = 8
ALLOWED = np.eye(K, dtype=bool) | np.roll(np.eye(K, dtype=bool), 1, axis=1)
TRUE_MEANS = 2 * np.array([0, 1, 3, 2, 0.5, -1, -3, -2])
TRUE_STAY = np.linspace(0.6, 0.9, K)


def weights(rng):
    p = {"moves": np.zeros((K, K)), "mean": 4 * np.sin(np.arange(K) * 2 * np.pi / K), "log_sd": np.ones(K)}
    return {name: (w + 0.1 * rng.standard_normal(w.shape)).astype(np.float32) for name, w in p.items()}


def batch(rng, T=200, B=32):
    states = np.zeros((T, B), int)
    for t in range(1, T):
        states[t] = (states[t - 1] + (rng.random(B) > TRUE_STAY[states[t - 1]])) % K
    return ((TRUE_MEANS[states] + 0.7 * rng.standard_normal((T, B))).astype(np.float32),)


def log_moves(p):
    """The log transition probabilities, (K, K), from the row's state to the column's."""
    return lg.log_softmax(np.where(ALLOWED, p["moves"], -np.inf))


def loss(p, ys):
    """The mean negative log-likelihood of an observation, by the forward algorithm."""
    moves = log_moves(p)

    def step(ahead, y):
        """ahead[b, k] = log P(the observations so far, and that the next state is k)."""
        z = (y[:, None] - p["mean"]) * np.exp(-p["log_sd"])
        alpha = ahead - z**2 / 2 - p["log_sd"] - 0.9189385332046727  # log √(2π)
        # In the first steps most states cannot be reached: all their terms are -inf, and their gradient is 0.
        return lg.logsumexp(alpha[:, :, None] + moves, axis=1), None

    start = np.where(np.arange(K) == 0, np.zeros((ys.shape[1], K), ys.dtype), -np.inf)
    final, _ = lg.scan(step, start, ys)
    return -np.sum(lg.logsumexp(final)) / ys.size


def main():
    rng = np.random.default_rng(0)
    data = batch(rng)
    p = fit(loss, weights(rng), lambda: data, steps=200, lr=0.1)
    means, stay = p["mean"], np.exp(np.diag(log_moves(p)))
    with np.printoptions(precision=2, floatmode="fixed", sign=" ", suppress=True):
        print(f"means   {means}\ntruly   {TRUE_MEANS}\nP(stay) {stay}\ntruly   {TRUE_STAY}")
    return means, stay


if __name__ == "__main__":
    main()
