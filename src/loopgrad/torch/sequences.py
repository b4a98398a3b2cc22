"""A recurrent layer on a batch of tensors, packed or not, in few enough shapes that tracing stays rare."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from loopgrad import nn
from loopgrad.torch.function import wrap

MOST_EXACT = 8  # values of T that get programs of their own


def _unroll(layer: nn.Recurrent, xs: Any, state: Any, lengths: Any, masks: Any) -> Any:
    return layer(xs, state, lengths, masks=masks)


def _rounded(steps: int) -> int:
    """Up to one of four sizes an octave."""
    return steps + -steps % (1 << max(steps.bit_length() - 3, 0))


class Runner:
    """One module's programs. Only cells whose rows are known to be independent ``may_pad``."""

    def __init__(self, may_pad: bool) -> None:
        self.run, self._may_pad = wrap(_unroll), may_pad
        self._exact: set[int] = set()  # never emptied: a call that is checkpointed must save the same again

    def batch(self, layer: nn.Recurrent, xs: torch.Tensor, state: Any, masks: Sequence[torch.Tensor]) -> Any:
        """``(ys, state)``. ``masks`` are time-major."""
        axis = int(layer.batch_first)
        T, B = xs.shape[axis], xs.shape[1 - axis]
        if len(self._exact) < MOST_EXACT:
            self._exact.add(T)
        if T in self._exact or not self._may_pad:
            return self.run(layer, xs, state, None, masks)

        def padded(x: torch.Tensor, axis: int = 0) -> torch.Tensor:
            return torch.nn.functional.pad(x, (0, 0) * (2 - axis) + (0, _rounded(T) - T))

        ys, state = self.run(layer, padded(xs, axis), state, np.full(B, T), [padded(m) for m in masks])
        return ys.narrow(axis, 0, T), state

    def packed(
        self, layer: nn.Recurrent, xs: PackedSequence, state: Any, masks: Sequence[torch.Tensor]
    ) -> Any:
        """``(ys, state)``. Rows are unpacked in the caller's order, which is that of the state."""
        sizes = xs.batch_sizes.numpy()
        T, B = _rounded(len(sizes)), int(sizes[0])
        t, rank = np.nonzero(np.arange(B) < sizes[:, None])
        rows = rank if xs.sorted_indices is None else xs.sorted_indices.numpy()[rank]
        places = torch.from_numpy(t * B + rows)

        def padded(x: torch.Tensor) -> torch.Tensor:
            return x.new_zeros((T * B, x.shape[1])).index_copy_(0, places, x).unflatten(0, (T, B))

        lengths = np.bincount(rows, minlength=B)
        ys, state = self.run(layer, padded(xs.data), state, lengths, [padded(m) for m in masks])
        return PackedSequence(ys.flatten(0, 1).index_select(0, places), *xs[1:]), state
