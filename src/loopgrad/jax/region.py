"""The primitive that marks a part of a jaxpr as ours to compile, through all of JAX's transformations.

A *region* is one equation that holds a jaxpr with loops. It means just what that jaxpr means. To
differentiate, transpose or batch a region, its rule lets JAX do that to the jaxpr, and makes a region of the
result. So every derivative is JAX's own, with its custom rules and its conventions at ties and NaN. Only
when a region is lowered for a CPU does ``offload.py`` replace its loops. On other devices it is inlined.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval

from loopgrad.jax.offload import (
    CONTAINERS,
    CUSTOM_CALLS,
    REGION_NAME,
    LoopReport,
    jaxpr_of,
    loop_report,
    map_equations,
    map_inside,
    obstacle,
    offload,
    variables_of,
)
from loopgrad.jax.translation.control import all_equations, is_loop

REGION = Primitive(REGION_NAME)
REGION.multiple_results = True


class Warned:
    """The lines whose loops one jitted function has warned of. A loop and its derivatives share a line."""

    def __init__(self) -> None:
        self._sources: set[str] = set()

    def __repr__(self) -> str:
        return "..."

    def warn_once(self, report: LoopReport) -> None:
        if report.reason is not None and report.source not in self._sources:
            self._sources.add(report.source)
            warnings.warn(str(report), RuntimeWarning, stacklevel=2)


def mark_loops(jaxpr: ClosedJaxpr, warned: Warned) -> ClosedJaxpr:
    """Put each loop into a region, and each custom derivative that holds one, since its rules may too."""

    def change(equation: JaxprEqn) -> JaxprEqn:
        name = equation.primitive.name
        holds_loop = name in CUSTOM_CALLS and any(map(is_loop, all_equations([equation])))
        if is_loop(equation) or holds_loop:
            reason = obstacle(equation)
            if reason is None:
                return _as_region(equation, warned)
            if is_loop(equation) and jax.default_backend() == "cpu":
                warned.warn_once(loop_report(equation, reason))
        return map_inside(equation, change) if name in CONTAINERS else equation

    return map_equations(jaxpr, change)


def _as_region(equation: JaxprEqn, warned: Warned) -> JaxprEqn:
    params = {"jaxpr": jaxpr_of(equation), "warned": warned}
    return equation.replace(primitive=REGION, invars=list(variables_of(equation)), params=params)


def _trace(f: Callable[..., object], avals: Sequence[jax.core.ShapedArray]) -> ClosedJaxpr:
    """The jaxpr of ``f``, for arguments like these, without what its results do not need."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    closed = jax.make_jaxpr(f)(*types)
    return _pruned(closed, [True] * len(closed.out_avals), keep_inputs=True)[0]


def _pruned(closed: ClosedJaxpr, used: list[bool], keep_inputs: bool) -> tuple[ClosedJaxpr, list[bool]]:
    """The jaxpr for only the ``used`` results, and which of the inputs it still takes."""
    jaxpr, used_inputs = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=keep_inputs)
    return ClosedJaxpr(jaxpr, closed.consts), used_inputs


def _bind(jaxpr: ClosedJaxpr, args: Sequence[jax.Array], warned: Warned) -> list[jax.Array]:
    """Call a jaxpr as a region. A result that is one of its arguments does not pass through the region."""
    if jaxpr.effects:  # a custom derivative rule has brought them in, and a region would hide them from JAX
        return jaxpr_as_fun(mark_loops(jaxpr, warned))(*args)
    given = dict(zip(jaxpr.jaxpr.invars, args, strict=True))
    is_new = [isinstance(y, Literal) or y not in given for y in jaxpr.jaxpr.outvars]
    inner, needed = _pruned(jaxpr, is_new, keep_inputs=False)
    results = iter(REGION.bind(*_where(needed, args), jaxpr=inner, warned=warned) if any(is_new) else [])
    return [next(results) if new else given[y] for y, new in zip(jaxpr.jaxpr.outvars, is_new)]


def _where(flags: Sequence[bool], items: Sequence[object]) -> list:
    return [item for flag, item in zip(flags, items, strict=True) if flag]


def _merged(flags: Sequence[bool], if_true: Sequence[object], if_false: Sequence[object]) -> list:
    """Undoes taking a list apart by ``flags``."""
    sources = {True: iter(if_true), False: iter(if_false)}
    return [next(sources[flag]) for flag in flags]


def _negated(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _depend_on_last_inputs(closed: ClosedJaxpr, count: int) -> list[bool]:
    """Whether each result of a linear jaxpr depends on its last ``count`` inputs, and so may be nonzero.

    JAX keeps the others as symbolic zeros, which stay 0 even where a later slope is infinite.
    """
    jaxpr = closed.jaxpr
    reached = set(jaxpr.invars[len(jaxpr.invars) - count :])
    for equation in jaxpr.eqns:
        if any(x in reached for x in equation.invars if not isinstance(x, Literal)):
            reached.update(equation.outvars)
    return [not isinstance(y, Literal) and y in reached for y in jaxpr.outvars]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[object], *, jaxpr: ClosedJaxpr, warned: Warned
) -> tuple:
    """Two regions: one for the results and the residuals, and one that is linear in the tangents.

    If JAX cannot separate the two, as forward mode allows, one region computes results and tangents together.
    """
    is_moved = [type(t) is not ad.Zero and jax.dtypes.result_type(t) != jax.dtypes.float0 for t in tangents]
    is_float = [jax.dtypes.issubdtype(y.dtype, np.inexact) for y in jaxpr.out_avals]
    moved_avals, count = _where(is_moved, jaxpr.in_avals), len(jaxpr.out_avals)
    structures = []

    def of_moved(args: Sequence[jax.Array], *moved: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = jaxpr_as_fun(jaxpr)(*_merged(is_moved, moved, _where(_negated(is_moved), args)))
        return _where(is_float, results), _where(_negated(is_float), results)

    def forward(*args: jax.Array) -> list[jax.Array]:
        floats, linear, others = jax.linearize(partial(of_moved, args), *_where(is_moved, args), has_aux=True)
        residuals, structure = jax.tree.flatten(linear)
        structures.append(structure)
        return [*_merged(is_float, floats, others), *residuals]

    def linear(*args: jax.Array) -> list[jax.Array]:
        return jax.tree.unflatten(structures[0], args[: len(residuals)])(*args[len(residuals) :])

    def together(*inputs: jax.Array) -> list[jax.Array]:
        args, moves = inputs[: len(primals)], list(inputs[len(primals) :])
        floats, slopes, others = jax.jvp(partial(of_moved, args), _where(is_moved, args), moves, has_aux=True)
        return [*_merged(is_float, floats, others), *slopes]

    try:
        forward_jaxpr = _trace(forward, jaxpr.in_avals)
    except Exception:  # its type depends on the primitive; if the function is at fault, `jvp` raises too
        joint_jaxpr = _trace(together, [*jaxpr.in_avals, *moved_avals])
        outputs = _bind(joint_jaxpr, [*primals, *_where(is_moved, tangents)], warned)
        is_nonzero = _depend_on_last_inputs(joint_jaxpr, len(moved_avals))[count:]
        results, nonzero = outputs[:count], _where(is_nonzero, outputs[count:])
    else:
        outputs = _bind(forward_jaxpr, primals, warned)
        results, residuals = outputs[:count], outputs[count:]
        linear_jaxpr = _trace(linear, [*forward_jaxpr.out_avals[count:], *moved_avals])
        is_nonzero = _depend_on_last_inputs(linear_jaxpr, len(moved_avals))
        linear_jaxpr, _ = _pruned(linear_jaxpr, is_nonzero, keep_inputs=True)
        nonzero = _bind(linear_jaxpr, [*residuals, *_where(is_moved, tangents)], warned)
    has_tangent = _merged(is_float, is_nonzero, [False] * count)
    zeros = [ad.Zero(y.to_tangent_aval()) for y in _where(_negated(has_tangent), jaxpr.out_avals)]
    return results, _merged(has_tangent, nonzero, zeros)


def _transpose(cotangents: Sequence[object], *args: object, jaxpr: ClosedJaxpr, warned: Warned) -> list:
    """The region from the known operands and the results' cotangents to the linear operands' cotangents."""
    is_linear = list(map(ad.is_undefined_primal, args))
    is_seeded = [type(g) is not ad.Zero for g in cotangents]
    seeded, _ = _pruned(jaxpr, is_seeded, keep_inputs=True)
    known = _where(_negated(is_linear), args)

    def backward(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        def linear(*xs: jax.Array) -> list[jax.Array]:
            return jaxpr_as_fun(seeded)(*_merged(is_linear, xs, inputs[: len(known)]))

        return jax.linear_transpose(linear, *_where(is_linear, jaxpr.in_avals))(list(inputs[len(known) :]))

    backward_jaxpr = _trace(backward, [*_where(_negated(is_linear), jaxpr.in_avals), *seeded.out_avals])
    is_nonzero = _depend_on_last_inputs(backward_jaxpr, sum(is_seeded))
    backward_jaxpr, _ = _pruned(backward_jaxpr, is_nonzero, keep_inputs=True)
    nonzero = _bind(backward_jaxpr, [*known, *_where(is_seeded, cotangents)], warned)
    nothing = [None] * len(args)
    return _merged(is_linear, _merged(is_nonzero, nonzero, nothing), nothing)


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, warned: Warned
) -> tuple:
    """The region of the batched jaxpr. A result that is the same for all examples stays unbatched."""
    is_batched: list[bool] = []

    def one_example(*xs: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = jaxpr_as_fun(jaxpr)(*xs)
        is_batched.extend(getattr(y, "batch_dim", None) is not None for y in results)
        return _where(is_batched, results), _where(_negated(is_batched), results)

    def batched(*xs: jax.Array) -> list[jax.Array]:
        stacked, shared = jax.vmap(one_example, tuple(axes), (0, None))(*xs)
        return _merged(is_batched, stacked, shared)

    batched_jaxpr = _trace(batched, [aval.update(shape=np.shape(x)) for aval, x in zip(jaxpr.in_avals, args)])
    return _bind(batched_jaxpr, args, warned), [0 if flag else None for flag in is_batched]


def _split_known(trace: Any, *tracers: partial_eval.JaxprTracer, jaxpr: ClosedJaxpr, warned: Warned) -> list:
    """JAX's partial evaluation: a region for the results that need only known operands, and one for the rest.

    It matters where a function computes values and tangents in one loop, and is then transposed.
    """
    values = [tracer.pval.get_known() for tracer in tracers]
    is_unknown = [not tracer.pval.is_known() for tracer in tracers]
    positions = range(len(jaxpr.out_avals))
    needs = (_pruned(jaxpr, [i == j for j in positions], keep_inputs=False)[1] for i in positions)
    must_wait = [any(_where(needed, is_unknown)) for needed in needs]

    now, needed = _pruned(jaxpr, _negated(must_wait), keep_inputs=False)
    known = _bind(now, _where(needed, values), warned)
    if not any(must_wait):
        return known
    later, needed = _pruned(jaxpr, must_wait, keep_inputs=False)
    staged = trace.default_process_primitive(
        REGION, _where(needed, tracers), {"jaxpr": later, "warned": warned}
    )
    return _merged(must_wait, staged, known)


def _drop_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """JAX's dead code elimination, continued inside a region."""
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, needed = _pruned(equation.params["jaxpr"], used, keep_inputs=False)
    return needed, equation.replace(
        invars=_where(needed, equation.invars),
        outvars=_where(used, equation.outvars),
        params=equation.params | {"jaxpr": jaxpr},
    )


def _inline(*args: jax.Array, jaxpr: ClosedJaxpr, warned: Warned) -> list[jax.Array]:
    return jaxpr_as_fun(jaxpr)(*args)


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, *args: mlir.ir.Value, jaxpr: ClosedJaxpr, warned: Warned
) -> Sequence[mlir.ir.Value]:
    if not context.module_context.lowering_parameters.for_export:  # our code exists only in this process
        jaxpr, reports = offload(jaxpr)
        for report in reports:
            warned.warn_once(report)
    return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *args)


REGION.def_impl(_inline)
REGION.def_abstract_eval(lambda *args, jaxpr, warned: jaxpr.out_avals)
ad.primitive_jvps[REGION] = _jvp
ad.primitive_transposes[REGION] = _transpose
batching.primitive_batchers[REGION] = _batch
partial_eval.custom_partial_eval_rules[REGION] = _split_known
partial_eval.dce_rules[REGION] = _drop_unused
mlir.register_lowering(REGION, mlir.lower_fun(_inline, multiple_results=True))
mlir.register_lowering(REGION, _lower_for_cpu, platform="cpu")
