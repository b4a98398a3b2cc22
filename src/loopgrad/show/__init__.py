"""Showing the work: circuits, derivations, gradient flow and the search for a NaN.

Everything here starts from one recorded run of the user's function: ``running`` records it, and ``names``
attaches the user's variable names and source lines to its nodes. Three features read that run.

- ``lg.explain`` (``work``, ``quantities``) groups the nodes into variables (``circuit``), gives each variable
  a formula (``formulas``) and writes out the chain rule (``derivation``). ``table``, ``latex``, ``pictures``
  and ``page`` render the result. ``typed`` parses the formulas of the ``loopgrad explain`` command.
- ``lg.gradient_flow`` (``flow``) measures the gradient that reaches each step of each scan, and draws it with
  ``plots``.
- ``find_origin`` (``nonfinite``) finds the operation in which a NaN or an infinity began.

All three write their words through ``language``, in the language that ``settings`` holds.
"""
