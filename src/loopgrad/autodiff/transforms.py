"""``grad`` and its kin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad import pool, pytree
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value
from loopgrad.graph.numpy_api.operands import cast, floating, is_weak, operand
from loopgrad.graph.source import call_user
from loopgrad.graph.tracer import Tracer

Argnums = int | Sequence[int]
_NUMBERS = (Tracer, np.ndarray, np.generic, float, int)


def released(x: Value) -> Value:
    """``x`` for the caller to own: a copy, or a NumPy scalar."""
    if type(x) is Tracer:
        return Tracer(x.interpreter, x.node)
    return pool.copy(x) if x.shape else x[()]


def weights(nest: Any) -> tuple[list[Any], pytree.Structure]:
    """The leaves of an argument that is to be differentiated."""
    leaves, structure = pytree.flatten(nest)
    for i, leaf in enumerate(leaves):
        kind = getattr(leaf, "dtype", np.dtype(type(leaf))).kind if isinstance(leaf, _NUMBERS) else "O"
        if kind not in "fiu":
            name = pytree.leaf_names(structure, "argument")[i]
            what = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
            raise TypeError(
                f"everything in a differentiated argument is a weight, but {name} is "
                f"{what}; a boolean mask or "
                "a setting is closed over, passed apart, or kept in a layer's lg.nn.fixed() field"
            )
    return leaves, structure


class Recording:
    """One call of ``f`` on a tape, with ``argnums`` differentiated."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], kwargs: Any, argnums: Argnums) -> None:
        self.single = not isinstance(argnums, Sequence)
        chosen = list(argnums) if isinstance(argnums, Sequence) else [argnums]
        if not all(-len(args) <= i < len(args) for i in chosen):
            raise TypeError(
                f"argnums={argnums} was asked for, but the call has {len(args)} positional arguments"
            )
        if len({i % len(args) for i in chosen}) < len(chosen):
            raise ValueError(f"argnums={argnums} names an argument twice")
        args = list(args)
        self.inputs: list[Node] = []
        self.structures: list[pytree.Structure] = []
        self._boxed: list[bool] = []
        with Tape() as self.tape:
            for i in chosen:
                leaves, structure = weights(args[i])
                traced = [self.tape.input(floating(leaf), is_weak(leaf)) for leaf in leaves]
                args[i] = structure.unflatten(traced)
                self.structures.append(structure)
                self.inputs += [x.node for x in traced]
                self._boxed += [isinstance(leaf, np.ndarray) for leaf in leaves]
            self.result = call_user(f, *args, **kwargs)
            for leaf in pytree.leaves(self.result):
                if type(leaf) is Tracer and not leaf.interpreter.open:
                    leaf.interpreter.refuse()

    def value(self, nest: Any) -> Any:
        return pytree.map_leaves(lambda x: released(x.node.value) if self.tape.owns(x) else x, nest)

    def pull(self, outputs: Sequence[Any], cotangents: Sequence[Value]) -> list[Value]:
        seeds = [(y.node, g) for y, g in zip(outputs, cotangents) if self.tape.owns(y)]
        found = backward_pass(self.tape.nodes, seeds, self.inputs)
        grads = [
            np.zeros(x.shape, x.dtype)[()] if g is None else released(g) for x, g in zip(self.inputs, found)
        ]
        return [
            np.asarray(g) if box and isinstance(g, np.generic) else g for g, box in zip(grads, self._boxed)
        ]

    def nested(self, leaves: Sequence[Value]) -> Any:
        """One value for each input, in the nests of the arguments."""
        items = iter(leaves)
        grads = tuple(s.unflatten([next(items) for _ in range(s.num_leaves)]) for s in self.structures)
        return grads[0] if self.single else grads


def _with_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"with has_aux=True the function must return a pair (value, aux), not {_what(result)}"
        )
    return result[0], result[1]


def _what(x: Any) -> str:
    return f"an array of shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"


def value_and_grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives ``(f(*args), gradient)``, or ``((value, aux), gradient)`` with ``has_aux``."""

    @functools.wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        recording = Recording(f, args, kwargs, argnums)
        loss, _ = _with_aux(recording.result, has_aux)
        if not isinstance(loss, _NUMBERS) or np.shape(loss) != ():
            raise TypeError(
                "a gradient needs a function that returns one number (a scalar), but "
                f"this returned {_what(loss)}; "
                "sum it, use lg.jacobian, or pass has_aux=True if it returns (loss, more)"
            )
        grads = recording.pull([loss], [operand(loss).dtype.type(1)])
        return recording.value(recording.result), recording.nested(grads)

    return both


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of ``f``, or ``(gradient, aux)`` with ``has_aux``."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def vjp(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """``(f(*args), pullback)``. The pullback maps the value's cotangent to each argument's gradient."""
    recording = Recording(f, args, {}, range(len(args)))
    result, aux = _with_aux(recording.result, has_aux)
    outputs, structure = pytree.flatten(result)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = []
        for name, y, g in zip(
            pytree.leaf_names(structure, "value"), outputs, structure.flatten_up_to(cotangent)
        ):
            if recording.tape.owns(y):
                g = ops.zeros(y.shape, y.dtype) if g is None else cast(operand(g), y.dtype)
                if g.shape != y.shape:
                    raise ValueError(f"the cotangent of {name} must have the shape {y.shape}, not {g.shape}")
            given.append(g)
        return recording.nested(recording.pull(outputs, given))

    return (recording.value(result), pullback, *[recording.value(aux)] * has_aux)


def jacobian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives every derivative of ``f``, shaped ``output.shape + input.shape``."""

    def rows(recording: Recording, y: Value) -> Any:
        found = []
        for i in range(y.size):
            g = np.zeros(y.shape, y.dtype)
            g.flat[i] = 1
            found.append(recording.pull([y], [g]))
        blocks = [
            np.stack([row[k] for row in found]).reshape(y.shape + x.shape)
            if found
            else np.zeros(y.shape + x.shape, x.dtype)
            for k, x in enumerate(recording.inputs)
        ]
        return recording.nested([block[()] for block in blocks])

    @functools.wraps(f, updated=())
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        recording = Recording(f, args, kwargs, argnums)
        return pytree.map_leaves(lambda y: rows(recording, operand(y)), recording.result)

    return derivatives


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives every second derivative of ``f``."""
    return jacobian(jacobian(f, argnums), argnums)
