"""A small computer algebra system for formulas in index notation, such as ``f[k] = Σ_i x[i] W[i,k]``.

``expressions`` defines the expression tree. ``lifting`` turns a circuit's gates into expressions, with
``elementwise``, ``linear_algebra`` and ``idioms``. ``calculus`` differentiates them, ``simplify`` shortens
them, and ``matrices`` rewrites them without indices. ``printing`` and ``styles`` turn them into text.
Formulas are only displayed: all numbers come from the engine.
"""
