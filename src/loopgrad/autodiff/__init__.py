"""Differentiation, ``vmap`` and ``scan``. This package makes graphs and loops, which ``compiler`` runs.

- The transformations: ``transforms`` has ``grad`` and its kin. Each runs the user's function under an
  interpreter: ``tape`` for reverse mode, ``forward`` for ``jvp`` and ``batching`` for ``vmap``. ``custom``
  has the user's own rules, and ``check`` compares a gradient with finite differences.
- ``scan``: start at ``scanning``, which names the stages. ``derive`` makes the backward loop, and
  ``truncation`` and ``masking`` write the options ``truncate`` and ``lengths`` into a step.
- ``rolling`` turns the trace of a Python loop into a scan.
- ``while_loop`` and ``cond`` are in ``control``.
- For ``show``: ``record`` keeps a whole program with its values, and ``tap`` reads inside a scan.
"""

from loopgrad.autodiff.check import check_grad
from loopgrad.autodiff.control.branching import cond
from loopgrad.autodiff.control.looping import while_loop
from loopgrad.autodiff.custom import custom_vjp, stop_gradient
from loopgrad.autodiff.scanning import interpreted, scan
from loopgrad.autodiff.transforms import (
    grad,
    hessian,
    jacfwd,
    jacobian,
    jacrev,
    jvp,
    value_and_grad,
    vjp,
    vmap,
)

__all__ = [
    "check_grad",
    "cond",
    "custom_vjp",
    "grad",
    "hessian",
    "interpreted",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
