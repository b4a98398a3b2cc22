"""Recording a function's whole program with its values, for ``show`` to read.

``explain``, ``gradient_flow`` and the search for a NaN run the user's function once on a ``Recorder``. That
is a tape which keeps more than differentiation needs: comparisons, and what became of each call of ``scan``.
``differentiated`` then turns the backward pass of such a program into nodes too, so that it can be read in
the same way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.masking import is_nested
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.promotion import peel_first_step, promotion_matters
from loopgrad.autodiff.scan_args import Request, ScanResult
from loopgrad.autodiff.scan_op import SCAN, warn_not_compiled
from loopgrad.autodiff.scanning import compiled, intercept, run_traced
from loopgrad.autodiff.step_tracing import TracedStep, trace_step
from loopgrad.autodiff.stepwise import require_maskable
from loopgrad.autodiff.tap import SHORT
from loopgrad.autodiff.tape import Cotangents, Params, Pullback, Tape, backward_pass, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Graph, Node, Op, Value, constant, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer, concrete
from loopgrad.pytree import PyTree

WIDE_MEMORY = 64 << 20  # bytes for a scan to save; computing again is cheaper than touching fresh pages


class PlainStep(NamedTuple):
    """One step of a scan that ran as a Python loop.

    Attributes:
        time: Its index t.
        nodes: What it added to the tape.
        states: The leaves of the state that it computed.
        outputs: Those and then the ys, as they leave the step, with none of their uses inside it.
    """

    time: int
    nodes: list[Node]
    states: list[Value]
    outputs: list[Value]


@dataclass
class Scanned:
    """One call of ``scan``, and what it became: one ``node``, or the ``plain`` steps of a Python loop.

    It has neither where a transformation has made several loops of it. A scan that ``show`` has made of the
    user's own Python loop has a ``loop_owner``: the name of the function or module that it is in. If that
    loop calls the ``step`` of one kind of cell, it also has that ``cell`` class.
    """

    request: Request
    node: Node | None = None
    plain: list[PlainStep] = field(default_factory=list)
    loop_owner: str = ""
    cell: type | None = None


class Recorder(Tape):
    """A tape that also keeps the comparison behind each ``where``, and each scan's step as it was traced.

    Args:
        wide: Whether to compute all floats in float64, and to differentiate every scan's state even where no
            weight reaches it. ``gradient_flow`` needs both, to follow a gradient as it vanishes.
        past_cuts: Whether ``stop_gradient`` gives a traced constant, so that all that follows is recorded.

    Attributes:
        scans: The calls of ``scan``, in order. Those inside a step or a custom function are left out.
        stopped: By the id of each result of ``stop_gradient``: that result, and the node that it came from.
        cuts: For each constant of the tape that is such a result, that node.
    """

    def __init__(self, wide: bool = False, past_cuts: bool = False) -> None:
        super().__init__()
        self.wide, self.past_cuts = wide, past_cuts
        self.stopped: dict[int, tuple[Value, Node]] = {}
        self.cuts: dict[Node, Node] = {}
        self.scans: list[Scanned] = []
        # A tape gives booleans back as plain arrays, so a comparison is recognised by its result's id.
        self._comparisons: dict[int, tuple[np.ndarray, Node]] = {}
        self._intercepting = intercept(self._scan)

    def __enter__(self) -> Self:
        self._intercepting.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._intercepting.__exit__(None, None, None)

    @property
    def shows_writes(self) -> bool:
        return not self.wide  # a flow needs only the rows, and its loops may be long

    def input(self, value: Value, weak: bool = False) -> Tracer:
        return super().input(widened(value) if self.wide else value, weak and not self.wide)

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        """Record as a tape does, and make a comparison the first argument of the ``where`` that it feeds."""
        if self.wide and self.open:
            args, params = tuple(map(widened, args)), _wide_params(op, params)
        if op.linearize:
            with intercept(None):  # a scan in a custom function is part of that function
                return super().apply(op, args, params)
        result = super().apply(op, args, params)
        if op is ops.STOP_GRADIENT and type(result) is not Tracer:
            return self._cut(args[0].node, result)
        if self.stopped and self.owns(result):
            for arg, node in zip(args, result.node.args):
                _, source = self.stopped.get(id(arg), (None, None))
                if source is not None and np.array_equal(source.value, arg):  # unless assigned into since
                    self.cuts[node] = source
        if op.elementwise and type(result) is not Tracer and result.dtype == bool:
            result = np.asarray(result)  # True is one object, and so could not be told from another True
            sides = tuple(x.node if self.owns(x) else constant(np.array(x)) for x in args)
            comparison = Node(op, sides, params, result.shape, ops.BOOL, result.copy())
            self._comparisons[id(result)] = result, comparison  # the result is kept, so its id stays its own
        elif op is ops.WHERE and self.owns(result) and id(args[0]) in self._comparisons:
            _, comparison = self._comparisons[id(args[0])]
            if np.array_equal(comparison.value, args[0]):  # the user may have assigned into it since
                result.node.args = (comparison, *result.node.args[1:])
        return result

    def _cut(self, source: Node, result: Value) -> Value:
        """Note where a result of ``stop_gradient`` came from, and give it as the function is to get it."""
        if self.past_cuts:
            result = Tracer(self, constant(result))
            self.cuts[result.node] = source
        else:
            self.stopped[id(result)] = result, source
        return result

    def _on_tape_if_wide(self, values: Sequence[Value]) -> list[Value]:
        """On a wide tape, plain floats become inputs of it, so that they get cotangents."""
        if not self.wide:
            return list(values)
        return [
            self.input(operand(x)) if type(x) is not Tracer and is_float(operand(x)) else x for x in values
        ]

    def _scan(self, request: Request) -> ScanResult:
        """The runner for scans: as one node where possible, and otherwise as a Python loop."""
        if self.wide:
            init, xs = list(map(widened, request.init)), list(map(widened, request.xs))
            request = replace(request, init=init, xs=xs, memory=min(request.memory, WIDE_MEMORY))
        with intercept(None):  # a scan inside a step is part of that step
            try:
                traced = trace_step(request, fresh=True)  # an equal step from the cache would lack the names
            except NeedsValues as error:
                if not request.steps:
                    raise
                if self.wide:
                    warn_not_compiled(str(error))
                return self._scan_as_python_loop(request)
            if promotion_matters(request, traced):
                if request.lengths is None:
                    return self._scan_as_python_loop(request)
                self.scans.append(Scanned(request))
                return peel_first_step(request, lambda _: traced.first or traced, compiled)
            if traced.masked and is_nested(traced.loop):  # its node would show idle rows as running
                return self._scan_as_python_loop(request)
            return self._scan_as_node(request, traced)

    def _scan_as_node(self, request: Request, traced: TracedStep) -> ScanResult:
        """Run a traced scan as one loop, and note its node in ``scans`` for ``show`` to look inside."""
        start = len(self.nodes)
        traced.init = self._on_tape_if_wide(traced.init)
        if self.wide and request.steps <= SHORT:
            # A copy, since later scans of an equal step are given the original, and they must be compiled.
            traced.loop = replace(traced.loop, interpreted=True)
        result = run_traced(request, traced)
        nodes = [node for node in self.nodes[start:] if node.op is SCAN]
        node = nodes[0] if len(nodes) == 1 else None
        if not nodes:  # it reads nothing that is differentiated, so the tape has not seen it
            operands = [*traced.consts, *traced.init, *request.xs]
            if request.lengths is not None:
                operands.append(request.lengths)
            if Tracer not in map(type, operands):
                params = {"loop": traced.loop, "steps": request.steps, "memory": request.memory}
                node = Node(SCAN, tuple(map(constant, operands)), params, (), None)
        self.scans.append(Scanned(request, node))
        return result

    def _scan_as_python_loop(self, request: Request) -> ScanResult:
        """Run a scan as a Python loop on this tape, and note in ``scans`` which nodes each step added.

        It serves a scan that cannot be shown as one node, such as one whose step needs its values.
        """
        require_maskable(request)
        scanned, times = Scanned(request), iter(request.times())

        def recorded_step(state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            start = len(self.nodes)
            new_state, ys, y_structure = request.call(pytree.leaves(state), pytree.leaves(x))
            new_state, ys = self._on_tape_if_wide(new_state), self._on_tape_if_wide(ys)
            state_leaving, ys_leaving = self._leaving(new_state), self._leaving(ys)
            scanned.plain.append(
                PlainStep(next(times), self.nodes[start:], new_state, state_leaving + ys_leaving)
            )
            return request.state_structure.unflatten(state_leaving), y_structure.unflatten(ys_leaving)

        self.scans.append(scanned)
        result = plain_loop(replace(request, step=recorded_step, init=self._on_tape_if_wide(request.init)))
        scanned.request = replace(request, init=[concrete(x) for x in request.init])
        if any(type(y) is Tracer and not self.owns(y) for y in scanned.plain[-1].outputs):
            scanned.plain = []  # a transformation inside the function has these steps, and not this tape
        return result

    def _leaving(self, values: Sequence[Value]) -> list[Value]:
        """On a wide tape, pass each output of a step through an identity, to give it a node of its own.

        That node's cotangent comes only from outside the step, and not from the value's uses inside it, which
        is what ``gradient_flow`` measures.
        """
        return [ops.CAST(y, dtype=y.dtype) if self.wide and self.owns(y) else y for y in values]


def operation_name(node: Node) -> str:
    """What the user called to make a node: a custom function and a loop that stops go by their own names."""
    if node.op is SCAN and node.params["loop"].stops is not None:
        return "cond" if node.params["steps"] == 1 else "while_loop"
    return getattr(node.params.get("rule"), "name", node.op.name)


def _wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def widened(x: Value) -> Value:
    """``x`` in float64 or complex128, if it is of floats."""
    if type(x) is float:
        return np.float64(x)
    if not hasattr(x, "dtype") or x.dtype == _wide_dtype(x.dtype):
        return x
    return ops.CAST(x, dtype=_wide_dtype(x.dtype))


def _wide_params(op: Op, params: Params) -> Params:
    """The parameters with which an operation computes in float64."""
    if op is ops.CAST:
        return {"dtype": _wide_dtype(params["dtype"])}
    return {name: _wide_param(x) for name, x in params.items()} if op.linearize else params


def _wide_param(x: object) -> object:
    """A loop or a staged custom rule with its graphs in float64. Any other parameter stays as it is."""
    if isinstance(x, Graph):
        return _wide_graph(x)
    if isinstance(x, Loop):
        return x.with_step(_wide_graph(x.step))
    if is_dataclass(x) and not isinstance(x, type):
        return replace(x, **{part.name: _wide_param(getattr(x, part.name)) for part in fields(x)})
    return x


def _wide_graph(graph: Graph) -> Graph:
    """The graph in float64. Its nodes keep the user's names."""

    def rule(node: Node, args: list[Value]) -> Value:
        if node.op is CONSTANT:
            return widened(node.value)
        return node.op(*map(widened, args), **_wide_params(node.op, node.params))

    def run(*args: Value) -> list[Value]:
        values = graph.values(args, rule)
        return [widened(values[y]) for y in graph.outputs]

    return to_graph(run, [placeholder(x.shape, _wide_dtype(x.dtype)) for x in graph.inputs], fixed=True)[0]


def _run_pullback(
    wanted: Sequence[bool], *gs: Value, forward: Node, pullback: Pullback, present: list[bool]
) -> tuple[list[Value], None]:
    """Run the backward pass of the scan or custom function ``forward``, as the operation ``PULLBACK``.

    That makes it one node of the recorded backward pass. ``gs`` are the cotangents of its results, with
    placeholders where ``present`` is false. It gives the operands' cotangents, and None for a pullback of its
    own, since it is only shown and never differentiated.
    """
    found = pullback([g if is_present else None for g, is_present in zip(gs, present)])
    return [ops.zeros(x.shape, x.dtype) if g is None else g for x, g in zip(forward.args, found)], None


PULLBACK = Op("derivative", NotImplemented, NotImplemented, linearize=_run_pullback)
"""From the cotangents of the results of the node ``forward``, such as a scan, to those of its operands."""


def _record_pullback(tape: Tape, node: Node, wanted: list[bool], gs: Cotangents) -> Cotangents:
    """Pull back through a scan or a custom function, as one ``PULLBACK`` node on ``tape``."""
    assert node.op.linearize is not None
    pullback = node.value
    if pullback is None:  # the node was never on a tape, or its pullback was freed
        _, pullback = node.op.linearize(wanted, *[arg.value for arg in node.args], **node.params)
    # An absent cotangent still needs an argument. Only a scan's are read, and so need their true shapes.
    types = node.op.infer(*node.args, **node.params) if node.op is SCAN else [((), ops.BOOL)] * len(gs)
    args = tuple(ops.zeros(*kind) if g is None else g for g, kind in zip(gs, types))
    params = {"forward": node, "pullback": pullback, "present": [g is not None for g in gs]}
    return [g if want else None for g, want in zip(tape.apply(PULLBACK, args, params), wanted)]


def _stand_ins(tape: Tape, nodes: Sequence[Node], inputs: Sequence[Node]) -> dict[Node, Node]:
    """A copy of each node that depends on ``inputs``, whose value is the node itself, traced by ``tape``.

    The usual backward pass over these copies computes on traced values, and so is recorded.
    """
    stand_ins = {x: Node(INPUT, (), {}, x.shape, x.dtype, Tracer(tape, x)) for x in inputs}
    for x in nodes:
        wanted = [arg in stand_ins for arg in x.args]
        has_derivative = x.op.linearize or ((x.op.vjp or x.op is ITEM) and is_float(x))
        if not (any(wanted) and has_derivative):
            continue
        args = tuple(stand_ins.get(arg) or constant(Tracer(tape, arg)) for arg in x.args)
        if x.op.linearize:  # on a tape, such a node's shape counts its results and its value is its pullback
            shape = x.shape or (len(x.op.infer(*x.args, **x.params)),)
            stand_ins[x] = Node(
                x.op, args, x.params, shape, x.dtype, partial(_record_pullback, tape, x, wanted)
            )
        else:
            stand_ins[x] = Node(x.op, args, x.params, x.shape, x.dtype, Tracer(tape, x))
    return stand_ins


def differentiated(
    nodes: Sequence[Node], seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node]
) -> tuple[dict[Node, Node], list[Node], dict[Node, Node]]:
    """Record the backward pass of a program as more nodes with values.

    Args:
        nodes: The program, in running order. Each node has its value.
        seeds: Pairs of a node and a node for its cotangent.
        inputs: The nodes whose cotangents are wanted.

    Returns:
        The cotangent of each input that has one; the new nodes; and for each new node, the node of the
        program whose derivative rule made it.
    """
    tape = Tape()
    stand_ins = _stand_ins(tape, nodes, inputs)
    derived_from: dict[Node, Node] = {}
    current: Node | None = None

    class NotingCurrent(list[Node]):
        """Gives the backward pass the stand-ins, and notes which node it has reached."""

        def __reversed__(self) -> Iterator[Node]:
            nonlocal current
            for x in super().__reversed__():
                current = x
                yield stand_ins[x]

    def note_origin(node: Node) -> None:
        if current is not None:
            derived_from[node] = current

    tape.watcher = note_origin
    given = [(stand_ins[y], Tracer(tape, g)) for y, g in seeds if y in stand_ins]
    program = NotingCurrent(x for x in nodes if x in stand_ins)
    found = backward_pass(program, given, [stand_ins[x] for x in inputs])
    return {x: g.node for x, g in zip(inputs, found) if type(g) is Tracer}, tape.nodes, derived_from
