"""Splits a call's arguments, or a function's result, into run-time values and static parts.

A *run-time value* is an array or a number. It becomes an input of the graph, so only its shape and type
matter. Everything else is *static*, and is built into the trace. A call's *signature* is its structure, its
shapes and types, and its static parts; calls with one signature can share a program.

A ``Tree`` holds one such split. It can also write Python that takes a like pytree apart, or puts one
together, without any loop or recursion. ``program`` uses that to keep the cost of a call low.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import optree

from loopgrad import pytree
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import operand, refuse_foreign_array
from loopgrad.graph.tracer import Tracer
from loopgrad.nn.layer import Layer
from loopgrad.outside import MISSING, Root, Source
from loopgrad.outside.objects import instance_attributes
from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import can_be_changed, unknown_base
from loopgrad.pytree import PyTree

Args = tuple[PyTree, ...]
Kwargs = dict[str, PyTree]
VALUE, STATIC = "value", "static"
_PYTHON_NUMBERS = (float, int, complex)
_MOST_DEPTH = 24  # of a static value that is compared by what it holds


def static_key(x: Any, depth: int = _MOST_DEPTH) -> Hashable:
    """A key that is equal for two static values only if no function could tell them apart.

    Plain data and frozen dataclasses go by what they hold. Any other object goes by its identity, and the
    watcher then checks what the function reads from it.
    """
    kind: type = type(x)
    if kind in (int, str, bool):
        return kind, x
    if kind is MethodType:  # each look-up makes a new one
        return kind, id(x.__func__), id(x.__self__)
    if depth and (kind is tuple or kind is list):
        return kind, *[static_key(item, depth - 1) for item in x]
    if depth and kind is dict:
        return kind, *[static_key(item, depth - 1) for item in x.items()]
    if is_atom(x):  # the text tells 0.0 from -0.0, and makes NaN equal to itself
        return kind, repr(x), x if x == x else None
    if depth and _is_frozen_dataclass(kind):
        # Not only the fields: __post_init__ may have set more attributes.
        held = {name: getattr(x, name, MISSING) for name in instance_attributes(x)}
        return kind, static_key(held, depth - 1)
    return id(x)


def _is_frozen_dataclass(kind: type) -> bool:
    """Whether this is a frozen dataclass that keeps all its state in attributes, with no built-in base."""
    options = getattr(kind, "__dataclass_params__", None)
    if options is None or not options.frozen:
        return False
    return all(map(can_be_changed, kind.__mro__[:-1])) and unknown_base(kind) is None


def is_value(x: object) -> bool:
    """Whether ``x`` is a run-time value: a number, an array, or something that NumPy makes an array of."""
    if type(x) in _PYTHON_NUMBERS or type(x) is Tracer:
        return True
    if type(x) is not np.ndarray and hasattr(x, "__array_ufunc__"):
        refuse_foreign_array(
            x
        )  # refuses a pandas object or the like, whose own arithmetic the plain function would use
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "fiubc"
    return hasattr(type(x), "__array__")


class Tree:
    """A pytree, taken apart.

    Attributes:
        value: The pytree itself.
        kind: ``VALUE`` or ``STATIC`` for a leaf, and else the container's type.
        children: The trees of a container's items.
        labels: A dict's keys, a layer's fixed fields, or optree's structure of any other container.
        key: The signature, which is equal for trees that can share a program.
    """

    __slots__ = ("children", "key", "kind", "labels", "value")

    def __init__(self, x: PyTree, static: bool = False) -> None:
        self.value = x
        self.kind: Any = type(x)
        self.labels: Any = None
        items: Iterable[PyTree] = ()
        own_key: Hashable = None
        if static or x is None:
            self.kind = STATIC
        elif is_value(x):
            self.kind, own_key = VALUE, _type_key(x)
        elif self.kind is tuple or self.kind is list:
            items = x
        elif self.kind is dict:
            self.labels, items = tuple(x), x.values()
            own_key = static_key(self.labels)
        elif isinstance(x, Layer):
            self.labels = {name: vars(x)[name] for name in x.fixed_fields}
            items = [vars(x)[name] for name in x.weight_fields]
            own_key = static_key(self.labels)
        elif optree.tree_is_leaf(x, namespace=pytree.NAMESPACE):
            self.kind = STATIC
        else:
            items, self.labels = optree.tree_flatten(x, lambda y: y is not x, namespace=pytree.NAMESPACE)
            own_key = self.labels, _order(x)
        if self.kind is STATIC:
            own_key = static_key(x)
        self.children = [item if type(item) is Tree else Tree(item) for item in items]
        self.key: Hashable = (self.kind, own_key, *[child.key for child in self.children])

    @classmethod
    def of_call(cls, args: Args, kwargs: Kwargs, static: Collection[int | str]) -> "Tree":
        """The tree of ``(args, kwargs)``. ``static`` has the positions and names of static arguments."""
        positional = tuple([cls(x, i in static or i - len(args) in static) for i, x in enumerate(args)])
        return cls((positional, {name: cls(x, name in static) for name, x in kwargs.items()}))

    def walk(self) -> Iterator["Tree"]:
        """This tree and all below it, in the order of the leaves."""
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self) -> list[Value]:
        """The run-time values."""
        return [tree.value for tree in self.walk() if tree.kind is VALUE]

    def roots(self) -> list[Root]:
        """For the tree of a call, every object that the function gets, bar the run-time values.

        The watcher starts from these, to record what the function reads of its static arguments.
        """
        arguments = [child for part in self.children for child in part.children]
        roots = [Root(x.value, _name_of(x.value), is_argument=True) for x in arguments if x.kind is STATIC]
        for argument in arguments:
            if argument.kind is not STATIC:
                roots += [Root(x, _name_of(x)) for x in argument._static_parts()]
        return [root for root in roots if not is_atom(root.value)]

    def _static_parts(self) -> list[object]:
        """The static leaves of this pytree, and the classes, keys and fixed fields of its containers."""
        found: list[object] = []
        for tree in self.walk():
            if tree.kind is STATIC:
                found.append(tree.value)
            elif tree.kind is dict:
                found += tree.labels
            elif isinstance(tree.value, Layer):
                found += [tree.kind, *tree.labels.values()]
            elif tree.kind is not VALUE and tree.labels is not None:
                node = optree.tree_flatten_one_level(tree.value, namespace=pytree.NAMESPACE)
                found += [tree.kind, node.metadata]
        return found

    def filled(self, values: Iterator[Value]) -> PyTree:
        """The same pytree, with the next of ``values`` in the place of each run-time value."""
        if self.kind is VALUE:
            return next(values)
        if self.kind is STATIC:
            return self.value
        items = [child.filled(values) for child in self.children]
        if self.kind is tuple or self.kind is list:
            return self.kind(items)
        if self.kind is dict:
            return dict(zip(self.labels, items))
        if issubclass(self.kind, Layer):
            return self.kind.from_fields(dict(zip(self.kind.weight_fields, items)) | self.labels)
        return self.labels.unflatten(items)

    def write_taking_call(self, source: Source) -> list[str]:
        """Writes the lines that check a call's ``args`` and ``kwargs`` against this tree, and unpack them.

        Returns the names of the variables that then hold the run-time values, in the order of the graph's
        inputs.
        """
        args, kwargs = self.children
        return args.write_taking(source, "args") + kwargs.write_taking(source, "kwargs")

    def write_taking(self, source: Source, name: str) -> list[str]:
        """Write the lines that check that the variable ``name`` has this signature, and take it apart.

        Returns:
            The names of the variables that then hold its run-time values.
        """
        if self.kind is STATIC:
            _require_static(source, name, self.value)
            return []
        source.require(f"type({name}) is {source.constant(type(self.value))}")
        if self.kind is VALUE:
            return [self._write_taking_value(source, name)]
        leaves = []
        for child, child_name in zip(self.children, self._write_taking_items(source, name)):
            leaves += child.write_taking(source, child_name)
        return leaves

    def _write_taking_value(self, source: Source, name: str) -> str:
        """Write the check of a run-time value's shape and dtype. Returns the name of the value to pass."""
        x, constant = self.value, source.constant
        if isinstance(x, np.generic) or type(x) in _PYTHON_NUMBERS:  # its type says it all
            return name
        if type(x) is not np.ndarray or not x.dtype.isnative:
            name, x = source.variable(f"{constant(operand)}({name})"), operand(x)
        source.require(f"{name}.shape == {constant(x.shape)} and {name}.dtype == {constant(x.dtype)}")
        return name

    def _write_taking_items(self, source: Source, name: str) -> list[str]:
        """Write the check of a container's labels, and put each item in a variable. Returns their names."""
        x, constant = self.value, source.constant
        if self.kind is dict:
            source.require(f"tuple({name}) == {constant(self.labels)}" if self.labels else f"not {name}")
            if not all(type(label) is str for label in self.labels):  # == takes 1 for 1.0
                _require_static(source, f"tuple({name})", self.labels)
            return [source.variable(f"{name}[{constant(label)}]") for label in self.labels]
        if isinstance(x, Layer):
            fields = source.variable(f"{name}.__dict__")
            for label, value in self.labels.items():
                _require_static(source, f"{fields}[{constant(label)}]", value)
            return [source.variable(f"{fields}[{constant(label)}]") for label in x.weight_fields]
        if self.labels is not None:
            source.require(f"{constant(_order)}({name}) == {constant(_order(x))}")
            name = f"{constant(self.labels)}.flatten_up_to({name})"
        names = [source.variable() for _ in self.children]
        source.lines.append(f"[{', '.join(names)}] = {name}")
        return names

    def write_making(self, source: Source, leaf: Callable[[Value], str]) -> str:
        """An expression for a pytree like this one, with ``leaf(x)`` for each run-time value ``x``."""
        constant = source.constant
        if self.kind is VALUE:
            return leaf(self.value)
        if self.kind is STATIC:
            return constant(self.value)
        items = [child.write_making(source, leaf) for child in self.children]
        listed = "".join(f"{item}, " for item in items)
        if self.kind is tuple:
            return f"({listed})"
        if self.kind is list:
            return f"[{listed}]"
        if self.kind is dict:
            return _dict_expression(source, self.labels, items)
        if not issubclass(self.kind, Layer):
            return f"{constant(self.labels)}.unflatten([{listed}])"
        # This is Layer.from_fields, without the cost of calling it.
        layer = source.variable(f"{constant(object.__new__)}({constant(self.kind)})")
        names = [*self.kind.weight_fields, *self.labels]
        fields = _dict_expression(source, names, [*items, *map(constant, self.labels.values())])
        source.lines.append(f"{constant(object.__setattr__)}({layer}, '__dict__', {fields})")
        return layer


def _name_of(x: object) -> str:
    """What messages call a static argument, or a part of one."""
    return x.__name__ if isinstance(x, type) else f"<{type(x).__name__}>"


def _type_key(x: Value) -> Hashable:
    """The part of a signature that one run-time value makes."""
    kind: type = type(x)
    if kind in _PYTHON_NUMBERS:
        return kind
    array = operand(refuse_foreign_array(x))
    has_native_byte_order = not isinstance(x, np.ndarray) or x.dtype.isnative
    return kind, array.shape, array.dtype, has_native_byte_order


def _order(x: PyTree) -> Hashable:
    """The order of a mapping's keys. optree's structures ignore it, but a function can see it."""
    return tuple(x) if isinstance(x, dict) else None


def _require_static(source: Source, expression: str, x: object) -> None:
    """Write the condition that ``expression`` gives the static value ``x``, or one with the same key."""
    same_key = f"{source.constant(static_key)}({expression}) == {source.constant(static_key(x))}"
    source.require(f"{expression} is {source.constant(x)} or {same_key}")


def _dict_expression(source: Source, keys: Iterable[object], items: list[str]) -> str:
    """The source text of a dict, whose ``items`` are expressions and whose keys are passed in as objects."""
    return "{" + ", ".join(f"{source.constant(key)}: {item}" for key, item in zip(keys, items)) + "}"
