"""The names of types that every part of loopgrad uses in its annotations."""

from typing import TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
"""A NumPy array, or the traced value that stands in for one under ``grad``, ``scan`` or ``jit``.

The two take the same operations, so type checkers are told of the NumPy array alone.
"""
