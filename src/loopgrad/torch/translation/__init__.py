"""Translates a recorded run of PyTorch code into a graph, with its loops still unrolled.

- ``rules`` is the allow-list of operators. ``pointwise``, ``reductions``, ``layout``, ``indexing``,
  ``products`` and ``layers`` fill it with rules that are written in traced operations.
- ``translator`` applies them to a recording's events.
- ``views``, ``memory`` and ``patchwork`` turn views and in-place operators into pure values.
- ``draws`` makes random numbers inputs of the graph, and ``gradients`` makes custom derivatives.
- ``program`` gives the result, a ``Translation``: the graph, and what to do before and after each call of it.
"""

from loopgrad.torch.translation import indexing, layers, layout, pointwise, products, reductions  # noqa: F401
from loopgrad.torch.translation.program import Translation, translate

__all__ = ["Translation", "translate"]
