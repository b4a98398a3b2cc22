"""Decides which of a jaxpr's loops loopgrad runs, and puts a native call in the place of each.

This happens when JAX lowers a region (see ``region.py``) for a CPU, after all its transformations. All other
equations stay as they are::

    a = exp x                                  a = exp x
    h, ys = scan[step] w h0 a        ->        h, ys = loopgrad_substitute[native call] w h0 a
    loss = reduce_sum ys                       loss = reduce_sum ys

If a loop cannot be taken, the loops inside it still may be.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.interpreters import mlir

from loopgrad import compiler
from loopgrad.autodiff.hoisting import stepping
from loopgrad.graph.core import Graph, placeholder
from loopgrad.graph.trace import to_graph
from loopgrad.jax.native_call import NativeCall, jax_has, native_call
from loopgrad.jax.translation.control import all_equations, is_loop
from loopgrad.jax.translation.rules import (
    Unsupported,
    is_key,
    stored_dtype,
    translate,
    translate_equation,
    type_of,
)

AnyJaxpr = TypeVar("AnyJaxpr", ClosedJaxpr, Jaxpr)

CONTAINERS = frozenset({"jit", "pjit", "closed_call", "remat2", "checkpoint", "cond", "while", "scan"})
"""The primitives whose inner jaxprs may be replaced by equivalent ones."""
CUSTOM_CALLS = frozenset(
    {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_linear_solve"}
)
"""Those that also hold derivative rules, which are traced only when JAX differentiates them."""
REGION_NAME = "loopgrad_region"
TINY = 32  # entries
FEW_EQUATIONS = 30


@dataclass(frozen=True)
class LoopReport:
    """What became of one loop of a JAX program.

    Attributes:
        kind: ``"scan"`` or ``"while"``. A ``fori_loop`` is a scan if its bounds are Python integers.
        steps: The number of steps of a scan, or None.
        source: The line of code that made it. A backward loop has the line of its forward loop.
        reason: Why it stays in XLA, or None if loopgrad runs it.
        plan: The kernels that loopgrad runs for it, as text.

    Examples:
        >>> import jax, loopgrad.jax
        >>> def halve(x):
        ...     return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        >>> (loop,) = loopgrad.jax.report(halve, 10.0)
        >>> loop.kind, loop.reason
        ('while', 'it is a while loop over tiny arrays, which XLA runs as fast')
    """

    kind: str
    steps: int | None
    source: str
    reason: str | None = None
    plan: str = ""

    def __str__(self) -> str:
        loop = "while loop" if self.steps is None else f"scan of {self.steps} steps"
        fate = "runs in loopgrad" if self.reason is None else f"stays in XLA, because {self.reason}"
        return f"the {loop} at {self.source} {fate}"


def loop_report(equation: JaxprEqn, reason: str | None = None, plan: str = "") -> LoopReport:
    """The report for the equation of a scan or a while loop."""
    source = source_info_util.summarize(equation.source_info) or "an unknown line"
    return LoopReport(equation.primitive.name, equation.params.get("length"), source, reason, plan)


def obstacle(equation: JaxprEqn) -> str | None:
    """Why an equation must stay in XLA whatever it computes, or None."""
    if equation.effects:
        return "it has a side effect, such as printing, or talks to other devices"
    for variable in (*equation.invars, *equation.outvars):
        aval = variable.aval
        if not isinstance(aval, jax.core.ShapedArray) or not all(isinstance(n, Integral) for n in aval.shape):
            return "it works on something other than arrays of a fixed shape"
        if not aval.sharding.mesh.empty:
            return "its arrays are spread over a mesh of devices"
    return None


def map_equations(jaxpr: AnyJaxpr, change: Callable[[JaxprEqn], JaxprEqn]) -> AnyJaxpr:
    """A jaxpr with each equation changed. If none changes it is the same object, which JAX's caches know."""
    inner = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
    equations = list(map(change, inner.eqns))
    if all(new is old for new, old in zip(equations, inner.eqns)):
        return jaxpr
    inner = inner.replace(eqns=equations)
    return ClosedJaxpr(inner, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else inner


def map_inside(equation: JaxprEqn, change: Callable[[JaxprEqn], JaxprEqn]) -> JaxprEqn:
    """An equation with ``map_equations`` applied to the jaxprs among its parameters."""
    changed: dict[str, object] = {}
    for name, value in equation.params.items():
        if name in ("branches", "jaxprs"):  # the second is a named tuple, in which some may be None
            jaxprs = [None if old is None else map_equations(old, change) for old in value]
            if any(new is not old for new, old in zip(jaxprs, value)):
                changed[name] = tuple(jaxprs) if name == "branches" else type(value)(*jaxprs)
        elif type(value) in (ClosedJaxpr, Jaxpr) and (jaxpr := map_equations(value, change)) is not value:
            changed[name] = jaxpr
    return equation.replace(params=equation.params | changed) if changed else equation


def offload(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[LoopReport]]:
    """Compile the loops that can be. Gives the jaxpr that calls them, and a report on each loop."""
    reports: list[LoopReport] = []

    def change(equation: JaxprEqn, in_loop: bool = False) -> JaxprEqn:
        name = equation.primitive.name
        change_inner = partial(change, in_loop=in_loop or is_loop(equation))
        if is_loop(equation):
            try:
                call = _compile(equation, in_loop)
            except Unsupported as error:
                reports.append(loop_report(equation, str(error)))
            except Exception as error:  # XLA can still run what we fail on
                reports.append(loop_report(equation, f"loopgrad failed on it with {error!r}"))
            else:
                reports.append(loop_report(equation, plan=str(call.executable)))
                return _substituted(equation, call)
        if name == REGION_NAME:
            inner = map_equations(equation.params["jaxpr"], change_inner)
            return _substitute(equation, equation.invars, jaxpr_as_fun(inner))
        return map_inside(equation, change_inner) if name in CONTAINERS | CUSTOM_CALLS else equation

    return map_equations(jaxpr, change), reports


def scan_graph(equation: JaxprEqn) -> Graph:
    """Our graph for one equation. It takes ``variables_of(equation)``."""

    run = partial(translate, jaxpr_of(equation), evaluate=translate_equation)
    like = [placeholder(x.shape, stored_dtype(x.dtype)) for x in map(type_of, variables_of(equation))]
    with stepping(None):
        return to_graph(lambda *args: run(args), like, fixed=True, keeps_loops=True)[0]


def variables_of(equation: JaxprEqn) -> list[Var]:
    """An equation's operands, without literals and repeats."""
    return list(dict.fromkeys(x for x in equation.invars if not isinstance(x, Literal)))


def jaxpr_of(equation: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr that has this one equation. It takes ``variables_of(equation)``."""
    operands = variables_of(equation)
    # An unused result could not be that of a jaxpr, so the results get new variables, from a trace.
    blank = jax.make_jaxpr(lambda *ys: None)(*[y.aval for y in equation.outvars]).jaxpr
    results = list(blank.invars)
    debug_info = blank.debug_info._replace(arg_names=("",) * len(operands), result_paths=("",) * len(results))
    equations = [equation.replace(outvars=results)]
    return ClosedJaxpr(Jaxpr([], operands, results, equations, debug_info=debug_info), [])


def _refuse_slower_while_loops(equation: JaxprEqn, in_loop: bool) -> None:
    """Raise ``Unsupported`` if the equation is, or holds, a while loop that XLA runs faster.

    XLA makes one function of a loop over tiny arrays, as we do, and needs no call to enter it. And a loop
    in each step of another usually takes few steps, which must then do enough to repay their calls.
    """
    for loop in all_equations([equation]):
        if loop.primitive.name != "while":
            continue
        inside = list(all_equations([loop]))
        subject = "it is" if loop is equation else "it holds"
        if all(math.prod(type_of(y).shape) <= TINY for x in inside for y in x.outvars):
            raise Unsupported(f"{subject} a while loop over tiny arrays, which XLA runs as fast")
        if (in_loop or loop is not equation) and len(inside) < FEW_EQUATIONS:
            raise Unsupported(f"{subject} an inner while loop of few operations, which XLA runs as fast")


def _compile(equation: JaxprEqn, in_loop: bool) -> NativeCall:
    """Compile a loop. ``in_loop`` says whether it lies in another, which stays in XLA."""
    if reason := obstacle(equation):
        raise Unsupported(reason)
    _refuse_slower_while_loops(equation, in_loop)
    for aval in map(type_of, (*variables_of(equation), *equation.outvars)):
        if not is_key(aval.dtype) and not jax_has(aval.dtype):
            raise Unsupported(f"it takes or gives {aval.dtype}, but is compiled while JAX's x64 mode is off")
    graph = scan_graph(equation)
    for node in graph.nodes:
        if "loop" in node.params and (reason := compiler.unsupported_reason(node.params["loop"])):
            raise Unsupported(reason)
    call = native_call(graph)
    if call.may_enter_python:
        raise Unsupported("a part of it has no machine code")
    return call


def _substituted(equation: JaxprEqn, call: NativeCall) -> JaxprEqn:
    """The equation of the native call that replaces a loop. Keys go in and out as their raw words."""
    avals = list(map(type_of, equation.outvars))

    def run(*args: jax.Array) -> list[jax.Array]:
        words = [jax.random.key_data(x) if is_key(x.dtype) else x for x in args]
        results = call(*words, as_words=[is_key(aval.dtype) for aval in avals])
        as_key = partial(jax.random.wrap_key_data, impl="threefry2x32")
        return [as_key(y) if is_key(aval.dtype) else y for y, aval in zip(results, avals)]

    return _substitute(equation, variables_of(equation), run)


def _substitute(
    equation: JaxprEqn, operands: Sequence[Var | Literal], run: Callable[..., object]
) -> JaxprEqn:
    """An equation with the same results, types included, that is lowered as the JAX function ``run``."""
    params = {"run": run, "avals": tuple(y.aval for y in equation.outvars)}
    return equation.replace(primitive=_SUBSTITUTE, invars=list(operands), params=params)


_SUBSTITUTE = Primitive("loopgrad_substitute")
_SUBSTITUTE.multiple_results = True
_SUBSTITUTE.def_abstract_eval(lambda *args, run, avals: avals)
mlir.register_lowering(
    _SUBSTITUTE, mlir.lower_fun(lambda *args, run, avals: run(*args), multiple_results=True)
)
