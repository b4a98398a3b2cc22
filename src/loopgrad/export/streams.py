"""A trained model, a layer or a step, as the one thing that every format writes: a function of time."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from loopgrad import nn, pytree
from loopgrad.autodiff import scan
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.pairs import is_complex

_DESCRIBING = ("labels", "vocabulary", "inputs", "features", "groups", "horizon", "quantiles", "rate")


@dataclass(frozen=True)
class Stream:
    forward: Callable[[Any, Any, Any], tuple[Any, Any]]
    """``(outputs, state)`` from inputs, a state and lengths or None."""
    inputs: Callable[[int, int], Any]
    """Inputs for T steps of B rows."""
    first: Callable[[int], Any]
    """The first state of B rows."""
    timed: bool = True
    whole: bool = False
    """Whether it reads sequences in both directions, and so needs to know where each one ends."""
    meta: dict[str, Any] = field(default_factory=dict)


def named(root: str, nest: Any) -> dict[str, Any]:
    """Each leaf under a name such as ``state_0`` or ``state_h``."""
    leaves, structure = pytree.flatten(nest)
    names = [re.sub(r"\W+", "_", name).strip("_") for name in pytree.leaf_names(structure, root)]
    if len(set(names)) < len(names):
        names = [f"{root}_{i}" for i in range(len(names))]
    return dict(zip(names, leaves))


def of_model(model: Any, to: str) -> Stream:
    """``to`` ends the names of the functions that a refusal suggests."""
    if isinstance(model, nn.Recurrent):

        def zeros(T: int, B: int) -> np.ndarray:
            return ops.zeros((*((B, T) if model.batch_first else (T, B)), model.input_size), model.dtype)

        return _real(Stream(model, zeros, model.initial_state))
    if isinstance(model, nn.Cell):
        raise TypeError(f"a cell does not know its input's size; pass step_to_{to}(cell.step, state, xs)")
    if not hasattr(model, "example_input"):
        raise TypeError(
            f"to_{to} takes a trained model or a recurrent layer, not a {type(model).__name__}; "
            f"step_to_{to} takes a step, and function_to_onnx any function"
        )
    example, rnn = model.example_input(), model.weights.get("rnn")
    meta = {key: model.meta[key] for key in _DESCRIBING if model.meta.get(key) is not None}
    if isinstance(meta.get("vocabulary"), str):
        meta["vocabulary"] = ["", *meta["vocabulary"]]
    streams = rnn is not None and not rnn.bidirectional

    def forward(inputs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        outputs, state = model.forward(model.weights, inputs, state, lengths)
        return outputs, state if streams else None

    def inputs(T: int, B: int) -> np.ndarray:
        lead = (B,) if rnn is None else (T, B)
        return ops.zeros((*lead, *example.shape[len(lead) :]), example.dtype)

    first = getattr(model, "initial_state", rnn.initial_state) if streams else lambda B: None
    return _real(Stream(forward, inputs, first, rnn is not None, rnn is not None and not streams, meta))


def of_step(step: Callable[[Any, Any], Any], init: Any, xs: Any, reverse: bool, batched: bool) -> Stream:
    init, xs = pytree.map_leaves(operand, init), pytree.map_leaves(operand, xs)
    rows = {x.shape[:1] for x in pytree.leaves(init)} | {x.shape[1:2] for x in pytree.leaves(xs)}
    if batched and (len(rows) > 1 or rows & {(), (0,)}):
        raise ValueError("init and xs have no batch axis in common; pass batched=False if there is none")
    if not pytree.leaves(xs):
        raise ValueError("an exported step needs xs, to say how many steps to run")

    def forward(xs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        return scan(step, state, xs, lengths=lengths, reverse=reverse)[::-1]

    def inputs(T: int, B: int) -> Any:
        return pytree.map_leaves(
            lambda x: ops.zeros((T, B)[: 1 + batched] + x.shape[1 + batched :], x.dtype), xs
        )

    def first(B: int) -> Any:
        return pytree.map_leaves(lambda x: np.broadcast_to(x[:1], (B, *x.shape[1:])) if batched else x, init)

    return _real(Stream(forward, inputs, first))


def _real(stream: Stream) -> Stream:
    """The same, with a last axis of two parts in place of each complex input, state and output."""
    like = stream.inputs(1, 1), stream.first(1)

    def parts(z: Any) -> Any:
        return np.stack([z.real, z.imag], -1) if is_complex(z) else z

    def joined(x: Any, z: Any) -> Any:
        return ops.COMPLEX(x[..., 0], x[..., 1]) if is_complex(z) else x

    def forward(xs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        xs, state = pytree.map_leaves(joined, (xs, state), like)
        ys, state = stream.forward(xs, state, lengths)
        if list(map(is_complex, pytree.leaves(state))) != list(map(is_complex, pytree.leaves(like[1]))):
            raise Refused("a state that starts real and turns complex; make the first state complex")
        return pytree.map_leaves(parts, (ys, state))

    return replace(
        stream,
        forward=forward,
        inputs=lambda T, B: pytree.map_leaves(parts, stream.inputs(T, B)),
        first=lambda B: pytree.map_leaves(parts, stream.first(B)),
    )
