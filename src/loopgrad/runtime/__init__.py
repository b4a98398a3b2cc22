"""What the rest of loopgrad needs from the process that it runs in. Nothing here knows of graphs or models.

- ``machine``: how many cores and how much memory the process may use.
- ``threads``: worker threads for large NumPy operations, and their coexistence with BLAS and ``fork``.
- ``pool``: reusable, aligned buffers for large arrays.
- ``activity``: the progress of long loops, for the command to display.
- ``extras``: imports of optional dependencies.
"""
