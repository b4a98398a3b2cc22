"""``gradient_flow`` for PyTorch code: one run is recorded, translated, and replayed as a function of ours.

``notes`` keeps the user's names and loops for each operator, ``numpy_calls`` lets the recurrent layers be
replayed as loopgrad's own, and ``follow`` has the public function.
"""

from loopgrad.torch.flow.follow import gradient_flow

__all__ = ["gradient_flow"]
