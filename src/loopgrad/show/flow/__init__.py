"""Gradient flow: how much of a loss's gradient reaches the state at each step of each scan.

``follow`` runs the loss, and ``scans`` reads each scan's states and *deltas*, the gradients with respect to
those states. ``result`` derives the rest from them, with help from ``steps`` (lengths and norms), ``gates``
and ``verdict``. ``page`` shows the result, using ``panels`` and ``shading``.
"""

from loopgrad.show.flow.follow import Flow, gradient_flow

__all__ = ["Flow", "gradient_flow"]
