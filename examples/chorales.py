"""JSB Chorales: predict the next chord with one GRU layer of 46, about 20,000 weights.

    python examples/chorales.py jsb-chorales-quarter.json [--seed N]

Chung et al. (2014) report a test loss of 8.54 nats a step for this size, on the split by
Boulanger-Lewandowski et al. (2012). As there, noise on the weights keeps 229 chorales from being learned
by heart, and the validation chorales pick the epoch.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np

import loopgrad as lg

KEYS, LOWEST_NOTE = 88, 21
HIDDEN, BATCH, NOISE = 46, 8, 0.075


def piano_rolls(chorales):
    """Returns a 1 for each key that sounds at each step, (T, B, 88), and each chorale's length."""
    lengths = np.array([len(chorale) for chorale in chorales])
    rolls = np.zeros((lengths.max(), len(chorales), KEYS), np.float32)
    for row, chorale in enumerate(chorales):
        for t, chord in enumerate(chorale):
            rolls[t, row, np.array(chord, int) - LOWEST_NOTE] = 1
    return rolls, lengths


def nats_per_step(logits, rolls, lengths):
    """The cross-entropy of each next chord, summed over the keys."""
    nats = np.sum(lg.binary_cross_entropy(logits, rolls[1:]), axis=-1)
    return np.sum(np.where(lg.mask(lengths - 1, len(nats)), nats, 0)) / np.sum(lengths - 1).astype(nats.dtype)


def loss(model, rolls, lengths):
    states, _ = model["gru"](rolls[:-1], lengths=lengths - 1)
    return nats_per_step(model["keys"](states), rolls, lengths)


def key_odds(rolls, lengths):
    """The log odds of each key by its frequency alone: the baseline, and the read-out's first bias."""
    share = (rolls.sum(axis=(0, 1)) + 0.1) / (lengths.sum() + 0.2)
    return np.log(share / (1 - share)).astype(np.float32)


def train(training, validation, seed=0, epochs=150):
    """Returns the model of the epoch with the lowest validation loss, and that loss."""
    rng = np.random.default_rng(seed)
    rolls, lengths = training
    model = {
        "gru": lg.nn.GRU(KEYS, HIDDEN, rng=rng),
        "keys": lg.nn.Linear(HIDDEN, KEYS, rng=rng).replace(bias=key_odds(*training)),
    }
    steps = math.ceil(len(lengths) / BATCH)
    optimizer = lg.optim.Adam(lg.optim.CosineSchedule(0.005, epochs * steps))

    @lg.jit
    def update(model, noisy, rolls, lengths):
        grads = lg.grad(loss)(noisy, rolls, lengths)
        return optimizer.step(model, lg.optim.clip_by_global_norm(grads, 1.0))

    best, best_loss = model, np.inf
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(len(lengths)), steps):
            weights, rebuild = lg.flatten(model)
            noisy = rebuild(weights + NOISE * rng.standard_normal(len(weights), np.float32))
            T = math.ceil(lengths[rows].max() / 32) * 32  # Each new T is compiled, so round to a few.
            model = update(model, noisy, rolls[:T, rows], lengths[rows])
        if (held_out := loss(model, *validation)) < best_loss:
            best, best_loss = model, held_out
    return best, best_loss


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="JSON with train, valid and test lists of chorales")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=150)
    options = parser.parse_args(args)
    parts = {name: piano_rolls(part) for name, part in json.loads(options.file.read_text()).items()}
    model, validation = train(parts["train"], parts["valid"], options.seed, options.epochs)
    rolls, lengths = parts["test"]
    baseline_logits = np.broadcast_to(key_odds(*parts["train"]), rolls[1:].shape)
    result = {
        "value": loss(model, rolls, lengths),
        "baseline": nats_per_step(baseline_logits, rolls, lengths),
        "validation": validation,
    }
    print(json.dumps({"metric": "nats_per_step"} | {name: round(float(x), 4) for name, x in result.items()}))


if __name__ == "__main__":
    main()
