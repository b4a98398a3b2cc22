"""Backpropagation through time for plain NumPy."""
