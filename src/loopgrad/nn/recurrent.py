"""``Recurrent``, which runs any cell over sequences, with stacking, two directions, lengths and dropout.

Each layer and direction has a cell of its own and is one ``scan`` of that cell's step. The state comes in two
forms. The *stacked state* is PyTorch's: one pytree whose leaves have a first axis of ``layers * directions``.
The *cell states* are a list with one pytree for each cell.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from loopgrad import pytree, random
from loopgrad.autodiff import scan
from loopgrad.graph.types import Array
from loopgrad.nn.basic import DropoutSource, Seed, as_generator, dropout
from loopgrad.nn.cells import Cell
from loopgrad.nn.checks import as_array, check_features, check_rate, check_sizes
from loopgrad.nn.layer import Layer, fixed
from loopgrad.pytree import PyTree

Step = Callable[[PyTree, Array], tuple[PyTree, Array]]


def weight_suffix(index: int, bidirectional: bool) -> str:
    """Returns PyTorch's suffix, such as ``_l1_reverse``, for the weights of the cell at ``index``."""
    layer, direction = divmod(index, 2 if bidirectional else 1)
    return f"_l{layer}_reverse" if direction else f"_l{layer}"


class Recurrent(Layer):
    """A recurrent layer made of any cell, with the options and the state layout of ``torch.nn.GRU``.

    The sizes and options are kept as attributes of the same names.

    Args:
        cell: Called as ``cell(input_size, hidden_size, rng)`` to make the cell of each layer and
            direction. It is usually a subclass of ``Cell``.
        input_size: The number of features in each input.
        hidden_size: The size of each cell's output, ``H``.
        num_layers: The number of stacked layers.
        bidirectional: Whether each layer also runs from the end to the start. The two directions' outputs
            are concatenated.
        dropout: The dropout rate between layers. It acts only in a call that is given ``rng``.
        recurrent_dropout: The dropout rate of the state where it enters the recurrent product. Each sequence
            keeps one mask for all its steps. The cell's ``step`` must take ``mask=None``.
        batch_first: Whether inputs and outputs are ``(B, T, ...)`` rather than ``(T, B, ...)``.
        rng: A seed or a NumPy generator for the initial weights.
        dtype: float32 or float64. The cells' arrays and initial states are converted to this precision, so a
            cell may create them with NumPy's float64 defaults.

    Attributes:
        cells: The cells in the order of the state's first axis: by layer, and forward before reverse.

    Raises:
        ValueError: If a size is not a positive integer, or a rate is not from 0 to 1.

    Examples:
        >>> layer = lg.nn.Recurrent(lg.nn.GRUCell, 3, 4, bidirectional=True)
        >>> ys, h = layer(np.ones((10, 2, 3), np.float32))
        >>> ys.shape, h.shape
        ((10, 2, 8), (2, 2, 4))
    """

    cells: tuple[Cell, ...]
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
        self.input_size = int(input_size)
        self.hidden_size = int(hidden_size)
        self.num_layers = int(num_layers)
        self.bidirectional = bool(bidirectional)
        self.dropout = float(dropout)
        self.batch_first = bool(batch_first)
        rng = as_generator(rng)
        cells = []
        for layer in range(num_layers):
            features = self.input_size if layer == 0 else self.output_size
            for _ in range(self.directions):
                cells.append(cell(features, self.hidden_size, rng).astype(dtype))
        self.cells = tuple(cells)

    @property
    def directions(self) -> int:
        """2 for a bidirectional layer, and otherwise 1."""
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        """The number of features in each output: ``directions * hidden_size``."""
        return self.directions * self.hidden_size

    @property
    def dtype(self) -> np.dtype:
        """The precision of the weights: float32 or float64."""
        return np.result_type(np.float32, *_precisions(self.cells[0]))

    def initial_state(self, batch_size: int) -> PyTree:
        """Makes the state from which a call starts by default.

        Args:
            batch_size: The number of sequences, ``B``.

        Returns:
            The cell's state, with each leaf stacked to ``(num_layers * directions, B, ...)``.

        Examples:
            >>> h, c = lg.nn.LSTM(3, 4, num_layers=2).initial_state(5)
            >>> h.shape
            (2, 5, 4)
        """
        return _stack_states(self.cell_states(batch_size))

    def cell_states(self, batch_size: int) -> list[PyTree]:
        """Makes the initial state in the form that ``step`` takes.

        Args:
            batch_size: The number of sequences, ``B``.

        Returns:
            A list of each cell's own state, whose leaves are ``(B, ...)``.

        Examples:
            >>> [h.shape for h in lg.nn.GRU(3, 4, num_layers=2).cell_states(5)]
            [(5, 4), (5, 4)]
        """
        return _to_precision([cell.initial_state(batch_size) for cell in self.cells], self.dtype)

    def step(
        self, states: Sequence[PyTree], x: Array, masks: Sequence[Array] = ()
    ) -> tuple[list[PyTree], Array]:
        """Runs one time step through all the layers.

        Use it for streaming, or in a ``scan`` of your own whose step also holds the embedding, the output
        layer and the loss, so that those are compiled too.

        Args:
            states: Each cell's state, from ``cell_states`` or from the previous step.
            x: The step's input, ``(B, input_size)``.
            masks: Dropout masks of your own, one for each layer, which multiply its ``(B, H)`` output.

        Returns:
            The new states, and the last layer's output, ``(B, H)``.

        Raises:
            ValueError: If the layer is bidirectional, or a cell's output has the wrong shape.

        Examples:
            >>> layer = lg.nn.GRU(3, 4, num_layers=2)
            >>> states, y = layer.step(layer.cell_states(5), np.ones((5, 3), np.float32))
            >>> y.shape
            (5, 4)
        """
        if self.bidirectional:
            raise ValueError("a bidirectional layer needs the whole sequence, so it cannot take one step")
        new_states = []
        for index, (cell, state) in enumerate(zip(self.cells, states, strict=True)):
            state, y = cell.step(state, x)
            self._check_output(cell, y, x)
            x = y * masks[index] if len(masks) else y
            new_states.append(state)
        return new_states, x

    def __call__(
        self,
        xs: ArrayLike,
        state: PyTree = None,
        lengths: ArrayLike | None = None,
        *,
        rng: DropoutSource = None,
        truncate: int | None = None,
        memory: int | None = None,
        masks: Sequence[Array] = (),
    ) -> tuple[Array, PyTree]:
        """Runs the layer over a batch of sequences, or over one sequence.

        Args:
            xs: ``(T, B, input_size)``; ``(B, T, input_size)`` with ``batch_first``; or one sequence,
                ``(T, input_size)``. Float64 input makes the whole call run in float64, which is slower.
            state: The state to start from, such as ``h``, or ``(h, c)`` for an LSTM. Each leaf is
                ``(num_layers * directions, B, ...)``, without ``B`` for one sequence. The default is
                ``initial_state``.
            lengths: The number of real steps in each sequence, ``(B,)``. Past its length, a sequence keeps
                its state, and its outputs are zero.
            rng: Turns both kinds of dropout on. Pass a NumPy generator, or a new key of ``lg.random`` for
                each call, as ``lg.jit`` needs. A seed would give the same masks in every call.
            truncate: Truncates backpropagation through time, as in ``lg.scan``.
            memory: Limits the bytes that each layer and direction saves for the backward pass, as in
                ``lg.scan``.
            masks: Dropout masks of your own, one for each layer but the last. Each multiplies that layer's
                outputs, which are ``(T, B, output_size)`` even with ``batch_first``.

        Returns:
            The last layer's outputs, in the layout of ``xs`` with ``output_size`` features; and the final
                state, in the layout of ``state``.

        Raises:
            ValueError: If the input, the state or a cell's output has the wrong shape, or if recurrent
                dropout is on and the cell's ``step`` takes no mask.
        """
        xs = as_array(xs)
        self._check_input(xs, lengths)
        batched = xs.ndim == 3
        if not batched:
            xs = xs[:, None]
        elif self.batch_first:
            xs = np.swapaxes(xs, 0, 1)

        batch_size = xs.shape[1]
        if state is None:
            first_states = self.cell_states(batch_size)
        else:
            first_states = self._unstack_state(state, batch_size, batched)
        # Everything starts in the widest precision present, so that no state widens during a scan.
        dtype = np.result_type(self.dtype, *_precisions((xs, state)))
        xs = _to_precision(xs, dtype) if _is_inexact(xs) else xs.astype(dtype)
        dropout_sources = self._dropout_sources(rng)

        final_states = []
        depth = len(self.cells) // self.directions
        for layer in range(depth):
            outputs = []
            for direction in range(self.directions):
                index = layer * self.directions + direction
                cell = self.cells[index]
                step: Step = cell.step
                if self.recurrent_dropout and rng is not None:
                    ones = np.ones((batch_size, self.hidden_size), dtype)
                    step = _step_with_mask(cell, dropout(ones, self.recurrent_dropout, next(dropout_sources)))
                final, ys = scan(
                    step,
                    _to_precision(first_states[index], dtype),
                    xs,
                    lengths=lengths,
                    reverse=direction == 1,
                    truncate=truncate,
                    memory=memory,
                )
                self._check_output(cell, ys, xs)
                final_states.append(final)
                outputs.append(ys)
            ys = np.concatenate(outputs, axis=-1) if self.bidirectional else outputs[0]
            if layer < depth - 1:
                if len(masks):
                    ys = ys * masks[layer]
                xs = dropout(ys, self.dropout, next(dropout_sources))

        state = _stack_states(final_states)
        if not batched:
            return ys[:, 0], pytree.map_leaves(lambda leaf: leaf[:, 0], state)
        if self.batch_first:
            return np.swapaxes(ys, 0, 1), state
        return ys, state

    def _dropout_sources(self, rng: DropoutSource) -> Iterator[DropoutSource]:
        """Gives one source of randomness for each dropout mask of a call.

        A key can be used only once, so it is split into enough for two masks a cell. A generator is shared.
        """
        if rng is None:
            return itertools.repeat(None)
        if random.is_key(rng):
            return iter(random.split(rng, 2 * len(self.cells)))
        return itertools.repeat(as_generator(rng))

    def _unstack_state(self, state: PyTree, batch_size: int, batched: bool) -> list[PyTree]:
        """Checks the caller's stacked state, and splits it into cell states, which all have a batch axis."""
        owner = type(self).__name__
        templates, structure = pytree.flatten(self.cells[0].initial_state(batch_size))
        names = pytree.leaf_names(structure, "state")
        leaves = [as_array(leaf) for leaf in pytree.leaves(state)]
        if len(leaves) != len(templates):
            raise ValueError(
                f"the state of {owner} is made of {' and '.join(names)}, but {len(leaves)} array(s) came"
            )
        for name, leaf, template in zip(names, leaves, templates):
            cell_shape = np.shape(template) if batched else np.shape(template)[1:]
            expected = (len(self.cells), *cell_shape)
            if leaf.shape != expected:
                raise ValueError(
                    f"{name} of {owner} should have shape {expected}, "
                    f"with layers * directions first, but has shape {leaf.shape}"
                )
        states = []
        for index in range(len(self.cells)):
            own_leaves = [leaf[index] if batched else leaf[index][None] for leaf in leaves]
            states.append(pytree.unflatten(structure, own_leaves))
        return states

    def _check_input(self, xs: Array, lengths: ArrayLike | None) -> None:
        """Raises ``ValueError`` unless ``xs`` is a batch of sequences, or one sequence without lengths."""
        if xs.ndim not in (2, 3):
            layout = "(B, T, input_size)" if self.batch_first else "(T, B, input_size)"
            raise ValueError(f"{type(self).__name__} takes {layout} or (T, input_size), not shape {xs.shape}")
        check_features(self, xs, self.input_size)
        if xs.ndim == 2 and lengths is not None:
            raise ValueError(f"lengths need a batch of sequences, but xs has shape {xs.shape}")

    def _check_output(self, cell: Cell, ys: object, xs: Array) -> None:
        """Checks that a user's cell gave ``hidden_size`` features for each input, in one step or in all."""
        shape = getattr(ys, "shape", None)
        expected = (*xs.shape[:-1], self.hidden_size)
        if shape != expected:
            # The message speaks of one step, so a time axis is left out of it.
            time_axes = xs.ndim - 2
            found = f"type {type(ys).__name__}" if shape is None else f"shape {shape[time_axes:]}"
            raise ValueError(
                f"{type(cell).__name__}.step must return (state, y) with y shaped "
                f"(B, hidden_size) = {expected[-2:]}, but y has {found}"
            )

    def entry_name(self, path: str) -> str:
        """Names a cell's array in ``state_dict`` and in files, with PyTorch's suffix for layer and direction.

        Args:
            path: The dotted path from this layer to the array.

        Returns:
            The name.

        Examples:
            >>> lg.nn.GRU(3, 4, bidirectional=True).entry_name("cells.1.weight_hh")
            'weight_hh_l0_reverse'
        """
        if not path.startswith("cells."):
            return path
        _, index, field = path.split(".", 2)
        return field + weight_suffix(int(index), self.bidirectional)

    def __repr__(self) -> str:
        cell = f"{type(self.cells[0]).__name__}, " if type(self) is Recurrent else ""
        options = ", ".join(f"{name}={getattr(self, name)}" for name in Recurrent.fixed_fields)
        return f"{type(self).__name__}({cell}{options})"


def _step_with_mask(cell: Cell, mask: Array) -> Step:
    """Binds recurrent dropout's mask to a cell's step. Only the cell knows where in the step to apply it."""
    step: Callable[..., tuple[PyTree, Array]] = cell.step
    if "mask" not in inspect.signature(step).parameters:
        raise ValueError(
            f"for recurrent_dropout, write {type(cell).__name__}.step(self, state, x, mask=None), and where "
            "the mask is not None, multiply the state by it as it enters the recurrent product"
        )
    return functools.partial(step, mask=mask)


def _is_inexact(leaf: object) -> bool:
    """True for a floating-point or complex array, whether NumPy's or traced."""
    return hasattr(leaf, "dtype") and getattr(leaf.dtype, "kind", None) in ("f", "c")


def _precisions(tree: PyTree) -> list[np.dtype]:
    """Lists the real type of each floating-point or complex leaf: float32 for complex64, for example."""
    return [np.finfo(leaf.dtype).dtype for leaf in pytree.leaves(tree) if _is_inexact(leaf)]


def _to_precision(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Converts floating-point leaves to ``dtype``, and complex leaves to its complex counterpart."""

    def convert(leaf: Array) -> Array:
        if not _is_inexact(leaf):
            return leaf
        wanted = np.promote_types(dtype, np.complex64) if leaf.dtype.kind == "c" else dtype
        return leaf if leaf.dtype == wanted else leaf.astype(wanted)

    return pytree.map_leaves(convert, tree)


def _stack_states(states: list[PyTree]) -> PyTree:
    """Joins the cell states into the stacked state, whose leaves have a new first axis over the cells."""
    return pytree.map_leaves(lambda *leaves: np.stack(leaves), *states)
