"""NumPy's functions on traced values, composed from the primitives.

When NumPy meets a ``Tracer`` it calls the tracer's ``__array_function__`` or ``__array_ufunc__``, which looks
the function up in ``HANDLERS``. A *handler* has the NumPy function's signature. It checks the arguments,
promotes them to one dtype and calls primitives, so it needs no derivative of its own. Importing this package
registers them all.

A handler must give NumPy's value, dtype and errors, and must return a view only where NumPy does, since
``assignment`` follows views. Handlers without a docstring do just what NumPy documents.
"""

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
