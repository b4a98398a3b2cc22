"""loopgrad inside JAX. Importing this also makes every layer a JAX pytree, so that Optax can update it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad.graph.core import Node
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import static_arguments
from loopgrad.jitted.staging import Staging
from loopgrad.nn.layer import Layer, flatten_layer, unflatten_layer
from loopgrad.runtime.extras import require

if TYPE_CHECKING:
    import jax
else:
    jax = require("jax", "jax")

__all__ = ["wrap"]


def wrap(
    f: Callable[..., Any], static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> "Wrapped":
    """``f``, a function of nests of NumPy arrays, as one that JAX can stage, differentiate and batch.

    ``f`` is traced and compiled as ``lg.jit`` would, and the static arguments mean the same.
    """
    return Wrapped(f, static_arguments("wrap", f, static_argnums, static_argnames))


class Wrapped(Staging):
    """What ``wrap`` gives."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        staged, values = self.stage(args, kwargs, _stand_in)
        function = staged.function.cast(tuple(_narrowed(y.dtype) for y in staged.function.outputs))
        operands = [
            jax.numpy.asarray(x) if _fits(node) else _encoded(np.array(x, node.dtype))
            for x, node in zip(values, function.inputs)
        ]
        return staged.nested(_apply(function, operands), jax.numpy.asarray)


def _stand_in(x: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray):
        return x
    if not isinstance(x.dtype, np.dtype) or x.dtype.kind not in "biufc":
        advice = "make a key with lg.random.key" if "key" in str(x.dtype) else "cast it to float32"
        raise TypeError(f"loopgrad cannot compute in {x.dtype}; {advice}")
    return np.broadcast_to(np.zeros((), _narrowed(x.dtype)), x.shape)


def _narrowed(dtype: np.dtype) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _fits(x: Any) -> bool:
    """Whether JAX has its type. Without x64, Python's numbers and wide residuals travel as 32-bit words."""
    return _narrowed(x.dtype) == x.dtype


def _encoded(x: np.ndarray) -> np.ndarray:
    return x if _fits(x) else x[..., None].view(np.uint32)


def _decoded(x: Any, like: Node) -> np.ndarray:
    return np.asarray(x) if _fits(like) else np.ascontiguousarray(x).view(like.dtype)[..., 0]


def _on_host(function: Closed, *args: Any) -> list[np.ndarray]:
    return [_encoded(y) for y in function(*map(_decoded, args, function.inputs))]


def _run(function: Closed, args: Sequence[Any]) -> list[Any]:
    """One native call, which JAX can stage and batch, but not differentiate."""
    if not any(isinstance(x, jax.core.Tracer) for x in args):
        return jax.device_put(_on_host(function, *args))
    results = [
        jax.ShapeDtypeStruct(y.shape, y.dtype)
        if _fits(y)
        else jax.ShapeDtypeStruct((*y.shape, y.dtype.itemsize // 4), np.uint32)
        for y in function.outputs
    ]

    @jax.custom_batching.custom_vmap
    def call(*args: Any) -> list[Any]:
        return jax.pure_callback(partial(_on_host, function), results, *args)

    @call.def_vmap
    def batched(size: int, mapped: Sequence[bool], *args: Any) -> tuple[list[Any], list[bool]]:
        return _run(function.vmap(tuple(mapped), size), args), [True] * len(results)

    return call(*jax.lax.stop_gradient(list(args)))


def _apply(function: Closed, args: Sequence[Any], known: Sequence[Any] | None = None) -> list[Any]:
    """``function(*args)``, with its derivative. Results that are ``known`` are not computed again."""
    if not any(isinstance(x, jax.core.Tracer) for x in args):
        return _run(function, args) if known is None else list(known)
    return _differentiable(function, list(args), known)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(function: Closed, args: list[Any], known: Any) -> list[Any]:
    return _run(function, args) if known is None else list(known)


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Passes among the residuals as it is."""


def _forward(function: Closed, given: list[Any], known: Any) -> tuple[list[Any], Any]:
    args = [x.value for x in given]
    wanted = _Wanted(x.perturbed and jax.numpy.issubdtype(x.value.dtype, np.inexact) for x in given)
    vjp = function.vjp(tuple(wanted))
    outputs = _run(vjp.forward, args)
    # These two calls of _apply cost nothing until a second derivative is taken.
    results = _apply(function, args, outputs[: len(function.outputs)])
    return results, (wanted, args, [outputs[i] for i in vjp.residuals])


def _backward(function: Closed, saved: Any, gs: list[Any]) -> tuple[list[Any], None]:
    wanted, args, residuals = saved
    vjp = function.vjp(tuple(wanted))
    zero = jax.custom_derivatives.SymbolicZero
    conj = jax.numpy.conj  # JAX's complex cotangents are the conjugates of ours
    seeds = [
        jax.numpy.zeros(g.shape, g.dtype) if type(g) is zero else conj(g) for g in (gs[i] for i in vjp.seeded)
    ]
    found = (
        _apply(vjp.whole, args + seeds, _run(vjp.backward, args + residuals + seeds)) if vjp.reached else []
    )
    grads = dict(zip(vjp.reached, map(conj, found)))
    return [grads.get(i) for i in range(len(args))], None


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _register(kind: type[Layer]) -> None:
    def flatten(layer: Layer) -> tuple[list[Any], Any]:
        weights, frame, names = flatten_layer(layer)
        return [(jax.tree_util.GetAttrKey(name), w) for name, w in zip(names, weights)], frame

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten_layer)


def _subclasses(kind: type[Layer]) -> set[type[Layer]]:
    return {found for child in kind.__subclasses__() for found in (child, *_subclasses(child))}


for _kind in _subclasses(Layer):
    _register(_kind)
Layer.observers.append(_register)
