"""Stage 2, lowering: turns the nodes of a graph into instructions on strided views of arrays.

A view is a shape, strides and an offset into some memory, as in NumPy. Slices, transposes, broadcasts and
most reshapes only make new views, and so cost nothing. For ``np.sum(np.tanh(x.T), 0)``::

    v1 = transpose(x)                          (no instruction: a view of x with its strides swapped)
    v2 = tanh(v1)                       ->     Compute(a, [view of x], tanh)
    v3 = sum(v2, axes=(0,))                    Write(b with stride 0 on axis 0, [a], combine=add)

- ``instructions.py``: values, views, and the four kinds of instruction. Read it first.
- ``common.py``: the lowering of each operation, which the next two share.
- ``lower_step.py``: lowers the step of a scan, with its carries, totals and tiled products.
- ``lowered_step.py``: what it returns.
- ``calls.py``, ``lapack.py`` and ``fourier.py``: the operations of a step that have no instructions.
- ``lower_graph.py``: lowers all that is outside scans, and the calls of their kernels.
- ``units.py``: the units of work that a whole graph becomes.
- ``windows.py``: reads the shifted and padded arrays of a step, as in a stencil, without copying them.
- ``planes.py``: lays out an array such as (N, N, 3) so that its long axes fill the vectors.
- ``in_place.py``: finds the carries that a step can update in place.
"""
