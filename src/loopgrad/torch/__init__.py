"""loopgrad inside PyTorch. It needs the ``torch`` extra, and ``import loopgrad`` does not import it.

``jit`` compiles an unedited module or function that has a Python loop, and ``report`` says what it took.
``RNN``, ``GRU`` and ``LSTM`` replace the layers of ``torch.nn``, and ``Recurrent`` makes such a layer from a
cell of your own. ``wrap`` turns any function of NumPy arrays into a differentiable function of tensors.
"""

from loopgrad.runtime.extras import require

require("torch", "torch")

from loopgrad.torch.flow import gradient_flow  # noqa: E402
from loopgrad.torch.function import wrap  # noqa: E402
from loopgrad.torch.jitted.api import jit, report  # noqa: E402
from loopgrad.torch.layers import GRU, LSTM, RNN, Recurrent  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "gradient_flow", "jit", "report", "wrap"]
