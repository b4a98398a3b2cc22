"""Pytrees: any mix of dicts, lists, tuples, named tuples and layers, with arrays or numbers as leaves.

As in JAX, users pass weights and states as pytrees, and ``None`` holds no leaf. Every transformation flattens
them to a list of leaves at its boundary and builds them again afterwards. The library optree does the work.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optree

NAMESPACE = "loopgrad"
"""The name under which layers are registered with optree, so that no other library's pytrees are affected."""
Structure = optree.PyTreeSpec
"""A pytree without its leaves, which JAX calls a treedef."""
PyTree: TypeAlias = Any
"""Any mix of dicts, lists, tuples, named tuples and layers, with arrays or numbers as its leaves."""


def flatten(tree: PyTree) -> tuple[list[PyTree], Structure]:
    """The leaves of ``tree``, and the structure that puts them together again."""
    return optree.tree_flatten(tree, namespace=NAMESPACE)


def leaves(tree: PyTree) -> list[PyTree]:
    """The leaves of ``tree``. Those of a dict come in the order of its sorted keys."""
    return optree.tree_leaves(tree, namespace=NAMESPACE)


def unflatten(structure: Structure, items: Iterable[object]) -> PyTree:
    """The pytree that has this structure, and ``items`` as its leaves."""
    return structure.unflatten(items)


def map_leaves(f: Callable[..., object], tree: PyTree, *others: PyTree) -> PyTree:
    """A pytree like ``tree``, with ``f(leaf, *the leaves of the others in that place)`` for each leaf."""
    return optree.tree_map(f, tree, *others, namespace=NAMESPACE)


def spread(prefix: PyTree, tree: PyTree) -> list[PyTree]:
    """For each leaf of ``tree``, the entry of ``prefix`` that stands in its place or above it.

    This is how one axis in ``vmap``'s ``in_axes`` serves a whole dict of arrays. An entry may be None.
    """
    entries, structure = optree.tree_flatten(prefix, lambda x: x is None, namespace=NAMESPACE)
    parts = structure.flatten_up_to(tree)
    return [entry for entry, part in zip(entries, parts) for _ in leaves(part)]


def leaf_names(structure: Structure, root: str = "") -> list[str]:
    """How a user would write each leaf, such as ``state[1]`` or ``p['w']``, for error messages."""
    return [accessor.codify(root) for accessor in structure.accessors()]
