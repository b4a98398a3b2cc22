"""One module for each library, imported only in that library's own process.

A *job* is a function of a case that does the setting up, and returns the call to be timed and a function that
reads that call's result as a dict of arrays, under the same names in every library.
"""

import numpy as np


def trained(loss, before, after, means):
    """The answer of a first training step, from dicts of the weights and of Adam's running means.

    The means are a tenth of the clipped gradient, whose size the change of the weights does not show.
    """
    change = np.concatenate([np.ravel(np.asarray(after[name]) - before[name]) for name in sorted(before)])
    return {"loss": loss, "change of the weights": change} | {f"mean of {k}": m for k, m in means.items()}


def streamed(step, first, xs):
    """The job that feeds ``step(state, x)`` one input at a time, and takes each output as a NumPy array."""
    xs = list(xs)

    def run():
        state, ys = first, []
        for x in xs:
            state, y = step(state, x)
            ys.append(np.asarray(y))
        return ys

    return run, lambda ys: {"ys": np.reshape(ys, (len(xs), -1))}


def joined(parts):
    """One dict from those of a model's parts."""
    return {f"{k}.{name}": array for k, part in enumerate(parts) for name, array in part.items()}
