"""The public function ``explain``.

It imports the rest on its first call, to keep ``import loopgrad`` quick.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from loopgrad.pytree import PyTree

if TYPE_CHECKING:
    from loopgrad.show.work import Work


def explain(f: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> "Work":
    """Run a function forward and backward, and keep every value and gradient for display.

    Every number among the arguments is differentiated, integers as float64. Integers that ``f`` needs as
    integers (a class, ids, a count) are found by trial, in which case ``f`` runs more than once. To keep any
    other value from being differentiated, close over it.

    Args:
        f: A function that returns one real number, or a pair ``(number, aux)``. It may call ``scan`` and
            layers.
        *args: The arguments of ``f``: numbers, arrays, layers, or pytrees (nested lists, tuples and dicts) of
            them.
        **kwargs: Its keyword arguments, which are treated in the same way. Unless ``f`` can take them,
            ``worksheet``, ``digits`` and ``language`` ("en" or "ko") are instead the defaults for all outputs
            of the result.

    Returns:
        A ``Work``. It maps the names in ``f`` to values and gradients, prints as a table, and gives the
        circuit as a picture and the chain rule as text, LaTeX or a page.

    Raises:
        TypeError: If ``f`` does not return one real number, or an argument is already traced by ``grad``,
            ``jit`` or ``scan``.
        TracingError: If ``f`` would lose a gradient, as ``math.exp(x)`` does. This holds for ``x=3`` as for
            ``x=3.0``. Only integer arrays after the first argument are then taken as plain data.

    Examples:
        >>> def f(x, y, z):
        ...     p = x + y
        ...     return p * z
        >>> work = lg.explain(f, x=3, y=-1, z=4)
        >>> print(work.value, work["p"].value, work["p"].grad)
        8.0 2.0 4.0
    """
    from loopgrad.show.running import by_name
    from loopgrad.show.settings import split_off
    from loopgrad.show.work import Work

    settings, kwargs = split_off(f, kwargs)
    return Work(*by_name(f, args, kwargs), settings=settings, name=getattr(f, "__name__", None))
