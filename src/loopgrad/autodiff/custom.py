"""Derivatives that the user sets: ``stop_gradient`` and ``custom_vjp``."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.hoisting import Unhoisted
from loopgrad.autodiff.tape import closes_over_weights
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Op, Value, placeholder
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer

ORDERS = 3  # how often a custom function in a step can be differentiated


def stop_gradient(x: Any) -> Any:
    """``x``, a nest, as a constant. Outside a step its leaves are plain arrays."""

    return pytree.map_leaves(lambda a: _like(a, ops.STOP_GRADIENT(a)) if type(a) is Tracer else a, x)


def _like(original: Any, x: Value) -> Any:
    """``x`` as a Python number, or the stand-in for one, if ``original`` is such a stand-in."""
    if not is_weak(original):
        return x
    return Tracer(x.interpreter, x.node, weak=True) if type(x) is Tracer else x.item()


class custom_vjp:
    """A function with a derivative of your own, as in JAX: decorate it, then call ``defvjp(fwd, bwd)``."""

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f)
        self.f, self.nondiff_argnums = f, sorted(nondiff_argnums)
        self.rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """``fwd(*args)`` gives ``(value, saved)``; ``bwd(saved, g)`` gives a tuple of gradients."""
        self.rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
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


_staging: ContextVar[tuple[custom_vjp, ...]] = ContextVar("staging", default=())


class _Call:
    """One call of a custom function, seen as a function of flat arrays."""

    out_structure: pytree.Structure

    def __init__(self, function: custom_vjp, args: Sequence[Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "the function")
        self.settings = [args[i] for i in function.nondiff_argnums]
        self.leaves, self.structure = pytree.flatten(
            tuple(x for i, x in enumerate(args) if i not in function.nondiff_argnums)
        )
        self.slots = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tracer | np.ndarray)]
        self.operands = [self.leaves[i] for i in self.slots]

    def _run(self, f: Callable[..., Any], operands: Sequence[Value]) -> Any:
        leaves = self.leaves.copy()
        for i, x in zip(self.slots, operands):  # as copies, which the user's code is free to change
            leaves[i] = _like(leaves[i], x.copy())
        args = list(self.structure.unflatten(leaves))
        for i, setting in zip(self.function.nondiff_argnums, self.settings):
            args.insert(i, setting)
        return call_user(f, *args)

    def _flat(self, value: Any) -> list[Value]:
        leaves, self.out_structure = pytree.flatten(value)
        return [operand(leaf).copy() for leaf in leaves]

    def primal(self, *operands: Value) -> list[Value]:
        return self._flat(self._run(self.function.f, operands))

    def linearize(self, wanted: Sequence[bool], *operands: Value) -> tuple[list[Value], Callable[..., Any]]:
        if self.function.rules is None:
            raise TypeError(f"{self.name} has no derivative yet; call {self.name}.defvjp(fwd, bwd)")
        fwd, bwd = self.function.rules
        pair = self._run(fwd, operands)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(f"the forward rule of {self.name} must return a pair (value, saved)")
        results = self._flat(pair[0])
        saved = _copies(pair[1])

        def pullback(gs: Sequence[Value | None]) -> list[Value | None]:
            g = self.out_structure.unflatten(_copies(_or_zeros(gs, results)))
            grads = self._leaves_of(call_user(bwd, *self.settings, _copies(saved), g))
            return [self._checked(grads[i], x) for i, x in zip(self.slots, operands)]

        return results, pullback

    def _leaves_of(self, grads: Any) -> list[Any]:
        parts = self.structure.children()
        if not isinstance(grads, tuple | list) or len(grads) != len(parts):
            raise TypeError(f"the backward rule of {self.name} must return a tuple of {len(parts)} gradients")
        return [
            x
            for s, g in zip(parts, grads)
            for x in ([None] * s.num_leaves if g is None else s.flatten_up_to(g))
        ]

    def _checked(self, g: Any, x: Value) -> Value | None:
        if g is None or x.dtype.kind not in "fc":
            return None
        if operand(g).shape != x.shape:
            raise ValueError(
                f"the backward rule of {self.name} gave a gradient of shape {np.shape(g)} "
                f"for an argument of shape {x.shape}"
            )
        return cast(operand(g), x.dtype)


def _copies(nest: Any) -> Any:
    return pytree.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray | Tracer) else x, nest)


def _or_zeros(gs: Sequence[Value | None], like: Sequence[Any]) -> list[Value]:
    return [ops.zeros(y.shape, y.dtype) if g is None else g for g, y in zip(gs, like)]


@dataclass(frozen=True)
class _Staged:
    """A custom function in a graph. What it and its rules close over are its first operands."""

    primal: Graph
    rules: Graph | None
    """From operands and results' cotangents, to ``fwd``'s results and the own operands' cotangents."""
    closed: int
    name: str

    def linearize(self, wanted: Sequence[bool], *operands: Value) -> tuple[list[Value], Callable[..., Any]]:
        if any(wanted[: self.closed]):
            raise closes_over_weights()
        if (rules := self.rules) is None:
            raise TypeError(
                f"{self.name} has no derivative here; call {self.name}.defvjp(fwd, bwd), after which a "
                f"traced step has derivatives up to order {ORDERS}"
            )
        count = len(self.primal.outputs)
        forward = Graph(rules.inputs[: len(operands)], rules.outputs[:count])
        known = forward.values(operands)

        def pullback(gs: Sequence[Value | None]) -> list[Value | None]:
            backward = Graph([*known, *rules.inputs[len(operands) :]], rules.outputs[count:])
            grads = backward(*known.values(), *_or_zeros(gs, forward.outputs))
            return [None] * (len(operands) - len(grads)) + grads

        return [known[y] for y in forward.outputs], pullback


def _stage(args: tuple[Value, ...], params: dict[str, Any]) -> tuple[tuple[Value, ...], dict[str, Any]]:
    call = params["rule"]
    if isinstance(call, _Staged):
        return args, params
    primal, closed = to_graph(call.primal, args)
    expected = call.out_structure, [y.shape for y in primal.outputs]

    def both_ways(*values: Value) -> list[Value]:
        results, pullback = call.linearize((), *values[: len(args)])
        if (found := (call.out_structure, [y.shape for y in results])) != expected:
            raise TypeError(
                f"the forward rule of {call.name} must give a value like the function's own, "
                "{} with shapes {}, not {} with shapes {}".format(*expected, *found)
            )
        results = [cast(y, like.dtype) for y, like in zip(results, primal.outputs)]
        return results + _or_zeros(pullback(values[len(args) :]), args)

    rules, more = None, []  # type: Graph | None, list[Value]
    # fwd usually calls the function itself, so tracing must end somewhere.
    if call.function.rules and _staging.get().count(call.function) < ORDERS:
        token = _staging.set((*_staging.get(), call.function))
        try:
            rules, more = to_graph(both_ways, [*args, *primal.outputs])
        finally:
            _staging.reset(token)
        rules = Graph([*[placeholder(x.shape, x.dtype) for x in closed], *rules.inputs], rules.outputs)
    unused = [placeholder(x.shape, x.dtype) for x in more]
    primal = Graph([*primal.inputs[: len(closed)], *unused, *primal.inputs[len(closed) :]], primal.outputs)
    return (*closed, *more, *args), {"rule": _Staged(primal, rules, len(closed), call.name)}


def _primal(*args: Value, rule: _Call | _Staged) -> list[Value]:
    return rule.primal(*args)


CUSTOM: Op = Unhoisted(
    "custom_vjp",
    _primal,
    lambda *args, rule: [(y.shape, y.dtype) for y in rule.primal.outputs],
    linearize=lambda wanted, *args, rule: rule.linearize(wanted, *args),
    stage=_stage,
    decompose=_primal,
)
