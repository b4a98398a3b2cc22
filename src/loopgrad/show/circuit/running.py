"""Running the user's function once, forward and backward, and keeping all that there is to show."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.scan_args import Request
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import compiled, intercept
from loopgrad.autodiff.step_tracing import TracedStep, trace_step
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Op, constant
from loopgrad.graph.numpy_api.operands import floating, is_weak, operand
from loopgrad.graph.source import NeedsValues, TracingError, call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.show.names import Names

MOST_TRIALS = 8  # whole numbers that are tried one by one, to see whether they can be differentiated
_COMPARISONS = (ops.LESS, ops.LESS_EQUAL, ops.EQUAL, ops.NOT_EQUAL)
_REFUSED = (TypeError, IndexError, KeyError, ValueError)
_NUMBERS = (np.ndarray, np.generic, float, int)


class _Tape(Tape):
    """A tape that also remembers which comparison made a condition; to the gradient that is a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[Node, Node] = {}
        self._compared: dict[int, tuple[np.ndarray, Node]] = {}

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        result = super().apply(op, args, params)
        if op in _COMPARISONS and type(result) is not Tracer:
            result = np.asarray(result)  # True is one object, and so could not be told from another True
            sides = tuple(x.node if self.owns(x) else constant(np.array(x)) for x in args)
            self._compared[id(result)] = result, Node(op, sides, {}, result.shape, ops.BOOL, result.copy())
        elif op is ops.WHERE and self.owns(result) and id(args[0]) in self._compared:
            _, comparison = self._compared[id(args[0])]
            if np.array_equal(comparison.value, args[0]):
                self.conditions[result.node.args[0]] = comparison
        return result


@dataclass
class Argument:
    """One argument of the function. A leaf that is not differentiated has no node."""

    name: str
    structure: pytree.Structure
    leaves: list[Any]
    nodes: list[Node | None] = field(default_factory=list)

    @property
    def leaf_names(self) -> list[str]:
        return pytree.leaf_names(self.structure, self.name)

    @property
    def weights(self) -> Any:
        """The argument with None for each leaf that is not differentiated."""
        return self.structure.unflatten([x if node else None for x, node in zip(self.leaves, self.nodes)])

    def with_weights(self, weights: Any) -> Any:
        found = iter(pytree.leaves(weights))
        return self.structure.unflatten(
            [next(found) if node else x for x, node in zip(self.leaves, self.nodes)]
        )


@dataclass
class Run:
    arguments: list[Argument]
    names: Names
    nodes: list[Node]
    output: Node
    grads: dict[Node, Any]
    conditions: dict[Node, Node]
    scans: dict[Node, tuple[Request, TracedStep]]


Function = Callable[[dict[str, Any], Names], Any]
"""What is explained: it takes the arguments by name, and may name values of its own."""


def by_name(f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Function, dict[str, Any]]:
    """``f`` as a function of named arguments, and those arguments."""
    if not callable(f):
        raise TypeError(f"explain takes a function and its arguments, but the first is a {type(f).__name__}")
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # a function written in C
        parameters = []
    plain = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "x")
    order = (plain + [f"{rest}{i}" for i in range(len(args))])[: len(args)]
    if twice := [name for name in order if name in kwargs]:
        raise TypeError(f"the argument {twice[0]} was given twice, by position and by name")

    def call(given: dict[str, Any], names: Names) -> Any:
        return call_user(f, *[given[name] for name in order], **{name: given[name] for name in kwargs})

    return call, dict(zip(order, args)) | kwargs


def _kind(leaf: Any) -> str:
    return np.asarray(leaf).dtype.kind if isinstance(leaf, _NUMBERS) else "O"


def run(f: Function, given: dict[str, Any]) -> Run:
    """Every number in ``given`` is differentiated, but for whole numbers that ``f`` needs as such."""
    leaves = {(name, i): leaf for name, x in given.items() for i, leaf in enumerate(pytree.leaves(x))}
    whole = [key for key, leaf in leaves.items() if _kind(leaf) in "iu"]
    try:
        return _run(f, given, ())
    except _REFUSED as error:
        if not whole:
            raise
        first = error
    found, fixed = _run(f, given, whole), set(whole)
    for key in whole[:MOST_TRIALS]:
        refusal = first
        if len(fixed) > 1:
            try:
                found = _run(f, given, fixed - {key})
                fixed.remove(key)
                continue
            except _REFUSED as error:
                refusal = error
        is_data = np.ndim(leaves[key]) > 0 and key[0] != next(iter(given))  # such as labels
        if isinstance(refusal, TracingError) and not is_data and _takes_a_float(f, given, key):
            raise refusal  # as for math.exp(x): x need not be whole, and would lose its gradient
    return found


def _takes_a_float(f: Function, given: dict[str, Any], key: tuple[str, int]) -> bool:
    name, i = key
    leaves, structure = pytree.flatten(given[name])
    leaves[i] = floating(leaves[i])
    try:
        with np.errstate(all="ignore"):
            f(given | {name: structure.unflatten(leaves)}, Names())
    except _REFUSED:
        return False
    return True


def _run(f: Function, given: dict[str, Any], fixed: Collection[tuple[str, int]]) -> Run:
    arguments, passed = [], {}
    scans: dict[Node, tuple[Request, TracedStep]] = {}

    def scan(request: Request) -> tuple[Any, Any]:
        with intercept(None):
            try:
                traced = trace_step(request, fresh=True)
            except NeedsValues:
                return compiled(request)
            start = len(tape.nodes)
            result = compiled(request)
        operands = [*traced.consts, *traced.init, *request.xs]
        if request.steps and all(tape.owns(x) or type(x) is not Tracer for x in operands):
            scans.update({node: (request, traced) for node in tape.nodes[start:] if node.op is SCAN})
        return result

    with Names().watching() as names, _Tape() as tape, intercept(scan), np.errstate(all="ignore"):
        for name, nest in given.items():
            leaves, structure = pytree.flatten(nest)
            if any(type(leaf) is Tracer for leaf in leaves):
                raise TypeError(f"{name} is being differentiated already; call explain outside grad and scan")
            traced = [
                tape.input(floating(x), is_weak(x)) if _kind(x) in "fiu" and (name, i) not in fixed else x
                for i, x in enumerate(leaves)
            ]
            nodes = [x.node if tape.owns(x) else None for x in traced]
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
            arguments.append(Argument(name, structure, copies, nodes))
            passed[name] = structure.unflatten(traced)
        loss = loss_of(f(passed, names))

    inputs = [node for argument in arguments for node in argument.nodes if node is not None]
    output = loss.node if tape.owns(loss) else constant(operand(loss))
    grads: dict[Node, Any] = {}
    seeds = [(output, np.ones(output.shape, output.dtype)[()])] if tape.owns(loss) else []
    grads.update(zip(inputs, backward_pass(tape.nodes, seeds, inputs, grads)))
    return Run(arguments, names, tape.nodes, output, grads, tape.conditions, scans)


def loss_of(result: Any) -> Any:
    loss = result[0] if isinstance(result, tuple) and len(result) == 2 else result
    if not isinstance(loss, (Tracer, *_NUMBERS)) or np.size(loss) != 1:
        what = f"an array of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise TypeError(
            f"a gradient needs a function that returns one number, but this returned {what}; sum it"
        )
    return loss
