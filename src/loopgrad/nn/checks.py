"""Checks of layers' arguments, with errors that say what was expected."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np


def as_array(x: Any) -> Any:
    """Leaves NumPy's arrays and traced ones as they are; converts lists and other libraries' tensors."""
    return x if hasattr(x, "__array_function__") else np.asarray(x)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or size < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}")


def check_features(owner: object, x: Any, expected: int) -> None:
    if x.shape[-1:] != (expected,):
        raise ValueError(
            f"this {type(owner).__name__} takes {expected} features on the last axis, "
            f"but its input has shape {x.shape}"
        )


def shape_of(owner: type, arrays: Mapping[str, Any], key: str, ndim: int) -> tuple[int, ...]:
    """The shape of the entry that a layer's sizes are read from."""
    if key not in arrays:
        found = [name for name in arrays if name.endswith(f".{key}")]
        advice = f"; for {found[0]!r}, pass prefix={found[0].removesuffix(key)!r}" if found else ""
        raise ValueError(f"the weights for {owner.__name__} lack the key {key!r}{advice}")
    shape = tuple(np.shape(arrays[key]))
    if len(shape) != ndim:
        raise ValueError(f"{key} of {owner.__name__} should have {ndim} axes, but has shape {shape}")
    return shape


def under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def key_faults(wanted: Collection[str], given: Collection[str]) -> str:
    """The keys that are missing and those that are unused, in words; "" if there are none."""
    faults = {"missing": set(wanted) - set(given), "unused": set(given) - set(wanted)}
    return "; ".join(f"{label} keys: {', '.join(sorted(keys))}" for label, keys in faults.items() if keys)


def checked_weights(
    owner: type, arrays: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """Copies of exactly these entries: in float64 if any is, else in float32."""
    if faults := key_faults(shapes, arrays):
        raise ValueError(f"these are not the weights of one {owner.__name__}; {faults}")
    weights = {key: as_array(arrays[key]) for key in shapes}
    for key, weight in weights.items():
        if weight.shape != shapes[key]:
            raise ValueError(f"{key} of {owner.__name__} should have shape {shapes[key]}, not {weight.shape}")
        if weight.dtype.kind != "f":
            raise ValueError(f"{key} is {weight.dtype}, but weights must be floating-point, not quantized")
    dtype = np.result_type(np.float32, *(weight.dtype for weight in weights.values()))
    return {key: weight.astype(dtype) for key, weight in weights.items()}
