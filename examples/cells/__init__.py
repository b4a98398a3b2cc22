"""Models that no library has built in. Run one with ``python -m examples.cells.NAME``.

Each module has ``weights(rng)``, ``batch(rng)``, ``loss(p, *batch)`` and a ``main`` that trains it. One that
needs no backward pass through time has ``run(p, *batch)`` in place of the loss.
"""
