"""Tells the user, once, when a jitted function is traced on every call, and why.

Such a function still gives the right results, but at about the speed of the plain one. Without a warning
that loss of speed would be hard to notice, and its cause hard to find.
"""

from collections.abc import Hashable, Sequence

from loopgrad.graph.source import warn
from loopgrad.jitted.signature import STATIC, Tree
from loopgrad.outside.reads import Kind, Read

MOST_TRACES = 5  # for one cause, with little reuse between them
ENOUGH_REUSES = 3  # calls in a row that find their program, after which tracing is not what takes the time
MOST_NEW_SHAPES_IN_A_ROW = 32  # more, since batches of a few lengths soon stop being new
_MOST_REMEMBERED = 1024  # keys of static arguments


class Retracing:
    """Counts the traces of one jitted function, by their cause."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._for_changes = self._for_statics = self._in_a_row = self._reuses = 0
        self._known_statics: set[Hashable] = set()
        self._has_warned = False

    def reused(self) -> bool:
        """Note that a call found its program. Returns whether later ones need no counting."""
        self._in_a_row, self._reuses = 0, self._reuses + 1
        if self._reuses >= ENOUGH_REUSES:
            self._for_changes = self._for_statics = 0
        return self._reuses >= ENOUGH_REUSES

    def blind(self, blind_spot: str) -> None:
        """Note that a call was traced because the watcher could not follow the function."""
        self._warn(
            f"it {blind_spot}, so loopgrad cannot tell when its result would change",
            "Do that outside the function, and pass the values in as arguments (NumPy arrays or numbers)",
        )

    def traced(self, call: Tree, outdated: Sequence[Read]) -> None:
        """Note that a call was traced. ``outdated`` has the reads of the last program for such arguments."""
        if self._has_warned:
            return
        self._in_a_row, self._reuses = self._in_a_row + 1, 0
        new = [tree for tree in call.walk() if tree.kind is STATIC and tree.key not in self._known_statics]
        if len(self._known_statics) < _MOST_REMEMBERED:
            self._known_statics.update(tree.key for tree in new)
        self._for_changes += bool(outdated)
        self._for_statics += bool(new)

        if outdated and self._for_changes >= MOST_TRACES:
            checked = (read for read in outdated if read.look.kind is not Kind.APPENDED)
            name = next((read.name for read in checked if not read.is_unchanged()), "something outside it")
            self._warn(
                f"{name} keeps changing, and the function may read it",
                "Pass what changes as an argument. If the function does not need it, hand helpers the values "
                "that they use, and not the whole object or dict",
            )
        elif new and self._for_statics >= MOST_TRACES:
            self._warn(
                f"a static argument, a {type(new[0].value).__name__}, is another each time",
                "Make it once and reuse it, or pass its numbers and arrays in a dict or tuple",
            )
        elif self._in_a_row >= MOST_NEW_SHAPES_IN_A_ROW:
            self._warn(
                "the shapes, keys or fixed fields of its arguments are new each time",
                "Pad the arrays to a few sizes, and pass lengths",
            )

    def _warn(self, cause: str, fix: str) -> None:
        """Warns of the retracing, with its cause and its fix, unless it has warned already."""
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the jitted function {self._name} is traced again on every call, which is slow: "
                f"{cause}. {fix}"
            )
