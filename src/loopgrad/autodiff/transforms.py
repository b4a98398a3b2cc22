"""The public transformations: ``grad`` and its kin, ``jvp`` and ``vmap``.

Each has the same shape. It flattens the user's pytrees, wraps the leaves as traced values of an interpreter
(a ``Tape``, ``Forward`` or ``Batching``), calls the function, and unwraps its result into arrays that the
caller owns. The calculus is in those interpreters, and they nest, so the transformations compose in any order
and work inside a step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.batching import Batching, moved
from loopgrad.autodiff.forward import Forward
from loopgrad.autodiff.hoisting import has_custom_rule
from loopgrad.autodiff.rolling.taping import RollingTape
from loopgrad.autodiff.tape import Cotangents, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, constant
from loopgrad.graph.numpy_api.operands import cast, inexact, is_weak, operand
from loopgrad.graph.source import call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.runtime import pool

Argnums = int | Sequence[int]
Parameters = ParamSpec("Parameters")
JACOBIAN_BYTES = 1 << 28  # the derivatives of one batched pass; a larger Jacobian takes several
_NUMBERS = (Tracer, np.ndarray, np.generic, float, int, complex)


def _for_caller(x: Value) -> Value:
    """``x`` for the caller to own and change: a copy, or a NumPy scalar."""
    if type(x) is Tracer:
        return Tracer(x.interpreter, x.node)
    return pool.copy(x) if x.shape else x[()]


def _is_0d_array(leaf: Value) -> bool:
    """Whether a leaf is or stands for an array with no axes, which unlike a scalar ``+=`` changes."""
    if type(leaf) is Tracer:
        return not leaf.shape and getattr(leaf, "stands_for", None) is np.ndarray
    return isinstance(leaf, np.ndarray) and not leaf.shape


def _as_0d_array(x: Value) -> Value:
    """A scalar as a 0-d array. A traced one, which must be a fresh tracer, is marked as standing for one."""
    if type(x) is not Tracer:
        return np.asarray(x)
    x.stands_for = np.ndarray
    return x


def flatten_weights(tree: PyTree) -> tuple[list[Value], pytree.Structure]:
    """The leaves and structure of an argument that is to be differentiated. Each must hold numbers."""
    leaves, structure = pytree.flatten(tree)
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, _NUMBERS) or getattr(leaf, "dtype", np.dtype(type(leaf))).kind not in "fciu":
            name = pytree.leaf_names(structure, "argument")[i]
            what = f"an array of {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
            raise TypeError(
                f"everything in a differentiated argument is a weight, but {name} is {what}; a boolean mask "
                "or a setting is closed over, passed apart, or kept in a layer's lg.nn.fixed() field"
            )
    return leaves, structure


def checked_positions(argnums: Argnums, count: int) -> list[int]:
    """``argnums`` as a list, checked against a call with ``count`` positional arguments."""
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= i < count for i in positions):
        raise TypeError(f"argnums={argnums} was asked for, but the call has {count} positional arguments")
    if len({i % count for i in positions}) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice")
    return positions


class _Recording:
    """One call of ``f`` on a tape, with the arguments ``argnums`` differentiated.

    Attributes:
        tape: The record of the call.
        inputs: The tape's node for each leaf of those arguments.
        result: What ``f`` returned, with its values still traced.
    """

    def __init__(
        self,
        f: Callable[..., PyTree],
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        argnums: Argnums,
        has_aux: bool,
    ) -> None:
        positions, args = checked_positions(argnums, len(args)), list(args)
        self.inputs: list[Node] = []
        self._is_one_argument = not isinstance(argnums, Sequence)
        self._structures: list[pytree.Structure] = []
        self._is_0d: list[bool] = []
        with RollingTape() as self.tape:
            for i in positions:
                leaves, structure = flatten_weights(args[i])
                traced = []
                for leaf in leaves:
                    x, is_0d = self.tape.input(inexact(leaf), is_weak(leaf)), _is_0d_array(leaf)
                    traced.append(_as_0d_array(x) if is_0d else x)
                    self._is_0d.append(is_0d)
                args[i] = structure.unflatten(traced)
                self._structures.append(structure)
                self.inputs += [x.node for x in traced]
            self.result = call_user(f, *args, **kwargs)
            for leaf in pytree.leaves(self.result):
                if type(leaf) is Tracer and not leaf.interpreter.open:
                    leaf.interpreter.refuse()
            self.result = self.tape.rolled(self.result, _split_aux(self.result, has_aux)[1])

    def untraced(self, tree: PyTree) -> PyTree:
        """Part of the result, with this tape's traced values replaced by their values."""
        return pytree.map_leaves(lambda x: _for_caller(x.node.value) if self.tape.owns(x) else x, tree)

    def gradients(self, outputs: Sequence[Value], cotangents: Cotangents) -> list[Value]:
        """The gradient for each input, given the cotangents of some leaves of the result."""
        seeds = [(y.node, g) for y, g in zip(outputs, cotangents) if self.tape.owns(y)]
        grads = []
        for x, g, is_0d in zip(self.inputs, backward_pass(self.tape.nodes, seeds, self.inputs), self._is_0d):
            g = np.zeros(x.shape, x.dtype)[()] if g is None else _for_caller(g)
            grads.append(_as_0d_array(g) if is_0d else g)
        return grads

    def like_arguments(self, leaves: Sequence[Value]) -> PyTree:
        """One value for each input, as a pytree like the argument, or a tuple of them for several."""
        items = iter(leaves)
        trees = tuple(s.unflatten([next(items) for _ in range(s.num_leaves)]) for s in self._structures)
        return trees[0] if self._is_one_argument else trees


def _split_aux(result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    """A function's result as (value, aux). Without ``has_aux``, aux is None."""
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"with has_aux=True the function must return a pair (value, aux), not {_described(result)}"
        )
    return result[0], result[1]


def _described(x: object) -> str:
    return f"an array of shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"


def value_and_grad(
    f: Callable[Parameters, PyTree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[Parameters, tuple[PyTree, PyTree]]:
    """Make a function that gives both the value of ``f`` and its gradient, from one call of ``f``.

    Args:
        f: A function that returns one real number. See ``grad``.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether ``f`` returns a pair ``(loss, aux)``, of which ``aux`` is not differentiated.

    Returns:
        A function with the arguments of ``f``, which gives ``(value, gradient)``, or with ``has_aux``
        ``((value, aux), gradient)``.

    Raises:
        TypeError: When it is called, if the loss is not one real number, or a differentiated argument holds
            anything but numbers.

    Examples:
        >>> value, gradient = lg.value_and_grad(lambda w: np.sum(w**2))(np.array([1.0, 2.0]))
        >>> print(value, gradient)
        5.0 [2. 4.]
    """

    @functools.wraps(f, updated=())
    def both(*args: Parameters.args, **kwargs: Parameters.kwargs) -> tuple[PyTree, PyTree]:
        recording = _Recording(f, args, kwargs, argnums, has_aux)
        loss, _ = _split_aux(recording.result, has_aux)
        if not isinstance(loss, _NUMBERS) or np.shape(loss) != ():
            raise TypeError(
                "a gradient needs a function that returns one number (a scalar), but this returned "
                f"{_described(loss)}; sum it, use lg.jacobian, or pass has_aux=True if it returns "
                "(loss, more)"
            )
        if np.iscomplexobj(loss):
            raise TypeError("a gradient needs a real loss, but this one is complex; take .real or abs")
        grads = recording.gradients([loss], [operand(loss).dtype.type(1)])
        return recording.untraced(recording.result), recording.like_arguments(grads)

    return both


def grad(
    f: Callable[Parameters, PyTree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[Parameters, PyTree]:
    """Make a function that gives the gradient of ``f``, by backpropagation.

    ``f`` is ordinary NumPy code. Its weights arrive as stand-ins that compute at once and keep a record, so
    ``if``, ``while``, ``print`` and debuggers work as usual outside ``scan``. Gradients of gradients work,
    through ``scan`` too.

    Every leaf of a differentiated argument is a weight. Close over a mask or a setting, pass it as another
    argument, or keep it in a layer's ``lg.nn.fixed()`` field. Integers are differentiated as float64. The
    gradient for a complex ``z`` is ∂L/∂(Re z) + i ∂L/∂(Im z), as in PyTorch.

    Args:
        f: A function that returns one real number, the loss.
        argnums: The position of the argument to differentiate, which may be any pytree, or a tuple of
            positions.
        has_aux: Whether ``f`` returns a pair ``(loss, aux)``, of which ``aux`` is not differentiated.

    Returns:
        A function with the arguments of ``f``, which gives the gradient, or with ``has_aux``
        ``(gradient, aux)``. The gradient has its argument's structure, shapes and float dtypes, in arrays
        that the caller owns. For a tuple of positions it is a tuple of gradients.

    Raises:
        TypeError: When it is called, if the loss is not one real number, or a differentiated argument holds
            anything but numbers.

    Examples:
        >>> def loss(p, x):
        ...     return np.sum((p["w"] * x - 1) ** 2)
        >>> lg.grad(loss)({"w": np.array([1.0, 2.0])}, np.array([3.0, 1.0]))
        {'w': array([12.,  2.])}
        >>> print(lg.grad(lg.grad(lambda x: x**3))(2.0))
        12.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Parameters.args, **kwargs: Parameters.kwargs) -> PyTree:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def vjp(f: Callable[..., PyTree], *args: PyTree, has_aux: bool = False) -> tuple[PyTree, ...]:
    """Call ``f``, and give its value with a function that backpropagates through that call.

    This is the vector-Jacobian product, for a function whose result is not one number.

    Args:
        f: A function that returns any pytree of arrays.
        *args: Its arguments, all of which are differentiated.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``, of which ``aux`` is not differentiated.

    Returns:
        ``(value, pullback)``, or with ``has_aux`` ``(value, pullback, aux)``. The pullback takes a cotangent
        with the structure and shapes of ``value``, in which None stands for zeros, and gives a tuple with a
        gradient for each argument. It may be called many times.

    Raises:
        TypeError: If an argument holds anything but numbers.
        ValueError: From the pullback, if the cotangent does not have the value's structure and shapes.

    Examples:
        >>> value, pullback = lg.vjp(lambda x: x**2, np.array([1.0, 2.0]))
        >>> value, pullback(np.array([1.0, 10.0]))
        (array([1., 4.]), (array([ 2., 40.]),))
    """
    recording = _Recording(f, args, {}, range(len(args)), has_aux)
    result, aux = _split_aux(recording.result, has_aux)
    outputs, structure = pytree.flatten(result)

    def pullback(cotangent: PyTree) -> tuple[PyTree, ...]:
        names, cotangents = pytree.leaf_names(structure, "value"), []
        given: list[Value] = structure.flatten_up_to(cotangent)
        for name, y, g in zip(names, outputs, given):
            if recording.tape.owns(y):
                g = ops.zeros(y.shape, y.dtype) if g is None else cast(operand(g), y.dtype)
                if g.shape != y.shape:
                    raise ValueError(f"the cotangent of {name} must have the shape {y.shape}, not {g.shape}")
            cotangents.append(g)
        return recording.like_arguments(recording.gradients(outputs, cotangents))

    value = recording.untraced(result)
    return (value, pullback, recording.untraced(aux)) if has_aux else (value, pullback)


def jacobian(
    f: Callable[Parameters, PyTree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[Parameters, PyTree]:
    """Make a function that gives the derivative of every output of ``f`` by every input, in the cheaper mode.

    It calls ``f`` once. With more outputs than inputs, as for the residuals of a least-squares fit, it then
    works as ``jacfwd`` does. Otherwise, and if ``f`` calls a ``custom_vjp`` function or an input is complex,
    it works as ``jacrev``. Where the derivatives in flight would pass 256 MiB, it makes several passes.

    Args:
        f: A function that returns any pytree of arrays.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``. The result is then ``(jacobian, aux)``.

    Returns:
        A function with the arguments of ``f``. Its result has the structure of that of ``f``, with a pytree
        like the argument in place of each leaf. Each array in it is shaped ``output.shape + input.shape``.

    Raises:
        TypeError: When it is called, if both an input and an output are complex, or a differentiated argument
            holds anything but numbers.

    Examples:
        >>> lg.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
        array([[4., 0.],
               [3., 2.]])
    """

    @functools.wraps(f, updated=())
    def derivatives(*args: Parameters.args, **kwargs: Parameters.kwargs) -> PyTree:
        recording = _Recording(f, args, kwargs, argnums, has_aux)
        result, aux = _split_aux(recording.result, has_aux)
        mode = _jacobian_by_replay if _forward_is_better(recording, result) else _jacobian_in_reverse
        found = mode(recording, result)
        return (found, recording.untraced(aux)) if has_aux else found

    return derivatives


def jacrev(
    f: Callable[Parameters, PyTree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[Parameters, PyTree]:
    """Make a function that gives the Jacobian of ``f`` row by row, in reverse mode.

    It calls ``f`` once, and makes one batched backward pass for each array that ``f`` returns, or several
    where the cotangents would pass 256 MiB. So its cost grows with the size of the output.

    Args:
        f: A function that returns any pytree of arrays.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``. The result is then ``(jacobian, aux)``.

    Returns:
        A function with the arguments of ``f``, whose result is laid out as that of ``jacobian``.

    Raises:
        TypeError: When it is called, if both an input and an output are complex, or a differentiated argument
            holds anything but numbers.

    Examples:
        >>> lg.jacrev(lambda x: x[:1] * x.sum())(np.array([2.0, 3.0]))
        array([[7., 2.]])
    """

    @functools.wraps(f, updated=())
    def derivatives(*args: Parameters.args, **kwargs: Parameters.kwargs) -> PyTree:
        recording = _Recording(f, args, kwargs, argnums, has_aux)
        result, aux = _split_aux(recording.result, has_aux)
        found = _jacobian_in_reverse(recording, result)
        return (found, recording.untraced(aux)) if has_aux else found

    return derivatives


def jacfwd(
    f: Callable[Parameters, PyTree], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[Parameters, PyTree]:
    """Make a function that gives the Jacobian of ``f`` column by column, in forward mode.

    It calls ``f`` once, with a tangent for each entry of the input. So its cost grows with the size of the
    input, and through ``scan`` it keeps nothing for each step but the result.

    Args:
        f: A function that returns any pytree of arrays.
        argnums: The position of the argument to differentiate, or a tuple of positions.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``. The result is then ``(jacobian, aux)``.

    Returns:
        A function with the arguments of ``f``, whose result is laid out as that of ``jacobian``.

    Raises:
        TypeError: When it is called, if a differentiated argument holds anything but real numbers, or ``f``
            calls a ``custom_vjp`` function whose backward rule is not linear.

    Examples:
        >>> lg.jacfwd(lambda rate: np.exp(rate * np.arange(3.0)))(0.0)
        array([0., 1., 2.])
    """

    @functools.wraps(f, updated=())
    def derivatives(*args: Parameters.args, **kwargs: Parameters.kwargs) -> PyTree:
        positions = checked_positions(argnums, len(args))
        chosen = tuple(args[i] for i in positions)
        leaves, structure = flatten_weights(chosen if isinstance(argnums, Sequence) else chosen[0])
        inputs = [inexact(leaf) for leaf in leaves]
        if any(x.dtype.kind == "c" for x in inputs):
            raise TypeError("jacfwd needs real inputs; use jacrev, or pass the real and imaginary parts")

        def of_leaves(*duals: Value) -> PyTree:
            tree, given = structure.unflatten(duals), list(args)
            for i, arg in zip(positions, tree if isinstance(argnums, Sequence) else [tree]):
                given[i] = arg
            return _split_aux(call_user(f, *given, **kwargs), has_aux)

        columns, aux = _jacobian_columns(of_leaves, leaves, np.arange(sum(x.size for x in inputs)))
        found = pytree.map_leaves(lambda stack: structure.unflatten(_blocks(stack, inputs)), columns)
        return (found, aux) if has_aux else found

    return derivatives


def _jacobian_columns(
    f: Callable[..., PyTree], leaves: Sequence[Value], entries: np.ndarray
) -> tuple[PyTree, PyTree]:
    """Columns of the Jacobian, stacked on a first axis, and aux, where ``f(*leaves)`` is ``(value, aux)``.

    ``entries`` are the numbers of the columns, counted through all the leaves.
    """
    directions, start = [], 0
    for x in map(inexact, leaves):
        one_hot = entries[:, None] == np.arange(start, start + x.size)
        directions.append(one_hot.astype(x.dtype).reshape(len(entries), *x.shape))
        start += x.size
    with Batching(len(entries)) as batch:
        _, tangents, aux = jvp(f, leaves, [batch.example(stack) for stack in directions], has_aux=True)
    return pytree.map_leaves(batch.stacked, tangents), aux


def _blocks(columns: Value, inputs: Sequence[Node | Value]) -> list[Value]:
    """Cut the stacked columns for one output into an array for each input, shaped output + input."""
    blocks, start = [], 0
    for x in inputs:
        size = math.prod(x.shape)
        block = moved(columns[start : start + size], 0, columns.ndim - 1).reshape(columns.shape[1:] + x.shape)
        blocks.append(_for_caller(cast(block, _jacobian_dtype(x, columns))))
        start += size
    return blocks


def _jacobian_dtype(x: Node | Value, y: Value) -> np.dtype:
    """The dtype in which reverse mode gives the derivative of ``y`` by ``x``, so that both modes agree."""
    return np.promote_types(x.dtype, np.complex64) if y.dtype.kind == "c" else x.dtype


def _forward_is_better(recording: _Recording, result: PyTree) -> bool:
    """Whether a recorded call has fewer inputs than outputs, and nothing that only reverse mode can do."""
    outputs = sum(y.size for y in pytree.leaves(result) if recording.tape.owns(y))
    if not 0 < sum(math.prod(x.shape) for x in recording.inputs) < outputs:
        return False
    if any(x.dtype.kind == "c" for x in recording.inputs):
        return False
    return not any(has_custom_rule(node.op, node.params) for node in recording.tape.nodes)


def _jacobian_by_replay(recording: _Recording, result: PyTree) -> PyTree:
    """The Jacobian in forward mode, from the tape's nodes, so that the function is not called again."""
    outputs, structure = pytree.flatten(result)
    nodes = [y.node if recording.tape.owns(y) else constant(operand(y)) for y in outputs]
    graph, leaves = Graph(recording.inputs, nodes), [x.value for x in recording.inputs]
    size = sum(x.size for x in leaves)
    passes = np.array_split(np.arange(size), _count_passes(recording, size))
    columns = [_jacobian_columns(lambda *xs: (graph(*xs), None), leaves, entries)[0] for entries in passes]
    stacks = [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*columns)]
    return structure.unflatten([recording.like_arguments(_blocks(y, recording.inputs)) for y in stacks])


def _count_passes(recording: _Recording, directions: int, *more: Value) -> int:
    """In how many passes to take so many rows or columns, each of which needs a copy of all the values."""
    values = [*recording.inputs, *recording.tape.nodes, *more]
    bytes_of_one = sum(math.prod(x.shape) * x.dtype.itemsize for x in values if x.dtype is not None)
    return max(min(directions * bytes_of_one // JACOBIAN_BYTES + 1, directions), 1)


def _jacobian_in_reverse(recording: _Recording, result: PyTree) -> PyTree:
    """The Jacobian of a recorded result, by backward passes."""
    return pytree.map_leaves(lambda y: _jacobian_of(recording, operand(y)), result)


def _jacobian_of(recording: _Recording, y: Value) -> PyTree:
    """The derivatives of one output array by each input, in as few passes as ``JACOBIAN_BYTES`` allows."""
    passes = _count_passes(recording, y.size, y)
    is_complex = y.dtype.kind == "c"
    if is_complex and any(x.dtype.kind == "c" for x in recording.inputs):
        raise TypeError("a jacobian from complex to complex values is not one array; use vjp")

    rows_by_pass = []
    for entries in np.array_split(np.arange(y.size), passes):
        rows = _jacobian_rows(recording, y, entries, 1)
        if is_complex:  # a cotangent of 1j gives the derivative of the imaginary part
            rows = [re + 1j * im for re, im in zip(rows, _jacobian_rows(recording, y, entries, 1j))]
        rows_by_pass.append(rows)
    blocks = zip(zip(*rows_by_pass), recording.inputs)
    return recording.like_arguments(
        [np.concatenate(parts).reshape(y.shape + x.shape)[()] for parts, x in blocks]
    )


def _jacobian_rows(recording: _Recording, y: Value, entries: np.ndarray, unit: complex) -> list[Value]:
    """For each input, the gradients of these flat entries of ``y``, shaped (len(entries), *input.shape).

    ``unit`` is the cotangent's nonzero entry: 1 for the gradients of the real part of ``y``, and 1j for
    those of its imaginary part.
    """
    one_hot = np.where(entries[:, None] == np.arange(y.size), y.dtype.type(unit), 0)
    cotangents = one_hot.reshape(len(entries), *y.shape)
    try:
        with Batching(len(entries)) as batch:
            return list(map(batch.stacked, recording.gradients([y], [batch.example(cotangents)])))
    except (TypeError, AttributeError):  # a custom rule outside a step may insist on plain arrays
        return [np.stack(rows) for rows in zip(*[recording.gradients([y], [g[...]]) for g in cotangents])]


def hessian(f: Callable[Parameters, PyTree], argnums: Argnums = 0) -> Callable[Parameters, PyTree]:
    """Make a function that gives every second derivative of ``f``: the Jacobian of its Jacobian.

    Args:
        f: A function that returns a number, or any pytree of arrays.
        argnums: The position of the argument to differentiate, or a tuple of positions.

    Returns:
        A function with the arguments of ``f``. For one array, its result is shaped
        ``output.shape + input.shape + input.shape``. For a pytree ``p``, ``result["a"]["b"]`` is the block
        for ``p["a"]`` and ``p["b"]``.

    Raises:
        TypeError: When it is called, if a differentiated argument holds anything but real numbers.

    Examples:
        >>> lg.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
        array([[6., 2.],
               [2., 0.]])
    """
    return jacobian(jacobian(f, argnums), argnums)


def jvp(
    f: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[PyTree, ...]:
    """Call ``f``, and give its value with its derivative along one direction, computed forwards.

    This is the Jacobian-vector product. Through ``scan`` it keeps nothing for each step.

    Args:
        f: A function that returns any pytree of arrays.
        primals: A tuple of its arguments.
        tangents: The direction: a tuple with the structure and shapes of ``primals``. None in place of an
            array holds that array constant.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``, of which ``aux`` is not differentiated.

    Returns:
        ``(value, tangent)``, or with ``has_aux`` ``(value, tangent, aux)``. The tangent has the structure and
        shapes of the value.

    Raises:
        TypeError: If ``primals`` or ``tangents`` is no tuple, or ``f`` calls a ``custom_vjp`` function whose
            backward rule is not linear.
        ValueError: If a tangent does not have its primal's shape.

    Examples:
        >>> lg.jvp(lambda x: x**2, (np.array([1.0, 2.0]),), (np.array([1.0, 10.0]),))
        (array([1., 4.]), array([ 2., 40.]))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples, with one entry for each argument: write jvp(f, (x,), (t,))")
    leaves, structure = flatten_weights(tuple(primals))
    names = pytree.leaf_names(structure, "primals")
    directions: PyTree = tuple(tangents)
    with Forward() as forward:
        duals = [
            leaf if t is None else _dual_input(forward, name, leaf, operand(t))
            for name, leaf, t in zip(names, leaves, structure.flatten_up_to(directions))
        ]
        result, aux = _split_aux(call_user(f, *structure.unflatten(duals)), has_aux)
    value, aux = pytree.map_leaves(
        lambda y: _for_caller(y.node.value) if forward.owns(y) else y, (result, aux)
    )
    tangent = pytree.map_leaves(lambda y: _for_caller(forward.tangent(operand(y))), result)
    return (value, tangent, aux) if has_aux else (value, tangent)


def _dual_input(forward: Forward, name: str, leaf: Value, tangent: Value) -> Value:
    """The traced value for one leaf of the primals, called ``name``, with its tangent."""
    x = inexact(leaf)
    if tangent.shape != x.shape:
        raise ValueError(f"the tangent of {name} must have the shape {x.shape}, not {tangent.shape}")
    dual = forward.dual(_for_caller(x), cast(tangent, x.dtype))
    dual.weak = is_weak(leaf)
    return _as_0d_array(dual) if _is_0d_array(leaf) else dual


def vmap(f: Callable[..., PyTree], in_axes: PyTree = 0, out_axes: PyTree = 0) -> Callable[..., PyTree]:
    """Make a function that applies ``f`` to each of a stack of examples, in one pass.

    A mapped value has no one number, so ``if`` and ``float`` refuse it, as in a step.

    Over a scan, the examples become the rows of one compiled loop, also where each has its own weights, or
    its own length (``lengths=n[None]``, for a batch of one). A scan with ``lengths`` for several rows keeps
    those as its rows. If each example has other lengths for them, or the scan has matrix products over 16
    rows or more, a compiled loop takes the examples in turn, since the products are faster so. A scan's
    ``memory`` counts for each example.

    Args:
        f: A function that is written for one example.
        in_axes: The axis along which each argument holds the examples, or None for one that they share. One
            value serves all the arguments; otherwise give a tuple with an entry for each, which may be a
            pytree of axes. Keyword arguments are mapped along axis 0.
        out_axes: Where that axis goes in the result, as one axis or a pytree of them. None is for an output
            that is the same for all examples.

    Returns:
        A function like ``f``, whose mapped arguments and results have one more axis.

    Raises:
        ValueError: When it is called, if the axes do not fit the arguments or the result, no argument is
            mapped, or the arguments hold different numbers of examples.
        TypeError: When it is called, if an axis is neither an integer nor None.

    Examples:
        A gradient for each example, with shared weights:

        >>> def loss(w, x):
        ...     return (w @ x) ** 2
        >>> lg.vmap(lg.grad(loss), in_axes=(None, 0))(np.ones(2), np.array([[1.0, 0.0], [1.0, 2.0]]))
        array([[ 2.,  0.],
               [ 6., 12.]])
    """

    @functools.wraps(f, updated=())
    def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, structure = pytree.flatten((args, kwargs))
        size, stacks = _input_stacks(leaves, args, kwargs, in_axes)
        with Batching(size) as batch:
            examples = [batch.example(stacks[i]) if i in stacks else leaf for i, leaf in enumerate(leaves)]
            args, kwargs = pytree.unflatten(structure, examples)
            result = call_user(f, *args, **kwargs)
        return _output_stacks(batch, result, out_axes)

    return mapped


def _input_stacks(
    leaves: Sequence[Value], args: PyTree, kwargs: PyTree, in_axes: PyTree
) -> tuple[int, dict[int, Value]]:
    """The number of examples, and each mapped leaf by its position, with its examples first."""
    names = pytree.leaf_names(pytree.flatten(args)[1], "args")
    names += pytree.leaf_names(pytree.flatten(kwargs)[1], "kwargs")
    axes = _axis_of_each_leaf("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
    axes += [0] * (len(leaves) - len(axes))  # for the keyword arguments
    stacks = {}
    for i, (leaf, axis) in enumerate(zip(leaves, axes)):
        if axis is not None:
            x = operand(leaf)
            stacks[i] = moved(x, _checked_axis(axis, x.ndim, f"{names[i]}, of shape {x.shape},"), 0)
    if not stacks:
        raise ValueError("vmap needs an array to map over, but in_axes selects none")
    first_of_size = {x.shape[0]: names[i] for i, x in reversed(stacks.items())}
    if len(first_of_size) > 1:
        found = ", ".join(f"{name} has {size}" for size, name in first_of_size.items())
        raise ValueError(f"vmap needs the same number of examples in each argument, but {found}")
    (size,) = first_of_size
    return size, stacks


def _output_stacks(batch: Batching, result: PyTree, out_axes: PyTree) -> PyTree:
    """The result for one example as that for all, with the examples along ``out_axes``."""
    leaves, structure = pytree.flatten(result)
    names, axes = pytree.leaf_names(structure, "result"), _axis_of_each_leaf("out_axes", out_axes, result)
    for i, (name, axis) in enumerate(zip(names, axes)):
        if axis is not None:
            y = batch.stacked(operand(leaves[i]))
            leaves[i] = _for_caller(moved(y, 0, _checked_axis(axis, y.ndim, f"the stack of {name}")))
        elif batch.owns(leaves[i]):
            raise ValueError(f"out_axes is None for {name}, but it differs from one example to another")
    return structure.unflatten(leaves)


def _axis_of_each_leaf(option: str, axes: PyTree, tree: PyTree) -> list[int | None]:
    """Spread the user's ``axes``, in which one entry may stand for a whole subtree, over the leaves."""
    try:
        found = pytree.spread(axes, tree)
    except ValueError as error:
        raise ValueError(f"{option}={axes!r} does not fit the pytree {pytree.flatten(tree)[1]}") from error
    for axis in found:
        if axis is not None and (not isinstance(axis, int | np.integer) or type(axis) is bool):
            raise TypeError(f"{option} may hold only integers and None, not {axes!r}")
    return found


def _checked_axis(axis: int, ndim: int, name: str) -> int:
    """``axis`` counted from the front, for the array that messages call ``name``."""
    if not -ndim <= axis < ndim:
        raise ValueError(f"{name} has no axis {axis} for vmap; give None for a value that the examples share")
    return int(axis) % ndim
