"""An ensemble over seeds: mpiexec -n 3 python -m mpi4py.futures examples/ensemble.py

Rank 0 hands out the runs, and each other rank trains whole models. Any concurrent.futures executor serves.
"""

import numpy as np

import loopgrad as lg
from loopgrad.tasks.text import built_in_text, train_text

TEXT, HELD_OUT = built_in_text()[:20_000], built_in_text()[20_000:22_000]


def member(seed):
    """Trains one model of the ensemble. It runs in a worker process."""
    lg.set_threads(1)  # the workers share the cores
    return train_text(TEXT, cell="gru", hidden=32, layers=1, epochs=2, batch=16, seed=seed)


def probabilities(model):
    """Returns the probability that the model gives to each true character of the held-out text."""
    ids = model.ids(HELD_OUT)
    outputs, _ = model.forward(model.weights, ids[:-1, None])
    return outputs[np.arange(len(ids) - 1), 0, ids[1:]]


def main(executor):
    runs = list(executor.map(member, range(4)))
    each = np.array([probabilities(run.model) for run in runs])
    for run, own in zip(runs, each):
        print(f"seed {run.model.settings.seed}: {-np.log(own).mean():.4f}")
    print(f"ensemble: {-np.log(each.mean(axis=0)).mean():.4f}")


if __name__ == "__main__":
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor() as executor:
        main(executor)
