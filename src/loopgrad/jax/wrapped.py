"""``wrap``: a function written for loopgrad, as one differentiable operation of JAX's.

``jitted.staging`` traces the function on stand-ins for JAX's arrays, and gives a ``Closed`` program: flat
arrays in, flat arrays out, one native call. Two levels then show that program to JAX: ``_run_with_vjp`` gives
it a derivative, and ``_run`` makes it a call from XLA (``native_call.py``) that can be batched.

This module also registers every layer as a JAX pytree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from loopgrad.graph.core import Node
from loopgrad.jax.native_call import buffer_type, jax_has, native_call
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import static_arguments
from loopgrad.jitted.staging import Staging
from loopgrad.nn.layer import Layer, flatten_layer, unflatten_layer
from loopgrad.pytree import PyTree

Operand = jax.Array | np.ndarray
"""What JAX takes as an array. A ``jax.Array`` may be one of its tracers."""


def wrap(
    f: Callable[..., PyTree],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> "Wrapped":
    """Turns a function of NumPy arrays into one that works under ``jax.jit``, ``jax.grad`` and ``jax.vmap``.

    ``f`` is traced and compiled as by ``lg.jit``, and NumPy's rules for types hold inside it. Unless JAX's
    x64 mode is on, its arguments and results are narrowed to 32 bits.

    Args:
        f: Takes and returns pytrees of NumPy arrays.
        static_argnums: The positions of arguments that ``f`` needs as Python values, as in ``lg.jit``.
        static_argnames: The names of such arguments.

    Returns:
        A function with the arguments and results of ``f``, with JAX's arrays in place of NumPy's. It has
        reverse-mode derivatives of any order.

    Raises:
        TypeError: If ``f`` is not callable; or on a call, for bfloat16, JAX's keys or forward mode.

    Examples:
        >>> import jax, loopgrad.jax
        >>> energy = loopgrad.jax.wrap(lambda x: np.sum(x**2))
        >>> jax.grad(energy)(jax.numpy.array([1.0, 2.0]))
        Array([2., 4.], dtype=float32)
    """
    return Wrapped(f, static_arguments("wrap", f, static_argnums, static_argnames))


class Wrapped(Staging):
    """The function of JAX's arrays that ``wrap`` returns."""

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Finds or traces the program for these JAX arrays, and runs it as one differentiable operation.

        Its results are narrowed to types that JAX has. Inputs of other types travel as raw 32-bit words.
        """
        staged, leaves = self.stage(args, kwargs, _stand_in)
        program = staged.function.cast(tuple(_jax_dtype(y.dtype) for y in staged.function.outputs))
        operands = [
            jax.numpy.asarray(leaf) if jax_has(node.dtype) else _encode(np.array(leaf, node.dtype))
            for leaf, node in zip(leaves, program.inputs)
        ]
        return staged.unflatten(_run_with_vjp(program, operands), jax.numpy.asarray)


def _stand_in(leaf: object) -> object:
    """For tracing, zeros with an array's shape and type, since a JAX tracer has no values. They take no
    memory. Any other leaf is returned as it is."""
    if not isinstance(leaf, jax.Array | np.ndarray):
        return leaf
    if not isinstance(leaf.dtype, np.dtype) or leaf.dtype.kind not in "biufc":
        advice = "make a key with lg.random.key" if "key" in str(leaf.dtype) else "cast it to float32"
        raise TypeError(f"loopgrad cannot compute in {leaf.dtype}; {advice}")
    return np.broadcast_to(np.zeros((), _jax_dtype(leaf.dtype)), leaf.shape)


# Without x64, JAX has no 64-bit types. But a program's residuals (the intermediate values that its backward
# pass reads) and its Python numbers may need them. Those pass through JAX as raw 32-bit words.


def _jax_dtype(dtype: np.dtype) -> np.dtype:
    """The type that JAX would store this one in: without x64, float32 for float64."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _encode(x: np.ndarray) -> np.ndarray:
    """The array itself if JAX has its type, and otherwise its bits, along a new last axis of uint32.

    Without x64, JAX would round a 64-bit residual to 32 bits. As raw words it passes through unchanged.
    """
    return x if jax_has(x.dtype) else x[..., None].view(np.uint32)


def _decode(x: Operand, node: Node) -> np.ndarray:
    """Turns an array from JAX into the NumPy array for this node, rejoining 32-bit words if it was split.

    Without x64, values of 64 bits pass through JAX as raw words; see ``_encode``.
    """
    return np.asarray(x) if jax_has(node.dtype) else np.ascontiguousarray(x).view(node.dtype)[..., 0]


def _run_on_host(program: Closed, *args: Operand) -> list[np.ndarray]:
    """Runs the compiled program on arrays that have values, without XLA.

    Types that JAX lacks, such as float64 without x64, come in and go out as raw 32-bit words.
    """
    return [_encode(y) for y in program(*map(_decode, args, program.inputs))]


def _any_traced(args: Sequence[Operand]) -> bool:
    """Whether JAX is tracing any argument. If not, the program can be run at once, without XLA."""
    return any(isinstance(x, jax.core.Tracer) for x in args)


def _constants(program: Closed) -> list[np.ndarray]:
    """The values that a program closed over, in the shapes of its first inputs."""
    return [x.reshape(node.shape) for x, node in zip(program.constants, program.graph.inputs)]


# A primitive, so that a program is compiled only if XLA is to run it. JAX also traces calls that it then
# replaces, such as the unbatched one under vmap.
_CALL = Primitive("loopgrad_call")
_CALL.multiple_results = True


@_CALL.def_abstract_eval
def _result_types(*args: object, program: Closed) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in map(buffer_type, program.outputs)]


@_CALL.def_impl
def _call_eagerly(*args: jax.Array, program: Closed) -> list[jax.Array]:
    return jax.device_put(_run_on_host(program, *args[len(program.constants) :]))


def _call_from_xla(*args: jax.Array, program: Closed) -> list[jax.Array]:
    return native_call(program.graph)(*args)


mlir.register_lowering(_CALL, mlir.lower_fun(_call_from_xla, multiple_results=True), platform="cpu")


def _run(program: Closed, args: Sequence[Operand]) -> list[jax.Array]:
    """Calls a program in a way that ``jax.jit`` and ``jax.vmap`` can follow. Its derivative is zero."""
    if not _any_traced(args):
        return jax.device_put(_run_on_host(program, *args))

    @jax.custom_batching.custom_vmap
    def call(*args: jax.Array) -> list[jax.Array]:
        return list(_CALL.bind(*map(_encode, _constants(program)), *args, program=program))

    @call.def_vmap
    def batched(size: int, is_mapped: Sequence[bool], *args: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        """One call of the program under ``lg.vmap``, whose results all have the new axis."""
        return _run(program.vmap(tuple(is_mapped), size), args), [True] * len(program.outputs)

    return call(*jax.lax.stop_gradient(list(args)))


def _run_with_vjp(
    program: Closed, args: Sequence[Operand], known_results: list[jax.Array] | None = None
) -> list[jax.Array]:
    """Calls a program in a way that ``jax.grad`` can follow too.

    Given ``known_results``, it runs nothing: it returns those, with the program's derivative attached.
    """
    if not _any_traced(args):
        return _run(program, args) if known_results is None else list(known_results)
    return _custom_vjp_call(program, list(args), known_results)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _custom_vjp_call(
    program: Closed, args: list[Operand], known_results: list[jax.Array] | None
) -> list[jax.Array]:
    """``_run_with_vjp`` on tracers. To differentiate it, JAX calls ``_forward`` and ``_backward``."""
    return _run(program, args) if known_results is None else list(known_results)


@jax.tree_util.register_static
class _NeedsGrad(tuple[bool, ...]):
    """Whether each argument needs a gradient. As a static pytree, its flags stay Python's under tracing."""


class _Saved(NamedTuple):
    """What ``_forward`` hands to ``_backward``."""

    needs_grad: _NeedsGrad
    args: list[jax.Array]
    residuals: list[jax.Array]


def _forward(
    program: Closed, primals: list[jax.custom_derivatives.CustomVJPPrimal], known_results: object
) -> tuple[list[jax.Array], _Saved]:
    """The forward pass: the program's results, and what its backward pass needs."""
    args = [x.value for x in primals]
    needs_grad = _NeedsGrad(x.perturbed and jax.numpy.issubdtype(x.value.dtype, np.inexact) for x in primals)
    vjp = program.vjp(tuple(needs_grad))
    outputs = _run(vjp.forward, args)
    # Attaching a derivative, here and in _backward, costs nothing until a second derivative is taken.
    results = _run_with_vjp(program, args, known_results=outputs[: len(program.outputs)])
    return results, _Saved(needs_grad, args, [outputs[i] for i in vjp.residuals])


def _backward(
    program: Closed, saved: _Saved, cotangents: list[jax.Array]
) -> tuple[list[jax.Array | None], None]:
    """The backward pass: each argument's gradient or None, and None for ``known_results``.

    JAX's complex cotangents are the conjugates of ours, so they are conjugated on the way in and out.
    """
    vjp = program.vjp(tuple(saved.needs_grad))
    seeds = []
    for i in vjp.seeded:
        g = cotangents[i]
        is_zero = isinstance(g, jax.custom_derivatives.SymbolicZero)
        seeds.append(jax.numpy.zeros(g.shape, g.dtype) if is_zero else jax.numpy.conj(g))
    by_position = {}
    if vjp.reached:
        gradients = _run(vjp.backward, saved.args + saved.residuals + seeds)
        gradients = _run_with_vjp(vjp.whole, saved.args + seeds, known_results=gradients)
        by_position = dict(zip(vjp.reached, map(jax.numpy.conj, gradients)))
    return [by_position.get(i) for i in range(len(saved.args))], None


_custom_vjp_call.defvjp(_forward, _backward, symbolic_zeros=True)


def _register_pytree(layer_class: type[Layer]) -> None:
    """Tells JAX that a layer's children are its weight fields."""

    def flatten(layer: Layer) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], Any]:
        weights, fixed_part, names = flatten_layer(layer)
        return [(jax.tree_util.GetAttrKey(name), w) for name, w in zip(names, weights)], fixed_part

    jax.tree_util.register_pytree_with_keys(layer_class, flatten, unflatten_layer)


def _all_subclasses(base: type[Layer]) -> set[type[Layer]]:
    """Every class below ``base``, so that layers defined before this import are registered with JAX too."""
    found = set()
    for child in base.__subclasses__():
        found |= {child, *_all_subclasses(child)}
    return found


for _layer_class in _all_subclasses(Layer):
    _register_pytree(_layer_class)
Layer.observers.append(_register_pytree)  # for the classes that are defined later
