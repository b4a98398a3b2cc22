"""NumPy's functions on traced values, composed from the primitives. Importing this registers them."""

from loopgrad.graph.numpy_api import (
    assignment,
    elementwise,
    indexing,
    linalg,
    products,
    reductions,
    shapes,
    sorting,
    windows,
)

__all__ = [
    "assignment",
    "elementwise",
    "indexing",
    "linalg",
    "products",
    "reductions",
    "shapes",
    "sorting",
    "windows",
]
