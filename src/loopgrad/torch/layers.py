"""PyTorch's recurrent modules, computed by ``lg.nn.Recurrent``.

A module here owns its weights as ordinary parameters. On each call it puts those tensors into loopgrad cells,
and ``torch.sequences`` runs the cells through ``wrap``. Nothing is copied or cached in between, so whatever
changes or replaces a parameter takes effect at once. Where machine code cannot serve, as on a GPU, ``RNN``,
``GRU`` and ``LSTM`` run the ``forward`` that they inherit from PyTorch.
"""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import ClassVar, NoReturn, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loopgrad import nn, pytree, storage
from loopgrad.graph.trace import unchanged
from loopgrad.graph.types import Array
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell, StandardCell
from loopgrad.pytree import PyTree
from loopgrad.torch import modes
from loopgrad.torch.function import refuse_recording
from loopgrad.torch.sequences import Runner

Sequences = TypeVar("Sequences", torch.Tensor, PackedSequence)

_NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_runners: weakref.WeakKeyDictionary[torch.nn.Module, Runner] = weakref.WeakKeyDictionary()
"""Each module's compiled programs. They are kept here so that they stay out of its pickles and copies."""


class _CompiledModule(torch.nn.Module):
    """What all the layers share: the checks on a call, dropout, and the three forms of input."""

    input_size: int
    num_layers: int
    bidirectional: bool
    batch_first: bool
    dropout: float

    def _run_cells(
        self, cells: tuple[nn.Cell, ...], output_size: int, input: Sequences, hx: PyTree
    ) -> tuple[Sequences, PyTree]:
        """The result of ``forward``. ``cells`` hold the parameters, one cell for each layer and direction,
        and each gives ``output_size`` features."""
        is_packed = isinstance(input, PackedSequence)
        xs = input.data if isinstance(input, PackedSequence) else input
        self._check_call(xs, hx, is_packed)
        layer = nn.Recurrent.from_fields(
            {
                "cells": cells,
                "input_size": self.input_size,
                "hidden_size": output_size,
                "num_layers": self.num_layers,
                "bidirectional": self.bidirectional,
                "batch_first": self.batch_first and xs.dim() == 3,
                "dropout": 0.0,
                "recurrent_dropout": 0.0,
            }
        )
        masks = self._dropout_masks(layer, xs) if self.training and self.dropout else []
        if (runner := _runners.get(self)) is None:
            runner = _runners[self] = Runner(may_pad=isinstance(self, _StandardModule))
        if isinstance(input, PackedSequence):
            return runner.run_packed(layer, input, hx, masks)
        if xs.dim() == 3:
            return runner.run_batch(layer, xs, hx, masks)
        # A single sequence runs as a batch of one.
        xs, hx, masks = pytree.map_leaves(lambda x: x.unsqueeze(1), (xs, hx, masks))
        return pytree.map_leaves(lambda y: y.squeeze(1), runner.run_batch(layer, xs, hx, masks))

    def _dropout_masks(self, layer: nn.Recurrent, xs: torch.Tensor) -> list[torch.Tensor]:
        """A time-major mask for each layer but the last, drawn as PyTorch draws them from the same seed."""
        leading_axes = (xs.shape[1], xs.shape[0]) if layer.batch_first else xs.shape[:-1]
        ones = xs.new_ones((*leading_axes, layer.output_size))
        return [torch.nn.functional.dropout(ones, self.dropout) for _ in range(self.num_layers - 1)]

    def _check_call(self, xs: object, hx: PyTree, is_packed: bool) -> None:
        """Refuses what PyTorch's layers refuse, with their types of exception.

        The state's shapes are checked only when the layer is traced, in ``torch.sequences``.
        """
        name = type(self).__name__
        if not isinstance(xs, torch.Tensor):
            raise TypeError(f"{name} takes a tensor or a PackedSequence, not a {type(xs).__name__}")
        if is_packed and xs.dim() != 2:
            raise RuntimeError(f"{name} takes a PackedSequence whose data have 2 axes, not {xs.dim()}")
        if xs.dim() not in (2, 3):
            raise ValueError(f"{name} takes an input with 2 or 3 axes, not {xs.dim()}")
        weight = next((w for w in self.parameters() if w.is_floating_point()), xs)
        if weight.dtype not in _NUMPY_FLOATS:
            raise TypeError(f"{name} computes in float32 or float64, but its weights are {weight.dtype}")
        if xs.dtype != weight.dtype:
            advice = "; call it outside autocast" if xs.dtype in (torch.bfloat16, torch.float16) else ""
            raise ValueError(f"the input of {name} is {xs.dtype}, but its weights are {weight.dtype}{advice}")
        if xs.shape[-1] != self.input_size:
            raise RuntimeError(
                f"{name} has an input_size of {self.input_size}, but its input has {xs.shape[-1]}"
            )
        time_axis = 1 if self.batch_first and xs.dim() == 3 else 0
        if not is_packed and xs.shape[time_axis] == 0:
            raise RuntimeError(f"{name} needs at least one step, but its input has shape {tuple(xs.shape)}")
        for leaf in pytree.leaves(hx):
            if not isinstance(leaf, torch.Tensor):
                raise TypeError(f"the state of {name} is made of tensors, not of a {type(leaf).__name__}")
            if leaf.is_floating_point() and leaf.dtype != xs.dtype:
                raise RuntimeError(f"the state of {name} is {leaf.dtype}, but its input is {xs.dtype}")

    def __prepare_scriptable__(self) -> NoReturn:
        """Refuses ``torch.jit.script``, which calls this hook first, and could not record our native call."""
        refuse_recording("torch.jit.script")


class ProjectedLSTMCell(LSTMCell):
    """The cell of an LSTM with ``proj_size``: its ``h`` is projected down to be smaller than its ``c``."""

    weight_hr: np.ndarray
    """The projection, (proj_size, hidden_size)."""

    def initial_state(self, batch_size: int) -> tuple[Array, Array]:
        """Zeros for ``(h, c)``, which here have different widths: (B, proj_size) and (B, hidden_size)."""
        (proj_size, hidden_size), dtype = self.weight_hr.shape, self.weight_hr.dtype
        return np.zeros((batch_size, proj_size), dtype), np.zeros((batch_size, hidden_size), dtype)

    def step(
        self, state: tuple[Array, Array], x: Array, mask: Array | None = None
    ) -> tuple[tuple[Array, Array], Array]:
        """An LSTM's step, whose ``h`` is then projected, both as the state and as the output."""
        (h, c), _ = super().step(state, x, mask)
        h = h @ self.weight_hr.T
        return (h, c), h


class _EqualToPyTorchClass(type):
    """Makes our ``LSTM`` class equal to ``torch.nn.LSTM`` under ``==`` and as a key, and so for the others.

    PyTorch's tools, such as ``quantize_dynamic``, find layers by looking ``type(module)`` up in a dict. They
    would pass over a plain subclass in silence. A user's subclass of ours equals only itself, since its
    ``forward`` may differ.
    """

    def _replaced_class(cls) -> type | None:
        """The ``torch.nn`` class that this very class stands in for, or None for a user's subclass of it."""
        return vars(cls).get("_replaces")  # not getattr, which would find an inherited one

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is not None and other is cls._replaced_class())

    def __hash__(cls) -> int:
        return type.__hash__(cls._replaced_class() or cls)


class _StandardModule(_CompiledModule, torch.nn.RNNBase, metaclass=_EqualToPyTorchClass):
    """One of PyTorch's three layers, with its constructor, weights and attributes, and our ``forward``."""

    _cell: ClassVar[type[StandardCell]]
    _replaces: ClassVar[type[torch.nn.RNNBase]]

    def forward(self, input: Sequences, hx: PyTree = None) -> tuple[Sequences, PyTree]:
        """Runs the layer, as PyTorch's does.

        PyTorch's own code runs on a GPU, in half precision, under autocast and forward-mode autograd, and
        under ``torch.export``, ``torch.jit.trace`` and ``torch.func``.

        Args:
            input: A batch (T, B, input_size), or (B, T, input_size) with ``batch_first``; one sequence
                (T, input_size); or a ``PackedSequence``.
            hx: The first state, (layers * directions, B, hidden_size), without B for one sequence. An LSTM
                takes a pair ``(h, c)``. None stands for zeros.

        Returns:
            The last layer's output at every step, in the form of ``input``, and the final state. All are
            contiguous, and may be changed in place.

        Raises:
            ValueError: If the input has the wrong number of axes, or not the weights' dtype.
            RuntimeError: If the input has the wrong size or no steps, or the state does not fit it.
        """
        if self._needs_pytorch(input):
            return self._replaces.forward(self, input, hx)
        cell_class = ProjectedLSTMCell if self.proj_size else self._cell
        options = {name: getattr(self, name) for name in cell_class.fixed_fields}
        cells = []
        for names in self._all_weights:  # such as weight_ih_l1_reverse, which is that cell's weight_ih
            weights = {name.partition("_l")[0]: getattr(self, name) for name in names}
            cells.append(cell_class.from_fields({"bias_ih": None, "bias_hh": None, **options, **weights}))
        return self._run_cells(tuple(cells), self.proj_size or self.hidden_size, input, hx)

    def _needs_pytorch(self, input: object) -> bool:
        """Whether this call is one that PyTorch's layer can serve and our machine code cannot."""
        if modes.is_recorded() or modes.unsupported_mode():
            return True
        xs = input.data if isinstance(input, PackedSequence) else input
        if not isinstance(xs, torch.Tensor):
            return False
        return xs.dtype not in _NUMPY_FLOATS or modes.unsupported_tensor(xs) is not None


class RNN(_StandardModule, torch.nn.RNN):
    """``torch.nn.RNN``, compiled by loopgrad. The arguments, attributes and ``state_dict`` are PyTorch's.

    Args:
        *args: ``input_size``, ``hidden_size`` and any further arguments of ``torch.nn.RNN``.
        **kwargs: Its options, such as ``num_layers``, ``nonlinearity``, ``batch_first`` and ``dropout``.

    Examples:
        >>> import torch, loopgrad.torch
        >>> rnn = loopgrad.torch.RNN(3, 8, nonlinearity="relu")
        >>> rnn.load_state_dict(torch.nn.RNN(3, 8).state_dict())
        <All keys matched successfully>
    """

    _cell = RNNCell
    _replaces = torch.nn.RNN


class GRU(_StandardModule, torch.nn.GRU):
    """``torch.nn.GRU``, compiled by loopgrad. The arguments, attributes and ``state_dict`` are PyTorch's.

    Args:
        *args: ``input_size``, ``hidden_size`` and any further arguments of ``torch.nn.GRU``.
        **kwargs: Its options, such as ``num_layers``, ``batch_first`` and ``dropout``.

    Examples:
        >>> import torch, loopgrad.torch
        >>> ys, h = loopgrad.torch.GRU(3, 8, batch_first=True)(torch.ones(4, 10, 3))
        >>> ys.shape, h.shape
        (torch.Size([4, 10, 8]), torch.Size([1, 4, 8]))
    """

    _cell = GRUCell
    _replaces = torch.nn.GRU


class LSTM(_StandardModule, torch.nn.LSTM):
    """``torch.nn.LSTM``, compiled by loopgrad. The arguments, attributes and ``state_dict`` are PyTorch's.

    Args:
        *args: ``input_size``, ``hidden_size`` and any further arguments of ``torch.nn.LSTM``.
        **kwargs: Its options, such as ``num_layers``, ``proj_size``, ``batch_first`` and ``dropout``.

    Examples:
        >>> import torch, loopgrad.torch
        >>> ys, (h, c) = loopgrad.torch.LSTM(3, 8)(torch.ones(10, 4, 3))
        >>> ys.shape, c.shape
        (torch.Size([10, 4, 8]), torch.Size([1, 4, 8]))
    """

    _cell = LSTMCell
    _replaces = torch.nn.LSTM


def _refuse_module(cell: object) -> None:
    """Raises TypeError if a cell, or its class, is written in PyTorch."""
    kind = cell if isinstance(cell, type) else type(cell)
    if issubclass(kind, torch.nn.Module):
        raise TypeError(
            f"Recurrent takes a cell that is written in NumPy, but {kind.__name__} is a torch.nn.Module; "
            "call it in a Python loop over time, and give the module that has the loop to loopgrad.torch.jit"
        )


class Recurrent(_CompiledModule):
    """A PyTorch layer made from a cell of your own, with the options and the call of ``torch.nn.GRU``.

    The cell's weights become parameters and its ``fixed`` arrays buffers, named as ``lg.nn.Recurrent`` names
    them. ``torch.manual_seed`` decides the first weights.

    Args:
        cell: Makes one cell from ``(input_size, hidden_size, rng)``; usually a subclass of ``lg.nn.Cell``.
        input_size: The features of one input.
        hidden_size: The features of one cell's output.
        num_layers: How many layers are stacked.
        batch_first: Whether inputs and outputs are (B, T, features), and not (T, B, features).
        dropout: The rate of dropout between layers, in training mode.
        bidirectional: Whether each layer has a second cell, which reads the sequence backwards.
        device: Where the parameters are made. They must be on the CPU by the first call.
        dtype: ``torch.float32`` or ``torch.float64``. None stands for PyTorch's default.

    Raises:
        TypeError: For any other dtype, or for a cell that is a ``torch.nn.Module``; ``jit`` takes those.
        ValueError: If a size is below 1, or ``dropout`` is no rate.

    Examples:
        >>> import torch, loopgrad.torch
        >>> rnn = loopgrad.torch.Recurrent(lg.nn.GRUCell, 3, 8, bidirectional=True)
        >>> rnn.weight_hh_l0_reverse.shape
        torch.Size([24, 8])
    """

    def __init__(
        self,
        cell: Callable[[int, int, np.random.Generator], nn.Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _refuse_module(cell)
        dtype = dtype or torch.get_default_dtype()
        if dtype not in _NUMPY_FLOATS:
            raise TypeError(f"Recurrent computes in float32 or float64, not {dtype}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, float(dropout), bidirectional

        real_type = _NUMPY_FLOATS[dtype]
        complex_type = np.promote_types(real_type, np.complex64)

        def make_cell(input_size: int, hidden_size: int, rng: np.random.Generator) -> nn.Cell:
            made = cell(input_size, hidden_size, rng)
            _refuse_module(made)
            return made

        layer = nn.Recurrent(
            make_cell,
            input_size,
            hidden_size,
            num_layers,
            bidirectional=bidirectional,
            dropout=dropout,
            rng=int(torch.randint(2**62, (), device="cpu")),
            dtype=real_type,
        )
        # This layer is a template: each call swaps the parameters in for its weights. A weight that is a
        # Python number becomes an array, so that it gets a name and a parameter too.
        self._layer = pytree.map_leaves(
            lambda w: np.array(w, complex_type if np.iscomplexobj(w) else real_type), layer
        )
        arrays = storage.named_arrays(self._layer)
        name_by_id = {id(array): name for name, array in arrays.items()}
        self._weights = [name_by_id[id(weight)] for weight in pytree.leaves(self._layer)]
        self._fixed = {name: array for name, array in arrays.items() if name not in self._weights}
        for name, array in arrays.items():
            self._register(name, torch.tensor(array, device=device))

    def _register(self, path: str, tensor: torch.Tensor) -> None:
        """Adds a parameter or buffer at a dotted path, such as ``read.weight_l0``, with its submodules."""
        *submodules, name = path.split(".")
        owner: torch.nn.Module = self
        for submodule in submodules:
            if submodule not in owner._modules:
                owner.add_module(submodule, torch.nn.Module())
            owner = owner.get_submodule(submodule)
        if path in self._fixed:
            owner.register_buffer(name, tensor)
        else:
            owner.register_parameter(name, torch.nn.Parameter(tensor))

    def _follow_buffers(self) -> None:
        """Brings the cells' ``fixed`` arrays up to date with the module's buffers, before each call.

        ``self._layer`` is the loopgrad layer into which each call puts the parameters. Its fixed arrays are
        constants of the compiled program, so a change to a buffer, as by ``load_state_dict``, must be copied
        into it.
        """
        current = {name: attrgetter(name)(self).numpy(force=True) for name in self._fixed}
        if not all(unchanged(current[name], old) for name, old in self._fixed.items()):
            self._fixed = {name: array.copy() for name, array in current.items()}
            self._layer = storage.fill(self._layer, storage.named_arrays(self._layer) | self._fixed)

    def forward(self, input: Sequences, hx: PyTree = None) -> tuple[Sequences, PyTree]:
        """Runs the layer.

        Args:
            input: A batch, one sequence or a ``PackedSequence``, as for ``GRU``.
            hx: The first state: the cell's pytree, with leaves (layers * directions, B, ...). None stands
                for the cell's ``initial_state``.

        Returns:
            The last layer's output at every step, in the form of ``input``, and the final state.

        Raises:
            ValueError: If the input has the wrong number of axes, or not the weights' dtype.
            RuntimeError: If the input has the wrong size or no steps, or the state does not fit it.

        Examples:
            >>> import torch, loopgrad.torch
            >>> ys, state = loopgrad.torch.Recurrent(lg.nn.GRUCell, 3, 8)(torch.ones(10, 4, 3))
            >>> ys.shape, state.shape
            (torch.Size([10, 4, 8]), torch.Size([1, 4, 8]))
        """
        self._follow_buffers()
        _, structure = pytree.flatten(self._layer)
        layer = pytree.unflatten(structure, [attrgetter(name)(self) for name in self._weights])
        return self._run_cells(layer.cells, self.hidden_size, input, hx)

    def extra_repr(self) -> str:
        """The cell's name, the sizes and the options, for ``print(module)``."""
        options = ("num_layers", "batch_first", "dropout", "bidirectional")
        listed = ", ".join(f"{name}={getattr(self, name)}" for name in options)
        return f"{type(self._layer.cells[0]).__name__}, {self.input_size}, {self.hidden_size}, {listed}"
