"""What a long job is doing at the moment, for the command to show."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
under_way: dict[object, tuple[str, float]] = {}  # what each loop does and its share done, innermost last


def tracked(
    items: Iterable[T], what: str, total: int, size: Callable[[Any], int] | None = None
) -> Iterator[T]:
    """The items, of which each counts for 1, or for its ``size``, out of ``total``."""
    key, done = object(), 0
    try:
        for item in items:
            under_way[key] = what, done / max(total, 1)
            yield item
            done += size(item) if size else 1
    finally:
        under_way.pop(key, None)
