"""ONNX files of a model, a layer, a step or a function.

``lowering`` makes a graph of operations that ONNX has, ``sizes`` frees time and batch, and ``writer`` names
each node's operator.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.export.onnx.lowering import onnx_graph
from loopgrad.export.onnx.sizes import TRIALS, merged
from loopgrad.export.onnx.writer import written
from loopgrad.export.program import exporting
from loopgrad.export.streams import Stream, named, of_model, of_step
from loopgrad.graph import ops
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.storage import PathLike, write_atomically


def to_onnx(model: Any, path: PathLike | None = None, *, lengths: bool = False) -> Any:
    """The ``onnx.ModelProto`` of a trained model, a recurrent layer or a cell; also written to ``path``.

    It takes ``inputs``, each leaf of the state and, if asked, ``lengths``. It gives ``outputs`` and the
    next state. Time and batch are free.
    """
    stream = of_model(model, "onnx")
    metadata = {key: json.dumps(value) for key, value in stream.meta.items()}
    metadata |= {"kind": model.kind} if hasattr(model, "meta") else {}
    return _streaming(stream, stream.whole or (lengths and stream.timed), path, metadata)


def step_to_onnx(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    path: PathLike | None = None,
    *,
    lengths: bool = False,
    reverse: bool = False,
    batched: bool = True,
) -> Any:
    """As ``to_onnx``, for ``scan(step, init, xs)``, whose arguments serve as examples.

    Leaves of ``init`` are ``(B, ...)`` and of ``xs`` ``(T, B, ...)``; unless ``batched``, they have no B.
    """
    if lengths and not batched:
        raise ValueError("lengths need a batch")
    return _streaming(of_step(step, init, xs, reverse, batched), lengths, path, {})


def function_to_onnx(
    f: Callable[..., Any],
    inputs: Mapping[str, Any],
    path: PathLike | None = None,
    *,
    axes: Mapping[str, Sequence[str | None]],
) -> Any:
    """As ``to_onnx``, for ``f(*inputs.values())``, which gives any nest of arrays.

    ``axes`` names the leading axes of each input that has free ones, such as ``{"xs": ("time", "batch")}``.
    """
    examples = {name: operand(x) for name, x in inputs.items()}
    for name, kinds in axes.items():
        if name not in examples or len(kinds) > examples[name].ndim or set(kinds) - {"time", "batch", None}:
            raise ValueError(
                f"axes[{name!r}] must give 'time', 'batch' or None for leading axes of that input"
            )

    def resized(T: int, B: int) -> dict[str, Any]:
        found = {}
        for name, x in examples.items():
            free = [{"time": T, "batch": B, None: n}[kind] for kind, n in zip(axes.get(name, ()), x.shape)]
            found[name] = ops.zeros((*free, *x.shape[len(free) :]), x.dtype)
        return found

    return _exported(lambda given: named("outputs", f(*given.values())), resized, path, {})


def _streaming(stream: Stream, lengths: bool, path: PathLike | None, metadata: Mapping[str, str]) -> Any:
    forward, inputs, first = stream.forward, stream.inputs, stream.first
    structure = pytree.flatten((inputs(1, 1), first(1)))[1]

    def examples(T: int, B: int) -> dict[str, Any]:
        given = named("inputs", inputs(T, B)) | named("state", first(B))
        return given | ({"lengths": np.zeros(B, np.int64)} if lengths else {})

    def run(given: dict[str, Any]) -> dict[str, Any]:
        xs, before = structure.unflatten(list(given.values())[: structure.num_leaves])
        ys, after = forward(xs, before, given.get("lengths"))
        return named("outputs", ys) | named("next_state", after)

    start = {name: x.tolist() for name, x in named("state", first(1)).items() if np.any(x)}
    return _exported(
        run, examples, path, {**metadata, **({"initial_state": json.dumps(start)} if start else {})}
    )


def _exported(
    run: Callable[[dict[str, Any]], dict[str, Any]],
    examples: Callable[[int, int], dict[str, Any]],
    path: PathLike | None,
    metadata: Mapping[str, str],
) -> Any:
    inputs, graphs = list(examples(1, 1)), []
    outputs: list[str] = []

    def flat(*args: Any) -> list[Any]:
        results = run(dict(zip(inputs, args)))
        outputs[:] = results
        return list(results.values())

    with exporting("ONNX"):
        for T, B in TRIALS:
            try:
                graphs.append(onnx_graph(flat, list(examples(T, B).values())))
            except (ValueError, IndexError) as error:
                error.add_note(
                    f"This was on tracing {T} steps of {B} rows: an export must work for any number."
                )
                raise
        model = written(merged(graphs), inputs, outputs, metadata)
    if path is not None:
        write_atomically(path, model.SerializeToString())
    return model
