"""Translates a recorded run of PyTorch code into a graph, with its loops still unrolled.

- ``rules`` is the allow-list of operators. ``pointwise``, ``reductions``, ``layout``, ``indexing``,
  ``products``, ``layers``, ``convolution``, ``signals`` and ``complex_numbers`` fill it with rules that are
  written in traced operations, and ``decompositions`` with some of PyTorch's own.
- ``translator`` applies them to a recording's events, after ``selections`` has rewritten masked assignments.
- ``views``, ``memory`` and ``patchwork`` turn views and in-place operators into pure values.
- ``draws`` makes random numbers inputs of the graph, and ``gradients`` makes custom derivatives.
- ``program`` gives the result, a ``Translation``: the graph, and what to do before and after each call of it.
"""

from loopgrad.torch.translation import (  # noqa: F401
    decompositions,
    indexing,
    layers,
    layout,
    pointwise,
    products,
    reductions,
    signals,
)
from loopgrad.torch.translation.program import Translation, translate

__all__ = ["Translation", "translate"]
