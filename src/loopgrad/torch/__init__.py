"""loopgrad inside PyTorch: its recurrent layers under their own names, and any function of NumPy arrays."""

from loopgrad.runtime.extras import require

require("torch", "torch")

from loopgrad.torch.function import wrap  # noqa: E402
from loopgrad.torch.layers import GRU, LSTM, RNN, Recurrent  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "Recurrent", "wrap"]
