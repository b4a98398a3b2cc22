"""NumPy's functions on traced values, composed from the primitives. Importing this registers them."""

from loopgrad.graph.numpy_api import (  # noqa: F401
    assignment,
    elementwise,
    everyday,
    fourier,
    indexing,
    linalg,
    products,
    reductions,
    shapes,
    sorting,
    spectra,
    windows,
)
