"""What the ONNX file of a model, a layer, a step or a function takes and gives."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loopgrad import nn, pytree
from loopgrad.autodiff import scan
from loopgrad.export.lowering import lowered
from loopgrad.export.sizes import TRIALS, merged
from loopgrad.export.writer import written
from loopgrad.graph import ops
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.storage import PathLike, write_atomically

_DESCRIBING = ("labels", "vocabulary", "inputs", "features", "groups", "horizon", "rate")


def to_onnx(model: Any, path: PathLike | None = None, *, lengths: bool = False) -> Any:
    """The ``onnx.ModelProto`` of a trained model, a recurrent layer or a cell; also written to ``path``.

    It takes ``inputs``, each leaf of the state and, if asked, ``lengths``. It gives ``outputs`` and the
    next state. Time and batch are free.
    """
    if isinstance(model, nn.Recurrent):

        def inputs(T: int, B: int) -> np.ndarray:
            return ops.zeros((*((B, T) if model.batch_first else (T, B)), model.input_size), model.dtype)

        return _streaming(model, inputs, model.initial_state, lengths, path)
    if isinstance(model, nn.Cell):
        raise TypeError("a cell does not know its input's size; pass step_to_onnx(cell.step, state, xs)")
    if not hasattr(model, "example_input"):
        raise TypeError(
            f"to_onnx takes a trained model or a recurrent layer, not a {type(model).__name__}; "
            "step_to_onnx and function_to_onnx take the rest"
        )
    return _trained(model, path, lengths)


def _trained(model: Any, path: PathLike | None, lengths: bool) -> Any:
    example, rnn = model.example_input(), model.weights.get("rnn")
    meta = {key: model.meta[key] for key in _DESCRIBING if model.meta.get(key) is not None}
    if isinstance(meta.get("vocabulary"), str):
        meta["vocabulary"] = ["", *meta["vocabulary"]]
    metadata = {key: json.dumps(value) for key, value in meta.items()} | {"kind": model.kind}
    # What reads its sequences in both directions cannot stream, but needs to know where each one ends.
    whole = rnn is None or rnn.bidirectional
    first = getattr(model, "initial_state", rnn and rnn.initial_state)

    def forward(inputs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        outputs, state = model.forward(model.weights, inputs, state, lengths)
        return outputs, None if whole else state

    def inputs(T: int, B: int) -> np.ndarray:
        lead = (B,) if rnn is None else (T, B)
        return ops.zeros((*lead, *example.shape[len(lead) :]), example.dtype)

    lengths = rnn is not None and (lengths or whole)
    return _streaming(forward, inputs, (lambda B: None) if whole else first, lengths, path, metadata)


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
    init, xs = pytree.map_leaves(operand, init), pytree.map_leaves(operand, xs)
    rows = {x.shape[:1] for x in pytree.leaves(init)} | {x.shape[1:2] for x in pytree.leaves(xs)}
    if batched and (len(rows) > 1 or rows & {(), (0,)}):
        raise ValueError("init and xs have no batch axis in common; pass batched=False if there is none")
    if not pytree.leaves(xs) or (lengths and not batched):
        raise ValueError("an exported step needs xs, to say how many steps to run, and lengths need a batch")

    def forward(xs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        return scan(step, state, xs, lengths=lengths, reverse=reverse)[::-1]

    def inputs(T: int, B: int) -> Any:
        return pytree.map_leaves(
            lambda x: ops.zeros((T, B)[: 1 + batched] + x.shape[1 + batched :], x.dtype), xs
        )

    def first(B: int) -> Any:
        return pytree.map_leaves(lambda x: np.broadcast_to(x[:1], (B, *x.shape[1:])) if batched else x, init)

    return _streaming(forward, inputs, first, lengths, path)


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

    return _exported(lambda given: _named("outputs", f(*given.values())), resized, path, {})


def _named(root: str, nest: Any) -> dict[str, Any]:
    """Each leaf under a name such as ``state_0`` or ``state_h``."""
    leaves, structure = pytree.flatten(nest)
    names = [re.sub(r"\W+", "_", name).strip("_") for name in pytree.leaf_names(structure, root)]
    if len(set(names)) < len(names):
        names = [f"{root}_{i}" for i in range(len(names))]
    return dict(zip(names, leaves))


def _streaming(
    forward: Callable[[Any, Any, Any], tuple[Any, Any]],
    inputs: Callable[[int, int], Any],
    first: Callable[[int], Any],
    lengths: bool,
    path: PathLike | None,
    metadata: Mapping[str, str] = {},
) -> Any:
    structure = pytree.flatten((inputs(1, 1), first(1)))[1]

    def examples(T: int, B: int) -> dict[str, Any]:
        named = _named("inputs", inputs(T, B)) | _named("state", first(B))
        return named | ({"lengths": np.zeros(B, np.int64)} if lengths else {})

    def run(given: dict[str, Any]) -> dict[str, Any]:
        xs, before = structure.unflatten(list(given.values())[: structure.num_leaves])
        ys, after = forward(xs, before, given.get("lengths"))
        return _named("outputs", ys) | _named("next_state", after)

    start = {name: x.tolist() for name, x in _named("state", first(1)).items() if np.any(x)}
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

    for T, B in TRIALS:
        try:
            graphs.append(lowered(flat, list(examples(T, B).values())))
        except (ValueError, IndexError) as error:
            if not str(error).startswith("cannot export"):
                error.add_note(
                    f"This was on tracing {T} steps of {B} rows: an export must work for any number."
                )
            raise
    model = written(merged(graphs), inputs, outputs, metadata)
    if path is not None:
        write_atomically(path, model.SerializeToString())
    return model
