"""A module written for loopgrad, read as JAX: its ``np`` is ``jax.numpy``, and its ``lg`` is built here."""

import ast
import inspect
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
from jax.extend.core import Literal

jax.config.update("jax_threefry_partitionable", True)  # the default since 0.5, whose bits ours equal


def hoisted_scan(step, init, xs, length, unroll):
    """``lax.scan`` with whatever does not depend on the state, such as the input product, done beforehand."""
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(init, jax.tree.map(lambda x: x[0], xs))
    graph, carried = traced.jaxpr, len(jax.tree.leaves(init))

    def variables(atoms):
        return [atom for atom in atoms if not isinstance(atom, Literal)]

    def split(equations, sources):
        """The equations that depend on ``sources``, the others, and every variable that does."""
        reached, dependent, others = set(sources), [], []
        for equation in equations:
            if reached.intersection(variables(equation.invars)):
                reached.update(equation.outvars)
                dependent.append(equation)
            else:
                others.append(equation)
        return dependent, others, reached

    late, others, _ = split(graph.eqns, graph.invars[:carried])
    early, fixed, from_x = split(others, graph.invars[carried:])
    needed = variables([atom for equation in late for atom in equation.invars] + list(graph.outvars))
    passed = [variable for variable in dict.fromkeys(needed) if variable in from_x]

    if jax.__version_info__ < (0, 5):  # which checks the names of the inputs against their number
        graph = graph.replace(debug_info=None)

    def function(inputs, equations, outputs):
        part = graph.replace(invars=inputs, eqns=fixed + equations, outvars=outputs)
        return partial(jax.core.eval_jaxpr, part, traced.consts)

    before = function(graph.invars[carried:], early, passed)
    inside = function(graph.invars[:carried] + passed, late, graph.outvars)

    def rest(state, x):
        return jax.tree.unflatten(jax.tree.structure(shapes), inside(*jax.tree.leaves(state), *x))

    return jax.lax.scan(rest, init, jax.vmap(before)(*jax.tree.leaves(xs)), length, unroll=unroll)


def logsumexp(a, axis=-1):
    """With a gradient of 0, not NaN, where every term is -inf."""
    empty = jnp.all(a == -jnp.inf, axis)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(jnp.expand_dims(empty, axis), 0, a), axis))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]


def cholesky_update(m, P, H, R, v):
    """The Kalman update with one factorisation and one triangular solve."""
    L = jnp.linalg.cholesky(H @ P @ H.T + R)
    solved = jax.scipy.linalg.solve_triangular(L, jnp.column_stack([H @ P, v]), lower=True)
    W, z = solved[:, :-1], solved[:, -1]
    return m + W.T @ z, P - W.T @ W, jnp.log(jnp.diag(L)).sum() + z @ z / 2


# Functions of the examples that JAX's users also write another way.
REWRITTEN = {"update": cholesky_update}


class Functional(ast.NodeTransformer):
    """Drops the import of loopgrad, and in a ``step`` turns ``a[i] = v`` into ``a = a.at[i].set(v)``."""

    in_step = False

    def visit_Import(self, node):
        return None if node.names[0].name == "loopgrad" else node

    def visit_FunctionDef(self, node):
        outer, self.in_step = self.in_step, node.name == "step"
        self.generic_visit(node)
        self.in_step = outer
        return node

    def visit_Assign(self, node):
        if not (self.in_step and isinstance(target := node.targets[0], ast.Subscript)):
            return node
        array, index, value = map(ast.unparse, (target.value, target.slice, node.value))
        return ast.parse(f"{array} = {array}.at[{index}].set({value})").body


def capped_while(cond_fun, body_fun, init, cap):
    """A while loop of at most ``cap`` steps as a scan, which JAX can differentiate in reverse mode."""

    def step(state, _):
        return jax.lax.cond(cond_fun(state), body_fun, lambda state: state, state), None

    return jax.lax.scan(step, init, length=cap)[0]


def with_forward_gradient(loss):
    """The loss, with a gradient that comes from forward mode, and so passes through ``lax.while_loop``."""

    def forward(p, *data):
        gradient, value = jax.jacfwd(lambda p: (loss(p, *data),) * 2, has_aux=True)(p)
        return value, (gradient, [None] * len(data))

    def backward(saved, g):
        gradient, for_data = saved
        return jax.tree.map(lambda x: g * x, gradient), *for_data

    wrapped = jax.custom_vjp(lambda p, *data: loss(p, *data))
    wrapped.defvjp(forward, backward)
    return wrapped


def translated(module, hoist=False, unroll=1, forward=False, rewritten=False, cap=None, tangents=False):
    """A copy of the module whose functions are JAX functions. The options choose among equal forms.

    A loss with a while loop needs a ``cap`` on its steps, or its gradient from ``tangents``.
    """

    def while_loop(cond_fun, body_fun, init, *, max_steps=None):
        if cap:
            return capped_while(cond_fun, body_fun, init, cap)
        return jax.lax.while_loop(cond_fun, body_fun, init)

    def scan(step, init, xs=None, *, steps=None):
        if hoist and xs is not None:
            return hoisted_scan(step, init, xs, steps, unroll)
        return jax.lax.scan(step, init, xs, steps, unroll=unroll)

    copy = ModuleType(module.__name__)
    copy.__package__ = module.__package__
    copy.lg = SimpleNamespace(
        scan=scan,
        while_loop=while_loop,
        jacfwd=jax.jacfwd,
        logsumexp=logsumexp,
        cross_entropy=cross_entropy,
        take=partial(jnp.take, axis=0),
        jacobian=jax.jacfwd if forward else jax.jacrev,
        solve_triangular=jax.scipy.linalg.solve_triangular,
        stop_gradient=jax.lax.stop_gradient,
        **{name: getattr(jax, name) for name in ("vmap", "jvp", "custom_vjp", "random")},
        **{name: getattr(jax.nn, name) for name in ("sigmoid", "softplus", "softmax", "log_softmax")},
    )
    exec(
        compile(Functional().visit(ast.parse(inspect.getsource(module))), module.__file__, "exec"), vars(copy)
    )
    copy.np, copy.special = jnp, jax.scipy.special  # only now, so that its constants are NumPy's
    for name, value in list(vars(copy).items()):
        if rewritten and name in REWRITTEN:
            setattr(copy, name, REWRITTEN[name])
        elif inspect.isfunction(value) and value.__globals__ is not vars(copy):  # imported from its neighbour
            setattr(copy, name, getattr(translated(sys.modules[value.__module__], hoist, unroll), name))
    if tangents:
        copy.loss = with_forward_gradient(copy.loss)
    return copy
