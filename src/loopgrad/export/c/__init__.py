"""Exports one row of a stream as C99: a header, and a source file with the weights inside.

``lowering`` makes the graph of one step. ``statements`` prints it as loops, with the help of ``products``,
``expressions`` and ``views``, into a ``printer``. ``guards`` adds the checks for NaN, and ``source`` fills
the ``templates`` with all that and with the functions of ``library`` that it calls.

A *stream* (``export.streams``) is a model, a layer or a step as a function that reads some steps of input and
carries a state on to its next call.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from loopgrad import nn
from loopgrad.export import streams
from loopgrad.export.c.lowering import with_inputs_as_state
from loopgrad.export.c.source import Footprint, make_files
from loopgrad.export.program import Refused, exporting
from loopgrad.export.streams import Accepts, Step, Stream
from loopgrad.export.trained import TrainedModel
from loopgrad.pytree import PyTree
from loopgrad.storage import PathLike, write_atomically

MAX_STEPS = 1024
_LARGEST_MAX_STEPS = 100_000


def to_c(model: TrainedModel | nn.Recurrent, path: PathLike, *, max_steps: int = MAX_STEPS) -> Footprint:
    """Exports a trained model or a recurrent layer as C99 that allocates nothing and needs only libm.

    The header declares the struct ``NAME_state`` and the functions ``NAME_reset``, ``NAME_step`` and
    ``NAME_run``. A sample that is not finite is skipped: it gives NaN, sets ``state.error``, and leaves the
    rest of the state as it was. The models that read NaN as a missing value skip only infinities.

    Args:
        model: A model that was trained or loaded, or a layer such as ``lg.nn.GRU``.
        path: The file ``NAME.c`` to write. ``NAME.h`` is written beside it.
        max_steps: For a sequences model, the longest sequence that its state has room for.

    Returns:
        The bytes of the weights and of the state.

    Raises:
        ValueError: If the file's name cannot prefix a C function, ``max_steps`` is not from 1 to 100,000, or
            C cannot hold the model, as for a bidirectional layer. Nothing is written then.
        TypeError: If ``model`` is anything else, such as a bare cell.

    Examples:
        >>> footprint = lg.export.to_c(lg.nn.LSTM(1, 8), "amp.c")
        >>> footprint.state_bytes  # h, c and the error flag
        68
    """
    with exporting("C"):
        if isinstance(model, nn.Recurrent) and model.bidirectional:
            raise Refused("a bidirectional layer needs the whole sequence, so it cannot take one step")
        if not 1 <= max_steps <= _LARGEST_MAX_STEPS:
            raise ValueError(f"max_steps must be from 1 to {_LARGEST_MAX_STEPS:,}, not {max_steps:,}")
        stream = streams.from_model(model, "c")
        if stream.needs_whole_sequence:
            return _write(with_inputs_as_state(stream, max_steps), path, {"MAX_STEPS": max_steps})
        return _write(stream, path, {})


def step_to_c(
    step: Step, init: PyTree, xs: PyTree, path: PathLike, *, batched: bool = True, check_finite: bool = True
) -> Footprint:
    """Exports one row of ``scan(step, init, xs)`` as C99, with the functions that ``to_c`` gives a layer.

    Args:
        step: From ``(state, x)`` to ``(state, y)``. The arrays that it closes over are stored in the source.
        init: The first state, with leaves (B, ...). ``NAME_reset`` gives its first row.
        xs: An example of the inputs, with leaves (T, B, ...). Only its shapes and types matter.
        path: The file ``NAME.c`` to write. ``NAME.h`` is written beside it.
        batched: False if ``init`` and ``xs`` have no axis B.
        check_finite: Whether a sample that brings NaN or infinity into y or the state sets ``state.error``.
            If it is the state, that step gives NaN and the stream restarts from ``init``. Pass False for a
            step that keeps such values on purpose, such as log probabilities of minus infinity.

    Returns:
        The bytes of the weights and of the state.

    Raises:
        ValueError: If the examples have no batch axis in common, the file's name cannot prefix a C function,
            or C cannot hold the step. Nothing is written then.

    Examples:
        >>> def leaky(h, x):
        ...     return 0.9 * h + x, h
        >>> lg.export.step_to_c(leaky, np.zeros(3), np.zeros((1, 3)), "leaky.c", batched=False)
        Footprint(weight_bytes=0, state_bytes=32)
    """
    with exporting("C"):
        stream = streams.from_step(step, init, xs, batched=batched)
        return _write(stream if check_finite else replace(stream, accepts=Accepts.ANYTHING), path, {})


def files(path: PathLike) -> tuple[Path, Path]:
    """The paths of the source and the header. Raises ValueError unless the name can prefix a C function."""
    path = Path(path)
    if path.suffix != ".c" or not re.fullmatch(r"[A-Za-z][\w .+-]*", path.stem, re.ASCII):
        raise ValueError(
            f"the file's name gives the functions theirs, so it must be such as my_model.c, not {path.name!r}"
        )
    return path, path.with_suffix(".h")


def _write(stream: Stream, path: PathLike, macros: Mapping[str, int]) -> Footprint:
    """Writes a stream as the source file ``path`` and its header, and gives the memory that they need.

    ``macros`` are further ``#define`` values for the header, such as ``MAX_STEPS``. Both texts are made
    before either file is written, so a refusal leaves nothing behind.
    """
    source_path, header_path = files(path)
    made = make_files(stream, header_path, macros)
    write_atomically(header_path, made.header.encode())
    write_atomically(source_path, made.source.encode())
    return made.footprint
