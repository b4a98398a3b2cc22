"""Tells the user, once, when a jitted function is traced on every call, and why.

Such a function still gives the right results, but at about the speed of the plain one. Without a warning
that loss of speed would be hard to notice, and its cause hard to find.
"""

from collections.abc import Hashable, Sequence

from loopgrad.graph.source import warn
from loopgrad.jitted.signature import STATIC, Tree
from loopgrad.outside.reads import Kind, Read

MOST_TRACES_IN_A_ROW = 5
MOST_NEW_SHAPES_IN_A_ROW = 32  # more, since batches of a few lengths soon stop being new


class Retracing:
    """Counts the traces that one jitted function makes with no reuse of a program between them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._in_a_row = 0
        self._last_statics: list[Hashable] = []
        self._has_warned = False

    def reused(self) -> None:
        """Note that a call found its program."""
        self._in_a_row = 0

    def blind(self, blind_spot: str) -> None:
        """Note that a call was traced because the watcher could not follow the function."""
        self._warn(
            f"it {blind_spot}, so loopgrad cannot tell when its result would change",
            "Do that outside the function, and pass the values in as arguments (NumPy arrays or numbers)",
        )

    def traced(self, call: Tree, outdated: Sequence[Read]) -> None:
        """Note that a call was traced. ``outdated`` has the reads of the last program for such arguments."""
        self._in_a_row += 1
        statics = [tree for tree in call.walk() if tree.kind is STATIC]
        new = [tree.value for tree in statics if tree.key not in self._last_statics]
        self._last_statics = [tree.key for tree in statics]
        if self._has_warned or self._in_a_row < MOST_TRACES_IN_A_ROW:
            return
        changed = [
            read for read in outdated if read.look.kind is not Kind.APPENDED and not read.is_unchanged()
        ]
        if changed:
            self._warn(
                f"{changed[0].name} keeps changing, and the function may read it",
                "Pass what changes as an argument; if the function does not need it, keep it elsewhere",
            )
        elif new:
            self._warn(
                f"a static argument, a {type(new[0]).__name__}, is another each time",
                "Make it once and reuse it, or pass its numbers and arrays in a dict or tuple",
            )
        elif self._in_a_row >= MOST_NEW_SHAPES_IN_A_ROW:
            self._warn(
                "the shapes, keys or fixed fields of its arguments are new each time",
                "Pad the arrays to a few sizes, and pass lengths",
            )

    def _warn(self, cause: str, fix: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the jitted function {self._name} is traced again on every call, which is slow: "
                f"{cause}. {fix}"
            )
