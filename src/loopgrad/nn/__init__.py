"""Neural-network layers, with PyTorch's names, weight layouts and initial distributions.

A layer is an immutable pytree whose leaves are its weights. So ``lg.grad`` of a function of a layer returns
a layer of the same class, and an optimizer's step returns a new layer. Layers are ordinary NumPy code on top
of ``lg.scan``: none has a backward pass or a kernel of its own.

In shapes, ``T`` is the number of time steps, ``B`` the batch size and ``H`` the hidden size.
"""

from loopgrad.nn.basic import Embedding, LayerNorm, Linear, dropout, uniform
from loopgrad.nn.built_in import GRU, LSTM, RNN
from loopgrad.nn.cells import Cell, GRUCell, LSTMCell, RNNCell
from loopgrad.nn.convolution import Conv1d
from loopgrad.nn.layer import Layer, fixed
from loopgrad.nn.recurrent import Recurrent

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Cell",
    "Conv1d",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Linear",
    "RNNCell",
    "Recurrent",
    "dropout",
    "fixed",
    "uniform",
]
