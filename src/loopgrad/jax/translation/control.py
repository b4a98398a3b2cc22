"""Rules for the primitives that hold other jaxprs: calls, custom derivatives, conditionals and loops.

JAX has taken every derivative before we see a jaxpr, so a custom rule is just a call of its function.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from loopgrad.autodiff.control.looping import MOST_STEPS
from loopgrad.autodiff.control.stopping import Iteration, run_stopping, stopping_loop
from loopgrad.autodiff.scan_args import DEFAULT_MEMORY
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import MOST_UNROLLED
from loopgrad.autodiff.step_tracing import remembered
from loopgrad.graph.core import Graph, Value, placeholder
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.trace import innermost_trace, to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.jax.translation.arithmetic import select
from loopgrad.jax.translation.profit import refuse_if_slower
from loopgrad.jax.translation.rules import Unsupported, rule, stored_dtype, translate, type_of
from loopgrad.jax.translation.totals import run_as_loop

MOST_WASTED = 20_000  # entries that the branches of a conditional may compute, since all of them run


def is_loop(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("scan", "while")


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """The jaxprs among an equation's parameters."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, ClosedJaxpr | Jaxpr):
                yield item.jaxpr if isinstance(item, ClosedJaxpr) else item


def all_equations(equations: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations, and those inside them at any depth."""
    for equation in equations:
        yield equation
        for jaxpr in inner_jaxprs(equation):
            yield from all_equations(jaxpr.eqns)


_JIT_OPTIONS = [
    *("name", "inline", "keep_unused", "donated_invars", "compiler_options_kvs"),
    *("in_shardings", "out_shardings", "in_layouts", "out_layouts", "ctx_mesh", "resource_env"),
]
_CHECKPOINT_OPTIONS = ["prevent_cse", "differentiated", "policy"]
_DERIVATIVE_OPTIONS = ["jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "num_consts", "symbolic_zeros"]


@rule("jit", "pjit", takes_complex=True, ignores=_JIT_OPTIONS)
@rule("remat2", "checkpoint", takes_complex=True, ignores=_CHECKPOINT_OPTIONS)
@rule("loopgrad_region", takes_complex=True, ignores=["warned"])
def _call(*args: Value, jaxpr: ClosedJaxpr | Jaxpr) -> list[Value]:
    return translate(jaxpr, args)


@rule("closed_call", takes_complex=True)
@rule("custom_jvp_call", "custom_vjp_call", takes_complex=True, ignores=_DERIVATIVE_OPTIONS)
def _closed_call(*args: Value, call_jaxpr: ClosedJaxpr) -> list[Value]:
    return translate(call_jaxpr, args)


@rule("custom_vjp_call_jaxpr", takes_complex=True, ignores=_DERIVATIVE_OPTIONS)
def _custom_vjp_call_of_old_jax(*args: Value, fun_jaxpr: ClosedJaxpr) -> list[Value]:
    return translate(fun_jaxpr, args)


@rule("name", takes_complex=True, ignores=["name"])
def _checkpoint_name(x: Value) -> Value:
    return x


@rule("optimization_barrier", takes_complex=True)
def _barrier(*args: Value) -> list[Value]:
    return list(args)


@rule("custom_linear_solve", takes_complex=True)
def _linear_solve(*args: Value, const_lengths: Sequence[int], jaxprs: Sequence[ClosedJaxpr]) -> list[Value]:
    """The operands are the constants of four functions, and then the right-hand side. The third solves."""
    matvec, vecmat, solve, _ = const_lengths
    constants = args[matvec + vecmat : matvec + vecmat + solve]
    return translate(jaxprs[2], [*constants, *args[sum(const_lengths) :]])


@rule("platform_index")
def _platform_index(*, platforms: Sequence[Sequence[str] | None], has_default: bool = False) -> Value:
    """The number of the first branch that serves a CPU. In older JAX the default comes after the list."""
    for i, names in enumerate([*platforms, None] if has_default else platforms):
        if names is None or "cpu" in names:
            return np.int32(i)
    raise Unsupported("it has a branch for other platforms only")


@rule("cond", takes_complex=True, ignores=["branches_platforms"])
def _cond(index: Value, *args: Value, branches: Sequence[ClosedJaxpr]) -> list[Value]:
    """Every branch is computed, and one is chosen. That is safe, since no translation can raise an error."""
    if type(index) is not Tracer:
        return translate(branches[int(index)], args)
    equations = list(all_equations([equation for branch in branches for equation in branch.eqns]))
    entries = sum(math.prod(type_of(y).shape) for equation in equations for y in equation.outvars)
    if entries > MOST_WASTED or any(map(is_loop, equations)):
        raise Unsupported("it holds a conditional with much work, of which XLA runs only one branch")
    results = [translate(branch, args) for branch in branches]
    return [select(index, *cases) for cases in zip(*results)]


@rule("scan", takes_complex=True, ignores=["unroll", "linear", "_split_transpose"])
def _scan(
    *args: Value, jaxpr: ClosedJaxpr, length: int, reverse: bool, num_consts: int, num_carry: int
) -> list[Value]:
    """A scan of ours. One that is short and lies inside another's step is unrolled into that step."""
    if length == 0:
        return [*args[num_consts : num_consts + num_carry], *map(_no_steps, jaxpr.out_avals[num_carry:])]
    consts, init, xs = (
        args[:num_consts],
        args[num_consts : num_consts + num_carry],
        args[num_consts + num_carry :],
    )
    traced_consts = [x for x in consts if type(x) is Tracer]

    def step(*inputs: Value) -> list[Value]:
        rest = iter(inputs)
        return translate(jaxpr, [*[next(rest) if type(x) is Tracer else x for x in consts], *rest])

    graph, _ = to_graph(
        step, [*traced_consts, *init, *[placeholder(x.shape[1:], x.dtype) for x in xs]], fixed=True
    )
    outer = innermost_trace(args)
    if outer and not outer.keeps_loops and length * max(len(graph.nodes), 1) <= MOST_UNROLLED:
        return _unrolled(graph, traced_consts, init, xs, length, reverse)
    return run_as_loop(graph, traced_consts, init, xs, length, reverse)


@rule("while", takes_complex=True)
def _while(
    *args: Value, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, cond_nconsts: int, body_nconsts: int
) -> list[Value]:
    """A loop of ours that stops. Under ``vmap`` the condition has a flag for each example."""
    const_count = cond_nconsts + body_nconsts
    consts, init = args[:const_count], args[const_count:]

    def condition(consts: Sequence[Value], state: Sequence[Value]) -> Value:
        return translate(cond_jaxpr, [*consts[:cond_nconsts], *state])[0]

    def iterate(traced_consts: list[Value], carried: list[Value]) -> Iteration:
        rest = iter(traced_consts)
        own = [next(rest) if type(x) is Tracer else x for x in consts]
        state = carried[: len(init)]
        new_state = translate(body_jaxpr, [*own[cond_nconsts:], *state])
        new_state = [cast(new, old.dtype) for new, old in zip(new_state, state)]
        if not starts.shape:
            return Iteration(new_state, condition(own, new_state))
        # The flags are carried too. An example that has stopped keeps its state.
        flags = carried[-1]
        for i, old in enumerate(state):
            new_state[i] = np.where(flags[(..., *[None] * (old.ndim - flags.ndim))], new_state[i], old)
        flags = condition(own, new_state)
        return Iteration([*new_state, flags], np.any(flags))

    starts = condition(consts, init)
    traced_consts = [x for x in consts if type(x) is Tracer]
    carried = [*init, starts] if starts.shape else init
    loop = stopping_loop(iterate, traced_consts, carried)
    refuse_if_slower(loop)
    loop = remembered((_while, loop.step.key, len(carried)), lambda: loop)
    final, _ = run_stopping(SCAN, loop, traced_consts, carried, np.any(starts), MOST_STEPS, DEFAULT_MEMORY)
    return final[: len(init)]


def _no_steps(aval: ShapedArray) -> np.ndarray:
    return np.zeros((0, *aval.shape), stored_dtype(aval.dtype))


def _unrolled(
    step: Graph,
    consts: Sequence[Value],
    state: Sequence[Value],
    xs: Sequence[Value],
    length: int,
    reverse: bool,
) -> list[Value]:
    ys_at = {}
    for t in reversed(range(length)) if reverse else range(length):
        results = step(*consts, *state, *[x[t] for x in xs])
        state, ys_at[t] = results[: len(state)], results[len(state) :]
    return [*state, *map(np.stack, zip(*[ys_at[t] for t in range(length)]))]
