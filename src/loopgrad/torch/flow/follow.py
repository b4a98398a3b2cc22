"""The public function, and the replay of a translated run on the tape that ``lg.gradient_flow`` reads."""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch

from loopgrad.autodiff.custom import CUSTOM
from loopgrad.autodiff.record import widened
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, Value, ancestors
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.show import running
from loopgrad.show.flow.follow import Flow, flows_of
from loopgrad.show.names import Line, Names
from loopgrad.show.settings import split_off
from loopgrad.torch.flow.notes import Notes, Result
from loopgrad.torch.flow.numpy_calls import NUMPY_CALL, NumPyCalls, node_of
from loopgrad.torch.function import intercepted
from loopgrad.torch.recording import NotCompiled, record
from loopgrad.torch.translation import translate

_DETACH = replace(ops.STOP_GRADIENT, vjp=lambda *_: None)
"""``stop_gradient`` as an operation that a tape keeps, so that a state is still one where it is detached."""


def gradient_flow(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> tuple[Flow, ...]:
    """Measure how much of a PyTorch loss's gradient reaches the state at each step of each loop.

    It is ``lg.gradient_flow`` for PyTorch code. ``f`` is called once, and what it did is then repeated in
    float64, with its ``detach``, its dropout and the backward of each ``autograd.Function``. No ``.grad``
    changes. The weights are the tensors that require a gradient, wherever ``f`` finds them.

    Args:
        f: A function or a module that returns one real number, or a pair ``(number, anything)``.
        *args: Its arguments.
        **kwargs: Its keyword arguments. Unless ``f`` can take it, ``language`` ("en" or "ko") is instead
            the language of the flows' verdicts and pages.

    Returns:
        A ``Flow`` for each Python loop that hands a state from step to step, and for each layer and direction
        of ``nn.LSTM`` and its kin, in order. Their numbers are NumPy arrays.

    Raises:
        TypeError: If ``f`` does not return one real number, or does something that loopgrad cannot translate.
            The message names the line and the cause.

    Examples:
        >>> import torch, loopgrad.torch
        >>> def loss(w):
        ...     h = torch.ones(())
        ...     for _ in range(20):
        ...         h = w * h
        ...     return h
        >>> (flow,) = loopgrad.torch.gradient_flow(loss, torch.tensor(0.5, requires_grad=True))
        >>> flow.trend, flow.reach
        ('vanishes', 6)
    """
    # Calling a module takes any keyword. Its forward method says which it really has.
    settings, kwargs = split_off(f.forward if isinstance(f, torch.nn.Module) else f, kwargs, ["language"])
    notes = Notes(sys._getframe())
    calls = NumPyCalls(notes)

    def marked_loss() -> Result:
        with calls:
            return calls.marked(_loss_in(f(*args, **kwargs)))

    token = intercepted.set(calls.run)
    try:
        with torch.enable_grad():
            recording = record(marked_loss, watcher=notes.watch)
    finally:
        intercepted.reset(token)
    try:
        translation = translate(recording, [], notes.annotate)
    except NotCompiled as error:
        raise TypeError(f"gradient_flow cannot follow this function, because {error}") from None
    calls.splice()

    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(recording.random_states[0])
        draws = translation.draw()
    inputs = [calls.before.get(id(x), (x, x))[1] for x in (*recording.inputs, *draws)]
    values = {node: widened(x.numpy(force=True)) for node, x in zip(translation.graph.inputs, inputs)}
    tensors = {node: x for node, x in zip(values, recording.inputs) if x is not calls.anchor}
    weights = _weights_by_name(tensors, notes)
    loss = node_of(recording.result)

    def replayed(given: running.Arguments, names: Names) -> Value:
        return _replay([*notes.nodes, loss], values | {x: given[name] for name, x in weights.items()})[loss]

    given = {name: values[node] for name, node in weights.items()}
    return flows_of(running.run(replayed, given, running.numbers(given), wide=True), settings)


def _loss_in(result: PyTree) -> torch.Tensor:
    """The loss in what the user's function returned."""
    loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            f"a gradient needs a function that returns one number in a tensor, not a {type(loss).__name__}"
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise TypeError(
            f"a gradient needs a function that returns one real number, but this returned {loss.dtype} "
            f"of shape {tuple(loss.shape)}"
        )
    return loss


def _weights_by_name(tensors: dict[Node, torch.Tensor], notes: Notes) -> dict[str, Node]:
    """The inputs that require a gradient, or if none does then all floats, under distinct names."""
    chosen = {node: x for node, x in tensors.items() if x.requires_grad}
    chosen = chosen or {node: x for node, x in tensors.items() if x.is_floating_point()}
    weights: dict[str, Node] = {}
    for i, (node, x) in enumerate(chosen.items()):
        name = notes.paths.get(id(x), "tensor")
        weights[f"{name} {i}" if name in weights else name] = node
    return weights


def _replay(wanted: list[Node], values: dict[Node, Value]) -> dict[Node, Value]:
    """Compute these nodes in float64 from the inputs' ``values``, and give the new nodes their notes."""
    lines: dict[Node, Line | None] = {}
    for node in ancestors(wanted, values):
        args = [values[arg] for arg in node.args]
        # What has no line, such as an autograd.Function, counts as part of the last operator that it reads.
        earlier = filter(None, map(lines.get, node.args))
        lines[node] = line = node.line or max(earlier, key=lambda x: x.order, default=None)
        if node.op is CONSTANT:
            values[node] = widened(node.value)
        elif node.op is NUMPY_CALL:
            values[node] = node.params["f"](*args)
        elif node.op is ITEM:
            values[node] = args[0][node.params["index"]]
        elif node.op is ops.STOP_GRADIENT and type(args[0]) is Tracer:
            values[node] = _DETACH(*args)
            values[node].node.line = None  # it belongs to its reader, and the state is what went into it
            continue
        else:
            value = node.op(*args, **node.params)
            values[node] = value if node.dtype is None else widened(value)
        for value in values[node] if node.dtype is None else [values[node]]:
            if type(value) is Tracer and line is not None:
                _note(value.node, node, line)
    return values


def _note(new: Node, node: Node, line: Line) -> None:
    """Give a replayed node the user's line, loops and name."""
    for x in (new, new.args[0]) if new.op is ITEM else (new,):
        if x.line is not None and not x.line.place.site:
            x.line = replace(line, order=x.line.order)
    name = node.name
    if node.op is ITEM and node.args[0].op is CUSTOM:  # the name is on what its forward computed
        forward = node.args[0].args[node.params["index"]]
        name = name or (forward.args[0] if forward.op is ops.STOP_GRADIENT else forward).name
    new.name = name or new.name
