"""A decoder with masked attention that samples its own next input. It learns to copy strings of any length.

In training, half of its inputs are its own samples and half the right symbols (scheduled sampling).
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

SYMBOLS, LONGEST, H = 12, 12, 48
END, PADDING = 0, -1


def weights(rng):
    p = draw(rng, source=(SYMBOLS, H), places=(LONGEST, H), fed=(SYMBOLS, H), b=H)
    return p | draw(rng, wh=(H, H), query=(H, H), out=(2 * H, SYMBOLS))


def batch(rng, T=LONGEST, B=64, teaching=0.5):
    """Returns strings (T, B) that close with END, a mask of the teacher-forced steps, and Gumbel noise."""
    places, ends = np.arange(T)[:, None], rng.integers(1, T, B)
    strings = np.select([places < ends, places == ends], [rng.integers(1, SYMBOLS, (T, B)), END], PADDING)
    return strings, rng.random((T, B)) < teaching, rng.gumbel(size=(T, B, SYMBOLS)).astype(np.float32)


def decode(p, strings, taught, noise):
    """The logits (T, B, SYMBOLS) and the samples (T, B)."""
    symbols, real = np.maximum(strings, END), (strings != PADDING).T
    memory = lg.take(p["source"], symbols.T) + p["places"][: len(strings)]  # (B, T, H)

    def step(state, inputs):
        (h, previous), (right, teach, gumbel) = state, inputs
        h = np.tanh(lg.take(p["fed"], previous) + h @ p["wh"] + p["b"])
        scores = np.einsum("bh,bsh->bs", h @ p["query"], memory)
        attention = lg.softmax(np.where(real, scores, -np.inf))
        context = np.einsum("bs,bsh->bh", attention, memory)
        logits = np.concatenate([h, context], axis=-1) @ p["out"]
        sample = np.argmax(logits + gumbel, axis=-1)  # the same as a draw from softmax(logits)
        return (h, np.where(teach, right, sample)), (logits, sample)

    first = np.zeros_like(memory[:, 0]), np.full_like(symbols[0], END)
    return lg.scan(step, first, (symbols, taught, noise))[1]


def loss(p, strings, taught, noise):
    logits, _ = decode(p, strings, taught, noise)
    real = strings != PADDING
    losses = lg.cross_entropy(logits, np.where(real, strings, END))
    return np.sum(np.where(real, losses, 0)) / np.sum(real)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=400, lr=0.01)
    strings, taught, noise = batch(rng, B=500, teaching=0)
    _, samples = decode(p, strings, taught, noise)
    for string, sample in zip(strings.T[:3], samples.T):
        print(string[string != PADDING], "->", sample[string != PADDING])
    copied = np.mean(np.all((samples == strings) | (strings == PADDING), axis=0))
    print(f"{copied:.0%} of new strings are copied without a slip, with no teaching")
    return copied


if __name__ == "__main__":
    main()
