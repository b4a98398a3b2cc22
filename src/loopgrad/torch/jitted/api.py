"""The public functions ``jit`` and ``report``."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from loopgrad.torch.jitted.function import JittedFunction, Outcome
from loopgrad.torch.jitted.module import JittedModule, twin_of

Jittable = TypeVar("Jittable", bound=Callable[..., Any])


def jit(f: Jittable) -> Jittable:
    """Compiles a PyTorch module or function that has a Python loop over time.

    The result gives the outputs, gradients, buffer updates and random draws of ``f``, to rounding. The first
    call records what ``f`` does, and turns each loop into a scan. Later calls are one native call forward and
    one backward.

    ``f`` is recorded again for other shapes or types, and whenever something else that it read has changed,
    such as an attribute, a global or ``training``. What cannot be compiled, and any tensor on a GPU, runs in
    PyTorch as before, with one warning that names the line and the cause.

    Args:
        f: A ``torch.nn.Module``, a function or a method. Its tensors may lie in any pytree or dataclass.

    Returns:
        For a module, a module that shares its parameters, buffers, hooks and attributes, and has the same
        methods and ``state_dict`` keys. For a function, a function.

    Raises:
        TypeError: If ``f`` cannot be called, or is a class.

    Examples:
        >>> import torch, loopgrad.torch
        >>> @loopgrad.torch.jit
        ... def smooth(rate, ys):
        ...     level = ys[0]
        ...     for y in ys:
        ...         level = level + rate * (y - level)
        ...     return level
        >>> rate = torch.tensor(0.5, requires_grad=True)
        >>> smooth(rate, torch.arange(100.0)).backward()
        >>> rate.grad.round()
        tensor(4.)
    """
    if isinstance(f, JittedModule | JittedFunction):
        return f
    if isinstance(f, type):
        raise TypeError(f"jit takes a module or a function, not the class {f.__name__}; give it an instance")
    if not callable(f):
        raise TypeError(f"jit takes a module or a function, not a {type(f).__name__}")
    return cast(Jittable, twin_of(f) if isinstance(f, torch.nn.Module) else JittedFunction(f))


class Report(list[Outcome]):
    """A list of outcomes, which prints as a line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no call so far"


def report(jitted: Callable[..., Any]) -> Report:
    """Says what became of the calls of a jitted module or function so far. It runs nothing.

    Args:
        jitted: What ``jit`` returned, or a method under ``@jit``.

    Returns:
        A list with an entry for each kind of call, such as each shape. An entry's ``reason`` is None if it is
        compiled, and else says why not. ``loops`` has the steps of each loop that became a scan, ``calls``
        counts the calls, and ``graph`` can be printed.

    Raises:
        TypeError: If ``jitted`` did not come from ``jit``.

    Examples:
        >>> import torch, loopgrad.torch
        >>> double = loopgrad.torch.jit(lambda x: 2 * x)
        >>> _ = double(torch.ones(3))
        >>> print(loopgrad.torch.report(double))
        (tensor[3]): compiled, with no loop; calls so far: 1
    """
    jitted = getattr(jitted, "__func__", jitted)
    if isinstance(jitted, JittedModule):
        return Report(jitted._jit_programs.outcomes())
    if isinstance(jitted, JittedFunction):
        return Report(jitted._programs.outcomes())
    raise TypeError(f"report takes what loopgrad.torch.jit returned, not a {type(jitted).__name__}")
