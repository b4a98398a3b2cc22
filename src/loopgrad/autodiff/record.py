"""A function's whole program with its values, for those that read it and do not only differentiate it."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.masking import is_nested
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.scan_args import Request
from loopgrad.autodiff.scan_op import SCAN, warn_not_compiled
from loopgrad.autodiff.scanning import intercept, run
from loopgrad.autodiff.step_tracing import trace_step
from loopgrad.autodiff.stepwise import uncompiled
from loopgrad.autodiff.tap import SHORT, is_float
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Graph, Node, Op, Value, constant, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer, concrete

WIDE_MEMORY = 64 << 20  # bytes for a scan to save; computing again is cheaper than touching fresh pages


class PlainStep(NamedTuple):
    """One step of a scan that ran as a Python loop."""

    time: int
    nodes: list[Node]
    states: list[Value]
    outputs: list[Value]
    """The states and then the ys, as they leave the step."""


@dataclass
class Scanned:
    """One call of ``scan``, and what it became: a node, or if its step cannot be traced, plain steps.

    It has neither where a transformation has made several loops of it.
    """

    request: Request
    node: Node | None = None
    plain: list[PlainStep] = field(default_factory=list)


class Recorder(Tape):
    """A tape that also keeps the comparison behind each ``where``, and each scan's step as it was traced.

    With ``wide`` no value is narrower than float64, and every scan's state is differentiated.
    """

    def __init__(self, wide: bool = False) -> None:
        super().__init__()
        self.wide = wide
        self.scans: list[Scanned] = []
        self._compared: dict[int, tuple[np.ndarray, Node]] = {}
        self._intercepting = intercept(self._scan)

    def __enter__(self) -> Self:
        self._intercepting.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._intercepting.__exit__(None, None, None)

    def input(self, value: Value, weak: bool = False) -> Tracer:
        return super().input(_wide(value) if self.wide else value, weak and not self.wide)

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if self.wide and self.open:
            args, params = tuple(map(_wide, args)), _wide_params(op, params)
        if op.linearize:
            with intercept(None):  # a scan in a custom function is that function's own affair
                return super().apply(op, args, params)
        result = super().apply(op, args, params)
        if op.elementwise and type(result) is not Tracer and result.dtype == bool:
            result = np.asarray(result)  # True is one object, and so could not be told from another True
            sides = tuple(x.node if self.owns(x) else constant(np.array(x)) for x in args)
            self._compared[id(result)] = (
                result,
                Node(op, sides, params, result.shape, ops.BOOL, result.copy()),
            )
        elif op is ops.WHERE and self.owns(result) and id(args[0]) in self._compared:
            _, comparison = self._compared[id(args[0])]
            if np.array_equal(comparison.value, args[0]):
                result.node.args = (comparison, *result.node.args[1:])
        return result

    def _owned(self, values: Sequence[Any]) -> list[Any]:
        lifted = [self.wide and type(x) is not Tracer and is_float(operand(x)) for x in values]
        return [self.input(operand(x)) if lift else x for x, lift in zip(values, lifted)]

    def _scan(self, request: Request) -> tuple[Any, Any]:
        if self.wide:
            request = replace(request, init=[*map(_wide, request.init)], xs=[*map(_wide, request.xs)])
            request = replace(request, memory=min(request.memory, WIDE_MEMORY))
        with intercept(None):  # a scan inside a step is part of that step
            try:
                traced = trace_step(request, fresh=True)  # an equal step from the cache would lack the names
                if traced.loop.masked and is_nested(traced.loop):  # its node would show idle rows as running
                    return self._plain(request)
            except NeedsValues as error:
                if not request.steps:
                    raise
                if self.wide:
                    warn_not_compiled(str(error))
                return self._plain(request)
            start, traced.init = len(self.nodes), self._owned(traced.init)
            traced.loop.interpreted = self.wide and request.steps <= SHORT
            result = run(request, traced)
        nodes = [node for node in self.nodes[start:] if node.op is SCAN]
        node = nodes[0] if len(nodes) == 1 else None
        if not nodes:  # it reads nothing that is differentiated
            values = [*traced.consts, *traced.init, *request.xs]
            values += [] if request.lengths is None else [request.lengths]
            if Tracer not in map(type, values):
                params = {"loop": traced.loop, "steps": request.steps, "memory": request.memory}
                node = Node(SCAN, tuple(map(constant, values)), params, (), None)
        self.scans.append(Scanned(request, node))
        return result

    def _plain(self, request: Request) -> tuple[Any, Any]:
        if request.lengths is not None:
            uncompiled(request)  # for its refusal of rows that interact
        scanned, times = Scanned(request), iter(request.times())

        def step(state: Any, x: Any) -> tuple[Any, Any]:
            start = len(self.nodes)
            new, ys, structure = request.call(pytree.leaves(state), pytree.leaves(x))
            new, ys = self._owned(new), self._owned(ys)
            outputs = [ops.CAST(y, dtype=y.dtype) if self.wide and self.owns(y) else y for y in new + ys]
            scanned.plain.append(PlainStep(next(times), self.nodes[start:], new, outputs))
            states = request.state_structure.unflatten(outputs[: len(new)])
            return states, structure.unflatten(outputs[len(new) :])

        self.scans.append(scanned)
        result = plain_loop(replace(request, step=step, init=self._owned(request.init)))
        scanned.request = replace(request, init=[concrete(x) for x in request.init])
        if any(type(y) is Tracer and not self.owns(y) for y in scanned.plain[-1].outputs):
            scanned.plain = []
        return result


def _wide_type(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def _wide(x: Any) -> Any:
    if type(x) is float:
        return np.float64(x)
    if not hasattr(x, "dtype") or x.dtype == (dtype := _wide_type(x.dtype)):
        return x
    return ops.CAST(x, dtype=dtype)


def _wide_params(op: Op, params: dict[str, Any]) -> dict[str, Any]:
    if op is ops.CAST:
        return {"dtype": _wide_type(params["dtype"])}
    return {name: _widened(x) for name, x in params.items()} if op.linearize else params


def _widened(x: Any) -> Any:
    """A graph in float64, or a loop or a custom rule with its graphs so. The nodes keep their names."""
    if isinstance(x, Loop):
        return x.with_step(_widened(x.step))
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        graphs = {name: _widened(part) for name, part in vars(x).items() if name in x.__dataclass_fields__}
        return replace(x, **graphs)
    if not isinstance(x, Graph):
        return x

    def rule(node: Node, args: list[Any]) -> Any:
        if node.op is CONSTANT:
            return _wide(node.value)
        return node.op(*map(_wide, args), **_wide_params(node.op, node.params))

    def f(*args: Value) -> list[Value]:
        env = x.values(args, rule)
        return [_wide(env[y]) for y in x.outputs]

    return to_graph(f, [placeholder(node.shape, _wide_type(node.dtype)) for node in x.inputs], fixed=True)[0]


def _pulled(wanted: Sequence[bool], *gs: Value, forward: Node, pullback: Any, present: list[bool]) -> Any:
    found = pullback([g if there else None for g, there in zip(gs, present)])
    return [ops.zeros(x.shape, x.dtype) if g is None else g for x, g in zip(forward.args, found)], None


PULLBACK = Op("derivative", NotImplemented, NotImplemented, linearize=_pulled)
"""From the cotangents of the results of the node ``forward``, such as a scan, to those of its operands."""


def differentiated(
    nodes: Sequence[Node], seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node]
) -> tuple[dict[Node, Node], list[Node], dict[Node, Node]]:
    """The backward pass of nodes with values, as more such nodes.

    Gives the cotangent of each input that has one, the new nodes, and the old node that each is derived from.
    """
    tape, pulls, turn = Tape(), dict[Node, Node](), list[Node]()

    def pullback(node: Node, wanted: list[bool], gs: Sequence[Value | None]) -> list[Value | None]:
        values = [arg.value for arg in node.args]
        pull = node.value or node.op.linearize(wanted, *values, **node.params)[1]  # type: ignore[misc]
        like = node.op.infer(*node.args, **node.params) if node.op is SCAN else [((), ops.BOOL)] * len(gs)
        given = [ops.zeros(*kind) if g is None else g for g, kind in zip(gs, like)]
        params = {"forward": node, "pullback": pull, "present": [g is not None for g in gs]}
        return [g if want else None for g, want in zip(tape.apply(PULLBACK, tuple(given), params), wanted)]

    # The usual pass runs over stand-ins whose values are the nodes themselves, and so is recorded.
    stand_ins = {x: Node(INPUT, (), {}, x.shape, x.dtype, Tracer(tape, x)) for x in inputs}
    for x in nodes:
        wanted = [arg in stand_ins for arg in x.args]
        if any(wanted) and (x.op.linearize or ((x.op.vjp or x.op is ITEM) and is_float(x))):
            args = tuple(stand_ins.get(arg) or constant(Tracer(tape, arg)) for arg in x.args)
            stand_ins[x] = Node(x.op, args, x.params, x.shape, x.dtype, Tracer(tape, x))
            if x.op.linearize:
                stand_ins[x].shape = x.shape or (len(x.op.infer(*x.args, **x.params)),)
                stand_ins[x].value = partial(pullback, x, wanted)

    class InTurn(list[Node]):
        def __reversed__(self) -> Iterator[Node]:
            for x in super().__reversed__():
                turn[:] = [x]
                yield stand_ins[x]

    tape.watcher = lambda node: pulls.update(dict.fromkeys([node], *turn) if turn else {})
    given = [(stand_ins[y], Tracer(tape, g)) for y, g in seeds if y in stand_ins]
    found = backward_pass(InTurn(x for x in nodes if x in stand_ins), given, [stand_ins[x] for x in inputs])
    return {x: g.node for x, g in zip(inputs, found) if type(g) is Tracer}, tape.nodes, pulls
