"""A softmax classifier: its gradient, and one step of descent. See docs/tutorial-softmax.md.

python examples/softmax.py [FOLDER]    also writes its pictures, its page and its derivation there
"""

import sys
from pathlib import Path

import numpy as np

import loopgrad as lg

W = np.array([[0.1, 0.2, -0.1], [0.3, -0.2, 0.4]])
b = np.array([0.0, 0.1, -0.1])
x, y = np.array([1.0, 2.0]), 1
X, Y = np.array([[1.0, 2.0], [-1.0, 0.5], [0.0, 1.0], [2.0, -1.0]]), np.array([1, 0, 2, 1])


def classifier(W, b, x, y):
    f = x @ W + b
    s = np.exp(f)
    q = s / np.sum(s)
    L = -np.log(q[y])
    return L


def batch(W, b, x, y):
    f = x @ W + b
    s = np.exp(f)
    q = s / np.sum(s, axis=1, keepdims=True)
    L = -np.mean(np.log(q[np.arange(len(y)), y]))
    return L


def by_hand(sign):
    """Returns dL/dW as derived by hand, with this sign before the one-hot label. The right sign is -1."""
    return lambda W, b, x, y: np.outer(x, lg.softmax(x @ W + b) + sign * (np.arange(3) == y))


def slip():
    """Returns check_grad's complaint about the hand derivation with the wrong sign."""
    try:
        lg.check_grad(classifier, W, b, x, y, claimed=by_hand(+1))
    except AssertionError as error:
        return str(error)


def main(folder=None):
    work = lg.explain(classifier, W, b, x, y)
    print(work, work.text(), sep="\n\n")

    alpha = 0.1
    after = classifier(W - alpha * work["W"].grad, b - alpha * work["b"].grad, x, y)
    print(f"\nOne step of descent takes L from {work.value:.6f} to {after:.6f}.")

    folded = lg.explain(classifier, np.vstack([W, b]), 0.0, np.append(x, 1), y)
    print("With b as a last row of W, that row's gradient is", folded["W"].grad[-1].round(6))

    print("For a batch of four rows, dL/dW is", lg.explain(batch, W, b, X, Y)["W"].grad.round(6), sep="\n")

    lg.check_grad(classifier, W, b, x, y, claimed=by_hand(-1))
    print("The slip:", slip())
    if folder:
        for suffix in ("svg", "html", "tex"):
            work.save(Path(folder, f"softmax.{suffix}"))
        work.save(Path(folder, "softmax-neurons.svg"), neurons=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
