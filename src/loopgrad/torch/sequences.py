"""Runs an ``lg.nn.Recurrent`` on a batch of tensors or on a ``PackedSequence``, for ``torch.layers``.

Each new number of steps T needs a new trace, which takes milliseconds. To keep that rare, sequences are
padded up to one of a few values of T and run with ``lengths``, so that the padding changes no result.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loopgrad import nn, pytree
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.torch.function import intercepted, wrap

MOST_EXACT = 8  # values of T that get programs of their own, before padding starts


def _call_layer(
    layer: nn.Recurrent, xs: Array, state: PyTree, lengths: Array | None, masks: Sequence[Array]
) -> tuple[Array, PyTree]:
    """Checks the state's shapes, and runs the layer with the dropout ``masks`` between its stacked layers.

    This is the function that ``Runner`` traces and compiles, so the check costs later calls nothing.
    """
    if state is not None:
        _check_state(layer, state, batch_size=xs.shape[0 if layer.batch_first else 1])
    return layer(xs, state, lengths, masks=masks)


def _check_state(layer: nn.Recurrent, state: PyTree, batch_size: int) -> None:
    """Raises RuntimeError, as PyTorch's layers do, unless ``state`` is like the layer's initial state."""
    given = pytree.leaves(state)
    expected, structure = pytree.flatten(layer.cells[0].initial_state(batch_size))
    names = pytree.leaf_names(structure, "state")
    if len(given) != len(expected):
        raise RuntimeError(f"the state is made of {' and '.join(names)}, but {len(given)} tensor(s) came")
    for name, leaf, like in zip(names, given, expected):
        shape = (len(layer.cells), *np.shape(like))
        if leaf.shape != shape:
            note = "; a single sequence and its state count as a batch of one" if batch_size == 1 else ""
            raise RuntimeError(
                f"{name} should have shape {shape}, with layers * directions first, "
                f"but has shape {leaf.shape}{note}"
            )
        if np.issubdtype(np.result_type(like), np.inexact) and not np.issubdtype(leaf.dtype, np.inexact):
            raise RuntimeError(f"{name} should be floating-point, but is {leaf.dtype}")


def _padded_length(steps: int) -> int:
    """Rounds up to a number with three significant bits: 8, 10, 12, 14, 16, 20... That adds under 25%."""
    if intercepted.get() is not None:  # gradient_flow would show the padding as steps
        return steps
    multiple = 1 << max(steps.bit_length() - 3, 0)
    return steps + -steps % multiple


class Runner:
    """Holds the compiled programs of one module, and pads its inputs to fit them.

    Args:
        may_pad: Whether a plain batch may be padded. ``lengths`` needs a cell whose rows are independent,
            which we know only of our own cells.
    """

    def __init__(self, may_pad: bool) -> None:
        self.run = wrap(_call_layer)
        self._may_pad = may_pad
        # This is never emptied: a checkpointed call runs twice, and must save the same tensors both times.
        self._exact_lengths: set[int] = set()

    def run_batch(
        self, layer: nn.Recurrent, xs: torch.Tensor, state: PyTree, masks: Sequence[torch.Tensor]
    ) -> tuple[torch.Tensor, PyTree]:
        """The outputs and the final state for ``xs``, which is (T, B, inputs), or (B, T, inputs) if the layer
        is ``batch_first``. The dropout ``masks`` are always (T, B, outputs)."""
        time_axis = 1 if layer.batch_first else 0
        T, B = xs.shape[time_axis], xs.shape[1 - time_axis]
        if len(self._exact_lengths) < MOST_EXACT:
            self._exact_lengths.add(T)
        if T in self._exact_lengths or not self._may_pad:
            return self.run(layer, xs, state, None, masks)

        def padded(x: torch.Tensor, axis: int) -> torch.Tensor:
            later_axes = (0, 0) * (2 - axis)  # PyTorch lists the widths from the last axis back
            return torch.nn.functional.pad(x, (*later_axes, 0, _padded_length(T) - T))

        ys, state = self.run(
            layer, padded(xs, time_axis), state, np.full(B, T), [padded(m, 0) for m in masks]
        )
        # Padding must not show in the strides, or the caller's .view would start to fail in mid-training.
        return ys.narrow(time_axis, 0, T).contiguous(), state

    def run_packed(
        self, layer: nn.Recurrent, xs: PackedSequence, state: PyTree, masks: Sequence[torch.Tensor]
    ) -> tuple[PackedSequence, PyTree]:
        """Unpacks ``xs`` into a padded batch, runs that, and packs the outputs in the same way.

        The batch has its rows in the caller's original order, since that is the order of ``state``.
        """
        rows_at_step = xs.batch_sizes.numpy()
        T, B = _padded_length(len(rows_at_step)), int(rows_at_step[0])
        # For each entry of xs.data: its step, its row among those sorted by length, and its place in T * B.
        step, sorted_row = np.nonzero(np.arange(B) < rows_at_step[:, None])
        row = sorted_row if xs.sorted_indices is None else xs.sorted_indices.numpy()[sorted_row]
        places = torch.from_numpy(step * B + row)

        def unpacked(data: torch.Tensor) -> torch.Tensor:
            return data.new_zeros((T * B, data.shape[1])).index_copy_(0, places, data).unflatten(0, (T, B))

        lengths = np.bincount(row, minlength=B)
        ys, state = self.run(layer, unpacked(xs.data), state, lengths, [unpacked(m) for m in masks])
        data = ys.flatten(0, 1).index_select(0, places)
        return PackedSequence(data, xs.batch_sizes, xs.sorted_indices, xs.unsorted_indices), state
