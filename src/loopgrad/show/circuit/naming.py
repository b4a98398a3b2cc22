"""Choosing the names of variables and the index letters of their axes, for ``variables.Circuit``.

The user's own names are shortened to fit in formulas. Variables without one get a letter that is still free.

In a name such as W_hh, W is the *base* and hh the *tag*. A *version* is the 2 of ``h#2``. A *counter* is an
index variable, like the k of ``f[k]``, and a *class* is a set of axes that should share one index letter.
"""

import itertools
import re
import unicodedata
from collections import Counter as Tally
from collections.abc import Hashable, Mapping, Sequence

from loopgrad.show.formulas.expressions import Counter, Ref, Symbol, name_parts, refs_in
from loopgrad.show.formulas.simplify import Piece

LONGEST = 24  # characters of a name
_SHORT = {"weight": "W", "bias": "b"}
# The end of a path: an attribute or a string key, and then any number of list positions.
_LAST_KEY = re.compile(r"(?:\.(\w+)|\[['\"](.*?)['\"]\])((?:\[\d+\])*)$")


def short_name(name: str | None) -> str:
    """A name fit for formulas, with only letters, digits and underscores.

    A path gives its last key: w for ``p['w']``, W_hh for ``cell.weight_hh``, and x0 for ``x[0]``.
    """
    if name is None:
        return ""
    if not name.isidentifier():
        if match := _LAST_KEY.search(name):
            attribute, key, positions = match.groups()
            base, underscore, tag = (attribute or key.rpartition("['")[2]).partition("_")
            name = _SHORT.get(base, base) + underscore + tag + positions
        name = re.sub(r"\[(\d+)\]", r"\1", name)
    # Combining marks (category M) are part of the letters in many scripts.
    words = "".join(c if c.isalnum() or unicodedata.category(c)[0] == "M" else " " for c in name).split()
    name = "_".join(words)[:LONGEST].rstrip("_")
    return f"p{name}" if name[:1].isdigit() else name


def state_name(new: str, old: str) -> str:
    """One name for a state, from its names after and before a step: h_new and h_prev give h."""
    names = [re.sub("^(new|next|prev|old)_|_(new|next|prev|old)$", "", name) for name in (new, old) if name]
    return min(filter(lambda name: name[:1].isalpha(), names), key=len, default="")


def _taken_bases(symbols: Sequence[Symbol]) -> set[str]:
    """The names in use, without their tags."""
    return {name_parts(symbol.name)[0] for symbol in symbols if symbol.name}


def name_with_free_letter(nameless: Sequence[Symbol], letters: str, symbols: Sequence[Symbol]) -> None:
    """Name a group by the first of ``letters`` that none of ``symbols`` has: u, or u1, u2 and so on."""
    taken = _taken_bases(symbols)
    letter = next((c for c in letters if c not in taken), letters[0])
    for i, symbol in enumerate(nameless, 1):
        symbol.name = f"{letter}{i}" if len(nameless) > 1 else letter


def name_identities(symbols: Sequence[Symbol]) -> str:
    """Call nameless identity matrices I, or Id if I means something else, and return that name."""
    name = "Id" if "I" in _taken_bases([x for x in symbols if not x.is_identity]) else "I"
    nameless = [x for x in symbols if x.is_identity and not x.name]
    for symbol in nameless:
        symbol.name = f"{name}{symbol.shape[0]}" if len(nameless) > 1 else name
    return name


def name_pre_activations(activation_of: Mapping[Symbol, Symbol], symbols: Sequence[Symbol]) -> None:
    """Name the input of an activation a, or z if a is taken. Several are tagged by activation: a_i, a_f."""
    taken = _taken_bases(symbols)
    letter = next((c for c in "az" if c not in taken), None)
    if letter is None:
        return
    for symbol, activation in activation_of.items():
        symbol.name = f"{letter}_{activation.name}" if len(activation_of) > 1 else letter


def tell_apart(symbols: Sequence[Symbol], given: set[Symbol]) -> None:
    """Number the symbols that share a name, as in ``h#1`` and ``h#2``, so that formulas are unambiguous.

    ``given`` holds the inputs and the output. If just one of those alike is among them, it keeps the bare
    name.
    """
    by_name: dict[tuple[str, str], list[Symbol]] = {}
    for symbol in symbols:
        by_name.setdefault(name_parts(symbol.name), []).append(symbol)
    for alike in by_name.values():
        if len(given.intersection(alike)) == 1:
            alike = [symbol for symbol in alike if symbol not in given]
        elif len(alike) == 1:
            continue
        for i, symbol in enumerate(alike, 1):
            symbol.version = i


_Axis = tuple[Symbol, int]


class _AxisClasses:
    """A union-find that joins the axes along which one counter runs, like the two k of ``f[k] = b[k]``."""

    def __init__(self, definitions: Mapping[Symbol, list[Piece]]) -> None:
        self._parent: dict[Hashable, Hashable] = {}
        for symbol, pieces in definitions.items():
            for piece in pieces:
                for ref in [Ref(symbol, piece.indices), *refs_in(piece.expr)]:
                    self._join_axes_of(ref)

    def _join_axes_of(self, ref: Ref) -> None:
        """Join each axis of ``ref`` to the counter that runs over all of it, if there is one."""
        for axis, index in enumerate(ref.indices):
            match index.terms:
                case [(Counter() as counter, 1)] if counter.size == ref.symbol.shape[axis]:
                    self._parent[self.find(counter)] = self.find((ref.symbol, axis))

    def find(self, item: _Axis | Counter) -> Hashable:
        """The representative of the class that an axis or a counter belongs to."""
        root: Hashable = item
        while self._parent.setdefault(root, root) != root:
            root = self._parent[root]
        return root


def letter_axes(definitions: Mapping[Symbol, list[Piece]], taken: set[str]) -> None:
    """Set each symbol's ``times`` and ``letters``, so that axes which run together get the same letter.

    The batch axis gets n. The others get k, i, m and so on, from the output back, avoiding those ``taken``.
    """
    classes = _AxisClasses(definitions)
    axes = [
        (symbol, axis) for symbol in list(definitions)[::-1] for axis in reversed(range(len(symbol.shape)))
    ]
    time_classes = {classes.find((symbol, axis)) for symbol in definitions for axis in symbol.times}
    for symbol, axis in axes:
        if classes.find((symbol, axis)) in time_classes:
            symbol.times.add(axis)

    letters: dict[Hashable, str] = {}
    batch = _batch_class(definitions, classes)
    batch_letters = [c for c in "nbrm" if c not in taken]
    if batch is not None and batch_letters:
        letters[batch] = batch_letters[0]
    spare = itertools.cycle([c for c in "kimpe" if c not in {*taken, *letters.values()}] or "k")
    for symbol, axis in axes:
        if axis in _lettered_axes(symbol):
            own = classes.find((symbol, axis))
            if own not in letters:
                letters[own] = next(spare)
            symbol.letters[axis] = letters[own]


def _lettered_axes(symbol: Symbol) -> list[int]:
    """The axes that need a letter: all but time and those of size 1."""
    return [axis for axis, size in enumerate(symbol.shape) if size != 1 and axis not in symbol.times]


def _batch_class(definitions: Mapping[Symbol, list[Piece]], classes: _AxisClasses) -> Hashable | None:
    """Guess the batch axis: the class that most often comes first in a computed matrix, and never last."""
    leading: Tally[Hashable] = Tally()
    trailing = set()
    for symbol, pieces in definitions.items():
        axes = _lettered_axes(symbol)
        if pieces and len(axes) > 1:
            leading[classes.find((symbol, axes[0]))] += 1
            trailing.add(classes.find((symbol, axes[-1])))
    return next((found for found, _ in leading.most_common() if found not in trailing), None)
