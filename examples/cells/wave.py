"""Waveform inversion: the speed of sound on a 100 by 100 grid, from waves that have crossed it.

d2u/dt2 = speed**2 laplacian(u) + source

Sources on the left send a pulse to a column of receivers on the right, and a damping layer swallows what
reaches the edges. The backward pass through the leapfrog steps is the field's adjoint-state method.
"""

import numpy as np

import loopgrad as lg

from .training import fit

N, BACKGROUND, RECEIVERS = 100, 0.5, 85  # the speed is in cells per step
_ROW, _COLUMN = np.indices((N, N))
_TO_EDGE = np.minimum(np.minimum(_ROW, N - 1 - _ROW), np.minimum(_COLUMN, N - 1 - _COLUMN))
DAMPING = (1 - 0.002 * np.maximum(10 - _TO_EDGE, 0) ** 2).astype(np.float32)
SOURCES = ((_COLUMN == 14) & (_ROW % 20 == 10)).astype(np.float32)
LENS = (0.03 * np.exp(-((_ROW - 45) ** 2 + (_COLUMN - 50) ** 2) / 150)).astype(np.float32)


def weights(rng):
    return {"anomaly": np.zeros((N, N), np.float32)}


def advance(u, before, speed, pulse):
    """One leapfrog step. Returns the new field and the one before it."""
    padded = np.pad(u, 1)
    laplacian = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u
    return DAMPING * (2 * u - before + speed**2 * laplacian + pulse * SOURCES), DAMPING * u


def batch(rng, T=250):
    """A Ricker pulse, (T,), and what the receivers record behind the lens, (T, 100)."""
    phase = (np.arange(T, dtype=np.float32) - 20) / 7
    pulses = (1 - 2 * phase**2) * np.exp(-(phase**2))
    state, records = (np.zeros((N, N), np.float32),) * 2, []
    for pulse in pulses:
        state = advance(*state, BACKGROUND + LENS, pulse)
        records.append(state[0][:, RECEIVERS])
    return pulses, np.array(records) + 1e-3 * rng.standard_normal((T, N), np.float32)


def loss(p, pulses, records):
    def step(state, pulse):
        state = advance(*state, BACKGROUND + p["anomaly"], pulse)
        return state, state[0][:, RECEIVERS]

    _, predicted = lg.scan(step, (np.zeros((N, N), np.float32),) * 2, pulses)
    return np.sum((predicted - records) ** 2)


def main():
    rng = np.random.default_rng(0)
    first, data = weights(rng), batch(rng)
    p = fit(loss, first, lambda: data, steps=60, lr=5e-4)
    explained = 1 - loss(p, *data) / loss(first, *data)
    # Waves in one direction show which rows are fast, but hardly where along those rows.
    correlation = np.corrcoef(p["anomaly"].sum(axis=1), LENS.sum(axis=1))[0, 1]
    print(f"{explained:.1%} of the misfit explained; correlation with the lens, by rows, {correlation:.2f}")
    return explained, correlation


if __name__ == "__main__":
    main()
