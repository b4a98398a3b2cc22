"""Control flow that depends on values: ``while_loop`` and ``cond``.

Both are a ``Loop`` that stops (``Loop.stops``), run by the same primitive as ``scan``. So ``jvp``, ``vmap``,
``jit`` and complex numbers treat them as they treat any scan.

- ``looping`` and ``branching`` have the two public functions, which trace the user's code.
- ``stopping`` says how such a loop's step is written, and why its idle steps are harmless.
- ``backward`` has its reverse-mode derivative, which is made of further loops that stop.
"""
