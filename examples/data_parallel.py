"""Your own training loop on any number of ranks: mpiexec -n 3 python examples/data_parallel.py

A GRU learns the running sum of sequences of unequal lengths. The three marked lines are all that MPI adds.
"""

import numpy as np

import loopgrad as lg

T, B = 12, 16


def loss(p, xs, lengths):
    ys, _ = p["rnn"](xs, lengths=lengths)
    errors = (p["head"](ys) - np.cumsum(xs, axis=0))[..., 0] ** 2
    return np.sum(np.where(lg.mask(lengths, T), errors, 0)) / np.maximum(lengths.sum(), 1).astype(np.float32)


def train(world, steps=60):
    rng = np.random.default_rng(0)  # the same seed on every rank: the same weights and batches
    p = {"rnn": lg.nn.GRU(1, 16, rng=rng), "head": lg.nn.Linear(16, 1, rng=rng)}
    optimizer = lg.optim.Adam(0.02)
    gradient = lg.jit(lg.value_and_grad(loss))
    update = lg.jit(lambda p, grads: optimizer.step(p, lg.optim.clip_by_global_norm(grads, 1.0)))
    for step in range(1, steps + 1):
        xs = rng.uniform(-1, 1, (T, B, 1)).astype(np.float32)
        lengths = rng.integers(1, T + 1, B)
        mine = world.rows(B)  # <-
        value, grads = gradient(p, xs[:, mine], lengths[mine])
        value, grads = world.average((value, grads), count=lengths[mine].sum())  # <-
        p = update(p, grads)
        if world.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {value:.6f}")
    return p


if __name__ == "__main__":
    with lg.parallel.connect() as world:  # <-
        train(world)
