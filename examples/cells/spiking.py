"""Leaky integrate-and-fire neurons with axonal delays and Poisson background input, by surrogate gradients.

Two groups of inputs burst one after the other, and the network learns which came first. It is written for one
trial. Spikes wait in a ring buffer, and the noise is drawn in the step.
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

INPUTS, H, LONGEST = 20, 64, 8
DELAYS = 1 + np.arange(H) % LONGEST  # of each neuron's axon, in steps
SYNAPSE, MEMBRANE = 0.8, 0.9  # what is left of a current and of a voltage after one step


@lg.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


def spike_forward(v):
    return spike(v), v


def spike_backward(v, g):
    """A step's true slope is 0, so the gradient takes SuperSpike's smooth surrogate in its place."""
    return (g / (1 + 10 * abs(v)) ** 2,)


spike.defvjp(spike_forward, spike_backward)


def weights(rng):
    p = draw(rng, w_in=(INPUTS, H), w=(H, H), out=(H, 2))
    return p | {"w": 0.3 * p["w"]}


def batch(rng, T=100, B=32):
    """Input spikes (T, B, INPUTS), a key for the noise, and which group was first."""
    first = rng.integers(2, size=B)
    late = np.arange(INPUTS) * 2 // INPUTS != first[:, None]
    since = np.arange(T)[:, None, None] - rng.integers(T // 2, size=(B, 1)) - 10 * late
    spikes = rng.random(since.shape) < np.where((since >= 0) & (since < 10), 0.5, 0.01)
    return spikes.astype(np.float32), rng.integers(2**32, size=2, dtype=np.uint32), first


def trial(p, xs, key):
    """The spikes (T, H) of one trial."""

    def step(state, x):
        current, v, sent, t, key = state
        key, used = lg.random.split(key)
        background = lg.random.bernoulli(used, 0.05, (H,)).astype(v.dtype)
        arriving = sent[(t - DELAYS) % LONGEST, np.arange(H)]
        current = SYNAPSE * current + x @ p["w_in"] + arriving @ p["w"] + 0.5 * background
        v = MEMBRANE * v + (1 - MEMBRANE) * current
        s = spike(v - 1)
        sent = sent.copy()
        sent[t % LONGEST] = s
        return (current, v * (1 - lg.stop_gradient(s)), sent, t + 1, key), s

    rest = np.zeros(H, xs.dtype)
    return lg.scan(step, (rest, rest, np.zeros((LONGEST, H), xs.dtype), 0, key), xs)[1]


def logits(p, xs, key):
    spikes = lg.vmap(trial, (None, 1, 0))(p, xs, lg.random.split(key, xs.shape[1]))
    return spikes.sum(axis=1) @ p["out"]


def loss(p, xs, key, first):
    return np.mean(lg.cross_entropy(logits(p, xs, key), first))


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=100, lr=0.01)
    xs, key, first = batch(rng, B=256)
    accuracy = np.mean(logits(p, xs, key).argmax(axis=-1) == first)
    print(f"right on new trials: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
