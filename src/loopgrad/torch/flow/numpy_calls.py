"""Replaying a recurrent layer, or any function of NumPy arrays, as itself in the middle of a recorded run.

PyTorch runs ``nn.LSTM`` and its kin in C++, where no step or gate has a name, and our own layers in machine
code that no recording sees. Here both become calls of a function of NumPy arrays. The recording gets their
results as constants, and ``splice`` then puts the calls in the place of those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from loopgrad import pytree
from loopgrad.autodiff.scanning import interpreted
from loopgrad.graph.core import ITEM, Node, Op, Value, constant
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell
from loopgrad.pytree import PyTree
from loopgrad.torch.flow.notes import Notes, Result
from loopgrad.torch.function import Wrapped
from loopgrad.torch.layers import ProjectedLSTMCell, _CompiledModule
from loopgrad.torch.recording.log import snapshot, unrecorded

NUMPY_CALL = Op("numpy call", NotImplemented, NotImplemented)
"""Its parameter ``f`` gives a list of results from the arguments. It is replayed by calling that."""

_CELLS: dict[object, tuple[Any, dict[str, str]]] = {
    torch.lstm: (LSTMCell, {}),
    torch.gru: (GRUCell, {}),
    torch.rnn_tanh: (RNNCell, {"nonlinearity": "tanh"}),
    torch.rnn_relu: (RNNCell, {"nonlinearity": "relu"}),
}


class _Call(NamedTuple):
    """One call, as a function of flat lists. ``results`` has None for each that is no float."""

    f: Callable[..., list[Value]]
    args: list[Result]
    results: list[Result | None]


class NumPyCalls(TorchFunctionMode):
    """Takes over the calls of layers and of wrapped functions, while a run is recorded.

    Attributes:
        anchor: A zero that is added to each result, to make it require a gradient and have a node.
        before: By id, the entries that each outside tensor had before the run could change them.
    """

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self.notes = notes
        self.anchor = torch.zeros((), dtype=torch.float32, requires_grad=True)
        self.before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._calls: list[_Call] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for x in pytree.leaves((list(args), kwargs)):
            if isinstance(x, torch.Tensor) and id(x) not in self.notes.results and id(x) not in self.before:
                with unrecorded():
                    self.before[id(x)] = x, x.detach().clone()
        if function in _CELLS and not kwargs and (results := _as_our_layer(function, *args)):
            return results
        return function(*args, **(kwargs or {}))

    def marked(self, tensor: torch.Tensor) -> Result:
        """A note from which to find the node that a tensor has now."""
        return self._note_on(tensor.clone())

    def _note_on(self, tensor: torch.Tensor) -> Result:
        """The note on a new tensor. Once the recording has given up, it takes no more, and none is read."""
        return self.notes.results.get(id(tensor)) or Result(tensor, 0)

    def run(self, wrapped: Wrapped, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        """Stand in for a call of a wrapped function."""
        leaves, structure = pytree.flatten((args, kwargs))
        positions = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def call(*arrays: Value) -> PyTree:
            given = dict(zip(positions, arrays))
            args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            return wrapped.__wrapped__(*args, **kwargs)

        with interpreted():  # which spares compiling a loop that runs once
            values, result_structure = pytree.flatten(call(*[snapshot(leaves[i]) for i in positions]))
        marks = [self.marked(leaves[i]) for i in positions]
        tensors = [torch.tensor(np.array(x)) for x in values]
        tensors = [x + self.anchor if x.is_floating_point() else x for x in tensors]
        results = [self._note_on(x) if x.is_floating_point() else None for x in tensors]
        self._calls.append(_Call(lambda *xs: list(map(operand, pytree.leaves(call(*xs)))), marks, results))
        return result_structure.unflatten(tensors)

    def splice(self) -> None:
        """Once the run is translated, make the node of each result a result of its call."""
        for f, marks, results in self._calls:
            call = Node(NUMPY_CALL, tuple(map(node_of, marks)), {"f": f}, (), None)
            for i, result in enumerate(results):
                if result is not None and (node := result.node) is not None:
                    node.op, node.args, node.params, call.line = ITEM, (call,), {"index": i}, node.line
                    self.notes.nodes.append(node)


def node_of(mark: Result) -> Node:
    """The node of a marked tensor, in a run that has been translated."""
    return mark.node or constant(snapshot(mark.tensor))


def _as_our_layer(function: object, data: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...] | None:
    """What ``torch.lstm`` or one of its kin gives, by way of our layer. None for a single step.

    A layer that is called for one step at a time serves as a cell, in a loop of the user's.
    """
    layer = _CompiledModule()
    xs: Any = data
    if isinstance(args[-1], bool) and isinstance(args[2], bool):
        hx, weights, has_biases, layer.num_layers, layer.dropout, layer.training, *flags = args
        layer.bidirectional, layer.batch_first = flags
        if data.shape[layer.batch_first] == 1:
            return None
    else:
        batch_sizes, hx, weights, has_biases, layer.num_layers, layer.dropout, layer.training, flag = args
        layer.bidirectional, layer.batch_first = flag, False
        xs = PackedSequence(data, batch_sizes)
    layer.input_size = data.shape[-1]

    cell, options = _CELLS[function]
    names = ["weight_ih", "weight_hh"]
    if has_biases:
        names += ["bias_ih", "bias_hh"]
    if len(weights) > len(names) * layer.num_layers * (1 + layer.bidirectional):
        cell, names = ProjectedLSTMCell, [*names, "weight_hr"]
    cells = tuple(
        cell.from_fields({"bias_ih": None, "bias_hh": None, **options, **dict(zip(names, weights[i:]))})
        for i in range(0, len(weights), len(names))
    )
    states = [hx] if isinstance(hx, torch.Tensor) else list(hx)
    ys, final = layer._run_cells(cells, states[0].shape[-1], xs, hx if len(states) == 1 else tuple(states))
    return ys.data if isinstance(ys, PackedSequence) else ys, *pytree.leaves(final)
