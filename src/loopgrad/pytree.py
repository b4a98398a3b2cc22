"""Nests: any mix of dicts, lists, tuples, named tuples and layers. ``None`` holds no leaf."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optree

NAMESPACE = "loopgrad"
Structure = optree.PyTreeSpec
PyTree: TypeAlias = Any
"""Any mix of dicts, lists, tuples, named tuples and layers, with arrays or numbers as its leaves."""


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    return optree.tree_flatten(nest, namespace=NAMESPACE)


def leaves(nest: Any) -> list[Any]:
    return optree.tree_leaves(nest, namespace=NAMESPACE)


def unflatten(structure: Structure, items: Iterable[Any]) -> Any:
    return structure.unflatten(items)


def map_leaves(f: Callable[..., Any], nest: Any, *others: Any) -> Any:
    return optree.tree_map(f, nest, *others, namespace=NAMESPACE)


def spread(prefix: Any, nest: Any) -> list[Any]:
    """For each leaf of ``nest``, the entry of ``prefix`` that stands in its place or above it, even None."""
    entries, structure = optree.tree_flatten(prefix, lambda x: x is None, namespace=NAMESPACE)
    return [entry for entry, part in zip(entries, structure.flatten_up_to(nest)) for _ in leaves(part)]


def leaf_names(structure: Structure, root: str = "") -> list[str]:
    """How a user would write each leaf, such as ``state[1]`` or ``p['w']``."""
    return [accessor.codify(root) for accessor in structure.accessors()]
