"""Progress of long loops, such as reading a large file.

Library code wraps a loop in ``tracked`` and prints nothing. The command's progress display (``cli.progress``)
reads ``under_way`` from another thread.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

under_way: dict[object, tuple[str, float]] = {}
"""The description and the fraction done of each loop that is running now, innermost last."""


def tracked(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields the items, and meanwhile records in ``under_way`` how many of the ``total`` are done."""
    key = object()
    try:
        for done, item in enumerate(items):
            under_way[key] = description, done / max(total, 1)
            yield item
    finally:
        under_way.pop(key, None)
