"""Checks the export of a Python loop on sequences that are too short for the loop to be rolled.

Comparing traces vouches for the lengths at which the loop is a scan. An iteration that differs from the
others stands apart in the graph, however, and in a sequence of one step the first and the last are the same.
So the model is run beside the function at each length under those of the traces.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from loopgrad.export.onnx.sizes import LOOP_TRIAL_SIZES
from loopgrad.export.program import Refused
from loopgrad.graph.types import Array
from loopgrad.runtime.extras import require

if TYPE_CHECKING:
    from onnx import ModelProto

SHORT_LENGTHS = range(1, min(T for T, _ in LOOP_TRIAL_SIZES))
_ROWS = 2
_TOLERANCE = 1e-3  # far above rounding, and far below what a step too many or too few does


def check_short_sequences(
    model: "ModelProto", f: Callable[..., Sequence[Array]], examples: Callable[[int, int], list[Array]]
) -> None:
    """Raises ``Refused`` unless the model gives what ``f`` gives, on inputs shaped as ``examples(T, B)``."""
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator(model)
    names, rng = [x.name for x in model.graph.input], np.random.default_rng(0)
    for T in SHORT_LENGTHS:
        # Zeros are valid as any index, and small positive numbers in most functions.
        inputs = [rng.uniform(0.1, 0.9, x.shape).astype(x.dtype) for x in examples(T, _ROWS)]
        with np.errstate(all="ignore"):
            try:
                expected = f(*[x.copy() for x in inputs])
            except (ValueError, IndexError):  # the function itself needs more steps
                continue
            try:
                is_same = all(map(_is_close, evaluator.run(None, dict(zip(names, inputs))), expected))
            except (ValueError, IndexError, RuntimeError, TypeError):
                is_same = False
        if not is_same:
            raise Refused(
                f"its Python loop would not hold for T = {T}, since some iterations differ from the rest; "
                "make them alike with np.where, or write the loop with lg.scan"
            )


def _is_close(found: np.ndarray, expected: Array) -> bool:
    if found.shape != np.shape(expected):
        return False
    size = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(found, expected, rtol=0, atol=_TOLERANCE * size, equal_nan=True)
