"""Arguments and results, split into run-time values and the rest, and Python that does so again quickly."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import optree

from loopgrad import pytree
from loopgrad.graph.numpy_api.operands import operand, ordinary
from loopgrad.graph.tracer import Tracer
from loopgrad.nn.layer import Layer
from loopgrad.outside import Source
from loopgrad.outside.reads import is_atom

_PYTHON_NUMBERS = (float, int, complex)
VALUE, STATIC = "value", "static"


def static_key(x: Any) -> Any:
    """Equal for two static values only where a function cannot tell them apart."""
    kind = type(x)
    if kind is tuple or kind is list:
        return kind, *map(static_key, x)
    if kind is dict:
        return kind, *map(static_key, x.items())
    if kind is MethodType:
        return kind, id(x.__func__), id(x.__self__)
    if is_atom(x):
        return kind, x if kind in (int, str, bool) else (repr(x), x if x == x else None)
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        return kind, *[static_key(getattr(x, field.name)) for field in dataclasses.fields(x)]
    return id(x)  # what is read from it is watched


def is_value(x: Any) -> bool:
    """Whether ``x`` is a number or an array, or becomes one."""
    if type(x) in _PYTHON_NUMBERS or type(x) is Tracer:
        return True
    if type(x) is not np.ndarray and hasattr(x, "__array_ufunc__"):  # which the function would have followed
        ordinary(x)
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "fiubc"
    return hasattr(type(x), "__array__")


class Tree:
    """A nest, taken apart. ``kind`` is VALUE or STATIC for a leaf, and else the type of a container."""

    __slots__ = ("children", "key", "kind", "labels", "value")

    def __init__(self, x: Any, static: bool = False) -> None:
        self.value = x
        self.kind: Any = type(x)
        self.labels: Any = None
        """A dict's keys, a layer's fixed fields, or the structure of any other container."""
        items: Any = ()
        own: Any = None
        if static or x is None:
            self.kind = STATIC
        elif is_value(x):
            self.kind = VALUE
            like = x if type(x) in _PYTHON_NUMBERS else operand(ordinary(x))
            own = type(x), getattr(like, "shape", ()), getattr(like, "dtype", None), _is_native(x)
        elif self.kind is tuple or self.kind is list:
            items = x
        elif self.kind is dict:
            self.labels, items = tuple(x), x.values()
            own = static_key(self.labels)
        elif isinstance(x, Layer):
            self.labels = {name: vars(x)[name] for name in x.fixed_fields}
            items, own = [vars(x)[name] for name in x.weight_fields], static_key(self.labels)
        elif optree.tree_is_leaf(x, namespace=pytree.NAMESPACE):
            self.kind = STATIC
        else:
            items, self.labels = _one_level(x)
            own = self.labels, _order(x)
        self.children = [item if type(item) is Tree else Tree(item) for item in items]
        own = static_key(x) if self.kind is STATIC else own
        self.key: Hashable = (self.kind, own, *[child.key for child in self.children])

    @classmethod
    def of_call(cls, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> "Tree":
        positional = tuple([cls(x, i in static or i - len(args) in static) for i, x in enumerate(args)])
        return cls((positional, {name: cls(x, name in static) for name, x in kwargs.items()}))

    def walk(self) -> Iterator["Tree"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self) -> list[Any]:
        return [tree.value for tree in self.walk() if tree.kind is VALUE]

    def statics(self) -> list[Any]:
        """All that a function of this nest can reach, apart from its run-time values."""
        found = [tree.value for tree in self.walk() if tree.kind is STATIC]
        for tree in self.walk():
            if isinstance(tree.value, Layer) and tree.kind is not STATIC:
                found += [tree.kind, *tree.labels.values()]
            elif isinstance(tree.value, dict):
                found += [key for key in tree.value if not is_atom(key)]
        return found

    def filled(self, values: Iterator[Any]) -> Any:
        """The nest with other run-time values."""
        if self.kind is VALUE or self.kind is STATIC:
            return next(values) if self.kind is VALUE else self.value
        items = [child.filled(values) for child in self.children]
        if self.kind in (tuple, list, dict):
            return self.kind(zip(self.labels, items) if self.kind is dict else items)
        if issubclass(self.kind, Layer):
            return self.kind.from_fields(dict(zip(self.kind.weight_fields, items)) | self.labels)
        return self.labels.unflatten(items)

    def write_taking(self, source: Source, name: str) -> list[str]:
        """Write the conditions that ``name`` has this tree's key. Gives the names of its run-time values."""
        x, constant = self.value, source.constant
        if self.kind is STATIC:
            _require_static(source, name, x)
            return []
        source.require(f"type({name}) is {constant(type(x))}")
        if self.kind is VALUE:
            if isinstance(x, np.generic) or type(x) in _PYTHON_NUMBERS:
                return [name]
            if type(x) is not np.ndarray or not x.dtype.isnative:
                name, x = source.variable(f"{constant(operand)}({name})"), operand(x)
            dtype = constant(x.dtype)
            source.require(f"{name}.shape == {constant(x.shape)} and {name}.dtype == {dtype}")
            return [name]
        if self.kind is dict:
            plain = all(type(label) is str for label in self.labels)
            source.require(f"tuple({name}) == {constant(self.labels)}" if self.labels else f"not {name}")
            if not plain:
                _require_static(source, f"tuple({name})", self.labels)
            names = [source.variable(f"{name}[{constant(label)}]") for label in self.labels]
        elif isinstance(x, Layer):
            fields = source.variable(f"{name}.__dict__")
            for label, value in self.labels.items():
                _require_static(source, f"{fields}[{constant(label)}]", value)
            names = [source.variable(f"{fields}[{constant(label)}]") for label in x.weight_fields]
        else:
            if self.labels is not None:
                source.require(f"{constant(_order)}({name}) == {constant(_order(x))}")
                name = f"{constant(self.labels)}.flatten_up_to({name})"
            names = [source.variable() for _ in self.children]
            source.lines.append(f"[{', '.join(names)}] = {name}")
        return [
            leaf for child, name in zip(self.children, names) for leaf in child.write_taking(source, name)
        ]

    def write_making(self, source: Source, leaf: Callable[[Any], str]) -> str:
        """An expression for a nest like this one, with ``leaf(x)`` for each run-time value."""
        constant = source.constant
        if self.kind is VALUE or self.kind is STATIC:
            return leaf(self.value) if self.kind is VALUE else constant(self.value)
        items = [child.write_making(source, leaf) for child in self.children]
        listed = "".join(f"{item}, " for item in items)
        if self.kind is tuple or self.kind is list:
            return f"({listed})" if self.kind is tuple else f"[{listed}]"
        if self.kind is dict:
            return _display(source, self.labels, items)
        if not issubclass(self.kind, Layer):
            return f"{constant(self.labels)}.unflatten([{listed}])"
        layer = source.variable(f"{constant(object.__new__)}({constant(self.kind)})")
        fields = _display(
            source, [*self.kind.weight_fields, *self.labels], [*items, *map(constant, self.labels.values())]
        )
        source.lines.append(f"{constant(object.__setattr__)}({layer}, '__dict__', {fields})")
        return layer


def _one_level(x: Any) -> tuple[list[Any], pytree.Structure]:
    return optree.tree_flatten(x, is_leaf=lambda y: y is not x, namespace=pytree.NAMESPACE)


def _is_native(x: Any) -> bool:
    return not isinstance(x, np.ndarray) or x.dtype.isnative


def _order(x: Any) -> Hashable:
    """A structure matches a mapping of another order or type too, which a function can tell apart."""
    return tuple(x) if isinstance(x, dict) else None


def _require_static(source: Source, expression: str, x: Any) -> None:
    key = f"{source.constant(static_key)}({expression}) == {source.constant(static_key(x))}"
    source.require(f"{expression} is {source.constant(x)} or {key}")


def _display(source: Source, labels: Any, items: list[str]) -> str:
    return "{" + ", ".join(f"{source.constant(label)}: {item}" for label, item in zip(labels, items)) + "}"
