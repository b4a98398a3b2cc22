"""``explain``. What it needs is loaded on the first call, so that ``import loopgrad`` stays quick."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopgrad.show.work import Work


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Work":
    """Run ``f`` forward and backward, and keep the work. ``f`` returns one number, or ``(number, aux)``.

    Every number among the arguments is differentiated, but for whole numbers that serve as indices or counts.
    """
    from loopgrad.show.running import by_name
    from loopgrad.show.work import Work

    name = getattr(f, "__name__", "<lambda>").replace("<lambda>", "a function")
    return Work(*by_name(f, args, kwargs), title=f"The gradient of {name}")
