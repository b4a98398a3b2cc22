"""Translates a jaxpr into our graph, keeping JAX's meaning.

``translate`` evaluates a jaxpr on traced values, one equation at a time, so whatever trace is open records
it. Each primitive that we know has a rule, written in NumPy calls:

- ``rules``: the table of rules, which is an allow-list, and the evaluator;
- ``arithmetic``: elementwise operations, casts, reductions and products;
- ``layout``: reshapes, slices and joins;
- ``indexing``: gathers, scatters and sorts;
- ``linalg``: factorizations and solves;
- ``signals``: Fourier transforms and convolutions;
- ``keys``: random bits;
- ``control``: calls, conditionals and loops, with ``totals`` for a scan's accumulating carries;
- ``profit``: which of the loops that can be translated XLA would run faster.

No rule makes a graph that can raise an error when it runs, since no JAX program does.
"""

from loopgrad.jax.translation import arithmetic, control, indexing, keys, layout, linalg, signals

# Importing them fills the table.
__all__ = ["arithmetic", "control", "indexing", "keys", "layout", "linalg", "signals"]
