"""A cell of your own: loopgrad train text FILE --cell examples/own_cell.py:MinimalGatedUnit"""

import numpy as np

import loopgrad as lg


class MinimalGatedUnit(lg.nn.Cell):
    """A GRU whose two gates are one (Zhou, Wu, Zhang and Zhou, 2016)."""

    gate_x: lg.nn.Linear
    gate_h: lg.nn.Linear
    new_x: lg.nn.Linear
    new_h: lg.nn.Linear
    size: int = lg.nn.fixed()

    def __init__(self, input_size, hidden_size, rng):
        self.gate_x = lg.nn.Linear(input_size, hidden_size, rng=rng)
        self.gate_h = lg.nn.Linear(hidden_size, hidden_size, bias=False, rng=rng)
        self.new_x = lg.nn.Linear(input_size, hidden_size, rng=rng)
        self.new_h = lg.nn.Linear(hidden_size, hidden_size, bias=False, rng=rng)
        self.size = hidden_size

    def initial_state(self, batch_size):
        return np.zeros((batch_size, self.size))

    def step(self, h, x):
        f = lg.sigmoid(self.gate_x(x) + self.gate_h(h))
        n = np.tanh(self.new_x(x) + self.new_h(f * h))
        h = (1 - f) * h + f * n
        return h, h
