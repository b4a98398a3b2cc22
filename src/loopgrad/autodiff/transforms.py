"""``grad`` and its kin, ``jvp`` and ``vmap``."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.batching import Batching, moved
from loopgrad.autodiff.forward import Forward
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value
from loopgrad.graph.numpy_api.operands import cast, inexact, is_weak, operand
from loopgrad.graph.source import call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.runtime import pool

Argnums = int | Sequence[int]
JACOBIAN_BYTES = 1 << 28  # the cotangents of one batched pass; a larger Jacobian takes several
_NUMBERS = (Tracer, np.ndarray, np.generic, float, int, complex)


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
        if kind not in "fciu":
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
                traced = [self.tape.input(inexact(leaf), is_weak(leaf)) for leaf in leaves]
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
        if np.iscomplexobj(loss):
            raise TypeError("a gradient needs a real loss, but this one is complex; take .real or abs")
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

    def pulled(recording: Recording, y: Value, entries: np.ndarray, unit: complex = 1) -> list[Value]:
        basis = np.where(entries[:, None] == np.arange(y.size), y.dtype.type(unit), 0).reshape(
            len(entries), *y.shape
        )
        try:
            with Batching(len(basis)) as batch:
                return list(map(batch.stacked, recording.pull([y], [batch.example(basis)])))
        except (TypeError, AttributeError):  # a custom rule outside a step may insist on plain arrays
            return [np.stack(rows) for rows in zip(*[recording.pull([y], [g[...]]) for g in basis])]

    def rows(recording: Recording, y: Value) -> Any:
        nodes = [*recording.inputs, *recording.tape.nodes, y]
        each = sum(math.prod(x.shape) * x.dtype.itemsize for x in nodes if x.dtype is not None)
        passes = np.array_split(np.arange(y.size), max(min(y.size * each // JACOBIAN_BYTES + 1, y.size), 1))
        found = [pulled(recording, y, entries) for entries in passes]
        if y.dtype.kind == "c":
            if any(x.dtype.kind == "c" for x in recording.inputs):
                raise TypeError("a jacobian from complex to complex values is not one array; use vjp")
            turned = [pulled(recording, y, entries, 1j) for entries in passes]
            found = [[re + 1j * im for re, im in zip(*both)] for both in zip(found, turned)]
        blocks = zip(*found)
        return recording.nested(
            [
                np.concatenate(parts).reshape(y.shape + x.shape)[()]
                for parts, x in zip(blocks, recording.inputs)
            ]
        )

    @functools.wraps(f, updated=())
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        recording = Recording(f, args, kwargs, argnums)
        return pytree.map_leaves(lambda y: rows(recording, operand(y)), recording.result)

    return derivatives


def hessian(f: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """The function that gives every second derivative of ``f``."""
    return jacobian(jacobian(f, argnums), argnums)


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """``(f(*primals), tangent)``: the value, and its derivative in the direction ``tangents``."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples, with one entry for each argument: write jvp(f, (x,), (t,))")
    leaves, structure = weights(tuple(primals))
    with Forward() as forward:
        args = []
        names = pytree.leaf_names(structure, "primals")
        given: Any = tuple(tangents)
        for name, leaf, t in zip(names, leaves, list[Any](structure.flatten_up_to(given))):
            if t is not None:
                x, t = inexact(leaf), operand(t)
                if t.shape != x.shape:
                    raise ValueError(f"the tangent of {name} must have the shape {x.shape}, not {t.shape}")
                weak, leaf = is_weak(leaf), forward.dual(released(x), cast(t, x.dtype))
                leaf.weak = weak
            args.append(leaf)
        result, aux = _with_aux(call_user(f, *structure.unflatten(args)), has_aux)
    value, aux = pytree.map_leaves(lambda y: released(y.node.value) if forward.owns(y) else y, (result, aux))
    tangent = pytree.map_leaves(lambda y: released(forward.tangent(operand(y))), result)
    return (value, tangent, aux) if has_aux else (value, tangent)


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """``f`` for a stack of examples, in one pass. Over a scan, the examples become the rows of its loop.

    ``in_axes`` gives the axis of the examples in each argument, or None for one that they share; ``out_axes``
    says where it goes in the result. Either may be a nest. Keyword arguments are mapped along axis 0.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten((args, kwargs))
        names = pytree.leaf_names(pytree.flatten(args)[1], "args")
        names += pytree.leaf_names(pytree.flatten(kwargs)[1], "kwargs")
        axes = _axes("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
        axes += [0] * (len(leaves) - len(axes))
        stacks = {}
        for i, (leaf, axis) in enumerate(zip(leaves, axes)):
            if axis is not None:
                x = operand(leaf)
                stacks[i] = moved(x, _within(axis, x.ndim, f"{names[i]}, of shape {x.shape},"), 0)
        if not stacks:
            raise ValueError("vmap needs an array to map over, but in_axes selects none")
        if len(sizes := {x.shape[0]: names[i] for i, x in reversed(stacks.items())}) > 1:
            found = ", ".join(f"{name} has {size}" for size, name in sizes.items())
            raise ValueError(f"vmap needs the same number of examples in each argument, but {found}")
        with Batching(*sizes) as batch:
            args, kwargs = pytree.unflatten(
                structure,
                [batch.example(stacks[i]) if i in stacks else leaf for i, leaf in enumerate(leaves)],
            )
            result = call_user(f, *args, **kwargs)
        leaves, structure = pytree.flatten(result)
        for i, (name, axis) in enumerate(
            zip(pytree.leaf_names(structure, "result"), _axes("out_axes", out_axes, result))
        ):
            if axis is not None:
                y = batch.stacked(operand(leaves[i]))
                leaves[i] = released(moved(y, 0, _within(axis, y.ndim, f"the stack of {name}")))
            elif batch.owns(leaves[i]):
                raise ValueError(f"out_axes is None for {name}, but it differs from one example to another")
        return structure.unflatten(leaves)

    return mapped


def _axes(option: str, axes: Any, nest: Any) -> list[int | None]:
    try:
        found = pytree.spread(axes, nest)
    except ValueError as error:
        raise ValueError(f"{option}={axes!r} does not fit the nest {pytree.flatten(nest)[1]}") from error
    if not all(
        axis is None or (isinstance(axis, int | np.integer) and type(axis) is not bool) for axis in found
    ):
        raise TypeError(f"{option} may hold only integers and None, not {axes!r}")
    return found


def _within(axis: int, ndim: int, name: str) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"{name} has no axis {axis} for vmap; give None for a value that the examples share")
    return int(axis) % ndim
