"""``as_scans``: choosing the Python loops of a run that are loops through time, and making scans of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad import nn, pytree
from loopgrad.autodiff.record import Scanned
from loopgrad.autodiff.scan_args import DEFAULT_MEMORY, Request
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import is_float
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.graph.source import TracingError, warn
from loopgrad.show.circuit.gates import SHORT
from loopgrad.show.circuit.naming import short_name, state_name
from loopgrad.show.loops import buffers, cuts, first_step, gaps, naming
from loopgrad.show.loops.columns import Column, Columns, Irregular, without_empty_ends
from loopgrad.show.loops.places import PythonLoop
from loopgrad.show.loops.program import Program, before_reshapes
from loopgrad.show.loops.step import Step
from loopgrad.show.loops.sums import Total, find_totals
from loopgrad.show.running import Run


def as_scans(run: Run, any_state: bool = False, most_states: float = math.inf) -> Run:
    """The same run, with a scan in place of each Python loop that hands a state from step to step.

    A loop that only sums, and a short one over layers, read better as they are, and are left unless
    ``any_state``. So is one with more than ``most_states``. Of nested loops, the outermost one that qualifies
    is taken. The nodes of ``run`` are changed in place, so only the result may be used from here on.
    """
    if not any(node.line.place.turns for node in run.nodes if node.line):
        return run
    with np.errstate(all="ignore"), cuts.as_operations(run):
        program = Program(run)
        buffers.forward_rows(program)
        roller = _Roller(program, any_state, most_states)
        with program.tape:
            roller.roll_inside(None)
    run.unrolled = roller.unrolled
    if not program.removed:
        return run
    roots = [*program.nodes, *[scanned.node for scanned in roller.scans if scanned.node], program.output]
    nodes = [node for node in ancestors(x for x in roots if x not in program.removed) if node.args]
    kept, scans = set(nodes), run.scans
    if roller.scans:
        scans = sorted(scans + roller.scans, key=_running_order)
    return replace(
        run,
        nodes=nodes,
        output=program.output,
        scans=scans,
        by_step=run.by_step | roller.variables_by_step(),
        replaced=run.replaced | {x: program.grads.get(x) for x in run.nodes if x not in kept},
    )


def _running_order(scanned: Scanned) -> int:
    node = _first_node(scanned)
    return node.line.order if node and node.line else -1


def _first_node(scanned: Scanned) -> Node | None:
    return scanned.node or next((node for step in scanned.plain for node in step.nodes), None)


class _Roller:
    """Rolls the loops of one program, in running order."""

    def __init__(self, program: Program, any_state: bool, most_states: float) -> None:
        self.program, self.any_state, self.most_states = program, any_state, most_states
        self.scans: list[Scanned] = []
        self.unrolled: list[str] = []
        self._gaps = gaps.find_gaps(program.run)
        self._not_by_step: set[str] = set()
        self._totals = find_totals(program)
        self._users_scans = {_first_node(scanned) for scanned in program.run.scans}
        self._in_step: dict[Node, tuple[Node, PythonLoop]] = {}  # by the last node of each column
        self._names_in_use = {binding.name.partition("[")[0] for binding in program.run.names.bindings}
        self._named: dict[str, Node] = {}

    def roll_inside(self, outer: PythonLoop | None) -> bool:
        """Roll the loops directly inside ``outer``, or else those inside them. True if any was rolled."""
        return any([self._roll(loop) for loop in self.program.inner_loops[outer]])

    def _roll(self, loop: PythonLoop) -> bool:
        iterations = self._iterations(loop)
        has_scan = any(node in self._users_scans for nodes in iterations for node in nodes)
        if len(iterations) < 2 or has_scan:
            return self.roll_inside(loop)
        columns = Columns(self.program, [loop], self._without_totals(iterations))
        if self.any_state and not columns.has_state:  # so let its totals be its states
            for total in self._totals_over(iterations):
                for term in total.terms:
                    self._totals.pop(term, None)
            columns = Columns(self.program, [loop], iterations)
        if not columns.has_state:
            return self.roll_inside(loop)
        if columns.is_always_cut and self._roll_chunks(loop):
            return True
        if columns.is_over_layers:
            if self.roll_inside(loop):
                return True
            if columns.steps <= SHORT and not self.any_state:
                return False
        try:
            self._replace(*self._with_sequels(columns, iterations))
        except Irregular:
            if self.roll_inside(loop):
                return True
            if not columns.is_over_layers:
                self.unrolled.append(loop.owner)
            return False
        return True

    def _roll_chunks(self, outer: PythonLoop) -> bool:
        """Roll ``for chunk in chunks: h = stop_gradient(h); for x in chunk: ...`` as one loop."""
        chunks = self.program.inner_loops[outer]
        if len(chunks) != len(self.program.iterations[outer]):
            return False
        parts = [self._iterations(chunk) for chunk in chunks]
        if not Columns(self.program, chunks[:1], self._without_totals(parts[0])).has_state:
            return False
        iterations = [nodes for part in parts for nodes in part]
        columns = Columns(self.program, chunks, self._without_totals(iterations))
        if columns.is_over_layers:
            return False
        try:
            self._replace(*self._with_sequels(columns, iterations))
        except Irregular:
            return False
        return True

    def _iterations(self, loop: PythonLoop) -> list[list[Node]]:
        turns = self.program.iterations[loop]
        turns_in_order = [turns.get(number, []) for number in range(max(turns) + 1)]
        return without_empty_ends(
            [[x for x in nodes if x not in self.program.removed] for nodes in turns_in_order]
        )

    def _totals_over(self, iterations: Sequence[Sequence[Node]]) -> list[Total]:
        """The running totals that add up values of several of these iterations, for use after them."""
        time = {node: t for t, nodes in enumerate(iterations) for node in nodes}
        found = []
        for total in dict.fromkeys(self._totals[node] for node in time if node in self._totals):
            times = {time[term] for term in total.terms if term in time}
            last, _ = total.links[-1]
            if (
                len(times) > 1
                and last not in self.program.removed
                and time.keys().isdisjoint(self.program.users[last])
            ):
                found.append(total)
        return found

    def _without_totals(self, iterations: Sequence[Sequence[Node]]) -> list[list[Node]]:
        links = {link for total in self._totals_over(iterations) for link, _ in total.links}
        return [[node for node in nodes if node not in links] for nodes in iterations]

    def _with_sequels(
        self, columns: Columns, iterations: list[list[Node]]
    ) -> tuple[Columns, list[list[Node]]]:
        """Extend a loop by the later ones that only go over its results, such as one that sums the losses."""
        program, tried = self.program, set()
        while sequel := next((x for x in self._readers(columns) if x not in tried), None):
            tried.add(sequel)
            later = self._iterations(sequel)
            if (
                len(later) != len(iterations)
                or Columns(program, [sequel], self._without_totals(later)).has_state
            ):
                continue
            joined = [first + second for first, second in zip(iterations, later)]
            longer = Columns(program, columns.chunks, self._without_totals(joined))
            added = [(x, t) for x, (_, t) in longer.home.items() if x not in columns.home]
            is_in_step = not any(x in self._users_scans or longer.lag(t, y) for x, t in added for y in x.args)
            if is_in_step and not _feeds_itself(longer):
                longer.variables = sequel.variables | columns.variables
                columns, iterations = longer, joined
        return columns, iterations

    def _readers(self, columns: Columns) -> Iterator[PythonLoop]:
        """The later loops that read a result of a loop's first iteration."""
        places = self.program.places
        for node, (_, t) in columns.home.items():
            if t > 0:
                break
            own = {loop for loop, _ in places[node].turns}
            for user in self.program.users[node]:
                if user in places and user not in columns.home:
                    yield from [loop for loop, _ in places[user].turns if loop not in own][:1]

    def _replace(self, columns: Columns, iterations: list[list[Node]]) -> None:
        """Put a scan in the place of a loop's nodes. Raises ``Irregular`` if none computes the same."""
        program, start = self.program, len(self.program.tape.nodes)
        if _feeds_itself(columns):
            raise Irregular
        totals = self._totals_over(iterations)
        if len(totals) == 1 and "l" not in self._names_in_use:
            totals[0].name_terms("l")
        program.keep_grads()
        recorded = {node: (node.args, node.name) for node in columns.home}
        with_gaps = list(dict.fromkeys(name for loop in columns.chunks for name in self._gaps.get(loop, ())))
        if with_gaps:
            for node, name in gaps.other_names(program.run, list(columns.home), with_gaps).items():
                node.name = name
                program.run.names.variables.pop(node, None)
        try:
            first_step.restore(columns)
            columns.find_states()
            if len(columns.states) > self.most_states:
                raise Irregular
            step = Step(columns)
            scanned, new = self._scan(step)
        except (Irregular, TracingError, np.linalg.LinAlgError, RecursionError):
            for node, (args, name) in recorded.items():
                node.args, node.name = args, name
            raise Irregular from None
        self._not_by_step.update(with_gaps)
        for name in with_gaps:
            warn(gaps.WARNING.format(name=name, owner=columns.loop.owner))
        self.scans.append(scanned)
        self._note_names(step, scanned)
        naming.stack_plain_variables(columns.loop, columns.steps, program.run.names)
        program.removed.update(columns.home)
        program.replace(new)
        for total in totals:
            total.rewrite(program)
        for join in self._joins(list(new.values())):
            program.join_rows(join)
        program.note_uses(program.tape.nodes[start:])

    def _joins(self, rows: list[Node]) -> list[Node]:
        """The concatenations of some of these rows, such as ``np.stack(outputs)``."""
        users = self.program.users
        readers = [user for row in rows for user in users[row]]
        readers += [user for x in readers if x.op is ops.RESHAPE for user in users[x]]
        joins = [
            x for x in dict.fromkeys(readers) if x.op is ops.CONCATENATE and x not in self.program.removed
        ]
        among = set(map(before_reshapes, rows))
        return [x for x in joins if sum(before_reshapes(arg) in among for arg in x.args) > 1]

    def _scan(self, step: Step) -> tuple[Scanned, dict[Node, Node]]:
        """Run the merged step as a scan. Gives that, and a new node for each one that is read later."""
        program, columns = self.program, step.columns
        last = columns.steps - 1
        with step.trace:
            for column in columns.operations:  # in running order, so that a long step needs no deep recursion
                step.value(column)
            leaving = {state: step.leaving(state) for state in columns.states}
            read = {x: step.holder(x) for x in columns.home if self._is_read_later(x, columns)}
            finals = {x for x, column in read.items() if column in leaving and columns.home[x][1] == last}
            stacked = dict.fromkeys(column for x, column in read.items() if x not in finals)
            # As outputs, these variables can be asked for although the step has no use or no name for them.
            for column in columns.operations:
                x = column.last
                is_hidden = len(column.nodes) <= last or not program.users[x]
                if x.name and is_hidden and step.holder(x) not in leaving:
                    stacked[step.holder(x)] = None
            ys = [step.trace.node(step.output(column)) for column in stacked]
        if any(y.shape != step.entering[state].shape for state, y in leaving.items()):
            raise Irregular
        names = _state_names(leaving)
        leaving = {state: leaving[state] for state in sorted(leaving, key=names.__getitem__)}  # as in a dict
        carries = [(step.entering[state].node, step.trace.node(y)) for state, y in leaving.items()]
        loop = Loop.of(consts=step.consts, carries=carries, xs=step.xs, ys=ys)
        loop.interpreted = True  # which takes less time than the Python loop has already taken

        init = [_initial(program, state) for state in leaving]
        operands = (*step.consts.values(), *init, *step.xs.values())
        start = len(program.tape.nodes)
        params = {"loop": loop, "steps": columns.steps, "memory": DEFAULT_MEMORY}
        results = loop.split_outputs(program.tape.apply(SCAN, operands, params))
        final, whole = dict(zip(leaving, results.carries)), dict(zip(stacked, results.ys))
        node = program.tape.nodes[start]
        for x, operand in zip(loop.step.inputs, node.args):
            operand.name = step.sequence_names.get(x, operand.name)
        node.line = next((replace(x.line, call=None) for x in columns.home if x.line), None)
        new = {}
        for x, column in read.items():
            t = columns.home[x][1]
            new[x] = program.node(whole[column][t] if column in whole else final[column])
            if not _is_close(new[x].value, x.value):
                raise Irregular
        cells = [kind for kind in columns.loop.steppers if issubclass(kind, nn.Cell)]
        cell = cells[0] if len(cells) == 1 else None
        request = _request(node, sorted(names.values()))
        return Scanned(request, node, loop_owner=columns.loop.owner, cell=cell), new

    def _is_read_later(self, node: Node, columns: Columns) -> bool:
        users = self.program.users[node]
        return node is self.program.output or any(user not in columns.home for user in users)

    def _note_names(self, step: Step, scanned: Scanned) -> None:
        """Remember the node of a new step that has each name, and the one that stands for each column."""
        assert scanned.node is not None
        graph = scanned.node.params["loop"].step
        in_step = {*graph.inputs, *graph.nodes}
        states = [step.leaving(state).node for state in step.entering]
        for node in [*step.stands_for.values(), *states]:
            if node in in_step and node.name and node.name.isidentifier():
                self._named[node.name] = node
        self._in_step |= {
            x: (node, step.columns.loop) for x, node in step.stands_for.items() if node in in_step
        }

    def variables_by_step(self) -> dict[str, Node]:
        """The node in a new step for each of the user's names that a rolled loop was the last to assign."""
        held: dict[str, list[Node]] = defaultdict(list)
        depths: dict[str, int] = {}
        for name, depth, node in self.program.run.names.bindings:
            if depth < depths.setdefault(name, depth):
                held[name], depths[name] = [], depth
            if depth == depths[name] and node not in held[name][-1:]:
                held[name].append(node)
        found = dict(self._named)
        for name, nodes in held.items():
            in_step, loop = self._in_step.get(nodes[-1], (None, None))
            if name in self._not_by_step:
                in_step = None
            if name.isidentifier() and in_step and loop and len(nodes) > 1 and depths[name] >= loop.depth:
                found[name] = in_step
            elif nodes[-1] not in self.program.filled:
                found.pop(name, None)
        return found


def _initial(program: Program, state: Column) -> Value:
    """A state's initial value; zeros if the first iteration reads none."""
    first = state.nodes.get(-1)
    return np.zeros(state.last.shape, state.last.dtype) if first is None else program.value(first)


def _state_names(leaving: dict[Column, Value]) -> dict[Column, str]:
    """A name of its own for each state: h and c, say, or h and h2 for the same variable in two layers."""
    names: dict[Column, str] = {}
    for state, value in leaving.items():
        name = state_name(short_name(value.node.name), "") or "state"
        numbered = (f"{name}{i}" if i > 1 else name for i in itertools.count(1))
        names[state] = next(x for x in numbered if x not in names.values())
    return names


def _request(scan: Node, names: list[str]) -> Request:
    """The call of ``scan`` that a loop amounts to. Several states make a dict, with these keys."""
    loop = scan.params["loop"]
    _, init, xs = loop.split_inputs([arg.value for arg in scan.args])
    _, structure = pytree.flatten(dict.fromkeys(names, 0) if len(names) > 1 else 0)
    options: dict[str, Any] = {"lengths": None, "reverse": False, "truncate": None, "memory": DEFAULT_MEMORY}
    return Request(loop.step, init, structure, xs, pytree.flatten(xs)[1], scan.params["steps"], **options)


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether the scan gave what the loop did. They run the same operations, but for the order of sums."""
    if not is_float(b):
        return np.array_equal(a, b)
    tolerance = np.sqrt(np.finfo(b.dtype).eps)
    scale = np.max(np.abs(b), where=np.isfinite(b), initial=0)
    return a.shape == b.shape and np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)


def _feeds_itself(columns: Columns) -> bool:
    """Whether a loop reads a value that was computed outside it from its own results, as by a generator."""
    first = min((node.line.order for node in columns.home if node.line), default=0)

    def recent_args(node: Node) -> Sequence[Node]:
        is_earlier = node.line is not None and node.line.order < first
        return () if is_earlier or node in columns.home else node.args

    outside = [arg for node in columns.home for arg in node.args if arg not in columns.home]
    return any(node in columns.home for node in ancestors(outside, args_of=recent_args))
