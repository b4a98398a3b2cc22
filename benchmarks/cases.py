"""What is measured. A case is a small record from which each process builds the same arrays."""

import importlib
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from . import cells, filters, predation, synthetic


@dataclass(frozen=True)
class Standard:
    """One of the standard cells at one size."""

    cell: str
    B: int
    T: int
    inputs: int
    H: int
    family, lr, clip = "standard", 1e-3, None

    @property
    def size(self):
        return f"{self.B},{self.T},{self.inputs},{self.H}"

    @property
    def module(self):
        return cells

    @property
    def flops(self):
        """Products alone: two with the input weights (the inputs get no gradient), three with the others."""
        return 2 * self.T * self.B * cells.GATES[self.cell] * self.H * (2 * self.inputs + 3 * self.H)

    def problem(self, source=cells):
        """The loss, as ``source`` has it, its weights and its other arguments."""
        rng = np.random.default_rng(0)
        p = cells.weights(self.cell, rng, self.inputs, self.H)
        xs = rng.standard_normal((self.T, self.B, self.inputs), np.float32)
        return partial(source.loss, self.cell), p, (xs,)


@dataclass(frozen=True)
class Example:
    """A module of ``examples/cells``, at the sizes that it trains with."""

    cell: str
    family, size, lr, clip = "example", "", 1e-3, 1.0

    @property
    def module(self):
        return importlib.import_module(f"examples.cells.{self.cell}")

    def problem(self, source=None):
        rng, source = np.random.default_rng(0), source or self.module
        function = source.loss if hasattr(source, "loss") else source.run
        return function, self.module.weights(rng), self.module.batch(rng)


@dataclass(frozen=True)
class Gallery(Example):
    """An example that uses more than a cell does, and the forms in which JAX is tried on it."""

    jax_forms: tuple = field(default=({},), repr=False)
    job: str = "training_step"
    family = "gallery"


@dataclass(frozen=True)
class Model(Standard):
    """An embedding, stacked recurrent layers and a read-out, trained to give a symbol at each step."""

    layers: int = 1
    symbols: int = 65
    family, clip = "model", 1.0

    def problem(self):
        """The weights of the three parts, in PyTorch's names and layout, then the symbols in and out."""
        rng = np.random.default_rng(0)

        def draw(*shape):
            return (rng.uniform(-1, 1, shape) / np.sqrt(self.H)).astype(np.float32)

        wide, rnn = cells.GATES[self.cell] * self.H, {}
        for k in range(self.layers):
            rnn[f"weight_ih_l{k}"] = draw(wide, self.H if k else self.inputs)
            rnn[f"weight_hh_l{k}"] = draw(wide, self.H)
            rnn[f"bias_ih_l{k}"], rnn[f"bias_hh_l{k}"] = draw(wide), draw(wide)
        embedding = {"weight": rng.standard_normal((self.symbols, self.inputs), np.float32)}
        readout = {"weight": draw(self.symbols, self.H), "bias": draw(self.symbols)}
        ids, labels = rng.integers(self.symbols, size=(2, self.T, self.B))
        return (embedding, rnn, readout), ids, labels


@dataclass(frozen=True)
class Synthetic:
    """A problem made to a given size: see ``synthetic``."""

    cell: str
    count: int
    family = "synthetic"

    @property
    def size(self):
        return str(self.count)

    def problem(self):
        return getattr(synthetic, self.cell)(self.count)


@dataclass(frozen=True)
class FactorModel:
    """A Kalman filter of 8 states for so many observed series: see ``filters``."""

    cell: str
    series: int
    family, module, jax_forms = "filter", filters, ({},)

    @property
    def size(self):
        return str(self.series)

    def problem(self, source=filters):
        return partial(source.loss, self.cell), *filters.problem(self.series)


@dataclass(frozen=True)
class Predation:
    """Lotka and Volterra's equations, with the state as a ``"stack"`` or a ``"tuple"``: see ``predation``."""

    cell: str
    function: str = "loss"
    T: int = 1000
    family, module, jax_forms = "ode", predation, ({"forward": True},)

    @property
    def size(self):
        return str(self.T)

    def problem(self, source=predation):
        return partial(getattr(source, self.function), self.cell), *predation.problem(self.T)


SIZES = [(1, 1000, 8, 32), (32, 1000, 1, 32), (32, 100, 16, 64), (64, 100, 64, 256), (64, 100, 128, 512)]
MAIN = [Standard(cell, *size) for size in SIZES for cell in cells.GATES]
# Sizes that fit no tile, as a Latin square: each cell meets each B and each H once.
ODD = [
    Standard(list(cells.GATES)[(i + j) % 4], B, 100, 7, H)
    for i, H in enumerate((5, 20, 100, 127))
    for j, B in enumerate((1, 3, 50, 1000))
]
MODELS = [
    Model("gru", 8, 50, 16, 32),
    Model("gru", 32, 100, 16, 64),
    Model("lstm", 50, 50, 64, 128, layers=2),
    Model("lstm", 32, 64, 64, 256, symbols=1700),
]
EXAMPLES = [
    Example(name)
    for name in (
        "locked_dropout",
        "min_gru",
        "slstm",
        "rate_network",
        "runoff",
        "biquad",
        "holt_winters",
        "hmm",
        "reset_gru",
        "decoder",
    )
]
_HOIST, _REWRITTEN, _FORWARD = {"hoist": True}, {"rewritten": True}, {"forward": True}
GALLERY = [
    Gallery("kalman", ({}, _REWRITTEN)),
    Gallery("extended_kalman", (_FORWARD, _FORWARD | _REWRITTEN)),
    Gallery("garch", ({}, _HOIST)),
    Gallery("seasonal"),
    Gallery("lru"),
    Gallery("mamba"),
    Gallery("spiking"),
    Gallery("lyapunov", job="forward_pass"),
    Gallery("rtrl", job="forward_pass"),
    Gallery("ensemble"),
]
SCIENCE = [
    Gallery("ensemble_kalman"),
    Gallery("spectral"),
    Gallery("wave"),
    Gallery("particle"),
    # Each cap is about the least that the first weights allow, which is JAX's best case.
    Gallery("pharmacokinetics", ({"cap": 16},)),
    Gallery("robertson", ({"cap": 4}, {"tangents": True})),
    Gallery("levenberg_marquardt", job="forward_pass"),
]
SWEEP = [FactorModel(form, n) for form in filters.UPDATES for n in (2, 4, 8, 16, 24, 25, 50, 100, 200)]
