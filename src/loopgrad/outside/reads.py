"""A ``Read``: one look at an outside object, which can be taken again to see whether it has changed.

A look is a short Python expression such as ``getattr({0}, {1}, MISSING)``, where ``{0}`` is the object and
``{1}`` a key. Keeping it as text lets ``guards`` paste many looks into one function with no calls between.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from loopgrad.outside.hidden_state import hidden_state
from loopgrad.outside.snapshots import MISSING, Contents, Entries, same
from loopgrad.outside.trust import is_a


class Kind(Enum):
    """What a look gives. All but an OBJECT describe the holder, and are compared by ``==``."""

    OBJECT = auto()  # an object that the holder has, compared by identity, or by value if it is an atom
    STRUCTURE = auto()  # which objects the holder has: its type, its keys, or how many entries
    STATE = auto()  # any other fact about the holder, such as an array's shape or a generator's state
    CONTENTS = auto()  # the bits of an array
    ENTRIES = auto()  # the entries of a long container
    APPENDED = auto()  # the length of a list whose ``append`` is called, which tells a change but is no input


class Look(NamedTuple):
    """How to look at an object. ``suffix`` is how the user would write that, such as ``[3]``."""

    kind: Kind
    expression: str
    key: object = None
    suffix: str = ""


LINK = "{1}"
"""The expression for an object that the holder keeps for good, and that no attribute gives."""


def attempt(f: Callable[..., Any], *args: object) -> Any:
    """``f(*args)``, or MISSING if that fails, as it does for an empty cell or slot."""
    try:
        return f(*args)
    except Exception:
        return MISSING


def cached_results(function: Any) -> list[object]:
    """The results that a function under ``functools.lru_cache`` holds, and so may return without running.

    The cache has no public way to list them, but it must show them to the garbage collector. The list also
    has the cache's keys and the plain function, which does no harm.
    """
    _, _, most, count = function.cache_info()
    results: list[object] = []
    for held in gc.get_referents(function):
        if held is vars(function) or is_a(held, type):
            continue
        if type(held) is not dict or len(held) != count:
            results.append(held)
        elif most is None:  # an unbounded cache's table maps arguments to results
            results += held.values()
        elif not any(type(link).__name__ == "_lru_list_elem" for link in held.values()):
            results.append(held)  # a result, and not a bounded cache's table of links
    return sorted(results, key=id)


NAMES: dict[str, object] = {
    "MISSING": MISSING,
    "Entries": Entries,
    "attempt": attempt,
    "cached_results": cached_results,
    "hidden_state": hidden_state,
    "same": same,
}
"""The names that the expressions may use."""


@cache
def _as_function(expression: str) -> Callable[[object, object], object]:
    """Compiles a look's expression into a function of the object and the key, once for each expression."""
    return eval(f"lambda x, key: {expression.format('x', 'key')}", dict(NAMES))


def look_at(x: object, look: Look) -> Any:
    """What ``look`` gives for ``x`` now."""
    return attempt(_as_function(look.expression), x, look.key)


@dataclass(eq=False, slots=True)
class Read:
    """What one look gave, before the traced function could change it.

    Reads form a tree: ``config.sizes["h"]`` is a read of the read of ``sizes``, of the read of ``config``.
    A *root* has no holder. It is an object that we start from, such as the function or its globals.
    """

    holder: "Read | None"
    look: Look
    value: Any
    name: str
    """As the user would write it."""

    @classmethod
    def take(cls, holder: "Read", look: Look) -> "Read":
        """Look at the object that ``holder`` gave."""
        value = look_at(holder.value, look)
        if look.kind is Kind.CONTENTS:
            value = Contents(value)
        return cls(holder, look, value, holder.name + look.suffix)

    def now(self) -> Any:
        """What the same look gives at present."""
        return self.value if self.holder is None else look_at(self.holder.value, self.look)

    def is_unchanged(self) -> bool:
        """Whether the look still gives what it gave. If not, there was a side effect, or a trace is stale."""
        now = self.now()
        if self.look.kind is Kind.OBJECT or now is MISSING:
            return same(now, self.value)
        return bool(self.value == now)
