"""Showing the work: circuits, derivations and gradient flow, read from the graph that computes."""
