"""A circuit of real numbers, differentiated by the chain rule. See docs/tutorial-circuit.md.

python examples/circuit.py [FOLDER]    also writes its pictures, its page and its derivation there
"""

import sys
from pathlib import Path

import numpy as np

import loopgrad as lg


def circuit(x, y, z):
    p = x + y
    q = p * z
    f = np.exp(q)
    return f


def used_twice(x, y):
    p = x + y
    f = p * x
    return f


def slip():
    """Returns check_grad's complaint when the gradient for z = 3 is claimed for z = 8."""
    point = {"x": 3, "y": -1, "z": 8}
    try:
        lg.check_grad(lambda v: circuit(**v), point, claimed=lambda v: {"x": 1210.3, "y": 1210.3, "z": 806.9})
    except AssertionError as error:
        return str(error)


def main(folder=None):
    work = lg.explain(circuit, x=3, y=-1, z=3)
    print(work, work.text(), sep="\n\n")
    print("\nWith z = 8:", lg.explain(circuit, x=3, y=-1, z=8), sep="\n")
    print("\nThe slip:", slip())
    if folder:
        for suffix in ("svg", "html", "tex"):
            work.save(Path(folder, f"circuit.{suffix}"))
        lg.explain(used_twice, x=3, y=-1).save(Path(folder, "circuit-twice.svg"))


if __name__ == "__main__":
    main(*sys.argv[1:])
