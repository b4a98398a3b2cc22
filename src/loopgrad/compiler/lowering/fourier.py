"""Lowers a step's FFT to a few small products with tables of constants, which the usual loop nests compute.

This is Stockham's form of the FFT, which needs no reordering. The length ``n`` is a product of *radices*.
Between two passes the data is an array (2, m, d): real and imaginary parts, the length ``m`` that is still
to be transformed, and the ``d = n / m`` frequencies that are done. A pass takes one radix ``r`` from ``m`` to
``d``, and its table holds the small transform and the twiddle factors at once::

    y[q, j, k, d] = sum over p, a of  x[p, a, j, d] * table[p, a, j, q, k]          a, k < r;  j < m / r
"""

import numpy as np

from loopgrad.compiler.lowering.calls import CallLowering
from loopgrad.compiler.lowering.common import new_array
from loopgrad.compiler.lowering.instructions import View
from loopgrad.graph import ops
from loopgrad.graph.core import Node, make_node, placeholder

# Past either of these, NumPy's FFT is worth the callback.
LONGEST = 2048
LARGEST_TABLE = 1 << 15  # the length times a radix
RADIX = 8  # the largest after the first, unless a prime factor is larger


def _radices(n: int, first: int) -> list[int]:
    """Factor ``n``. The first radix is up to ``first``, so that the later passes have whole vectors."""
    radices: list[int] = []
    while n > 1:
        most = RADIX if radices else first
        divisors = [r for r in range(2, n + 1) if n % r == 0]
        radices.append(max([r for r in divisors if r <= most], default=divisors[0]))
        n //= radices[-1]
    return radices


def _pass_table(m: int, r: int, inverse: bool) -> np.ndarray:
    """The table of one pass, shaped (2, r, m / r, 2, r)."""
    turns = np.arange(m).reshape(r, m // r, 1) * np.arange(r) % m
    w = np.exp((2j if inverse else -2j) * np.pi / m * turns)
    w = np.where(4 * turns % m == 0, np.round(w), w)  # 1, i, -1 and -i are exact
    return np.stack([np.stack([w.real, w.imag], 2), np.stack([-w.imag, w.real], 2)])


def lower_fft(lowering: CallLowering, node: Node) -> View | None:
    """Lower the transform of a real and maybe an imaginary part, or return None if it is too long."""
    parts = [lowering.as_stack(lowering.views[arg], 1) for arg in node.args]
    (count, n), dtype = parts[0].shape, node.dtype
    if n > LONGEST:
        return None
    radices = _radices(n, max(lowering.tuning.target.lanes(dtype), RADIX)) or [1]
    if n * max(radices) > LARGEST_TABLE:
        return None

    x = new_array((count, len(parts), n), dtype)
    for i, part in enumerate(parts):
        lowering.write(x.sliced((None, range(i, i + 1), None)), lowering.reshape(part, (count, 1, n)))
    m = n
    for r in radices:
        terms = x.shape[1] * r  # p and a as one axis
        table = _pass_table(m, r, node.params["inverse"])[: x.shape[1]].reshape(terms, m // r, 2, r)
        factors = View.of(x.base, (count, terms, m // r, n // m)), lowering.table(table.astype(dtype))
        inputs = [placeholder(factor.shape, dtype) for factor in factors]
        lowering.views.update(zip(inputs, factors))
        y = lowering.lower_reduction(make_node(ops.EINSUM, *inputs, spec="cajd,ajqk->cqjkd"))
        x, m = lowering.reshape(y, (count, 2, n)), m // r
    return lowering.reshape(x.transposed((0, 2, 1)), node.shape)
