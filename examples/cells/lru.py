"""A Linear Recurrent Unit (Orvieto and others, 2023), which learns to repeat its input 20 steps later.

x[t] = λ x[t-1] + γ B u[t],    y[t] = Re(C x[t]) + D u[t],    λ = exp(-exp(ν) + i exp(θ))
"""

import numpy as np

import loopgrad as lg

from .training import fit

N, H, DELAY = 64, 4, 20


def weights(rng):
    """The eigenvalues start on a ring, between the radii 0.8 and 0.99."""
    radius = np.sqrt(rng.uniform(0.8**2, 0.99**2, N))
    p = {"nu": np.log(-np.log(radius)), "theta": np.log(rng.uniform(0, np.pi, N))}
    p |= {"gamma": np.log(1 - radius**2) / 2, "D": np.zeros(H)}
    p |= {name: rng.standard_normal((N, H)) / np.sqrt(2 * H) for name in ("B_re", "B_im")}
    p |= {name: rng.standard_normal((H, N)) / np.sqrt(N) for name in ("C_re", "C_im")}
    return {name: w.astype(np.float32) for name, w in p.items()}


def batch(rng, T=256, B=16):
    """Smooth noise (T, B, H), and the same noise delayed."""
    noise = rng.standard_normal((T + 7, B, H), np.float32)
    us = np.lib.stride_tricks.sliding_window_view(noise, 8, axis=0) @ np.hanning(8).astype(np.float32) / 1.6
    return us, np.pad(us, ((DELAY, 0), (0, 0), (0, 0)))[:T]


def recur(eigenvalues, drives):
    """Runs the diagonal recurrence, and returns its complex states, (T, B, N)."""

    def step(x, drive):
        x = eigenvalues * x + drive
        return x, x

    return lg.scan(step, np.zeros_like(drives[0]), drives)[1]


def layer(p, us):
    eigenvalues = np.exp(-np.exp(p["nu"]) + 1j * np.exp(p["theta"]))
    B = (p["B_re"] + 1j * p["B_im"]) * np.exp(p["gamma"])[:, None]
    C = p["C_re"] + 1j * p["C_im"]
    return (recur(eigenvalues, us @ B.T) @ C.T).real + p["D"] * us


def loss(p, us, targets):
    return np.mean((layer(p, us) - targets) ** 2)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng, T=100), steps=400, lr=0.02)
    error = loss(p, *batch(rng, T=100))
    print(f"mean squared error on new noise of variance 1: {error:.3f}")
    return error


if __name__ == "__main__":
    main()
