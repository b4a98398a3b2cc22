"""``jit``, which stands in for ``jax.jit``, and ``report``, which says what it did with each loop.

``jit`` is ``jax.jit`` of a function that traces the user's, marks its loops as regions (``region.py``), and
replays the result. Everything else, from caching to donation, is JAX's own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from loopgrad.jax.offload import LoopReport, offload
from loopgrad.jax.region import Warned, mark_loops
from loopgrad.pytree import PyTree


def jit(
    f: Callable[..., PyTree] | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    **options: Any,
) -> Callable[..., PyTree]:
    """Compile a JAX function as ``jax.jit`` does, with its scans run by loopgrad.

    The function needs no change, and its results are those of ``jax.jit``, to rounding. All derivatives are
    JAX's own, and their loops are compiled too, whether ``jax.grad`` is applied inside or outside. What
    loopgrad cannot compile stays in XLA, as does everything on a GPU.

    Args:
        f: A function written in JAX. Without it, the result is a decorator with these options.
        static_argnums: The positions of arguments that ``f`` needs as Python values, as in ``jax.jit``.
        static_argnames: The names of such arguments.
        **options: Any other options of ``jax.jit``, such as ``donate_argnums``.

    Returns:
        A function that ``jax.jit`` has made. It works under ``jax.jit``, ``jax.grad``, ``jax.jvp`` and
        ``jax.vmap``, and inside ``lax`` loops.

    Warns:
        RuntimeWarning: Once for each loop that stays in XLA, with its line and the reason.

    Examples:
        >>> import jax, loopgrad.jax
        >>> @loopgrad.jax.jit
        ... def savings(rate, deposits):
        ...     return jax.lax.scan(lambda total, x: (total * rate + x, None), 0.0, deposits)[0]
        >>> print(*jax.value_and_grad(savings)(2.0, jax.numpy.ones(3)))
        7.0 5.0
    """
    if f is None:
        return functools.partial(
            jit, static_argnums=static_argnums, static_argnames=static_argnames, **options
        )
    if not callable(f):
        raise TypeError(f"jit needs a function, not {type(f).__name__}")
    warned = Warned()

    @functools.wraps(f, updated=())
    def marked(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if jax.config.values["jax_disable_jit"]:
            return f(*args, **kwargs)
        jaxpr, leaves, structure = _trace(f, args, kwargs)
        return jax.tree.unflatten(structure, jaxpr_as_fun(mark_loops(jaxpr, warned))(*leaves))

    return jax.jit(marked, static_argnums=static_argnums, static_argnames=static_argnames, **options)


def _is_traced(argument: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(argument))


def _trace(
    f: Callable[..., PyTree], args: Sequence[PyTree], kwargs: dict[str, PyTree]
) -> tuple[ClosedJaxpr, list[jax.Array], jax.tree_util.PyTreeDef]:
    """The jaxpr of a call, the leaves of the arguments that it takes, and the structure of its result.

    The dynamic arguments are rebuilt inside the new trace, since Flax lets a module change only in the trace
    that made it. Static arguments are passed as they are.
    """
    given: dict[int | str, PyTree] = dict([*enumerate(args), *kwargs.items()])
    names = [name for name, argument in given.items() if _is_traced(argument)]
    leaves, argument_structure = jax.tree.flatten([given[name] for name in names])
    structures = []

    @functools.wraps(f, updated=())
    def flat(*leaves: jax.Array) -> list[jax.Array]:
        own = given | dict(zip(names, jax.tree.unflatten(argument_structure, leaves)))
        result = f(*[own[i] for i in range(len(args))], **{name: own[name] for name in kwargs})
        results, structure = jax.tree.flatten(result)
        structures.append(structure)
        return results

    del flat.__wrapped__  # it has the name of `f`, for JAX's error messages, but not its signature
    return jax.make_jaxpr(flat)(*leaves), leaves, structures[0]


class Report(tuple[LoopReport, ...]):
    """A ``LoopReport`` for each loop of a program, in order. It prints as one line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "this program has no loops"


def report(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> Report:
    """Say which loops of a JAX function loopgrad takes, and why the others stay in XLA.

    The loops are compiled, but nothing is run.

    Args:
        f: A function that ``jit`` has made, or any other JAX function, which is treated as ``jit`` would.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Returns:
        A tuple with a ``LoopReport`` for each loop, which prints as one line for each. A loop inside one that
        loopgrad takes has no entry of its own.

    Examples:
        >>> import jax, loopgrad.jax
        >>> def last(xs):
        ...     return jax.lax.scan(lambda h, x: (h / 2 + x, None), 0.0, xs)[0]
        >>> (loop,) = loopgrad.jax.report(last, jax.numpy.ones(50))
        >>> loop.kind, loop.steps, loop.reason
        ('scan', 50, None)
    """
    # By the exact type, since what `jax.grad` makes of a jitted function may copy that function's `trace`.
    jitted: Any = f if type(f) is type(jax.jit(abs)) else jax.jit(f)
    return Report(offload(jitted.trace(*args, **kwargs).jaxpr)[1])
