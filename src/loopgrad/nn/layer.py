"""``Layer``, the base class of every layer, and the dotted names under which weights are stored.

A layer is a dataclass that is frozen when its ``__init__`` returns. Its *weight fields* are its children as a
pytree, so ``grad``, ``jit`` and the optimizers see them. Its *fixed fields* (sizes, options, masks) belong to
the pytree's structure instead, and pass through those unchanged.

``state_dict`` and ``loopgrad.storage`` need the fixed fields too, so the end of this module has a walk over
pytrees that includes them, and that names each leaf as PyTorch would.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import optree
from numpy.typing import DTypeLike

from loopgrad import pytree
from loopgrad.pytree import PyTree

# A layer has this key in its __dict__ for as long as its fields may be set.
_BUILDING = "__building__"


def fixed(default: object = dataclasses.MISSING) -> Any:
    """Declares a field of a ``Layer`` that is not a weight, such as a size, an option or a mask.

    Gradients and optimizers leave a fixed field as it is. Files and pickles keep it.

    Args:
        default: The field's value if ``__init__`` does not set it.

    Returns:
        A dataclass field, to be assigned in the class's body.

    Examples:
        >>> class Power(lg.nn.Layer):
        ...     base: float
        ...     exponent: int = lg.nn.fixed(2)
        >>> grads = lg.grad(lambda layer: layer.base**layer.exponent)(Power(3.0))
        >>> float(grads.base), grads.exponent
        (6.0, 2)
    """
    return dataclasses.field(default=default, metadata={"fixed": True})


class Layer:
    """The base class of every layer: an immutable dataclass that is also a pytree of its weights.

    Annotate every field in the class's body, and set the fields in ``__init__``. A subclass without an
    ``__init__`` gets one that takes its fields. Unless a field is declared with ``fixed()``, it is a weight:
    a floating-point or complex array, a float, None, another layer, or a pytree of these.

    Raises:
        TypeError: If ``__init__`` leaves a field unset, or a weight is not floating-point or complex.
        AttributeError: If a field is set that was not declared, or is set after ``__init__``.

    Examples:
        >>> class Scale(lg.nn.Layer):
        ...     gain: np.ndarray
        ...
        ...     def __call__(self, x):
        ...         return self.gain * x
        >>> grads = lg.grad(lambda layer: np.sum(layer(np.array([3.0, 4.0]))))(Scale(np.ones(2)))
        >>> type(grads).__name__, grads.gain
        ('Scale', array([3., 4.]))
    """

    weight_fields: ClassVar[tuple[str, ...]] = ()
    """The names of the fields that hold weights."""
    fixed_fields: ClassVar[tuple[str, ...]] = ()
    """The names of the fields that were declared with ``fixed()``."""
    classes: ClassVar[dict[str, type["Layer"]]] = {}
    """Every layer class defined so far, by full name. ``lg.load`` looks only here, and imports nothing."""
    observers: ClassVar[list[Callable[[type["Layer"]], None]]] = []
    """Functions to call with each new layer class. ``loopgrad.jax`` registers layers with JAX this way."""
    _has_own_init: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """Makes each subclass a dataclass that freezes after ``__init__``, and registers it as a pytree."""
        # A handwritten __init__, even an inherited one, must not be replaced by the dataclass's.
        cls._has_own_init = cls._has_own_init or "__init__" in vars(cls)
        as_dataclass: Any = dataclasses.dataclass(init=not cls._has_own_init, eq=False, repr=False)
        fields = dataclasses.fields(as_dataclass(cls))
        cls.weight_fields = tuple(field.name for field in fields if "fixed" not in field.metadata)
        cls.fixed_fields = tuple(field.name for field in fields if "fixed" in field.metadata)
        if "__init__" in vars(cls):
            cls.__init__ = _freeze_afterwards(cls.__init__)  # type: ignore[method-assign]
        optree.register_pytree_node(
            cls,  # type: ignore[arg-type]
            flatten_layer,  # type: ignore[arg-type]
            unflatten_layer,  # type: ignore[arg-type]
            path_entry_type=optree.GetAttrEntry,
            namespace=pytree.NAMESPACE,
        )
        Layer.classes[cls.full_name()] = cls
        for observer in Layer.observers:
            observer(cls)

    @classmethod
    def full_name(cls) -> str:
        """Gives the name by which a saved file refers to this class.

        Returns:
            The module and the qualified name, joined by a colon.

        Examples:
            >>> lg.nn.Linear.full_name()
            'loopgrad.nn.basic:Linear'
        """
        return f"{cls.__module__}:{cls.__qualname__}"

    @classmethod
    def from_fields(cls, fields: Mapping[str, PyTree]) -> Self:
        """Makes a layer directly from its fields, without running ``__init__`` or any check.

        Args:
            fields: The value of every field, by name. The arrays are not copied.

        Returns:
            The layer.

        Examples:
            >>> lg.nn.Linear.from_fields({"weight": np.eye(2), "bias": None})
            Linear(weight=float64[2, 2], bias=None)
        """
        layer = object.__new__(cls)
        vars(layer).update(fields)
        return layer

    def replace(self, **changes: PyTree) -> Self:
        """Makes a copy of the layer with some fields changed.

        Args:
            **changes: The new values, by field name.

        Returns:
            A new layer, which shares the other fields with this one.

        Raises:
            AttributeError: If the layer has no such field.
            TypeError: If a new weight is not floating-point or complex.

        Examples:
            >>> lg.nn.Linear(3, 2).replace(bias=np.zeros(2)).bias
            array([0., 0.])
        """
        layer = self.from_fields({**vars(self), _BUILDING: True})
        for name, value in changes.items():
            setattr(layer, name, value)
        _freeze(layer)
        return layer

    def astype(self, dtype: DTypeLike) -> Self:
        """Makes a copy of the layer in another precision.

        Args:
            dtype: float32 or float64. Complex arrays become complex64 or complex128.

        Returns:
            A new layer in which every floating-point or complex array, fixed ones too, is converted.

        Raises:
            ValueError: For any other type.

        Examples:
            >>> lg.nn.Linear(3, 2).astype(np.float64).weight.dtype
            dtype('float64')
        """
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"weights are float32 or float64, not {np.dtype(dtype)}")

        def convert(leaf: PyTree) -> PyTree:
            if isinstance(leaf, Layer):
                return leaf.astype(dtype)
            kind = leaf.dtype.kind if hasattr(leaf, "dtype") else None
            if kind == "f":
                return leaf.astype(dtype)
            if kind == "c":
                return leaf.astype(np.promote_types(dtype, np.complex64))
            return leaf

        # An inner layer counts as a leaf and converts itself, since a pytree's leaves omit its fixed arrays.
        fields: PyTree = vars(self)
        return self.replace(**optree.tree_map(convert, fields, is_leaf=lambda node: isinstance(node, Layer)))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Lists the layer's arrays under the names that PyTorch would give them.

        Returns:
            Copies of the weights and of the fixed arrays, by dotted name.

        Raises:
            TypeError: If an array does not hold numbers.

        Examples:
            >>> list(lg.nn.GRU(3, 4).state_dict())
            ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
        """
        return {name: array.copy() for name, array in named_arrays(self).items()}

    def entry_name(self, path: str) -> str:
        """Names an array in ``state_dict`` and in files. Override it to match another library's names.

        Args:
            path: The dotted path from this layer to the array.

        Returns:
            The name, which by default is the path itself.

        Examples:
            >>> lg.nn.Linear(3, 2).entry_name("weight")
            'weight'
        """
        return path

    def __setattr__(self, name: str, value: object) -> None:
        """Allows only declared fields to be set, and only while the layer is being built."""
        owner = type(self).__name__
        if _BUILDING not in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"a layer cannot be changed; {owner}.replace({name}=...) gives a changed copy"
            )
        if name not in self.weight_fields + self.fixed_fields:
            raise AttributeError(
                f"{owner} has no field {name!r}: declare it in the class, as `{name}: np.ndarray` "
                f"if it is a weight, or as `{name}: int = lg.nn.fixed()` if it is not"
            )
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError("a layer cannot be changed")

    def __repr__(self) -> str:
        def brief(value: PyTree) -> str:
            return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)

        fields = ", ".join(f"{name}={brief(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def _freeze_afterwards(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps a layer's ``__init__``, so that fields can be set while it runs and never afterwards."""

    @functools.wraps(init)
    def __init__(self: Layer, *args: object, **kwargs: object) -> None:
        # When a subclass calls super().__init__, it may still have fields of its own to set.
        outermost = _BUILDING not in vars(self)
        vars(self)[_BUILDING] = True
        init(self, *args, **kwargs)
        if outermost:
            _freeze(self)

    return __init__


def _freeze(layer: Layer) -> None:
    """Ends a layer's construction: checks that all fields are set and weights are floats, and locks it."""
    fields = vars(layer)
    owner = type(layer).__name__
    del fields[_BUILDING]
    for name in layer.weight_fields + layer.fixed_fields:
        if not hasattr(layer, name):
            raise TypeError(f"{owner}.__init__ did not set the field {name!r}")
        fields[name] = getattr(layer, name)  # This copies a default from the class to the instance.
    for name in layer.fixed_fields:
        fields[name] = pytree.map_leaves(_read_only, fields[name])
    for name in layer.weight_fields:
        for leaf in pytree.leaves(fields[name]):
            dtype = getattr(leaf, "dtype", None)
            if not isinstance(leaf, float | complex) and getattr(dtype, "kind", None) not in ("f", "c"):
                raise TypeError(
                    f"{owner}.{name} holds {dtype or type(leaf).__name__}, but weights are floating-point; "
                    f"if it is no weight, declare it as `{name}: ... = lg.nn.fixed()`"
                )


def _read_only(leaf: object) -> object:
    """Replaces a writable fixed array by a read-only copy, since gradients and later layers all share it."""
    if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
        copy = leaf.copy()
        copy.flags.writeable = False
        return copy
    return leaf


@dataclasses.dataclass(frozen=True, eq=False)
class LayerStructure:
    """A layer's class and the values of its fixed fields: everything but its weights.

    This is the layer's auxiliary data as a pytree node. Two pytrees match only if these are equal, so fixed
    arrays are compared by content.
    """

    cls: type[Layer]
    fixed_values: tuple[PyTree, ...]

    def __hash__(self) -> int:
        return hash(self.cls)  # The fixed values may be unhashable.

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LayerStructure) or self.cls is not other.cls:
            return False
        my_leaves, my_structure = pytree.flatten(self.fixed_values)
        their_leaves, their_structure = pytree.flatten(other.fixed_values)
        return my_structure == their_structure and all(map(_leaves_equal, my_leaves, their_leaves))

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in zip(self.cls.fixed_fields, self.fixed_values))


def _leaves_equal(a: object, b: object) -> bool:
    """Compares two leaves of fixed fields. NumPy arrays compare by content, and NaN equals NaN."""
    if a is b:
        return True
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        return np.array_equal(a, b, equal_nan=np.result_type(a, b).kind in "fc")
    if getattr(a, "ndim", 0) or getattr(b, "ndim", 0):
        return False  # For any other kind of array, == would not give one truth value.
    return bool(a == b)


def flatten_layer(layer: Layer) -> tuple[list[PyTree], LayerStructure, tuple[str, ...]]:
    """Splits a layer as a pytree node: into its weight fields' values, its structure, and those names."""
    fields = vars(layer)
    structure = LayerStructure(type(layer), tuple(getattr(layer, name) for name in layer.fixed_fields))
    return [fields[name] for name in layer.weight_fields], structure, layer.weight_fields


def unflatten_layer(structure: LayerStructure, weights: Iterable[PyTree]) -> Layer:
    """Rebuilds a layer from the structure that ``flatten_layer`` gave, with new weights."""
    cls = structure.cls
    values = (*weights, *structure.fixed_values)
    return cls.from_fields(dict(zip(cls.weight_fields + cls.fixed_fields, values)))


class Entry(NamedTuple):
    """A leaf of a pytree, or of a layer's fixed field, on its way to or from a file."""

    leaf: PyTree
    is_array: bool
    """Whether it is stored as an array. Otherwise it is a constant, such as a layer's size, or an object."""


def children_of(node: PyTree) -> dict[Hashable, PyTree] | None:
    """Returns a container's children by key, field name or position; or None if ``node`` is a leaf.

    Unlike ``pytree.flatten``, this includes a layer's fixed fields, and keeps a dict's order.
    """
    if isinstance(node, Layer):
        return {name: getattr(node, name) for name in node.weight_fields + node.fixed_fields}
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, list | tuple):
        keys = getattr(node, "_fields", range(len(node)))  # A named tuple has _fields.
        return dict(zip(keys, node))
    if node is None:
        return {}
    return None


def _entries_by_path(node: PyTree, in_fixed_field: bool) -> Iterator[tuple[str | None, Entry]]:
    """Yields each leaf below ``node`` with its dotted path. The path is None if ``node`` is itself a leaf."""
    children = children_of(node)
    if children is None:
        # A Python number is stored as an array where it is a weight, and as a constant in a fixed field.
        is_weight = not in_fixed_field and not isinstance(node, str)
        yield None, Entry(node, is_array=is_weight or isinstance(node, np.ndarray | np.generic))
        return
    is_layer = isinstance(node, Layer)
    for key, child in children.items():
        child_is_fixed = in_fixed_field or (is_layer and key in node.fixed_fields)
        for subpath, entry in _entries_by_path(child, child_is_fixed):
            path = str(key) if subpath is None else f"{key}.{subpath}"
            yield (node.entry_name(path) if is_layer else path), entry


def named_entries(tree: PyTree) -> dict[str, Entry]:
    """Returns every leaf of a pytree, fixed fields included, under a unique dotted name, depth first."""
    entries: dict[str, Entry] = {}
    for path, entry in _entries_by_path(tree, in_fixed_field=False):
        name = "value" if path is None else path
        # Paths can collide, as in {"a.b": x, "a": {"b": y}}, and safetensors reserves one name.
        while name in entries or name == "__metadata__":
            name += "'"
        entries[name] = entry
    return entries


def named_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    """Returns a pytree's weights and fixed arrays by dotted name, without copying them."""
    arrays = {}
    for name, (leaf, is_array) in named_entries(tree).items():
        if is_array:
            arrays[name] = np.asarray(leaf)
            if arrays[name].dtype.kind not in "biufc":
                raise TypeError(f"cannot store {name} ({type(leaf).__name__}): it is not made of numbers")
    return arrays
