"""A dynamic factor model with missing observations, fitted through its Kalman filter, beside statsmodels.

y[t] = loadings f[t] + noise,    f[t] = a1 f[t-1] + a2 f[t-2] + N(0, 1)
"""

import numpy as np

import loopgrad as lg

from .training import estimates, minimize

LOADINGS, VARIANCES, AR = np.array([1.0, 0.8, -0.6, 0.4]), np.array([0.5, 0.3, 0.8, 0.2]), (1.1, -0.4)
N = len(LOADINGS)


def weights(rng):
    return {"loadings": np.full(N, 0.5), "log_variances": np.zeros(N), "ar": np.array([0.5, 0.0])}


def batch(rng, T=1000):
    """Four series, (T, 4), with a tenth of the values missing."""
    f = np.zeros(T + 100)
    for t in range(2, len(f)):
        f[t] = AR[0] * f[t - 1] + AR[1] * f[t - 2] + rng.standard_normal()
    ys = f[100:, None] * LOADINGS + np.sqrt(VARIANCES) * rng.standard_normal((T, N))
    return (np.where(rng.random(ys.shape) < 0.1, np.nan, ys),)


def autoregression(p):
    """a1 and a2, from partial autocorrelations, so that the factor is stationary."""
    r1, r2 = np.tanh(p["ar"])
    return np.stack([r1 * (1 - r2), r2])


def update(m, P, H, R, v):
    """The Kalman update: returns the mean and covariance after the innovation v, and -log p(v) + const."""
    S = H @ P @ H.T + R
    K = np.linalg.solve(S, H @ P).T
    surprise = (np.linalg.slogdet(S)[1] + v @ np.linalg.solve(S, v)) / 2
    return m + K @ v, P - K @ S @ K.T, surprise


def loss(p, ys):
    """The mean negative log-likelihood of a time step."""
    A, Q = np.stack([autoregression(p), np.array([1.0, 0.0])]), np.diag(np.array([1.0, 0.0]))
    Z = np.column_stack([p["loadings"], np.zeros(N)])

    def step(state, y):
        m, P = state
        seen = ~np.isnan(y)  # a missing value is a 0 that says nothing about the state
        H, R = Z * seen[:, None], np.diag(np.where(seen, np.exp(p["log_variances"]), 1))
        m, P, surprise = update(m, P, H, R, np.where(seen, y - Z @ m, 0))
        return (A @ m, A @ P @ A.T + Q), surprise + seen.sum() * np.log(2 * np.pi) / 2

    stationary = np.linalg.solve(np.eye(4) - np.kron(A, A), Q.ravel()).reshape(2, 2)
    return np.mean(lg.scan(step, (np.zeros(2), stationary), ys)[1])


def report(p):
    """The parameters as statsmodels lists them."""
    return np.concatenate([p["loadings"], np.exp(p["log_variances"]), autoregression(p)])


def in_statsmodels(ys):
    from statsmodels.tsa.statespace.dynamic_factor import DynamicFactor

    return DynamicFactor(ys, k_factors=1, factor_order=2)


def main(T=1000):
    rng = np.random.default_rng(0)
    first, (ys,) = weights(rng), batch(rng, T)
    p, value = minimize(lg.jit(lg.value_and_grad(loss)), first, ys)
    found, errors = estimates(lambda p: T * loss(p, ys), report, p)
    theirs = in_statsmodels(ys).fit(report(first), cov_type="approx", disp=False)
    print(f"{'':16}{'loopgrad':>17}{'statsmodels':>19}\nlog-likelihood{-T * value:19.3f}{theirs.llf:19.3f}")
    for row in zip(theirs.param_names, found, errors, theirs.params, theirs.bse):
        print("{:16}{:8.4f} ± {:.4f}{:10.4f} ± {:.4f}".format(*row))
    return -T * value, found, errors, theirs


if __name__ == "__main__":
    main()
