"""NumPy's functions on traced values, composed from the primitives. Importing this registers them."""

from loopgrad.graph.numpy_api import elementwise, indexing, products, reductions, shapes

__all__ = ["elementwise", "indexing", "products", "reductions", "shapes"]
