"""GARCH(1, 1) with Student-t errors (Bollerslev, 1987), by maximum likelihood, with standard errors.

r[t] = mu + e[t],    e[t] = sqrt(h[t]) z[t],    h[t+1] = omega + alpha e[t]² + beta h[t]
"""

import numpy as np
from scipy import special

import loopgrad as lg

from .training import estimates, minimize

TRUE = {"mu": 0.05, "omega": 0.05, "alpha": 0.1, "beta": 0.85, "nu": 6.0}


def weights(rng):
    return {"mu": np.array(0.0), "omega": np.array(-2.0), "shares": np.array([0, 2.0]), "nu": np.array(2.0)}


def batch(rng, T=5000):
    mu, omega, alpha, beta, nu = TRUE.values()
    h, es = omega / (1 - alpha - beta), np.empty(T)
    for t, z in enumerate(rng.standard_t(nu, T) * np.sqrt((nu - 2) / nu)):
        es[t] = np.sqrt(h) * z
        h = omega + alpha * es[t] ** 2 + beta * h
    return (mu + es,)


def report(p):
    """mu, omega, alpha, beta and nu, with alpha + beta < 1 and nu > 2, so that the variance is finite."""
    alpha, beta, _ = lg.softmax(np.append(p["shares"], 0))
    return np.stack([p["mu"], np.exp(p["omega"]), alpha, beta, 2 + np.exp(p["nu"])])


def loss(p, returns):
    """The mean negative log-likelihood of a day's return."""
    mu, omega, alpha, beta, nu = report(p)

    def step(h, r):
        e = r - mu
        log_density = (
            special.gammaln((nu + 1) / 2)
            - special.gammaln(nu / 2)
            - np.log(np.pi * (nu - 2) * h) / 2
            - (nu + 1) / 2 * np.log1p(e**2 / (h * (nu - 2)))
        )
        return omega + alpha * e**2 + beta * h, log_density

    return -np.mean(lg.scan(step, np.var(returns), returns)[1])


def main():
    rng = np.random.default_rng(0)
    (returns,) = batch(rng)
    p, _ = minimize(lg.jit(lg.value_and_grad(loss)), weights(rng), returns)
    found, errors = estimates(lambda p: len(returns) * loss(p, returns), report, p)
    for (name, truth), value, error in zip(TRUE.items(), found, errors):
        print(f"{name:6}{value:7.3f} ± {error:.3f}, truly {truth}")
    return found, errors


if __name__ == "__main__":
    main()
