"""A noisy continuous-time rate network that obeys Dale's law, trained as a two-bit memory and then opened up.

    tau dx/dt = -x + r W + u W_in + b + noise,    r = 1 + tanh(x)

Its fixed points show how it works (Sussillo and Barak): a stable one for each of the four things that it can
remember, with saddles between them.
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

H, BITS = 40, 2
DT, NOISE = 0.2, 0.1  # time is in units of tau
SIGNS = np.where(np.arange(H) < 0.8 * H, 1, -1).astype(np.float32)[:, None]  # each unit excites or inhibits


def weights(rng):
    p = draw(rng, w=(H, H), w_in=(BITS, H), b=H, out=(H, BITS))
    p["w"] *= np.where(SIGNS > 0, 0.5, 2)  # few units inhibit, so each is stronger: the two start in balance
    return p


def batch(rng, T=150, B=32):
    """Pulses of ±1, five steps long, that set each bit; the noise; and the bits, NaN while they change."""
    pulses = rng.choice([-1, 0, 1], (-(-T // 5), B, BITS), p=[0.06, 0.88, 0.06])
    pulses[0] = rng.choice([-1, 1], (B, BITS))
    pulses = np.repeat(pulses, 5, axis=0)[:T].astype(np.float32)
    last_pulse = np.maximum.accumulate(np.arange(T)[:, None, None] * (pulses != 0))
    bits = np.where(pulses == 0, np.take_along_axis(pulses, last_pulse, axis=0), np.nan)
    return pulses, rng.standard_normal((T, B, H), np.float32), bits


def connections(p):
    """The recurrent weights under Dale's law: all of a unit's outgoing weights have the same sign."""
    return SIGNS * np.abs(p["w"])


def velocity(p, x):
    return -x + (1 + np.tanh(x)) @ connections(p) + p["b"]


def simulate(p, pulses, noise):
    """The states (T, B, H), by Euler's method. A step draws nothing: its noise comes in with its input."""

    def step(x, inputs):
        u, kick = inputs
        x = x + DT * (velocity(p, x) + u @ p["w_in"]) + NOISE * DT**0.5 * kick
        return x, x

    return lg.scan(step, np.zeros_like(noise[0]), (pulses, noise))[1]


def read_out(p, x):
    return np.tanh(x) @ p["out"]


def loss(p, pulses, noise, bits):
    known = ~np.isnan(bits)
    errors = np.where(known, read_out(p, simulate(p, pulses, noise)) - bits, 0)
    return np.sum(errors**2) / np.sum(known)


def jacobians(p, points):
    """d(velocity)/dx at each point, (N, H, H). Rows do not interact, so their sum gives all N at once."""
    return np.moveaxis(lg.jacobian(lambda x: velocity(p, x).sum(axis=0))(points), 1, 0)


def fixed_points(p, starts, iterations=40):
    """The distinct zeros of the velocity that Levenberg-Marquardt steps reach, from all starts together."""
    x = starts.astype(np.float64)
    for _ in range(iterations):
        v, J = velocity(p, x), jacobians(p, x)
        damping = 0.1 * np.linalg.norm(v, axis=1)[:, None, None] * np.eye(H)
        x = x - np.linalg.solve(J.mT @ J + damping, J.mT @ v[..., None])[..., 0]
    x = x[np.linalg.norm(velocity(p, x), axis=1) < 1e-9]
    seen_before = np.tril(np.linalg.norm(x[:, None] - x, axis=-1) < 1e-4, -1).any(axis=1)
    return x[~seen_before]


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=400, lr=0.02)
    visited = simulate(p, *batch(rng)[:2]).reshape(-1, H)
    points = fixed_points(p, rng.choice(visited, 256) * rng.random((256, 1)))
    growth = np.linalg.eigvals(jacobians(p, points)).real
    unstable = np.sum(growth > 0, axis=1)
    print("read-out at the fixed point   unstable directions   largest Re(eigenvalue)")
    for k in np.argsort(unstable):
        print("{:12.2f} {:6.2f} {:29} {:24.2f}".format(*read_out(p, points[k]), unstable[k], growth[k].max()))
    return p, points, unstable


if __name__ == "__main__":
    main()
