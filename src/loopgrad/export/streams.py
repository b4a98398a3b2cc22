"""Gives a trained model, a recurrent layer and a step one common form, the ``Stream``, for ONNX and C.

A stream is a function that reads some steps of input and carries a state on to its next call.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TypeAlias

import numpy as np

from loopgrad import nn, pytree
from loopgrad.autodiff import scan
from loopgrad.export.program import Refused
from loopgrad.export.trained import TrainedModel
from loopgrad.graph import ops
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.pairs import is_complex
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree

Step: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
"""A step of ``scan``, from ``(state, x)`` to ``(state, y)``."""

_EXPORTED_META = ("labels", "vocabulary", "inputs", "features", "groups", "horizon", "quantiles", "rate")


class Accepts(Enum):
    """Which floating-point inputs make sense for a stream. Exported C reports any others."""

    FINITE = auto()
    """Finite numbers alone, as for a layer or an audio model."""
    FINITE_OR_NAN = auto()
    """NaN too, which the other trained models take as a missing value."""
    WHAT_KEEPS_THE_STATE_FINITE = auto()
    """Any that leave the state finite. A user's step may or may not deal with NaN itself."""
    ANYTHING = auto()


@dataclass(frozen=True)
class Stream:
    """A function that reads some steps of input and carries a state on to its next call.

    Attributes:
        forward: Gives ``(outputs, final_state)`` from ``(inputs, state, lengths)``. Lengths may be None.
        example_inputs: Gives zeros that are shaped like the inputs, from T steps and B rows.
        initial_state: Gives the first state for B rows, which is None if there is no state.
        accepts: The inputs that make sense.
        has_time_axis: False for the model of a table, whose inputs are (B, features).
        needs_whole_sequence: True for a model that reads in both directions. It has no state, and must be
            told where each sequence ends.
        meta: What the exported file should say of the data, such as the labels, as plain JSON.
    """

    forward: Callable[[PyTree, PyTree, Array | None], tuple[PyTree, PyTree]]
    example_inputs: Callable[[int, int], PyTree]
    initial_state: Callable[[int], PyTree]
    accepts: Accepts
    has_time_axis: bool = True
    needs_whole_sequence: bool = False
    meta: dict[str, object] = field(default_factory=dict)


def named_leaves(root: str, tree: PyTree) -> dict[str, Array]:
    """The leaves of a pytree under names made from their paths, such as ``state_0`` or ``state_h``.

    These become the names of an ONNX graph's inputs and outputs, and of the fields of the C state.
    """
    leaves, structure = pytree.flatten(tree)
    names = [re.sub(r"\W+", "_", path).strip("_") for path in pytree.leaf_names(structure, root)]
    if len(set(names)) < len(names):  # two keys differed only in punctuation
        names = [f"{root}_{i}" for i in range(len(names))]
    return dict(zip(names, leaves))


def from_model(model: TrainedModel | nn.Recurrent, format_name: str) -> Stream:
    """The stream of a trained model or a recurrent layer.

    ``format_name``, ``"onnx"`` or ``"c"``, lets the error for anything else name the function to call.
    """
    if isinstance(model, nn.Recurrent):
        return _with_real_arrays(_from_layer(model))
    if isinstance(model, nn.Cell):
        raise TypeError(
            f"a cell does not know its input's size; pass step_to_{format_name}(cell.step, state, xs)"
        )
    if not hasattr(model, "example_input"):
        raise TypeError(
            f"to_{format_name} takes a trained model or a recurrent layer, not a {type(model).__name__}; "
            f"step_to_{format_name} takes a step, and function_to_onnx any function"
        )
    return _with_real_arrays(_from_trained_model(model))


def _from_layer(layer: nn.Recurrent) -> Stream:
    """The stream of a recurrent layer such as ``nn.GRU``, whose call already takes and returns a state."""

    def example_inputs(T: int, B: int) -> np.ndarray:
        leading_axes = (B, T) if layer.batch_first else (T, B)
        return ops.zeros((*leading_axes, layer.input_size), layer.dtype)

    return Stream(layer, example_inputs, layer.initial_state, Accepts.FINITE)


def _from_trained_model(model: TrainedModel) -> Stream:
    """The stream of a model that ``loopgrad train`` made, with the meta that exported files carry.

    A table's model has no time axis and no state. A bidirectional one has no state either, and needs whole
    sequences.
    """
    example, rnn = model.example_input(), model.weights.get("rnn")
    # A forecaster has a state of its own, with or without a recurrent layer.
    has_state = hasattr(model, "initial_state") if rnn is None else not rnn.bidirectional
    has_time_axis = has_state or rnn is not None
    meta = {key: model.meta[key] for key in _EXPORTED_META if model.meta.get(key) is not None}
    if isinstance(meta.get("vocabulary"), str):  # it starts at id 1, since 0 is the unknown character
        meta["vocabulary"] = ["", *meta["vocabulary"]]

    def forward(inputs: Array, state: PyTree, lengths: Array | None) -> tuple[Array, PyTree]:
        outputs, state = model.forward(model.weights, inputs, state, lengths)
        return outputs, state if has_state else None

    def example_inputs(T: int, B: int) -> np.ndarray:
        leading_axes = (T, B) if has_time_axis else (B,)
        return ops.zeros((*leading_axes, *example.shape[len(leading_axes) :]), example.dtype)

    def initial_state(B: int) -> PyTree:
        if not has_state:
            return None
        return model.initial_state(B) if hasattr(model, "initial_state") else rnn.initial_state(B)

    return Stream(
        forward,
        example_inputs,
        initial_state,
        Accepts.FINITE if model.kind == "audio" else Accepts.FINITE_OR_NAN,
        has_time_axis=has_time_axis,
        needs_whole_sequence=has_time_axis and not has_state,
        meta=meta,
    )


def from_step(step: Step, init: PyTree, xs: PyTree, *, batched: bool, reverse: bool = False) -> Stream:
    """The stream of ``scan(step, init, xs)``. Every row starts from the first row of ``init``.

    Leaves of ``init`` are (B, ...) and those of ``xs`` (T, B, ...). Unless ``batched``, they have no B.
    """
    init, xs = pytree.map_leaves(operand, (init, xs))
    batch_sizes = {x.shape[:1] for x in pytree.leaves(init)} | {x.shape[1:2] for x in pytree.leaves(xs)}
    if batched and (len(batch_sizes) > 1 or () in batch_sizes or (0,) in batch_sizes):
        raise ValueError("init and xs have no batch axis in common; pass batched=False if there is none")
    if not pytree.leaves(xs):
        raise ValueError("an exported step needs xs, to say how many steps to run")

    def forward(inputs: PyTree, state: PyTree, lengths: Array | None) -> tuple[PyTree, PyTree]:
        final_state, ys = scan(step, state, inputs, lengths=lengths, reverse=reverse)
        return ys, final_state

    def example_inputs(T: int, B: int) -> PyTree:
        leading_axes = (T, B) if batched else (T,)
        return pytree.map_leaves(
            lambda x: ops.zeros(leading_axes + x.shape[len(leading_axes) :], x.dtype), xs
        )

    def initial_state(B: int) -> PyTree:
        if not batched:
            return init
        return pytree.map_leaves(lambda x: np.broadcast_to(x[:1], (B, *x.shape[1:])), init)

    return _with_real_arrays(
        Stream(forward, example_inputs, initial_state, Accepts.WHAT_KEEPS_THE_STATE_FINITE)
    )


def _with_real_arrays(stream: Stream) -> Stream:
    """The same stream, in which each complex input, state and output has a last axis (real, imaginary).

    The exported files take and give only real arrays. A stream without complex values behaves as before.
    """
    original_inputs, original_state = stream.example_inputs(1, 1), stream.initial_state(1)

    def split(z: Array) -> Array:
        return np.stack([z.real, z.imag], -1) if is_complex(z) else z

    def join(x: Array, original: Array) -> Array:
        return ops.COMPLEX(x[..., 0], x[..., 1]) if is_complex(original) else x

    def forward(inputs: PyTree, state: PyTree, lengths: Array | None) -> tuple[PyTree, PyTree]:
        inputs, state = pytree.map_leaves(join, (inputs, state), (original_inputs, original_state))
        outputs, state = stream.forward(inputs, state, lengths)
        for before, after in zip(pytree.leaves(original_state), pytree.leaves(state)):
            if is_complex(before) != is_complex(after):
                raise Refused("a state that starts real and turns complex; make the first state complex")
        return pytree.map_leaves(split, (outputs, state))

    return replace(
        stream,
        forward=forward,
        example_inputs=lambda T, B: pytree.map_leaves(split, stream.example_inputs(T, B)),
        initial_state=lambda B: pytree.map_leaves(split, stream.initial_state(B)),
    )
