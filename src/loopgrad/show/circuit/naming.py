"""What variables are called, and which letters count along their axes."""

import itertools
import re
import unicodedata
from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from typing import Any

from loopgrad.show.formulas.expressions import Counter, Ref, Symbol, name_parts, refs_in
from loopgrad.show.formulas.simplify import Piece

LONGEST = 24  # characters of a name
_SHORT = {"weight": "W", "bias": "b"}
_LAST_KEY = re.compile(r"(?:\.(\w+)|\[['\"](.*?)['\"]\])((?:\[\d+\])*)$")


def short_name(name: str | None) -> str:
    """A variable's name as it is; of a path its last key: w for ``p['w']``, W_hh for ``cell.weight_hh``."""
    if name is None:
        return ""
    if not name.isidentifier():
        if key := _LAST_KEY.search(name):
            base, bar, tag = (key[1] or key[2].rpartition("['")[2]).partition("_")
            name = _SHORT.get(base, base) + bar + tag + key[3]
        name = re.sub(r"\[(\d+)\]", r"\1", name)
    words = "".join(c if c.isalnum() or unicodedata.category(c)[0] == "M" else " " for c in name).split()
    name = "_".join(words)[:LONGEST].rstrip("_")
    return f"p{name}" if name[:1].isdigit() else name


def state_name(new: str, old: str) -> str:
    """One name for a state at all steps: h, of h_new and h_prev."""
    names = [re.sub("^(new|next|prev|old)_|_(new|next|prev|old)$", "", name) for name in (new, old) if name]
    return min(filter(lambda name: name[:1].isalpha(), names), key=len, default="")


def name_the_rest(groups: Iterable[tuple[str, Sequence[Symbol]]], symbols: Sequence[Symbol]) -> None:
    """Give each group of nameless symbols the first of its letters that is free, numbered if need be."""
    for letters, nameless in groups:
        taken = {name_parts(symbol.name)[0] for symbol in symbols if symbol.name}
        letter = next((c for c in letters if c not in taken), letters[0])
        for i, symbol in enumerate(nameless, 1):
            symbol.name = f"{letter}{i}" if len(nameless) > 1 else letter


def name_pre_activations(nameless: Sequence[Any], symbols: Sequence[Symbol]) -> None:
    """Call what goes into an activation a, or of several a_i and a_f, after their one user."""
    taken = {name_parts(symbol.name)[0] for symbol in symbols if symbol.name}
    letter = next((c for c in "az" if c not in taken), "")
    for symbol in nameless if letter else ():
        symbol.name = f"{letter}_{symbol.users[0].name}" if len(nameless) > 1 else letter


def tell_apart(symbols: Sequence[Symbol], given: set[Any]) -> None:
    """Number the symbols that share a name. If one of them alone is ``given``, it keeps the bare name."""
    by_name: dict[Any, list[Symbol]] = {}
    for symbol in symbols:
        by_name.setdefault(name_parts(symbol.name), []).append(symbol)
    for alike in by_name.values():
        if len(given.intersection(alike)) == 1:
            alike = [symbol for symbol in alike if symbol not in given]
        elif len(alike) == 1:
            continue
        for i, symbol in enumerate(alike, 1):
            symbol.version = i


def letter_axes(definitions: dict[Any, list[Piece]], taken: set[str]) -> None:
    """Axes that one counter runs along share a letter: n for rows, then k, i, ... from the output back."""
    leader: dict[Any, Any] = {}

    def find(axis: Any) -> Any:
        while leader.setdefault(axis, axis) != axis:
            axis = leader[axis]
        return axis

    for symbol, pieces in definitions.items():
        for piece in pieces:
            for ref in [Ref(symbol, piece.indices), *refs_in(piece.expr)]:
                for axis, index in enumerate(ref.indices):
                    term, stride = index.terms[0] if len(index.terms) == 1 else (None, 0)
                    if isinstance(term, Counter) and stride == 1 and term.size == ref.symbol.shape[axis]:
                        leader[find(term)] = find((ref.symbol, axis))

    axes = [(symbol, axis) for symbol in reversed(definitions) for axis in range(len(symbol.shape))[::-1]]
    times = {find((symbol, axis)) for symbol in definitions for axis in symbol.times}
    for symbol, axis in axes:
        if find((symbol, axis)) in times:
            symbol.times.add(axis)
    leading, trailing = Tally[Any](), set()
    for symbol, pieces in definitions.items():
        spread = [axis for axis, n in enumerate(symbol.shape) if n != 1 and axis not in symbol.times]
        if pieces and len(spread) > 1:
            leading[find((symbol, spread[0]))] += 1
            trailing.add(find((symbol, spread[-1])))
    rows = [axis for axis, _ in leading.most_common() if axis not in trailing][:1]
    letters = dict(zip(rows, [c for c in "nbrm" if c not in taken]))
    spare = itertools.cycle([c for c in "kimpe" if c not in {*taken, *letters.values()}] or "k")
    for symbol, axis in axes:
        if symbol.shape[axis] != 1 and axis not in symbol.times:
            if (own := find((symbol, axis))) not in letters:
                letters[own] = next(spare)
            symbol.letters[axis] = letters[own]
