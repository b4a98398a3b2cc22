"""Layers: immutable nests of weights, so the gradient of a layer is a layer."""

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
