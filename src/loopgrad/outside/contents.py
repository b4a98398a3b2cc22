"""The looks that cover all that a built-in object holds, apart from its named attributes.

When an object escapes, compiled code may get it and read it whole: ``sum(items)`` reads every entry of a
list, and ``np.exp(table)`` every number of an array. ``objects`` takes these looks to account for that.

A *look* is an expression that can be evaluated again later, in which ``{0}`` is the object and ``{1}`` a key.
An object *escapes* when the traced code may do anything with it. An *atom* is an immutable value.
"""

import collections
import contextvars
import gc
import operator
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType, GeneratorType, MappingProxyType
from typing import Any

import numpy as np

from loopgrad.outside.hidden_state import has_hidden_state
from loopgrad.outside.reads import LINK, Kind, Look, cached_results
from loopgrad.outside.snapshots import Entries, is_atom
from loopgrad.outside.trust import CACHED_FUNCTION, DICT_VIEWS, is_a, is_in_its_module, is_pure

FEW = 16  # entries of a container that are each checked by a look of their own
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
ENTRY = "{0}.get({1}, MISSING)"


def looks_into(x: Any, few: int = FEW) -> list[Look]:
    """The looks that cover the contents of ``x``. There are none for an ordinary instance.

    A container with more than ``few`` entries gets one look for all of them, which compares their identities.
    """
    if is_a(x, np.ndarray):
        if not x.dtype.hasobject:
            return [Look(Kind.CONTENTS, "{0}")]
        entries = _looks_into_sequence(x.flat, "{0}.flat", "{0}.flat[{1}]", few)
        return [Look(Kind.STATE, "{0}.shape"), *entries]
    if is_a(x, dict):
        return _looks_into_dict(x, few)
    for kind in COLLECTIONS:
        if is_a(x, kind):
            return _looks_into_collection(x, few)
    if is_a(x, (MappingProxyType, *DICT_VIEWS)):
        return _links(gc.get_referents(x))
    if is_a(x, (operator.itemgetter, operator.methodcaller)):
        return _links(held for held in gc.get_referents(x) if not is_a(held, type))
    if is_a(x, slice):
        return _links([x.start, x.stop, x.step])
    if is_a(x, np.ufunc):  # np.frompyfunc makes one round a Python function
        return _links(held for held in gc.get_referents(x) if callable(held))
    if is_a(x, contextvars.ContextVar):
        return [Look(Kind.OBJECT, "attempt({0}.get)")]
    if is_a(x, weakref.ref):
        return [Look(Kind.OBJECT, "{0}()")]
    if type(x) is CACHED_FUNCTION and not (is_pure(getattr(x, "__module__", None)) and is_in_its_module(x)):
        state = Look(Kind.STATE, "({0}.cache_info()[1:], Entries(cached_results({0})))")
        return [state, *_links(cached_results(x), suffix="()")]
    if has_hidden_state(x):
        return [Look(Kind.STATE, "hidden_state({0})"), *_links(_sources_of(x))]
    return []


def _links(objects: Iterable[object], suffix: str = "") -> list[Look]:
    """Looks that lead to objects which the holder keeps for good, but which no attribute or key gives.

    They only let those objects be followed in turn. Atoms cannot change, and are left out.
    """
    return [Look(Kind.OBJECT, LINK, x, suffix) for x in objects if not is_atom(x)]


def _sources_of(x: object) -> list[object]:
    """The generators and functions that an iterator such as ``map(f, generator)`` runs when it advances."""
    if not is_a(x, Iterator):
        return []
    held = [y for part in gc.get_referents(x) for y in (part if type(part) is tuple else [part])]
    return [y for y in held if is_a(y, GeneratorType | FunctionType)]


def _looks_into_dict(x: dict[object, object], few: int) -> list[Look]:
    """Looks at a dict's keys, in order, and at its values. A long dict's plain data share one look."""
    # The methods of dict itself are used, since those of a subclass are Python code that is followed anyway.
    keys = list(dict.keys(x))
    in_order = "{0}" if is_a(x, collections.OrderedDict) else "dict.keys({0})"
    if all(type(key) is str for key in keys):
        looks = [Look(Kind.STRUCTURE, f"tuple({in_order})")]
    else:  # == would take the keys 1, 1.0 and True for the same
        looks = [Look(Kind.STRUCTURE, f"Entries({in_order})"), *_links(keys, suffix="'s key")]
    if len(keys) > few:
        looks.append(Look(Kind.ENTRIES, "Entries(dict.values({0}))"))
        keys = [keys[position] for position in Entries(dict.values(x)).others]
    expression = ENTRY if type(x) is dict else "dict.get({0}, {1}, MISSING)"
    for key in keys:
        looks.append(Look(Kind.OBJECT, expression, key, f"[{key!r:.40}]" if is_atom(key) else "[...]"))
    if is_a(x, collections.defaultdict):
        looks.append(Look(Kind.OBJECT, "{0}.default_factory", suffix=".default_factory"))
    return looks


def _looks_into_collection(x: Any, few: int) -> list[Look]:
    """Looks at the entries of a list, tuple, set or deque. A list's or tuple's overrides are bypassed."""
    if type(x) in (list, tuple):
        return _looks_into_sequence(x, "{0}", "{0}[{1}]", few)
    for kind in (list, tuple):  # past whatever a subclass has overridden
        if is_a(x, kind):
            whole = f"{kind.__name__}.__getitem__({{0}}, slice(None))"
            return _looks_into_sequence(kind.__getitem__(x, slice(None)), whole, whole + "[{1}]", few)
    return _looks_into_sequence(x, "{0}", "tuple({0})[{1}]", few)


def _looks_into_sequence(entries: Any, whole: str, one: str, few: int) -> list[Look]:
    """Looks at ``entries``, for which ``whole`` is the expression, and ``one`` that of a single entry.

    A short sequence gets a look for its length and one for each entry. A long one's plain data share one
    look, which is quicker to check.
    """
    if len(entries) > few:
        summary, positions = Look(Kind.ENTRIES, f"Entries({whole})"), Entries(entries).others
    else:
        summary, positions = Look(Kind.STRUCTURE, f"len({whole})"), list(range(len(entries)))
    return [summary, *[Look(Kind.OBJECT, one, position, f"[{position}]") for position in positions]]
