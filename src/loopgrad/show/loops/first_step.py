"""Restoring the operations of a loop's first iteration that plain NumPy did before they could be recorded.

With ``h = 0.0`` before the loop, the first ``0.9 * h + w * x`` has a constant where later ones have a
product. That product is put back, on the value that ``h`` held, if it then gives that very constant. The step
so needs no variant for its first time.
"""

import numpy as np

from loopgrad.graph.core import CONSTANT, Node, constant
from loopgrad.show.loops.columns import Column, Columns
from loopgrad.show.loops.naming import column_name, singular
from loopgrad.show.names import is_numbers

MOST_RESTORED = 50  # operations behind one constant


def restore(columns: Columns) -> None:
    """Add the missing operations to the columns' first iteration, where the numbers bear them out."""
    for column in columns.operations:
        if 0 not in column.nodes or 1 not in column.nodes:
            continue
        first, second = column.nodes[0], column.nodes[1]
        for i, (known, model) in enumerate(zip(first.args, second.args)):
            if known.op is not CONSTANT or columns.lag(1, model) != 0:
                continue
            made: dict[Column, Node] = {}
            guess = _in_first_iteration(columns, model, made)
            if guess is not None and guess.dtype == known.dtype and _is_equal(guess.value, known.value):
                first.args = (*first.args[:i], guess, *first.args[i + 1 :])
                for maker, node in made.items():
                    maker.nodes = {0: node} | maker.nodes
                    columns.home[node] = maker, 0


def _is_equal(guess: np.ndarray, known: np.ndarray) -> bool:
    """Whether a guess is the known value, which may be one number where later steps have an array."""
    return known.shape in ((), guess.shape) and bool(np.all(guess == known))


def _in_first_iteration(columns: Columns, model: Node, made: dict[Column, Node]) -> Node | None:
    """A guess at the counterpart of a node of the second iteration, of plain values alone. None if none."""
    column, _ = columns.home[model]
    if column in made or 0 in column.nodes:
        node = made.get(column) or column.nodes[0]
        return node if node not in columns.program.places else None  # a recorded one has a gradient
    if model.dtype is None or len(made) > MOST_RESTORED or columns.moving_axes(column):
        return None
    args = []
    for i, arg in enumerate(model.args):
        if columns.lag(1, arg) == 0:
            guess = _in_first_iteration(columns, arg, made)
        elif arg in columns.home:
            guess = _initial_state(columns, arg)
        else:
            guess = _first_input(columns, [node.args[i] for node in column.nodes.values()])
        if guess is None:
            return None
        args.append(guess)
    value = model.op(*[arg.value for arg in args], **model.params)
    made[column] = Node(model.op, tuple(args), model.params, model.shape, model.dtype, value)
    return made[column]


def _initial_state(columns: Columns, state: Node) -> Node:
    """What the variable that holds ``state`` held before the loop: first in its list or dict, or else 0."""
    name = column_name(columns.home[state][0].nodes.values(), columns.program.run.names)
    for variable, held in columns.variables.items():
        if name in (variable, singular(variable)):
            if isinstance(held, list | dict) and held:
                held = next(iter(held.values() if isinstance(held, dict) else held))
            if is_numbers(held) and np.shape(held) in ((), state.shape):
                return constant(np.full(state.shape, held, state.dtype))
    return constant(np.zeros(state.shape, state.dtype))


def _first_input(columns: Columns, later: list[Node]) -> Node | None:
    """The constant that comes before the ``later`` ones: the same again, or the first row of their array."""
    if any(node.op is not CONSTANT or node.shape != later[0].shape for node in later):
        return None
    if len(set(map(columns.identity, later))) == 1:
        return later[0]
    rest = np.stack([node.value for node in later])
    for held in columns.variables.values():
        if is_numbers(held) and np.size(held) == rest.size + later[0].value.size:
            rows = np.reshape(held, (len(later) + 1, *later[0].shape))
            if np.array_equal(rows[1:], rest):
                return constant(rows[0].astype(rest.dtype))
    return None
