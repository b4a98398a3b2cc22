"""Runs models on sequences of unequal lengths, by padding them into time-major batches."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loopgrad.runtime.activity import tracked

PADDED_STEPS = 2**15  # the most T × B of a batch, unless one sequence is longer


def padded(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Stacks arrays ``(steps, ...)`` into ``(T, B, ...)``, padded with zeros. Also gives their lengths."""
    lengths = np.array([len(array) for array in arrays])
    batch = np.zeros((lengths.max(), len(arrays), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        batch[: len(array), row] = array
    return batch, lengths


def of_like_length(lengths: Sequence[int]) -> Iterator[np.ndarray]:
    """Groups the sequences' indices into batches, longest first, so that little of a batch is padding."""
    order, batches = np.argsort(lengths, kind="stable")[::-1], []
    while len(order):
        rows = max(1, PADDED_STEPS // max(1, lengths[order[0]]))
        batches.append(order[:rows])
        order = order[rows:]
    return tracked(batches, "Running the model", len(batches))


def along(
    spans: Sequence[slice], steps: np.ndarray, run: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Runs a function on several sequences that lie end to end in one array.

    Args:
        spans: Each sequence's slice of ``steps``.
        steps: ``(all steps, ...)``.
        run: From a padded batch ``(T, B, ...)`` and its lengths, to any number of arrays ``(T, B, ...)``.

    Returns:
        Each of those arrays, laid out as ``steps`` is, with zeros outside the spans.
    """
    results: list[np.ndarray] = []
    for rows in of_like_length([span.stop - span.start for span in spans]):
        xs, lengths = padded([steps[spans[row]] for row in rows])
        outputs = run(xs, lengths)
        results = results or [np.zeros((len(steps), *output.shape[2:]), output.dtype) for output in outputs]
        for result, output in zip(results, outputs):
            for column, row in enumerate(rows):
                result[spans[row]] = output[: lengths[column], column]
    return results
