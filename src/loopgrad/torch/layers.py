"""PyTorch's recurrent modules, computed by ``lg.nn.Recurrent``."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loopgrad import nn, pytree, storage
from loopgrad.graph.trace import unchanged
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell, StandardCell
from loopgrad.torch.function import unrecordable
from loopgrad.torch.sequences import Runner

_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_runners: weakref.WeakKeyDictionary[torch.nn.Module, Runner] = weakref.WeakKeyDictionary()
"""Kept outside the modules, and so out of their pickles and copies."""


def _forward(module: Any, cells: tuple[nn.Cell, ...], size: int, input: Any, hx: Any) -> tuple[Any, Any]:
    """What ``module`` gives. ``cells`` hold its parameters, and each gives ``size`` features."""
    packed = isinstance(input, PackedSequence)
    xs = input.data if packed else input
    _check(module, xs, hx, packed)
    layer = nn.Recurrent.from_fields(
        {
            "cells": cells,
            "input_size": module.input_size,
            "hidden_size": size,
            "num_layers": module.num_layers,
            "bidirectional": module.bidirectional,
            "batch_first": module.batch_first and xs.dim() == 3,
            "dropout": 0.0,
            "recurrent_dropout": 0.0,
        }
    )
    masks = []
    if module.training and module.dropout:  # drawn as PyTorch draws them, so that a seed gives the same
        ones = xs.new_ones((*(xs.shape[1::-1] if layer.batch_first else xs.shape[:-1]), layer.output_size))
        masks = [torch.nn.functional.dropout(ones, module.dropout) for _ in range(module.num_layers - 1)]
    if (runner := _runners.get(module)) is None:
        runner = _runners[module] = Runner(may_pad=isinstance(module, _Standard))
    if packed:
        return runner.packed(layer, input, hx, masks)
    if xs.dim() == 3:
        return runner.batch(layer, xs, hx, masks)
    hx, masks = pytree.map_leaves(lambda x: x.unsqueeze(1), (hx, masks))
    return pytree.map_leaves(lambda y: y.squeeze(1), runner.batch(layer, xs.unsqueeze(1), hx, masks))


def _check(module: Any, xs: Any, hx: Any, packed: bool) -> None:
    """What PyTorch's layers refuse. The state's shapes are checked when the layer is traced."""
    name = type(module).__name__
    if not isinstance(xs, torch.Tensor):
        raise TypeError(f"{name} takes a tensor or a PackedSequence, not a {type(xs).__name__}")
    if xs.dim() not in ((2,) if packed else (2, 3)):
        raise ValueError(f"{name} takes an input with {2 if packed else '2 or 3'} axes, not {xs.dim()}")
    if xs.shape[-1] != module.input_size:
        raise RuntimeError(
            f"{name} has an input_size of {module.input_size}, but its input has {xs.shape[-1]}"
        )
    weight = next((w for w in module.parameters() if w.is_floating_point()), xs)
    if weight.dtype not in _FLOATS:
        raise TypeError(f"{name} computes in float32 or float64, but its weights are {weight.dtype}")
    if xs.dtype != weight.dtype:
        advice = "; call it outside autocast" if xs.dtype in (torch.bfloat16, torch.float16) else ""
        raise ValueError(f"the input of {name} is {xs.dtype}, but its weights are {weight.dtype}{advice}")
    if not packed and not xs.shape[int(module.batch_first and xs.dim() == 3)]:
        raise RuntimeError(f"{name} needs at least one step, but its input has shape {tuple(xs.shape)}")
    for leaf in pytree.leaves(hx):
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(f"the state of {name} is made of tensors, not of a {type(leaf).__name__}")
        if leaf.is_floating_point() and leaf.dtype != xs.dtype:
            raise RuntimeError(f"the state of {name} is {leaf.dtype}, but its input is {xs.dtype}")


class ProjectedLSTMCell(LSTMCell):
    """An LSTM whose ``h`` is multiplied by ``weight_hr``, ``(proj_size, H)``, to be smaller than ``c``."""

    weight_hr: np.ndarray

    def initial_state(self, batch_size: int) -> Any:
        return tuple(np.zeros((batch_size, size), self.weight_hr.dtype) for size in self.weight_hr.shape)

    def step(self, state: Any, x: Any, mask: Any = None) -> tuple[Any, Any]:
        (h, c), _ = super().step(state, x, mask)
        h = h @ self.weight_hr.T
        return (h, c), h


class _Compiled(torch.nn.Module):
    def __prepare_scriptable__(self) -> None:
        raise NotImplementedError(unrecordable("torch.jit.script"))


class _Standard(_Compiled, torch.nn.RNNBase):
    """All but the call is PyTorch's own: the constructor, the weights and the attributes."""

    _cell: ClassVar[type[StandardCell]]

    def forward(self, input: Any, hx: Any = None) -> Any:
        kind = ProjectedLSTMCell if self.proj_size else self._cell
        fixed = {"bias_ih": None, "bias_hh": None} | {name: getattr(self, name) for name in kind.fixed_fields}
        cells = tuple(
            kind.from_fields(fixed | {name.partition("_l")[0]: getattr(self, name) for name in names})
            for names in self._all_weights
        )
        return _forward(self, cells, self.proj_size or self.hidden_size, input, hx)


class RNN(_Standard, torch.nn.RNN):
    """``torch.nn.RNN``, compiled by loopgrad."""

    _cell = RNNCell


class GRU(_Standard, torch.nn.GRU):
    """``torch.nn.GRU``, compiled by loopgrad."""

    _cell = GRUCell


class LSTM(_Standard, torch.nn.LSTM):
    """``torch.nn.LSTM``, compiled by loopgrad."""

    _cell = LSTMCell


class Recurrent(_Compiled):
    """A cell of your own, with the options and the call of ``torch.nn.GRU``.

    Its weights are parameters and its fixed arrays buffers, named as ``lg.nn.Recurrent`` names them.
    The generator that ``cell`` draws them from is seeded from PyTorch's.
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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if (dtype := dtype or torch.get_default_dtype()) not in _FLOATS:
            raise TypeError(f"Recurrent computes in float32 or float64, not {dtype}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, float(dropout), bidirectional
        seed, kind = int(torch.randint(2**62, (), device="cpu")), _FLOATS[dtype]
        sizes = input_size, hidden_size, num_layers
        layer = nn.Recurrent(cell, *sizes, bidirectional=bidirectional, dropout=dropout, rng=seed, dtype=kind)
        pair = np.promote_types(kind, np.complex64)
        self._layer = pytree.map_leaves(lambda w: np.array(w, pair if np.iscomplexobj(w) else kind), layer)
        arrays = storage.named_arrays(self._layer)
        names = {id(array): name for name, array in arrays.items()}
        self._weights = [names[id(weight)] for weight in pytree.leaves(self._layer)]
        self._fixed = {name: array for name, array in arrays.items() if name not in self._weights}
        for name, array in arrays.items():
            self._register(name, torch.tensor(array, device=device))

    def _register(self, path: str, tensor: torch.Tensor) -> None:
        """A layer inside the cell becomes a module inside this one."""
        *folders, name = path.split(".")
        owner: torch.nn.Module = self
        for folder in folders:
            if folder not in owner._modules:
                owner.add_module(folder, torch.nn.Module())
            owner = owner.get_submodule(folder)
        if path in self._fixed:
            owner.register_buffer(name, tensor)
        else:
            owner.register_parameter(name, torch.nn.Parameter(tensor))

    def _follow_buffers(self) -> None:
        """Fixed arrays are constants of the program, so the cells are made anew if a buffer has changed."""
        now = {name: attrgetter(name)(self).numpy(force=True) for name in self._fixed}
        if not all(unchanged(now[name], old) for name, old in self._fixed.items()):
            self._fixed = {name: array.copy() for name, array in now.items()}
            self._layer = storage.fill(self._layer, storage.named_arrays(self._layer) | self._fixed)

    def forward(self, input: Any, hx: Any = None) -> Any:
        """``(output, state)``. The state is the cell's nest, of ``(layers * directions, B, ...)``."""
        self._follow_buffers()
        weights = [attrgetter(name)(self) for name in self._weights]
        cells = pytree.unflatten(pytree.flatten(self._layer)[1], weights).cells
        return _forward(self, cells, self.hidden_size, input, hx)

    def extra_repr(self) -> str:
        options = ("num_layers", "batch_first", "dropout", "bidirectional")
        listed = ", ".join(f"{name}={getattr(self, name)}" for name in options)
        return f"{type(self._layer.cells[0]).__name__}, {self.input_size}, {self.hidden_size}, {listed}"
