"""The module that ``jit`` returns: the original's twin, in which only ``forward`` differs.

The twin's class is a subclass of the original's, and its ``__dict__`` is the original's very own. Parameters,
buffers, submodules, hooks and attributes all lie in that dict, so nothing has to be kept in step, and the
``state_dict`` has the same keys.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from loopgrad.torch.jitted.function import Programs

_set_real_class = vars(object)["__class__"].__set__
_twin_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
"""By the id of the original's class, which its twin keeps alive."""


class JittedModule:
    """What the class of a twin adds to that of the original."""

    __slots__ = ("_jit_original", "_jit_programs")
    _watched = ("_jit_original",)  # a recorded function that calls the twin runs the original
    _jit_original: torch.nn.Module
    _jit_programs: Programs

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Makes a new module and becomes its twin, for code that calls ``type(module)(...)``."""
        self._become_twin(type(self).__bases__[1](*args, **kwargs))

    def _become_twin(self, original: torch.nn.Module) -> None:
        """Takes on the original's attributes."""
        object.__setattr__(self, "_jit_original", original)
        object.__setattr__(self, "_jit_programs", Programs(f"{type(original).__name__}.forward"))
        object.__setattr__(self, "__dict__", original.__dict__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module. ``torch.compile`` would find the original's ``forward``, and trace its loop."""
        if torch.compiler.is_dynamo_compiling():
            if torch.compiler.is_exporting():
                return self._jit_original(*args, **kwargs)
            return torch.compiler.disable(JittedModule.__call__)(self, *args, **kwargs)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    @property
    def forward(self) -> Callable[..., Any]:
        """The original's present ``forward``, compiled."""
        plain = self._jit_original.forward
        compiled = functools.partial(self._jit_programs.call, plain)
        compiled.__wrapped__ = plain  # type: ignore[attr-defined]  # for tools that read the signature
        return compiled

    @forward.setter
    def forward(self, f: Callable[..., Any]) -> None:
        self._jit_original.forward = f

    @forward.deleter
    def forward(self) -> None:
        del self._jit_original.forward

    @property
    def __class__(self) -> type:
        """The original's class. Parametrizations and lazy modules work by changing that."""
        return type(self._jit_original)

    @__class__.setter
    def __class__(self, cls: type) -> None:
        self._jit_original.__class__ = cls
        _set_real_class(self, _twin_class(cls))

    def __getattr__(self, name: str) -> Any:
        """Looks in the original, whose class may have gained a property since."""
        if name in JittedModule.__slots__:
            raise AttributeError(name)
        return getattr(self._jit_original, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., Any], tuple[object, ...]]:
        """Pickles the original, and no program."""
        return twin_of, (self._jit_original,)

    def __copy__(self) -> torch.nn.Module:
        return twin_of(copy.copy(self._jit_original))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        return twin_of(copy.deepcopy(self._jit_original, memo))

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        """A plain replica for ``nn.DataParallel``, which puts it on a GPU."""
        return self._jit_original._replicate_for_data_parallel()


def _twin_class(cls: type) -> type:
    """The subclass of ``cls`` whose ``forward`` is compiled."""
    twin = _twin_classes.get(id(cls))
    if twin is None:
        namespace = {"__module__": __name__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
        twin = _twin_classes[id(cls)] = type(cls)(cls.__name__, (JittedModule, cls), namespace)
    return twin


def twin_of(module: torch.nn.Module) -> torch.nn.Module:
    """A module that shares all with ``module``, and runs its ``forward`` compiled."""
    twin: Any = object.__new__(_twin_class(type(module)))
    twin._become_twin(module)
    return twin
