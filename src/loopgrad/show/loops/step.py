"""Merging the iterations of a loop into one step, which does at each time just what that iteration did.

An operand that is the same throughout becomes a constant of the scan, one from an earlier iteration a state,
and any other an input sequence. Where the iterations differ, the step computes each variant and chooses:

    h = tanh(a) if t == 0 else tanh(a + w * h)    ->    h = where(flag[t], tanh(a), tanh(a + w * h))
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, Value, ancestors, constant, placeholder
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer
from loopgrad.show.loops import naming
from loopgrad.show.loops.columns import Column, Columns, Irregular
from loopgrad.show.names import Call


class Step:
    """Traces the merged step of some ``Columns``. Use it inside ``with step.trace``.

    Attributes:
        consts: For each input of the step that never changes, the value that the scan is given for it.
        xs: The same for each input that has an entry for each step.
        sequence_names: For some of those inputs, the user's plain variable that holds all the entries.
        entering: Each state as it enters the step.
        stands_for: For the last node of a column, the step's node that has that column's value at each step.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns, self.program = columns, columns.program
        self.trace = Trace(fixed=True, keeps_loops=True)
        self.consts: dict[Node, Value] = {}
        self.xs: dict[Node, Value] = {}
        self.sequence_names: dict[Node, str] = {}
        self.entering = {state: self._input(state.last) for state in columns.states}
        self.stands_for: dict[Node, Node] = {}
        self._state_at = {
            node: state
            for state in columns.states
            for t, node in state.nodes.items()
            if columns.lag(t, node) == 0
        }
        self._values: dict[Column, Value] = {}
        self._inputs: dict[Hashable, Value] = {}
        self._begun: set[Column] = set()  # and not yet finished
        self._sources: dict[Column, set[Column]] = {}

    def _input(self, like: Node | Value) -> Tracer:
        return Tracer(self.trace, placeholder(like.shape, like.dtype))

    def leaving(self, state: Column) -> Value:
        """A state as it leaves the step."""
        if state not in self._values:
            self._begun.add(state)
            value = self._values[state] = self._operand(state)
            self._begun.remove(state)
            self.stands_for[state.last] = value.node
            if before_last := state.nodes.get(self.columns.steps - 2):  # as after h_prev = h
                self.stands_for.setdefault(before_last, self.entering[state].node)
            if value.node.args and (not value.node.name or value.node.name in naming.PASSING_NAMES):
                made = [node for node in state.nodes.values() if node in self.columns.home]
                value.node.name = naming.state_column_name(made, self.program.run.names)
        return self._values[state]

    def holder(self, node: Node) -> Column:
        """The column through which to read a node of the loop.

        That is its state if it has one, so that the state's gradient includes all its uses. The exception is
        a reader that the state is itself computed from at some step.
        """
        state = self._state_at.get(node)
        if state is None or (state not in self._values and not self._begun.isdisjoint(self._behind(state))):
            return self.columns.home[node][0]
        return state

    def _behind(self, state: Column) -> set[Column]:
        """A state, and the columns of operations that the step computes it from."""
        columns = self.columns

        def makers(operands: list[Column]) -> list[Column]:
            nodes = [x for operand in operands for t, x in operand.nodes.items() if columns.lag(t, x) == 0]
            return list(dict.fromkeys(columns.home[node][0] for node in nodes))

        if state not in self._sources:
            behind = ancestors(makers([state]), args_of=lambda column: makers(columns.operands[column]))
            self._sources[state] = {state, *behind}
        return self._sources[state]

    def value(self, column: Column) -> Value:
        """The step's value for a state or for a column of operations."""
        if column in self.entering:
            return self.leaving(column)
        if column not in self._values:
            if column in self._begun:  # two variants do the same things in opposite orders
                raise Irregular
            self._begun.add(column)
            self._values[column] = self._operation(column)
            self._begun.remove(column)
        return self._values[column]

    def output(self, column: Column) -> Value:
        """``value``, with 0 at the steps that do not compute it."""
        value = self.value(column)
        if column in self.entering or len(column.nodes) == self.columns.steps:
            return value
        masked = ops.WHERE(self._flag(column.nodes), value, value.dtype.type(0))
        masked.node.name = naming.column_name(column.nodes.values(), self.program.run.names)
        self.stands_for[column.last] = masked.node
        masked.node.line = value.node.line and replace(value.node.line, call=None)
        return masked

    def _operation(self, column: Column) -> Value:
        node = column.last
        args = [self._operand(operand) for operand in self.columns.operands[column]]
        if node.op is ITEM:
            value = args[0][node.params["index"]]
        elif axes := self.columns.moving_axes(column):
            value = self._look_up(args[0], column, axes)
        else:
            value = self.trace.apply(node.op, tuple(args), node.params)
        if node.dtype is None:
            value[0].node.args[0].line = node.line
            return value
        if value.shape != node.shape:
            raise Irregular
        names = self.program.run.names
        value.node.line = node.line
        if len(column.nodes) == self.columns.steps:  # otherwise it has values that the user's never had
            value.node.name = naming.column_name(column.nodes.values(), names)
            self.stands_for[node] = value.node
        if node.line and node.line.call:
            value.node.line = replace(node.line, call=self._call(column, value.node))
        if node in names.operands and not any(arg.node in self.xs for arg in args if type(arg) is Tracer):
            names.operands[value.node] = names.operands[node]
        return value

    def _call(self, column: Column, last: Node) -> Call | None:
        """If a column ends calls such as ``softmax(x)``, the same call on the step's own values."""
        calls = {t: node.line.call for t, node in column.nodes.items()}
        call = column.last.line.call
        if call.nodes[-1] is not column.last:
            return None
        arguments = {}
        for name, argument in call.arguments.items():
            given = {t: x.arguments[name] for t, x in calls.items()}
            if all(type(x) is not Tracer and np.array_equal(x, argument) for x in given.values()):
                arguments[name] = argument
                continue
            nodes = {t: self.program.node(x) for t, x in given.items()}
            if any(self.columns.lag(t, x) or x in self.program.removed for t, x in nodes.items()):
                return None
            arguments[name] = self._operand(Column(nodes))
        return Call(call.function, arguments, [last])

    def _look_up(self, array: Value, column: Column, axes: list[int]) -> Value:
        """A slice whose position on these axes changes with time, as in ``p[y[t]]``."""
        fixed = tuple(None if i in axes else part for i, part in enumerate(column.last.params["index"]))
        if any(part is not None for part in fixed):
            array = ops.SLICE(array, index=fixed)
        for axis in axes:
            at = {t: constant(np.int64(x.params["index"][axis][0])) for t, x in column.nodes.items()}
            array = np.expand_dims(np.take(array, self._from_outside(at), axis), axis)
        return array

    def _operand(self, column: Column) -> Value:
        """The step's value for any column: a choice among its sources, if it has several."""
        times: dict[tuple[str, Any], list[int]] = defaultdict(list)
        for t in sorted({*column.nodes, *column.carried} - {-1}):
            if t in column.carried:
                times["entering", column.carried[t]].append(t)
            elif column.nodes[t] in self.columns.home:
                times["computed", self.holder(column.nodes[t])].append(t)
            else:
                node = column.nodes[t]
                times["outside", (node.shape, node.op is CONSTANT)].append(t)

        choices: dict[int, tuple[Value, list[int]]] = {}
        for (kind, source), ts in times.items():
            if kind == "outside":
                value = self._from_outside({t: column.nodes[t] for t in ts})
            else:
                value = self.entering[source] if kind == "entering" else self.value(source)
            choices.setdefault(id(value), (value, []))[1].extend(ts)
        *rarer, (value, _) = sorted(choices.values(), key=lambda choice: len(choice[1]))
        for other, ts in rarer:
            if type(other) is not Tracer:  # the results of an operation that has several
                raise Irregular
            line = value.node.line or other.node.line
            value = ops.WHERE(self._flag(ts), other, value)
            value.node.line = line and replace(line, call=None)
        return value

    def _flag(self, times: Collection[int]) -> Value:
        """An input that is true at these times."""
        key = frozenset(times)
        if key not in self._inputs:
            self._inputs[key] = self._sequence(np.isin(np.arange(self.columns.steps), list(times)), "flag")
        return self._inputs[key]

    def _sequence(self, whole: Value, name: str | None) -> Value:
        x = Tracer(self.trace, placeholder(whole.shape[1:], whole.dtype))
        x.node.name, self.xs[x.node] = name, whole
        return x

    def _sequence_of(self, nodes: dict[int, Node]) -> Value:
        """A new input that has these nodes from outside the loop at their times."""
        steps, latest = self.columns.steps, nodes[min(nodes)]
        name = naming.column_name(nodes.values(), self.program.run.names)
        if latest.op is CONSTANT:
            values = {t: node.value for t, node in nodes.items()}
            if found := naming.plain_sequence(values, steps, self.columns.variables):
                variable, whole = found
                x = self._sequence(whole, name or (naming.singular(variable) if len(variable) > 1 else None))
                self.sequence_names[x.node] = variable
                return x
        rows = [latest := nodes.get(t, latest) for t in range(steps)]  # a step that reads none may get any
        stack, paths = self.program.stacked(rows, latest.shape), self.program.run.weights
        if all(row in paths for row in rows):  # the entries of an argument, which `for x in xs` has renamed
            for row in rows:
                row.name = paths[row]
            stack.node.name = naming.column_name(rows, self.program.run.names)
        return self._sequence(stack, name)

    def _from_outside(self, nodes: dict[int, Node]) -> Value:
        """The step's value for nodes from outside the loop: a constant of the scan, or an input sequence."""
        identities = tuple(map(self.columns.identity, nodes.values()))
        last = nodes[max(nodes)]
        if len(set(identities)) == 1:
            if last.op is CONSTANT:
                return Tracer(self.trace, last)
            if last not in self._inputs:
                x = self._inputs[last] = self._input(last)
                self.consts[x.node] = self.program.value(last)
            return self._inputs[last]
        key = (tuple(nodes), identities)
        if key not in self._inputs:
            self._inputs[key] = self._sequence_of(nodes)
            if len(nodes) == self.columns.steps:
                self.stands_for[last] = self._inputs[key].node
        return self._inputs[key]
