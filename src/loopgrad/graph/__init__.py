"""Operations, graphs of them, the traced array that records them, and their NumPy meaning."""

from loopgrad.graph import numpy_api

__all__ = ["numpy_api"]
