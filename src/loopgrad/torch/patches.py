"""Finds what other code has put into PyTorch's tensor classes, or in place of its functions.

An attribute that is *added* is followed like any other object of the user's. One that *replaces* PyTorch's
own cannot even be recorded. The original hands itself to the recorder by name, so the recorder would get the
replacement, and a replacement that calls the original would be applied twice.
"""

from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import BUILT_IN_METHODS, is_a

TENSOR_CLASSES = (torch.Tensor, torch.nn.Parameter)
_HOMES = ("torch._tensor", "torch.nn.parameter", "torch.nn.functional", "torch._jit_internal")
_BOOKKEEPING = ("__dict__", "__weakref__", "__annotations__", "__slotnames__", "__dlpack_c_exchange_api__")
_ONLY_FOR_TEXT = ("__repr__", "__str__")


def patches_of(cls: type) -> list[str]:
    """The names of the attributes of a tensor class that are not as PyTorch makes them."""
    return [name for name, x in vars(cls).items() if not _is_pytorchs(x) and name not in _BOOKKEEPING]


def replaced_function() -> str | None:
    """The name of a tensor's method, or of a function of ``torch.nn.functional``, that has been replaced."""
    for name in patches_of(torch.Tensor):
        is_original = hasattr(torch._C.TensorBase, name) or name in _functions_in(torch._tensor)
        if is_original and _is_code(vars(torch.Tensor)[name]) and name not in _ONLY_FOR_TEXT:
            return f"torch.Tensor.{name}"
    members = vars(torch.nn.functional)
    for name in _functions_in(torch.nn.functional):
        for spelling in (name, name.removeprefix("_")):  # max_pool1d is made of _max_pool1d
            if not _is_pytorchs(members.get(spelling)):
                return f"torch.nn.functional.{spelling}"
    return None


def refuse_replacement(function: object) -> None:
    """Raises an error if the recorder is handed a replacement, as after a patch inside the recorded call."""
    if not _is_pytorchs(function) and (name := replaced_function()):
        raise RuntimeError(
            f"{name} is replaced during a call that loopgrad records, which would apply the replacement "
            "twice; patch it outside that call, or call your own function by its own name"
        )


def is_foreign(function: object) -> bool:
    """Whether a callable among the members of one of PyTorch's modules was put there by other code."""
    if type(function) is FunctionType:
        return str(function.__globals__.get("__name__")).partition(".")[0] not in ("torch", "typing")
    return not is_a(function, (type, *BUILT_IN_METHODS)) and type(function).__module__ != "typing"


@cache
def names_used_by(function: str) -> frozenset[str]:
    """The names in a function of ``torch.nn.functional``, and in those of that module that it calls."""
    members, names, waiting = vars(torch.nn.functional), set(), [function]
    while waiting:
        if (name := waiting.pop()) not in names:
            names.add(name)
            if type(members.get(name)) is FunctionType:
                waiting += members[name].__code__.co_names
    return frozenset(names)


def _is_code(x: object) -> bool:
    """Whether using this attribute of a class runs something."""
    return callable(x) or hasattr(x, "__get__")


def _is_pytorchs(x: Any) -> bool:
    """Whether ``x`` is a constant, a compiled function, or code from where PyTorch defines its own."""
    if type(x) is FunctionType:
        return x.__globals__.get("__name__") in _HOMES
    if type(x) is property:
        return _is_pytorchs(x.fget) and _is_pytorchs(x.fset)
    if type(x) in (classmethod, staticmethod):
        return _is_pytorchs(x.__func__)
    return is_atom(x) or is_a(x, BUILT_IN_METHODS)


@cache
def _functions_in(module: ModuleType) -> frozenset[str]:
    """The functions and methods that a module defines, by its code, which no patch has touched."""

    def names(code: CodeType) -> Iterator[str]:
        for inner in code.co_consts:
            if type(inner) is CodeType:
                yield inner.co_name
                if inner.co_name == "Tensor":
                    yield from inner.co_names

    loader: Any = module.__loader__
    return frozenset(names(loader.get_code(module.__name__)))
