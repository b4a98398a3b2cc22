"""The base of every layer: a dataclass that is frozen once built, and is a nest of its weights."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import optree
from numpy.typing import DTypeLike

from loopgrad import pytree

_BUILDING = "__building__"


def fixed(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that is no weight, such as a size or a mask. Gradients and optimizers leave it be."""
    return dataclasses.field(default=default, metadata={"fixed": True})


class Layer:
    """Annotate the fields, and set them in ``__init__`` (or let one be written for you).

    A field holds an array, a float, ``None``, another layer or a nest of these, unless it is ``fixed()``.
    """

    weight_fields: ClassVar[tuple[str, ...]] = ()
    fixed_fields: ClassVar[tuple[str, ...]] = ()
    classes: ClassVar[dict[str, type["Layer"]]] = {}
    """Every layer class defined so far. A file can name only these, so loading imports nothing."""
    observers: ClassVar[list[Callable[[type["Layer"]], None]]] = []
    """Each is told of every layer class that is defined from now on."""
    _has_own_init: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls._has_own_init = cls._has_own_init or "__init__" in vars(cls)
        as_dataclass: Any = dataclasses.dataclass(init=not cls._has_own_init, eq=False, repr=False)
        fields = dataclasses.fields(as_dataclass(cls))
        cls.weight_fields = tuple(field.name for field in fields if "fixed" not in field.metadata)
        cls.fixed_fields = tuple(field.name for field in fields if "fixed" in field.metadata)
        if "__init__" in vars(cls):
            cls.__init__ = _freezing(cls.__init__)  # type: ignore[method-assign]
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
        return f"{cls.__module__}:{cls.__qualname__}"

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """A layer with these fields, made without running ``__init__``."""
        layer = object.__new__(cls)
        vars(layer).update(fields)
        return layer

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        layer = self.from_fields({**vars(self), _BUILDING: True})
        for name, value in changes.items():
            setattr(layer, name, value)
        _freeze(layer)
        return layer

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy whose floating-point arrays, fixed ones too, have this type; complex ones, in each part."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"weights are float32 or float64, not {np.dtype(dtype)}")

        types: dict[Any, Any] = {"f": dtype, "c": np.promote_types(dtype, np.complex64)}

        def cast(leaf: Any) -> Any:
            if isinstance(leaf, Layer):
                return leaf.astype(dtype)
            kind = leaf.dtype.kind if hasattr(leaf, "dtype") else None
            return leaf.astype(types[kind]) if kind in types else leaf

        fields = optree.tree_map(cast, vars(self), is_leaf=lambda node: isinstance(node, Layer))  # type: ignore[arg-type]
        return self.replace(**fields)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the arrays, named as PyTorch would name them."""
        return {name: array.copy() for name, array in named_arrays(self).items()}

    def entry_name(self, path: str) -> str:
        """What ``state_dict`` and files call the array at a dotted path below this layer."""
        return path

    def __setattr__(self, name: str, value: Any) -> None:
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
        def brief(value: Any) -> str:
            return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)

        fields = ", ".join(f"{name}={brief(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def _freezing(init: Callable[..., None]) -> Any:
    @functools.wraps(init)
    def __init__(self: Layer, *args: Any, **kwargs: Any) -> None:
        outermost = _BUILDING not in vars(self)  # else a subclass is calling super().__init__
        vars(self)[_BUILDING] = True
        init(self, *args, **kwargs)
        if outermost:
            _freeze(self)

    return __init__


def _freeze(layer: Layer) -> None:
    fields, owner = vars(layer), type(layer).__name__
    del fields[_BUILDING]
    for name in layer.weight_fields + layer.fixed_fields:
        if not hasattr(layer, name):
            raise TypeError(f"{owner}.__init__ did not set the field {name!r}")
        fields[name] = getattr(layer, name)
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


def _read_only(leaf: Any) -> Any:
    # Fixed arrays are shared with gradients and with every later version of the layer.
    if isinstance(leaf, np.ndarray) and leaf.flags.writeable:
        leaf = leaf.copy()
        leaf.flags.writeable = False
    return leaf


@dataclasses.dataclass(frozen=True, eq=False)
class _Frame:
    """All of a layer but its weights. It is part of a nest's structure, so arrays compare by content."""

    cls: type[Layer]
    values: tuple[Any, ...]

    def __hash__(self) -> int:
        return hash(self.cls)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Frame) or self.cls is not other.cls:
            return False
        mine, my_structure = pytree.flatten(self.values)
        theirs, their_structure = pytree.flatten(other.values)
        return my_structure == their_structure and all(map(_same, mine, theirs))

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in zip(self.cls.fixed_fields, self.values))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray | float) and isinstance(b, np.ndarray | float):
        return np.array_equal(a, b, equal_nan=np.result_type(a, b).kind in "fc")
    return not (getattr(a, "ndim", 0) or getattr(b, "ndim", 0)) and bool(a == b)


def flatten_layer(layer: Layer) -> tuple[list[Any], _Frame, tuple[str, ...]]:
    fields = vars(layer)
    frame = _Frame(type(layer), tuple(getattr(layer, name) for name in layer.fixed_fields))
    return [fields[name] for name in layer.weight_fields], frame, layer.weight_fields


def unflatten_layer(frame: _Frame, weights: Iterable[Any]) -> Layer:
    cls = frame.cls
    return cls.from_fields(dict(zip(cls.weight_fields + cls.fixed_fields, (*weights, *frame.values))))


def children_of(node: Any) -> dict[Any, Any] | None:
    """A container's parts by key, with a layer's fixed fields; None for a leaf."""
    if isinstance(node, Layer):
        return {name: getattr(node, name) for name in node.weight_fields + node.fixed_fields}
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", range(len(node))), node))
    return {} if node is None else None


def _walk(node: Any, fixed: bool) -> Iterator[tuple[str | None, Any, bool]]:
    children = children_of(node)
    if children is None:
        yield None, node, isinstance(node, np.ndarray | np.generic) or not (fixed or isinstance(node, str))
        return
    layer = node if isinstance(node, Layer) else None
    for key, child in children.items():
        for rest, leaf, is_array in _walk(child, fixed or (layer is not None and key in layer.fixed_fields)):
            path = str(key) if rest is None else f"{key}.{rest}"
            yield path if layer is None else layer.entry_name(path), leaf, is_array


def named_entries(nest: Any) -> dict[str, tuple[Any, bool]]:
    """Each leaf by name, and whether it is stored as an array."""
    entries: dict[str, tuple[Any, bool]] = {}
    for path, leaf, is_array in _walk(nest, False):
        name = "value" if path is None else path
        while name in entries or name == "__metadata__":  # {"a.b": x, "a": {"b": y}}
            name += "'"
        entries[name] = leaf, is_array
    return entries


def named_arrays(nest: Any) -> dict[str, np.ndarray]:
    """The weights and fixed arrays, by dotted name."""
    arrays = {}
    for name, (leaf, is_array) in named_entries(nest).items():
        if is_array:
            arrays[name] = np.asarray(leaf)
            if arrays[name].dtype.kind not in "biufc":
                raise TypeError(f"cannot store {name} ({type(leaf).__name__}): it is not made of numbers")
    return arrays
