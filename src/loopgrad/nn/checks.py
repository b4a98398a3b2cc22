"""Checks of layers' arguments and of imported weights, with errors that say what was expected.

The layers' ``__init__``, ``__call__`` and ``from_state_dict`` methods call these. A *state dict* is a flat
mapping from dotted names, such as ``"rnn.weight_ih_l0"``, to arrays, as in PyTorch.
"""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.graph.types import Array

StateDict: TypeAlias = Mapping[str, ArrayLike]
T = TypeVar("T")


def as_array(x: ArrayLike) -> Array:
    """Converts a list or another library's tensor to NumPy. NumPy's arrays and traced ones pass unchanged."""
    if hasattr(x, "__array_function__"):
        return cast(Array, x)
    return np.asarray(x)


def check_sizes(**sizes: int) -> None:
    """Raises ``ValueError``, naming the keyword, unless every size is a positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}")


def check_rate(rate: float, name: str = "dropout") -> None:
    """Raises ``ValueError`` unless the dropout rate is a probability."""
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {rate!r}")


def check_features(layer: object, x: Array, expected: int) -> None:
    """Raises ``ValueError`` unless the last axis of a layer's input has the expected size."""
    if x.shape[-1:] != (expected,):
        raise ValueError(
            f"this {type(layer).__name__} takes {expected} features on the last axis, "
            f"but its input has shape {x.shape}"
        )


def shape_of(layer_class: type, arrays: StateDict, key: str, ndim: int) -> tuple[int, ...]:
    """Returns the shape of ``arrays[key]``, from which ``from_state_dict`` infers a layer's sizes.

    A missing key usually means that a whole model's weights were passed, so the error suggests a prefix.
    """
    if key not in arrays:
        message = f"the weights for {layer_class.__name__} lack the key {key!r}"
        prefixed = [name for name in arrays if name.endswith(f".{key}")]
        if prefixed:
            message += f"; for {prefixed[0]!r}, pass prefix={prefixed[0].removesuffix(key)!r}"
        raise ValueError(message)
    shape = tuple(np.shape(arrays[key]))
    if len(shape) != ndim:
        raise ValueError(f"{key} of {layer_class.__name__} should have {ndim} axes, but has shape {shape}")
    return shape


def under(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Selects the entries whose names start with ``prefix``, and strips the prefix from their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def describe_key_mismatch(wanted: Collection[str], given: Collection[str]) -> str:
    """Lists the missing and the unused keys for an error message. Returns "" if the keys agree."""
    problems = []
    if missing := set(wanted) - set(given):
        problems.append(f"missing keys: {', '.join(sorted(missing))}")
    if unused := set(given) - set(wanted):
        problems.append(f"unused keys: {', '.join(sorted(unused))}")
    return "; ".join(problems)


def checked_weights(
    layer_class: type, arrays: StateDict, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Returns copies of a state dict's weights, after checking that it has exactly the given keys and shapes.

    The copies share one type: float64 if any weight is float64, and float32 otherwise.
    """
    owner = layer_class.__name__
    if mismatch := describe_key_mismatch(shapes, arrays):
        raise ValueError(f"these are not the weights of one {owner}; {mismatch}")
    weights = {key: as_array(arrays[key]) for key in shapes}
    for key, weight in weights.items():
        if weight.shape != shapes[key]:
            raise ValueError(f"{key} of {owner} should have shape {shapes[key]}, not {weight.shape}")
        if weight.dtype.kind != "f":
            raise ValueError(f"{key} is {weight.dtype}, but weights must be floating-point, not quantized")
    dtype = np.result_type(np.float32, *(weight.dtype for weight in weights.values()))
    return {key: weight.astype(dtype) for key, weight in weights.items()}


def checked_weight_and_bias(layer_class: type, arrays: StateDict, ndim: int) -> dict[str, Array | None]:
    """Reads a ``weight`` of ``ndim`` axes, and a ``bias`` for its first axis, which is None if absent."""
    shapes = {"weight": shape_of(layer_class, arrays, "weight", ndim)}
    if "bias" in arrays:
        shapes["bias"] = shapes["weight"][:1]
    weights = checked_weights(layer_class, arrays, shapes)
    return {"weight": weights["weight"], "bias": weights.get("bias")}
