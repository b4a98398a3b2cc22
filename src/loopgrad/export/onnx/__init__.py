"""Exports a model, a layer, a step or a function to ONNX, for any number of steps and rows.

The function is traced at five sizes. ``lowering`` rewrites each graph into operations that ONNX has,
``sizes`` merges the five into one whose time and batch sizes are free, and ``writer`` makes the ONNX model.
A Python loop over time is first rolled into a scan, and ``short`` checks it where it is too short for that.

A *stream* (``export.streams``) is a model, a layer or a step as a function that reads some steps of input and
carries a state on to its next call.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import nn, pytree
from loopgrad.export import streams
from loopgrad.export.onnx.lowering import count_operations, trace_and_lower
from loopgrad.export.onnx.short import SHORT_LENGTHS, check_short_sequences
from loopgrad.export.onnx.sizes import LOOP_TRIAL_SIZES, TRIAL_SIZES, Trials, merge_graphs
from loopgrad.export.onnx.writer import make_model
from loopgrad.export.program import Refused, Rolling, exporting
from loopgrad.export.streams import Step, Stream, named_leaves
from loopgrad.export.trained import TrainedModel
from loopgrad.graph import ops
from loopgrad.graph.core import Graph
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.storage import PathLike, write_atomically

if TYPE_CHECKING:
    from onnx import ModelProto

NamedArrays = dict[str, Array]


def to_onnx(
    model: TrainedModel | nn.Recurrent, path: PathLike | None = None, *, lengths: bool = False
) -> "ModelProto":
    """Exports a trained model or a recurrent layer to ONNX. This needs the ``onnx`` extra.

    The graph takes ``inputs``, then each leaf of the state, then any ``lengths``. It gives ``outputs`` and
    each leaf of the next state. Its time and batch sizes are free.

    Args:
        model: A model that was trained or loaded, or a layer such as ``lg.nn.GRU``.
        path: The ``.onnx`` file to write, if any.
        lengths: Whether the graph also takes each row's length, as int64 (batch,). That of a sequences model
            always does, and that of a table never.

    Returns:
        The ``onnx.ModelProto``.

    Raises:
        ValueError: If ONNX cannot hold the model. The message names the cause, and nothing is written.
        TypeError: If ``model`` is anything else, such as a bare cell.

    Examples:
        >>> graph = lg.export.to_onnx(lg.nn.LSTM(3, 8), "lstm.onnx").graph
        >>> [x.name for x in graph.input]
        ['inputs', 'state_0', 'state_1']
    """
    stream = streams.from_model(model, "onnx")
    metadata = {key: json.dumps(value) for key, value in stream.meta.items()}
    if not isinstance(model, nn.Recurrent):
        metadata["kind"] = model.kind
    takes_lengths = stream.needs_whole_sequence or (lengths and stream.has_time_axis)
    return _export_stream(stream, takes_lengths, path, metadata)


def step_to_onnx(
    step: Step,
    init: PyTree,
    xs: PyTree,
    path: PathLike | None = None,
    *,
    lengths: bool = False,
    reverse: bool = False,
    batched: bool = True,
) -> "ModelProto":
    """Exports ``scan(step, init, xs)`` to ONNX, with the inputs and outputs that ``to_onnx`` gives a layer.

    Args:
        step: From ``(state, x)`` to ``(state, y)``. The arrays that it closes over are stored in the file.
        init: An example of the state, with leaves (B, ...). Unless it is all zeros, its first row is stored
            in the metadata as ``initial_state``.
        xs: An example of the inputs, with leaves (T, B, ...). Only its shapes and types matter.
        path: The ``.onnx`` file to write, if any.
        lengths: Whether the graph also takes each row's length, as int64 (batch,).
        reverse: Whether time runs from the last step to the first.
        batched: False if ``init`` and ``xs`` have no axis B.

    Returns:
        The ``onnx.ModelProto``.

    Raises:
        ValueError: If the examples have no batch axis in common, or ONNX cannot hold the step.

    Examples:
        >>> def leaky(h, x):
        ...     return 0.9 * h + x, h
        >>> graph = lg.export.step_to_onnx(leaky, np.zeros((1, 3)), np.zeros((5, 1, 3))).graph
        >>> [y.name for y in graph.output]
        ['outputs', 'next_state']
    """
    if lengths and not batched:
        raise ValueError("lengths need a batch")
    stream = streams.from_step(step, init, xs, batched=batched, reverse=reverse)
    return _export_stream(stream, lengths, path, {})


def function_to_onnx(
    f: Callable[..., PyTree],
    inputs: Mapping[str, ArrayLike],
    path: PathLike | None = None,
    *,
    axes: Mapping[str, Sequence[str | None]],
) -> "ModelProto":
    """Exports any function of arrays to ONNX, with the scans and the Python loops over time inside it.

    Args:
        f: Is called as ``f(*inputs.values())``, and gives any pytree of real arrays.
        inputs: An example of each argument, under the name that the graph gives it.
        path: The ``.onnx`` file to write, if any.
        axes: For each input that has free sizes, ``"time"``, ``"batch"`` or None for its leading axes. All
            other sizes are fixed at those of the examples.

    Returns:
        The ``onnx.ModelProto``. Its outputs are ``outputs``, or ``outputs_0`` and so on for a pytree.

    Raises:
        ValueError: If ``axes`` does not fit the inputs, ONNX lacks an operation, or ``f`` uses a free size in
            a way that cannot stay free.

    Examples:
        >>> inputs, axes = {"xs": np.zeros((5, 2, 3))}, {"xs": ("time", "batch")}
        >>> model = lg.export.function_to_onnx(lambda xs: xs.mean(0), inputs, axes=axes)
        >>> model.graph.output[0].type.tensor_type.shape.dim[0].dim_param
        'batch'
    """
    examples = {name: operand(x) for name, x in inputs.items()}
    for name, kinds in axes.items():
        if name not in examples or len(kinds) > examples[name].ndim or set(kinds) - {"time", "batch", None}:
            raise ValueError(
                f"axes[{name!r}] must give 'time', 'batch' or None for leading axes of that input"
            )

    def example_inputs(T: int, B: int) -> NamedArrays:
        resized = {}
        for name, x in examples.items():
            shape = list(x.shape)
            for axis, kind in enumerate(axes.get(name, ())):
                if kind is not None:
                    shape[axis] = T if kind == "time" else B
            resized[name] = ops.zeros(tuple(shape), x.dtype)
        return resized

    def forward(given: NamedArrays) -> NamedArrays:
        return named_leaves("outputs", f(*given.values()))

    lengths = [T for name in axes for T, kind in zip(examples[name].shape, axes[name]) if kind == "time"]
    return _export(forward, example_inputs, path, {}, lengths)


def _export_stream(
    stream: Stream, takes_lengths: bool, path: PathLike | None, metadata: dict[str, str]
) -> "ModelProto":
    """Exports a stream as a function from its inputs, state and lengths to its outputs and next state."""
    _, structure = pytree.flatten((stream.example_inputs(1, 1), stream.initial_state(1)))

    def example_inputs(T: int, B: int) -> NamedArrays:
        examples = named_leaves("inputs", stream.example_inputs(T, B))
        examples |= named_leaves("state", stream.initial_state(B))
        if takes_lengths:
            examples["lengths"] = np.zeros(B, np.int64)
        return examples

    def forward(given: NamedArrays) -> NamedArrays:
        inputs, state = structure.unflatten(list(given.values())[: structure.num_leaves])
        outputs, next_state = stream.forward(inputs, state, given.get("lengths"))
        return named_leaves("outputs", outputs) | named_leaves("next_state", next_state)

    first_row = named_leaves("state", stream.initial_state(1))
    if not_zero := {name: x.tolist() for name, x in first_row.items() if np.any(x)}:
        metadata = metadata | {"initial_state": json.dumps(not_zero)}
    return _export(forward, example_inputs, path, metadata)


def _export(
    f: Callable[[NamedArrays], NamedArrays],
    example_inputs: Callable[[int, int], NamedArrays],
    path: PathLike | None,
    metadata: Mapping[str, str],
    lengths: Sequence[int] = (),
) -> "ModelProto":
    """Traces ``f`` on ``example_inputs(T, B)`` at each trial size, merges the graphs, and writes a model.

    A Python loop over time is also traced at these ``lengths``, which are those of the user's examples.
    """
    input_names = list(example_inputs(1, 1))
    output_names: list[str] = []  # known once f has been traced

    def on_flat_arrays(*args: Array) -> list[Array]:
        outputs = f(dict(zip(input_names, args)))
        output_names[:] = outputs.keys()
        return list(outputs.values())

    def examples(T: int, B: int) -> list[Array]:
        return list(example_inputs(T, B).values())

    def with_free_sizes(trials: Trials, rolling: Rolling) -> Graph:
        graphs = []
        for T, B in trials:
            with _tracing(T, B):
                graphs.append(trace_and_lower(on_flat_arrays, examples(T, B), rolling))
        return merge_graphs(trials, graphs)

    with exporting("ONNX"):
        counts = set()
        for T in (3, 4):
            with _tracing(T, 2):
                counts.add(count_operations(on_flat_arrays, examples(T, 2)))
        if len(counts) > 1:  # it has a Python loop over time
            trials = (*LOOP_TRIAL_SIZES, *[(T, 2) for T in set(lengths) if max(SHORT_LENGTHS) < T])
            # No trace shows what a loop does after its last iteration, as under `if t > 5000`.
            most_steps = max(T for T, _ in trials)
            graph = with_free_sizes(trials, "always")
            model = make_model(graph, input_names, output_names, metadata, most_steps)
            check_short_sequences(model, on_flat_arrays, examples)
        else:
            try:
                graph = with_free_sizes(TRIAL_SIZES, "if long")
            except Refused:  # the traces may have been rolled in different ways
                graph = with_free_sizes(TRIAL_SIZES, "never")
            model = make_model(graph, input_names, output_names, metadata)
    if path is not None:
        write_atomically(path, model.SerializeToString())
    return model


@contextmanager
def _tracing(T: int, B: int) -> Iterator[None]:
    """Surrounds a trace at a trial size, and says in an error where those sizes came from."""
    try:
        yield
    except (ValueError, IndexError) as error:
        error.add_note(f"This was on tracing {T} steps of {B} rows: an export must work for any number.")
        raise
