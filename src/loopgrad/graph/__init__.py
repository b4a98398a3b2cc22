"""The first stage of the pipeline: NumPy calls become a graph of primitive operations.

A ``Tracer`` (``tracer``) stands in for an array. The handlers in ``numpy_api`` turn each NumPy call on it
into primitives (``ops``, ``mathematics``, ``special``, ``linalg``), which an interpreter records as nodes
(``core``). ``autodiff`` differentiates those graphs, and ``compiler``, ``export`` and ``show`` read them.
"""
