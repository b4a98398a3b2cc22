"""Stacking, directions, lengths and dropout, for any cell."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from loopgrad import pytree, random
from loopgrad.autodiff import scan
from loopgrad.nn.basic import Seed, check_rate, dropout, generator
from loopgrad.nn.cells import Cell
from loopgrad.nn.checks import as_array, check_features, check_sizes
from loopgrad.nn.layer import Layer, fixed


def suffix(index: int, bidirectional: bool) -> str:
    """PyTorch's ending for the weights of the cell at ``index``."""
    layer, reverse = divmod(index, 1 + bidirectional)
    return f"_l{layer}" + "_reverse" * reverse


class Recurrent(Layer):
    """Runs a cell over sequences: one ``scan`` for each layer and direction.

    ``cell(input_size, hidden_size, rng)`` makes one cell; it is usually a subclass of ``Cell``.
    """

    cells: tuple[Cell, ...]
    """In the order of the state's first axis: by layer, and forward before reverse."""
    input_size: int = fixed()
    hidden_size: int = fixed()
    num_layers: int = fixed()
    bidirectional: bool = fixed()
    dropout: float = fixed()
    batch_first: bool = fixed()
    recurrent_dropout: float = fixed(0.0)

    def __init__(
        self,
        cell: Callable[[int, int, np.random.Generator], Cell],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        batch_first: bool = False,
        rng: Seed = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_rate(dropout)
        check_rate(recurrent_dropout, "recurrent_dropout")
        self.recurrent_dropout = float(recurrent_dropout)
        self.input_size, self.hidden_size, self.num_layers = (
            int(input_size),
            int(hidden_size),
            int(num_layers),
        )
        self.bidirectional, self.dropout, self.batch_first = (
            bool(bidirectional),
            float(dropout),
            bool(batch_first),
        )
        rng = generator(rng)
        sizes = [self.input_size] + [self.output_size] * (num_layers - 1)
        self.cells = tuple(
            cell(size, self.hidden_size, rng).astype(dtype) for size in sizes for _ in range(self.directions)
        )

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def output_size(self) -> int:
        return self.directions * self.hidden_size

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(np.float32, *_float_types(self.cells[0]))

    def initial_state(self, batch_size: int) -> Any:
        """The cell's nest, with leaves ``(num_layers * directions, batch_size, ...)``."""
        return _stack(self.cell_states(batch_size))

    def cell_states(self, batch_size: int) -> list[Any]:
        """Each cell's own first state, as ``step`` takes them."""
        return _cast([cell.initial_state(batch_size) for cell in self.cells], self.dtype)

    def step(self, states: Sequence[Any], x: Any, masks: Sequence[Any] = ()) -> tuple[list[Any], Any]:
        """One time step of all the layers, for a ``scan`` of your own that does more in each step.

        ``masks``, if given, multiply the layers' outputs, one for each layer: this is dropout.
        """
        if self.bidirectional:
            raise ValueError("a bidirectional layer needs the whole sequence, so it cannot take one step")
        after = []
        for index, (cell, state) in enumerate(zip(self.cells, states, strict=True)):
            state, y = cell.step(state, x)
            self._check_output(cell, y, x)
            x = y * masks[index] if len(masks) else y
            after.append(state)
        return after, x

    def __call__(
        self,
        xs: Any,
        state: Any = None,
        lengths: Any = None,
        *,
        rng: Seed | np.ndarray | None = None,
        truncate: int | None = None,
        memory: int | None = None,
        masks: Sequence[Any] = (),
    ) -> tuple[Any, Any]:
        """``(ys, state)`` from ``xs``, ``(T, B, input_size)``; ``ys`` is ``(T, B, output_size)``.

        With ``batch_first``, B comes before T in both. One sequence may also come without its B axis.
        Both kinds of dropout act only given an ``rng``. ``masks``, if given, multiply the time-major outputs
        of each layer but the last. The other options are those of ``scan``.
        """
        xs = as_array(xs)
        if xs.ndim not in (2, 3):
            layout = "(B, T, input_size)" if self.batch_first else "(T, B, input_size)"
            raise ValueError(f"{type(self).__name__} takes {layout} or (T, input_size), not shape {xs.shape}")
        check_features(self, xs, self.input_size)
        batched = xs.ndim == 3
        if not batched:
            if lengths is not None:
                raise ValueError(f"lengths need a batch of sequences, but xs has shape {xs.shape}")
            xs = xs[:, None]
        elif self.batch_first:
            xs = np.swapaxes(xs, 0, 1)

        firsts = self._first_states(state, xs.shape[1], batched)
        # The widest type is taken at the start, so that no state widens on the way.
        dtype = np.result_type(self.dtype, *_float_types((xs, state)))
        ys, finals = _cast(xs, dtype) if _is_float(xs) else xs.astype(dtype), []
        if random.is_key(rng):
            rngs = iter(random.split(rng, 2 * len(self.cells)))
        else:
            rngs = itertools.repeat(None if rng is None else generator(rng))
        for start in range(0, len(self.cells), self.directions):
            if start and len(masks):
                ys = ys * masks[start // self.directions - 1]
            xs, outputs = (dropout(ys, self.dropout, next(rngs)) if start else ys), []
            for index in range(start, start + self.directions):
                cell, first = self.cells[index], _cast(firsts[index], dtype)
                step: Callable[[Any, Any], Any] = cell.step
                if self.recurrent_dropout and rng is not None:
                    ones = np.ones((xs.shape[1], self.hidden_size), dtype)
                    step = _with_mask(cell, dropout(ones, self.recurrent_dropout, next(rngs)))
                final, ys = scan(
                    step,
                    first,
                    xs,
                    lengths=lengths,
                    reverse=index > start,
                    truncate=truncate,
                    memory=memory,
                )
                self._check_output(cell, ys, xs)
                finals.append(final)
                outputs.append(ys)
            ys = np.concatenate(outputs, axis=-1) if self.bidirectional else ys

        state = _stack(finals)
        if not batched:
            return ys[:, 0], pytree.map_leaves(lambda leaf: leaf[:, 0], state)
        return np.swapaxes(ys, 0, 1) if self.batch_first else ys, state

    def _first_states(self, state: Any, batch_size: int, batched: bool) -> list[Any]:
        """Each cell's own part of the caller's state."""
        if state is None:
            return self.cell_states(batch_size)
        owner, count = type(self).__name__, len(self.cells)
        models, structure = pytree.flatten(self.cells[0].initial_state(batch_size))
        leaves, names = (
            [as_array(leaf) for leaf in pytree.leaves(state)],
            pytree.leaf_names(structure, "state"),
        )
        if len(leaves) != len(models):
            raise ValueError(
                f"the state of {owner} is made of {' and '.join(names)}, but {len(leaves)} array(s) came"
            )
        for name, leaf, model in zip(names, leaves, models):
            expected = (count, *np.shape(model)[0 if batched else 1 :])
            if leaf.shape != expected:
                raise ValueError(
                    f"{name} of {owner} should have shape {expected}, "
                    f"with layers * directions first, but has shape {leaf.shape}"
                )
        return [
            pytree.unflatten(structure, [leaf[index] if batched else leaf[index][None] for leaf in leaves])
            for index in range(count)
        ]

    def _check_output(self, cell: Cell, ys: Any, xs: Any) -> None:
        shape, expected = getattr(ys, "shape", None), (*xs.shape[:-1], self.hidden_size)
        if shape != expected:
            came = f"type {type(ys).__name__}" if shape is None else f"shape {shape[xs.ndim - 2 :]}"
            raise ValueError(
                f"{type(cell).__name__}.step must return (state, y) with y shaped "
                f"(B, hidden_size) = {expected[-2:]}, but y has {came}"
            )

    def entry_name(self, path: str) -> str:
        if not path.startswith("cells."):
            return path
        _, index, rest = path.split(".", 2)
        return rest + suffix(int(index), self.bidirectional)

    def __repr__(self) -> str:
        cell = f"{type(self.cells[0]).__name__}, " if type(self) is Recurrent else ""
        options = ", ".join(f"{name}={getattr(self, name)}" for name in Recurrent.fixed_fields)
        return f"{type(self).__name__}({cell}{options})"


def _with_mask(cell: Any, mask: Any) -> Callable[[Any, Any], Any]:
    """The cell's step with recurrent dropout. Only the cell knows where its state meets its weights."""
    if "mask" not in inspect.signature(cell.step).parameters:
        raise ValueError(
            f"for recurrent_dropout, write {type(cell).__name__}.step(self, state, x, mask=None), and where "
            "the mask is not None, multiply the state by it as it enters the recurrent product"
        )
    return functools.partial(cell.step, mask=mask)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and getattr(leaf.dtype, "kind", None) in ("f", "c")


def _float_types(nest: Any) -> list[np.dtype]:
    """For a complex leaf, the type of its parts."""
    return [np.finfo(leaf.dtype).dtype for leaf in pytree.leaves(nest) if _is_float(leaf)]


def _cast(state: Any, dtype: np.dtype) -> Any:
    def cast(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        wanted = np.promote_types(dtype, np.complex64) if leaf.dtype.kind == "c" else dtype
        return leaf if leaf.dtype == wanted else leaf.astype(wanted)

    return pytree.map_leaves(cast, state)


def _stack(states: list[Any]) -> Any:
    return pytree.map_leaves(lambda *leaves: np.stack(leaves), *states)
