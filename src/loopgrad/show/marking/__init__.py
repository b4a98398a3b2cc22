"""Marking gradients that were derived by hand, for ``Work.check``.

``answers`` lines each claimed gradient up with the true one. For those that differ, ``diagnosis`` runs the
backward pass again (``chain``) with each usual mistake made (``slips``), and names a slip only if it gives
the claimed numbers. ``checking`` joins these steps, ``marks`` is the result, and ``messages`` has its words.
"""
