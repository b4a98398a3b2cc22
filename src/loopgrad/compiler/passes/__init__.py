"""Stage 1, passes: rewrites from one graph to another, which turn scans into kernels and simplify the rest.

``Executable`` runs three passes, in this order:

- ``expand.py`` decomposes the operations that have no machine code, and replaces each scan by kernels. It
  uses ``split.py``, which cuts a loop into step programs, and ``simplify.py``, which tidies nodes as they are
  made. ``bundle.py`` makes one row of several, where that vectorizes their look-ups. ``half.py`` writes a
  loop with float16 values in float32.
- ``prune.py`` removes from each kernel the masks that nothing uses.
- ``absorb.py`` fuses the work round a scan, such as an embedding or a loss, into its kernel. It uses
  ``padding.py``, which proves what is zero on padded steps.

``lowering/lower_step.py`` then applies ``simplify.py`` to each step, and ``scalarize.py``, which splits tiny
arrays into scalars.

What they share:

- ``step_program.py``: the form in which a scan leaves this stage. Read it first.
- ``compilable.py``: which operations, dtypes and loops have machine code.
- ``axes.py``: following an axis through an operation, and removing it.
"""
