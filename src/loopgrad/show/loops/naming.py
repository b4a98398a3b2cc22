"""One name for a value that a loop computes again in each iteration, from the user's names for those."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from loopgrad.graph.core import Node
from loopgrad.show.loops.places import PythonLoop
from loopgrad.show.names import Names, is_numbers

PASSING_NAMES = {"x", "y", "input", "inputs", "out", "output"}
"""The names that a state often has on its way out of a cell, which say less than its own."""
_POSITION = re.compile(r"\[-?\d+\]")
_PLURAL = re.compile(r"(?<=^[^\W\d_])s$|(?<=\w)_(list|seq|hist|history)$")


def singular(name: str) -> str:
    """The name of one entry of a sequence: h for ``hs`` or ``h_list``. Other names, such as H, stay."""
    return _PLURAL.sub("", name)


def column_name(nodes: Iterable[Node], names: Names) -> str | None:
    """The name that most of these nodes have. Entries of a list or a dict, ``hs[0]``, ``hs[1]``, give h."""
    nodes = list(nodes)
    given = Counter(node.name for node in nodes if node.name)
    if not given:
        return None
    variables = Counter({name: count for name, count in given.items() if name.isidentifier()})
    in_sequences = Counter(_POSITION.sub("", name, count=1) for name in given if _POSITION.search(name))
    for sequence, count in in_sequences.most_common(1):
        if count > 1 and count > max(variables.values(), default=0) and sequence.isidentifier():
            return singular(sequence)
    # A path such as state[0] says less than the variable of the function that computed the value.
    variables = variables or Counter(names.variables[node] for node in nodes if node in names.variables)
    name, _ = (variables or given).most_common(1)[0]
    return name


def state_column_name(nodes: Collection[Node], names: Names) -> str | None:
    """``column_name`` for a state. After ``state, y = cell(...)``, it is what the cell itself calls y."""
    name = column_name(nodes, names)
    own = Counter(names.variables[node] for node in nodes if node in names.variables)
    return own.most_common(1)[0][0] if own and name in PASSING_NAMES else name


def stack_plain_variables(loop: PythonLoop, steps: int, names: Names) -> None:
    """Give a loop's variables that depend on no argument an entry for each step, as its others have."""
    if len(loop.assigned) != steps:
        return
    for name, final in names.plain.items():
        held: list[Any] = [variables.get(name) for variables in loop.assigned.values()]
        if held[-1] is not final or not all(map(is_numbers, held)) or len(set(map(np.shape, held))) > 1:
            continue
        # An array that the loop changes in place no longer has its earlier entries.
        if not isinstance(final, np.ndarray) or len(set(map(id, held))) == steps:
            names.plain[name] = np.array(held)


def plain_sequence(
    rows: Mapping[int, np.ndarray], steps: int, variables: Mapping[str, object]
) -> tuple[str, np.ndarray] | None:
    """The name and content of a plain variable that has ``steps`` rows, of which these are some."""
    known = np.stack(list(rows.values()))
    for name, x in variables.items():
        if is_numbers(x) and np.size(x) == steps * known[0].size and np.shape(x)[:1] == (steps,):
            whole = np.reshape(x, (steps, *known.shape[1:]))
            if np.array_equal(whole[list(rows)], known, equal_nan=True):
                return name, whole.astype(known.dtype)
    return None
