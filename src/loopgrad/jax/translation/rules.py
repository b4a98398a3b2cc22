"""The table of translation rules, and the evaluator that applies them to a jaxpr.

A rule takes an equation's operands by position and its parameters by keyword. Its signature is part of the
allow-list: an equation with a parameter that the rule does not name is ``Unsupported``, and stays in XLA.

A random key is held as one uint64, so that the rules which only move entries about serve keys too.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from loopgrad.compiler.passes.compilable import is_native
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import operand

Rule = TypeVar("Rule", bound=Callable[..., Value])
Evaluator = Callable[[JaxprEqn, list[Value]], Sequence[Value]]
"""Computes the results of an equation from the values of its operands."""


class Unsupported(Exception):
    """An equation stays in XLA. The message says why, as a clause that can follow "because"."""


class _Entry(NamedTuple):
    function: Callable[..., Value]
    parameters: frozenset[str]
    takes_complex: bool


_rules: dict[str, _Entry] = {}


def rule(*names: str, takes_complex: bool = False, ignores: Sequence[str] = ()) -> Callable[[Rule], Rule]:
    """Register a function as the rule of the primitives with these names.

    Args:
        *names: The primitives' names, in any version of JAX that we support.
        takes_complex: Whether the rule is right for complex values too.
        ignores: Parameters that have no bearing on the results, and that the function is not given.
    """

    def register(function: Rule) -> Rule:
        parameters = inspect.signature(function).parameters.values()
        named = frozenset(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)

        def apply(*args: Value, **params: object) -> Value:
            return function(*args, **{name: params[name] for name in named if name in params})

        _rules.update(dict.fromkeys(names, _Entry(apply, named | frozenset(ignores), takes_complex)))
        return function

    return register


def type_of(variable: Var | Literal) -> ShapedArray:
    """The shape and dtype of a variable, which must be an array."""
    if not isinstance(variable.aval, ShapedArray):
        raise Unsupported(f"it works on a {type(variable.aval).__name__}, which is no array")
    return variable.aval


def is_key(dtype: object) -> bool:
    """Whether this is the type of JAX's typed random keys."""
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)  # type: ignore[arg-type]


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which our graph holds a value of JAX's type."""
    if is_key(dtype) and str(dtype) == "key<fry>":
        return np.dtype(np.uint64)
    if isinstance(dtype, np.dtype) and (is_native(dtype) or dtype in (np.complex64, np.complex128)):
        return dtype
    raise Unsupported(f"loopgrad does not compute in {dtype}")


def _asks_for_nothing(parameter: str, value: object) -> bool:
    """Whether this is one of the parameters that many primitives have, with a value that has no effect."""
    if parameter in ("sharding", "out_sharding"):
        return value is None or (isinstance(value, jax.sharding.NamedSharding) and value.mesh.empty)
    return parameter in ("accuracy", "out_dtype") and value is None


def _check_parameters(name: str, params: Mapping[str, object]) -> None:
    for parameter, value in params.items():
        if parameter not in _rules[name].parameters and not _asks_for_nothing(parameter, value):
            raise Unsupported(f"loopgrad does not know the parameter {parameter} of {name}")


def apply_rule(equation: JaxprEqn, args: list[Value]) -> list[Value]:
    """Compute an equation's results by its rule, if it and its parameters and types are on the allow-list."""
    name = equation.primitive.name
    if name not in _rules:
        raise Unsupported(f"loopgrad has no translation of {name}")
    _check_parameters(name, equation.params)
    for variable in (*equation.invars, *equation.outvars):
        if stored_dtype(type_of(variable).dtype).kind == "c" and not _rules[name].takes_complex:
            raise Unsupported(f"loopgrad has no translation of {name} for complex values")
    avals = [type_of(y) for y in equation.outvars]
    if all(0 in aval.shape for aval in avals):
        return [np.zeros(aval.shape, stored_dtype(aval.dtype)) for aval in avals]
    # Operations on constants are computed at once. JAX's settings are those of the equation's trace.
    with np.errstate(all="ignore"), equation.ctx.manager:
        results = _rules[name].function(*args, **equation.params)
    return list(map(operand, results if equation.primitive.multiple_results else [results]))


def translate_equation(equation: JaxprEqn, args: list[Value]) -> list[Value]:
    """As ``apply_rule``, and also make sure that the results have the shapes and types that JAX expects."""
    results = apply_rule(equation, args)
    for y, variable in zip(results, equation.outvars, strict=True):
        if (y.shape, y.dtype) != (type_of(variable).shape, stored_dtype(type_of(variable).dtype)):
            raise Unsupported(f"loopgrad has no translation of {equation.primitive.name} for these types")
    return results


def as_array(x: object, variable: Var | Literal) -> Value:
    """A constant of a jaxpr as a NumPy array or scalar, in the stored dtype of its variable."""
    dtype = stored_dtype(type_of(variable).dtype)
    if is_key(type_of(variable).dtype):
        with jax.ensure_compile_time_eval():
            return np.ascontiguousarray(jax.random.key_data(x)).view(dtype)[..., 0][()]  # type: ignore[arg-type]
    return np.asarray(x).astype(dtype)[()]


_evaluator: ContextVar[Evaluator] = ContextVar("evaluator", default=translate_equation)


def translate(
    jaxpr: ClosedJaxpr | Jaxpr, args: Sequence[Value], evaluate: Evaluator | None = None
) -> list[Value]:
    """Evaluate a jaxpr on NumPy arrays or traced values.

    ``evaluate`` takes the place of ``translate_equation``, also in the jaxprs inside this one.

    Raises:
        Unsupported: If any equation is not on the allow-list.
    """
    values: dict[Var, Value] = {}
    if isinstance(jaxpr, ClosedJaxpr):
        values = {variable: as_array(x, variable) for variable, x in zip(jaxpr.jaxpr.constvars, jaxpr.consts)}
        jaxpr = jaxpr.jaxpr
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Var | Literal) -> Value:
        return as_array(atom.val, atom) if isinstance(atom, Literal) else values[atom]

    evaluate = evaluate or _evaluator.get()
    token = _evaluator.set(evaluate)
    try:
        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, evaluate(equation, list(map(read, equation.invars)))))
    finally:
        _evaluator.reset(token)
    return list(map(read, jaxpr.outvars))
