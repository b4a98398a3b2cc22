"""The KdV-Burgers equation on 128 points by a Fourier method, fitted to the readings of eight probes.

du/dt + u du/dx = viscosity d2u/dx2 - dispersion d3u/dx3,    on a ring of length 2 pi

The state is the spectrum of u. The linear terms are integrated exactly, and the rest by Heun's method.
"""

import numpy as np

import loopgrad as lg

from .training import minimize

POINTS, DT = 128, 0.004
VISCOSITY, DISPERSION = 0.05, 0.02
K = np.arange(POINTS // 2 + 1.0)
HALF_SLOPE = -0.5j * K * (K < POINTS / 3)  # the top third is dropped, since squares alias into it


def weights(rng):
    return {"log_viscosity": np.array(np.log(0.15)), "dispersion": np.array(0.0)}


def advance(spectrum, viscosity, dispersion):
    """Returns the spectrum one step later, and the present u."""
    decay = np.exp(DT * (1j * dispersion * K**3 - viscosity * K**2))
    u = np.fft.irfft(spectrum)
    first = HALF_SLOPE * np.fft.rfft(u**2)
    second = HALF_SLOPE * np.fft.rfft(np.fft.irfft(decay * (spectrum + DT * first)) ** 2)
    return decay * (spectrum + DT / 2 * first) + DT / 2 * second, u


def batch(rng, T=500):
    """The first u, (128,), and noisy readings of every sixteenth point, (T, 8)."""
    x = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    start = np.sin(x) + 0.5 * np.cos(2 * x + 1)
    spectrum, readings = np.fft.rfft(start), []
    for _ in range(T):
        spectrum, u = advance(spectrum, VISCOSITY, DISPERSION)
        readings.append(u[::16])
    return start, np.array(readings) + 0.01 * rng.standard_normal((T, 8))


def loss(p, start, readings):
    def step(spectrum, reading):
        spectrum, u = advance(spectrum, np.exp(p["log_viscosity"]), p["dispersion"])
        return spectrum, np.sum((u[::16] - reading) ** 2)

    return np.mean(lg.scan(step, np.fft.rfft(start), readings)[1])


def main():
    rng = np.random.default_rng(0)
    p, _ = minimize(lg.jit(lg.value_and_grad(loss)), weights(rng), *batch(rng))
    viscosity, dispersion = float(np.exp(p["log_viscosity"])), float(p["dispersion"])
    print(f"viscosity {viscosity:.4f} (truly {VISCOSITY}), dispersion {dispersion:.4f} (truly {DISPERSION})")
    return viscosity, dispersion


if __name__ == "__main__":
    main()
