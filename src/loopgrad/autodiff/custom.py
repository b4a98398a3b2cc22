"""Derivatives that the user sets: ``stop_gradient`` and ``custom_vjp``.

A call of a custom function on traced values is one operation, ``CUSTOM``, whose parameter ``rule`` has two
forms. On a tape it is a ``_Call``, which runs the user's Python functions on whatever values the tape has. A
graph cannot hold Python functions, so a trace **stages** the call: it traces the function and its two rules
into a ``_Staged``. Back ends see only the function's own graph.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.hoisting import Unhoisted
from loopgrad.autodiff.tape import Cotangents, Linearized, Params, closes_over_weights, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Op, Value, placeholder
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree

ORDERS = 3  # how often a custom function in a step can be differentiated
Tree = TypeVar("Tree")


def stop_gradient(x: Tree) -> Tree:
    """Treat a value as a constant: no gradient flows back through the result.

    Args:
        x: An array, a number, or any pytree of them.

    Returns:
        The same values. Outside a step, ``jit`` and ``vmap`` they are plain arrays, fit for ``float``,
        ``print`` or SciPy.

    Examples:
        >>> print(lg.grad(lambda x: x * lg.stop_gradient(x))(3.0))
        3.0
    """

    def stopped(leaf: Value) -> Value:
        if type(leaf) is not Tracer:
            return leaf
        constant = ops.STOP_GRADIENT(leaf)
        return as_python_number(constant) if leaf.weak else constant

    return pytree.map_leaves(stopped, x)


def as_python_number(x: Value) -> Value:
    """A scalar as a Python number, or as the traced stand-in for one, which adapts to the dtypes it meets."""
    return Tracer(x.interpreter, x.node, weak=True) if type(x) is Tracer else x.item()


class custom_vjp:
    """A function with a derivative of your own, as in JAX: decorate it, then call ``defvjp(fwd, bwd)``.

    Under ``grad`` the value comes from ``fwd``, and a second derivative differentiates ``fwd`` and ``bwd``.
    Outside a step the two rules get plain arrays, and may call any library. Inside a step they are traced and
    compiled with it, up to the third derivative, and ``bwd`` runs in each step, also on a weight that the
    step closes over.

    The function may not close over a weight that is being differentiated: pass that as an argument. ``jvp``
    uses the transpose of ``bwd``, so it refuses a rule that is not linear in its cotangent.

    Args:
        f: The function. Its arguments and its result may be any pytrees.
        nondiff_argnums: The positions of arguments that are settings, such as strings or functions. They
            have no gradient, and ``bwd`` gets them first.

    Raises:
        TypeError: If it is differentiated before ``defvjp``, if it is called with keyword-only arguments, or
            if a rule's result has the wrong structure.
        ValueError: If ``bwd`` gives a gradient of the wrong shape.

    Examples:
        A step function with a surrogate slope:

        >>> @lg.custom_vjp
        ... def spike(v):
        ...     return (v > 0).astype(v.dtype)
        >>> spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + abs(v)) ** 2,))
        >>> lg.grad(lambda v: spike(v).sum())(np.array([-1.0, 3.0]))
        array([0.25  , 0.0625])
    """

    def __init__(self, f: Callable[..., PyTree], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f)
        self.f, self.nondiff_argnums = f, sorted(nondiff_argnums)
        self.rules: tuple[Callable[..., PyTree], Callable[..., PyTree]] | None = None

    def defvjp(self, fwd: Callable[..., PyTree], bwd: Callable[..., PyTree]) -> None:
        """Set the derivative.

        Args:
            fwd: ``fwd(*args)`` gives ``(value, saved)``: the function's result, and any pytree of residuals.
            bwd: ``bwd(*settings, saved, g)`` takes the cotangent ``g`` of the value, and gives a tuple with a
                gradient for each argument that is no setting. None stands for zeros.
        """
        self.rules = fwd, bwd

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Call the function.

        Args:
            *args: The arguments of ``f``.
            **kwargs: Further ones, by name. The rules get every argument by position.

        Returns:
            The result of ``f``, or under ``grad`` that of ``fwd``.
        """
        if kwargs or getattr(self.f, "__defaults__", None):  # the rules take every argument, by position
            bound = inspect.signature(self.f).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(
                    f"a custom_vjp function cannot take keyword-only arguments: {', '.join(bound.kwargs)}"
                )
            args = bound.args
        call = _Call(self, args)
        if not any(type(x) is Tracer for x in call.operands):
            return self.f(*args)
        results = CUSTOM(*call.operands, rule=call)
        return call.out_structure.unflatten(results)


class _Call:
    """One call of a custom function, seen as a function from a flat list of arrays to another.

    Attributes:
        operands: The arrays among the leaves of the arguments. Other leaves and the settings stay fixed.
        out_structure: That of the function's result, known once it or ``fwd`` has run.
    """

    out_structure: pytree.Structure

    def __init__(self, function: custom_vjp, args: Sequence[PyTree]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "the function")
        self._settings = [args[i] for i in function.nondiff_argnums]
        self._leaves, self._structure = pytree.flatten(
            tuple(x for i, x in enumerate(args) if i not in function.nondiff_argnums)
        )
        self._positions = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tracer | np.ndarray)]
        self.operands = [self._leaves[i] for i in self._positions]

    @property
    def signature(self) -> Hashable:
        """A key that is equal for calls of one function which differ in their operands alone."""
        fixed = [x for i, x in enumerate(self._leaves) if i not in self._positions] + self._settings
        return self.function, self._structure, *[x if isinstance(x, Hashable) else id(x) for x in fixed]

    def _run(self, f: Callable[..., PyTree], operands: Sequence[Value]) -> PyTree:
        """Call ``f`` on the user's arguments, with copies of ``operands``, which it is free to change."""
        leaves = self._leaves.copy()
        for i, x in zip(self._positions, operands):
            leaves[i] = as_python_number(x) if is_weak(leaves[i]) else x.copy()
        args = list(self._structure.unflatten(leaves))
        for i, setting in zip(self.function.nondiff_argnums, self._settings):
            args.insert(i, setting)
        return call_user(f, *args)

    def _flatten_result(self, value: PyTree) -> list[Value]:
        leaves, self.out_structure = pytree.flatten(value)
        return [operand(leaf).copy() for leaf in leaves]

    def primal(self, *operands: Value) -> list[Value]:
        """The results of the function itself."""
        return self._flatten_result(self._run(self.function.f, operands))

    def linearize(self, wanted: Sequence[bool], *operands: Value) -> Linearized:
        """The results of ``fwd``, and a pullback that calls ``bwd``."""
        if self.function.rules is None:
            raise TypeError(f"{self.name} has no derivative yet; call {self.name}.defvjp(fwd, bwd)")
        fwd, bwd = self.function.rules
        pair = self._run(fwd, operands)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"the forward rule of {self.name} must return a pair (value, saved)")
        results = self._flatten_result(pair[0])
        saved = _copies(pair[1])

        def pullback(gs: Cotangents) -> Cotangents:
            g = self.out_structure.unflatten(_copies(_or_zeros(gs, results)))
            grads = self._flatten_gradients(call_user(bwd, *self._settings, _copies(saved), g))
            return [self._checked_gradient(grads[i], x) for i, x in zip(self._positions, operands)]

        return results, pullback

    def _flatten_gradients(self, grads: PyTree) -> list[Value | None]:
        """What ``bwd`` returned, as one gradient or None for each leaf of the arguments."""
        structures = self._structure.children()
        if not isinstance(grads, tuple | list) or len(grads) != len(structures):
            raise TypeError(
                f"the backward rule of {self.name} must return a tuple of {len(structures)} gradients"
            )
        leaves: list[Value | None] = []
        for structure, g in zip(structures, grads):
            leaves += [None] * structure.num_leaves if g is None else structure.flatten_up_to(g)
        return leaves

    def _checked_gradient(self, g: Value | None, x: Value) -> Value | None:
        """The user's gradient for ``x``, in the dtype of ``x``. Integers get none."""
        if g is None or not is_float(x):
            return None
        if operand(g).shape != x.shape:
            raise ValueError(
                f"the backward rule of {self.name} gave a gradient of shape {np.shape(g)} "
                f"for an argument of shape {x.shape}"
            )
        return cast(operand(g), x.dtype)


def _copies(tree: PyTree) -> PyTree:
    """A pytree with its arrays copied, so that the user's code may assign into them."""
    return pytree.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray | Tracer) else x, tree)


def _or_zeros(gs: Cotangents, like: Sequence[Node | Value]) -> list[Value]:
    """The cotangents, with zeros in place of each None."""
    return [ops.zeros(y.shape, y.dtype) if g is None else g for g, y in zip(gs, like)]


@dataclass(frozen=True)
class _Staged:
    """A custom function as graphs.

    Its operands are what the function closes over, then what its rules close over, then its own arguments.

    Attributes:
        primal: From the operands to the function's results.
        rules: From the operands and the results' cotangents, to the results of ``fwd`` and the cotangents of
            the function's own arguments. None if it has no derivative, or none of so high an order.
        closed: How many operands the function itself closes over.
        name: The function's name, for errors.
    """

    primal: Graph
    rules: Graph | None
    closed: int
    name: str

    def linearize(self, wanted: Sequence[bool], *operands: Value) -> Linearized:
        """Run the part of ``rules`` that is ``fwd``, and give a pullback that runs the rest."""
        if any(wanted[: self.closed]):
            raise closes_over_weights()
        if (rules := self.rules) is None:
            raise TypeError(
                f"{self.name} has no derivative here; call {self.name}.defvjp(fwd, bwd), after which a "
                f"traced step has derivatives up to order {ORDERS}"
            )
        result_count = len(self.primal.outputs)
        forward = Graph(rules.inputs[: len(operands)], rules.outputs[:result_count])
        known = forward.values(operands)

        def pullback(gs: Cotangents) -> Cotangents:
            backward = Graph([*known, *rules.inputs[len(operands) :]], rules.outputs[result_count:])
            grads = backward(*known.values(), *_or_zeros(gs, forward.outputs))
            return [None] * (len(operands) - len(grads)) + grads

        return [known[y] for y in forward.outputs], pullback


CustomRule = _Call | _Staged
"""The parameter ``rule`` of a ``CUSTOM`` operation."""

_staging: ContextVar[tuple[custom_vjp, ...]] = ContextVar("staging", default=())
"""The functions whose rules are being traced, outermost first."""


def _stage(args: tuple[Value, ...], params: Params) -> tuple[tuple[Value, ...], Params]:
    """Turn a ``_Call`` into a ``_Staged``. What its Python functions close over become further operands."""
    call = params["rule"]
    if isinstance(call, _Staged):
        return args, params
    primal, closed_by_function = to_graph(call.primal, args)
    count = len(closed_by_function)
    rules, closed_by_rules = _trace_rules(call, args, primal)

    # Both graphs take all the operands, so each gets unused inputs for what only the other closes over.
    def unused(values: Sequence[Value]) -> list[Node]:
        return [placeholder(x.shape, x.dtype) for x in values]

    if rules is not None:
        rules = Graph([*unused(closed_by_function), *rules.inputs], rules.outputs)
    primal = Graph([*primal.inputs[:count], *unused(closed_by_rules), *primal.inputs[count:]], primal.outputs)
    return (*closed_by_function, *closed_by_rules, *args), {"rule": _Staged(primal, rules, count, call.name)}


def _trace_rules(call: _Call, args: Sequence[Value], primal: Graph) -> tuple[Graph | None, list[Value]]:
    """``fwd`` followed by ``bwd`` as one graph, and the values that they close over."""
    # fwd usually calls the function itself, whose rules are traced in turn, so this must end somewhere.
    if not call.function.rules or _staging.get().count(call.function) >= ORDERS:
        return None, []
    structure, shapes = call.out_structure, [y.shape for y in primal.outputs]

    def both_rules(*values: Value) -> list[Value]:
        operands, gs = values[: len(args)], values[len(args) :]
        results, pullback = call.linearize((), *operands)
        found_shapes = [y.shape for y in results]
        if (call.out_structure, found_shapes) != (structure, shapes):
            raise TypeError(
                f"the forward rule of {call.name} must give a value like the function's own, "
                f"{structure} with shapes {shapes}, not {call.out_structure} with shapes {found_shapes}"
            )
        results = [cast(y, like.dtype) for y, like in zip(results, primal.outputs)]
        return results + _or_zeros(pullback(gs), args)

    token = _staging.set((*_staging.get(), call.function))
    try:
        return to_graph(both_rules, [*args, *primal.outputs])
    finally:
        _staging.reset(token)


def _primal(*args: Value, rule: CustomRule) -> list[Value]:
    """Run the user's function itself, without its rules: how ``CUSTOM`` is computed and decomposed."""
    return rule.primal(*args)


CUSTOM: Op = Unhoisted(
    "custom_vjp",
    _primal,
    lambda *args, rule: [(y.shape, y.dtype) for y in rule.primal.outputs],
    linearize=lambda wanted, *args, rule: rule.linearize(wanted, *args),
    stage=_stage,
    decompose=_primal,
)
"""One call of a ``custom_vjp`` function, with a list of results."""
