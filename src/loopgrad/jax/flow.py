"""``gradient_flow`` for JAX functions: their jaxpr is replayed as a function of ours, in float64.

Each scan becomes ``lg.scan``, and other equations go through the translation's rules, which our own autodiff
then differentiates. An equation whose derivative is not that of its translation, such as a custom rule,
becomes an ``lg.custom_vjp`` function whose backward pass is JAX's.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

import loopgrad as lg
from loopgrad.autodiff.record import widened
from loopgrad.autodiff.scanning import intercept
from loopgrad.graph.core import Value, placeholder
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.jax.offload import CUSTOM_CALLS, jaxpr_of, variables_of
from loopgrad.jax.translation.control import all_equations
from loopgrad.jax.translation.rules import Unsupported, apply_rule, as_array, is_key, translate
from loopgrad.pytree import PyTree
from loopgrad.show.flow.follow import Flow
from loopgrad.show.settings import split_off

_DIFFERENTIATED_BY_JAX = CUSTOM_CALLS | {
    "abs",  # JAX gives it the slope 1 at 0
    *("cholesky", "triangular_solve", "lu", "qr", "eigh", "svd"),  # LAPACK's routines have no rules of ours
    "while",
}


def gradient_flow(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> tuple[Flow, ...]:
    """Measure how much of a JAX loss's gradient reaches the state at each step of each scan.

    It is ``lg.gradient_flow`` for a function written in JAX, with Flax or Equinox for example. The function
    runs in float64, with its custom derivative rules.

    Args:
        f: A function that returns one real number, or a pair ``(number, anything)``.
        *args: Its arguments. The first holds the weights: its leaves that are arrays of floats.
        **kwargs: Its keyword arguments. Unless ``f`` can take it, ``language`` ("en" or "ko") is instead
            the language of the flows' verdicts and pages.

    Returns:
        A ``Flow`` for each scan that the function runs, in order.

    Raises:
        TypeError: If there is no argument, if ``f`` does not return one real number, or if the step of a scan
            has an operation that loopgrad cannot translate.

    Examples:
        >>> import jax, loopgrad.jax
        >>> def loss(w):
        ...     return jax.lax.scan(lambda h, _: (w * h, None), 1.0, length=20)[0]
        >>> (flow,) = loopgrad.jax.gradient_flow(loss, 0.5)
        >>> flow.trend, flow.reach
        ('vanishes', 6)
    """
    if not args:
        raise TypeError("gradient_flow needs the weights, as the first argument after the function")
    settings, kwargs = split_off(f, kwargs, ["language"])
    leaves, structure = jax.tree.flatten(args[0])
    weights = {i: x for i, x in enumerate(leaves) if _is_float(x)}

    def of_weights(*values: jax.Array) -> jax.Array:
        given = dict(zip(weights, values))
        result = f(
            jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]),
            *args[1:],
            **kwargs,
        )
        loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
        if not _is_float(loss):
            raise TypeError(
                f"a gradient needs a function that returns one number, not a {type(loss).__name__}"
            )
        return loss

    jaxpr = jax.make_jaxpr(of_weights)(*weights.values())

    def loss(weights: list[Value]) -> Value:
        return translate(jaxpr, weights, _replay)[0]

    try:
        arrays = list(map(as_array, weights.values(), jaxpr.jaxpr.invars))
        return lg.gradient_flow(loss, arrays, language=settings.language)
    except Unsupported as error:
        raise TypeError(f"gradient_flow cannot follow this function, because {error}") from None


def _is_float(x: object) -> bool:
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return jax.dtypes.issubdtype(x.dtype, np.inexact)
    return isinstance(x, float | complex)


def _widened(x: Value) -> Value:
    return widened(operand(x))


def _replay(equation: JaxprEqn, args: list[Value]) -> Sequence[Value]:
    """Compute an equation in float64, in a way that our autodiff can follow."""
    name, args = equation.primitive.name, list(map(_widened, args))
    if name == "scan":
        return _scan(args, **equation.params)
    if name not in _DIFFERENTIATED_BY_JAX:
        try:
            return apply_rule(equation, args)
        except Unsupported:
            if any(x.primitive.name == "scan" for x in all_equations([equation])):
                raise  # JAX could run it, but its flow would be missing
    return _with_jaxs_derivative(jaxpr_of(equation), _values_of_variables(equation, args))


def _compute(equation: JaxprEqn, args: list[Value]) -> Sequence[Value]:
    """Compute an equation that will not be differentiated. Outside a step, JAX can run what we cannot."""
    try:
        return apply_rule(equation, list(map(_widened, args)))
    except Unsupported:
        if any(type(x) is Tracer for x in args):
            raise
    return _run_in_jax(jaxpr_of(equation), _values_of_variables(equation, args))


def _values_of_variables(equation: JaxprEqn, args: list[Value]) -> list[Value]:
    value_of = {x: value for x, value in zip(equation.invars, args) if not isinstance(x, Literal)}
    return [value_of[x] for x in variables_of(equation)]


def _scan(
    args: list[Value],
    jaxpr: ClosedJaxpr,
    length: int,
    reverse: bool,
    num_consts: int,
    num_carry: int,
    **hints: object,
) -> list[Value]:
    consts, init, xs = (
        args[:num_consts],
        args[num_consts : num_consts + num_carry],
        args[num_consts + num_carry :],
    )

    def replayed(*inputs: Value) -> list[Value]:
        return list(map(_widened, translate(jaxpr, [*consts, *inputs], _replay)))

    # The step is traced here, since `scan` would take the work of JAX's own tracing for side effects.
    with intercept(None):
        graph, captured = to_graph(replayed, [*init, *[placeholder(x.shape[1:], x.dtype) for x in xs]])

    def step(state: list[Value], x: Sequence[Value] | None) -> tuple[list[Value], list[Value]]:
        results = graph(*captured, *map(_widened, [*state, *(x or [])]))
        return results[:num_carry], results[num_carry:]

    final, ys = lg.scan(step, init, tuple(xs) or None, steps=length, reverse=reverse)
    return [*final, *ys]


def _with_jaxs_derivative(jaxpr: ClosedJaxpr, args: list[Value]) -> list[Value]:
    """Run a jaxpr as one operation, whose backward pass is the jaxpr that JAX derives for it."""
    moved = [i for i, x in enumerate(args) if type(x) is Tracer and x.dtype.kind in "fc"]
    floats = [i for i, y in enumerate(jaxpr.out_avals) if jax.dtypes.issubdtype(y.dtype, np.inexact)]

    def primal(*xs: Value) -> list[Value]:
        return list(map(_widened, translate(jaxpr, xs, _compute)))

    def pullback(xs: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        def of_moved(*values: jax.Array) -> list[jax.Array]:
            given = dict(zip(moved, values))
            results = jaxpr_as_fun(jaxpr)(*[given.get(i, x) for i, x in enumerate(xs)])
            return [results[i] for i in floats]

        # JAX's complex cotangents are the conjugates of ours.
        gradients = jax.vjp(of_moved, *[xs[i] for i in moved])[1]([g.conj() for g in cotangents])
        return [g.conj() for g in gradients]

    def backward(xs: Sequence[Value], cotangents: list[Value]) -> tuple[Value | None, ...]:
        derived = jax.make_jaxpr(pullback)(jaxpr.in_avals, [jaxpr.out_avals[i] for i in floats])
        gradients = dict(zip(moved, translate(derived, [*xs, *[cotangents[i] for i in floats]], _compute)))
        return tuple(map(gradients.get, range(len(xs))))

    if not moved or not floats:
        return primal(*args)
    function = lg.custom_vjp(primal)
    function.defvjp(lambda *xs: (primal(*xs), xs), backward)
    return function(*args)


def _run_in_jax(jaxpr: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
    """Run what we cannot translate on plain arrays, in JAX's own types."""
    arrays = []
    for x, aval in zip(args, jaxpr.in_avals):
        if is_key(aval.dtype):
            words = jax.numpy.asarray(np.array(x)[..., None].view(np.uint32))
            arrays.append(jax.random.wrap_key_data(words, impl="threefry2x32"))
        else:
            arrays.append(jax.numpy.asarray(x, aval.dtype))
    return [
        _widened(as_array(y, variable))
        for y, variable in zip(jaxpr_as_fun(jaxpr)(*arrays), jaxpr.jaxpr.outvars)
    ]
