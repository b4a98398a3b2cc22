"""Finding the random generators that a step can reach, to see whether tracing it moves one."""

import functools
import gc
import inspect
import random
from types import CodeType
from typing import Any

import numpy as np

DEPTH, BREADTH = 5, 1000  # references followed from the step, and objects looked at for each


def generators(step: Any) -> list[Any]:
    """The global generators count only where code mentions them, since other threads may be using them."""
    found, level = [], [step]
    for _ in range(DEPTH):
        level = list({id(x): x for x in level}.values())[:BREADTH]
        found += [x for x in level if x is np.random or x is random or isinstance(x, _KINDS)]
        level = [inner for x in level for inner in _references(x)]
    return [x for x in found if not isinstance(x, random.SystemRandom)]


_KINDS = (np.random.Generator, np.random.RandomState, random.Random)


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *[name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c)]]


def _references(x: Any) -> list[Any]:
    if inspect.isfunction(x):
        names = _names(x.__code__)
        cells = [value for cell in x.__closure__ or () for value in gc.get_referents(cell)]
        defaults = [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
        return [*cells, *defaults, *map(x.__globals__.get, names), *[np.random] * ("random" in names)]
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, dict | list | tuple):
        return list(x.values() if isinstance(x, dict) else x)[:100]
    if inspect.isroutine(x):  # a bound method, such as rng.normal
        return [getattr(x, "__self__", None), getattr(x, "__func__", None)]
    if inspect.ismodule(x) or inspect.isclass(x):
        return []
    return [*getattr(x, "__dict__", {}).values(), vars(type(x)).get("__call__")]


def states(found: list[Any]) -> list[Any]:
    return list(map(_state, found))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return [np.asarray(part).tobytes() for part in generator.get_state()]
    return generator.getstate()
