"""Running the user's function once, and keeping its program with names, values and gradients."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.record import Recorder, Scanned
from loopgrad.autodiff.tape import backward_pass
from loopgrad.graph.core import Node, constant
from loopgrad.graph.numpy_api.operands import inexact, is_weak, operand
from loopgrad.graph.source import TracingError, call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.show.names import Names

MOST_TRIALS = 8  # whole numbers that are tried one by one, to see whether they can be differentiated
_REFUSED = (TypeError, IndexError, KeyError, ValueError)
_NUMBERS = (np.ndarray, np.generic, complex, float, int)

Function = Callable[[dict[str, Any], Names], Any]
"""What is run: it takes the arguments by name, and may name values of its own."""
Leaf = tuple[str, int]
"""An argument's name, and which of its leaves."""


@dataclass
class Argument:
    """One argument of the function. A leaf that is not differentiated has no node."""

    name: str
    structure: pytree.Structure
    leaves: list[Any]
    nodes: list[Node | None]

    @property
    def leaf_names(self) -> list[str]:
        return pytree.leaf_names(self.structure, self.name)


@dataclass
class Run:
    arguments: list[Argument]
    names: Names
    nodes: list[Node]
    output: Node
    scans: list[Scanned]

    @cached_property
    def weights(self) -> dict[Node, str]:
        """The leaves that are differentiated, and how a user would write each."""
        return {node: path for x in self.arguments for node, path in zip(x.nodes, x.leaf_names) if node}

    @cached_property
    def grads(self) -> dict[Node, Any]:
        """The gradient of each node that gets one. That of a scan is a list, for its results."""
        return self.grads_until(self.nodes, list(self.weights))

    def grads_until(self, nodes: list[Node], inputs: list[Node]) -> dict[Node, Any]:
        """The same for some of the last nodes, and for those that they start from."""
        found: dict[Node, Any] = {}
        seeds = [(self.output, np.ones(self.output.shape, self.output.dtype)[()])]
        grads = backward_pass(nodes, seeds, inputs, found)
        return found | {node: g for node, g in zip(inputs, grads) if g is not None}


def by_name(f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Function, dict[str, Any]]:
    """``f`` as a function of named arguments, and those arguments."""
    if not callable(f):
        raise TypeError(f"this takes a function and its arguments, but the first is a {type(f).__name__}")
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


def numbers(given: dict[str, Any], kinds: str = "fciu", names: Any = None) -> dict[Leaf, Any]:
    """The leaves whose type is of these kinds, in the arguments with these names or in all."""
    return {
        (name, i): leaf
        for name in (given if names is None else names)
        for i, leaf in enumerate(pytree.leaves(given[name]))
        if isinstance(leaf, _NUMBERS) and np.asarray(leaf).dtype.kind in kinds
    }


def run(f: Function, given: dict[str, Any], differentiated: Collection[Leaf], wide: bool = False) -> Run:
    """``f`` returns one number, or a pair of that and anything. With ``wide`` it runs in float64."""
    arguments, passed = [], {}
    with Names().watching() as names, Recorder(wide) as tape, np.errstate(all="ignore"):
        for name, nest in given.items():
            leaves, structure = pytree.flatten(nest)
            if Tracer in map(type, leaves):
                raise TypeError(
                    f"{name} is being differentiated already; call this outside grad, jit and scan"
                )
            traced = [
                tape.input(inexact(x), is_weak(x)) if (name, i) in differentiated else x
                for i, x in enumerate(leaves)
            ]
            nodes = [x.node if tape.owns(x) else None for x in traced]
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
            arguments.append(Argument(name, structure, copies, nodes))
            passed[name] = structure.unflatten(traced) if any(nodes) else nest
        result = f(passed, names)
    loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
    if not isinstance(loss, (Tracer, *_NUMBERS)) or operand(loss).size != 1:
        what = f"an array of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise TypeError(
            f"a gradient needs a function that returns one number, but this returned {what}; sum it"
        )
    if np.iscomplexobj(loss):
        raise TypeError("a gradient needs a real loss, but this one is complex")
    output = loss.node if type(loss) is Tracer and tape.owns(loss) else constant(operand(loss))
    return Run(arguments, names, tape.nodes, output, tape.scans)


def run_for_all(f: Function, given: dict[str, Any]) -> Run:
    """Every number in ``given`` is differentiated, but for whole numbers that ``f`` needs as such."""
    whole = numbers(given, "iu")
    try:
        return run(f, given, numbers(given))
    except _REFUSED as error:
        if not whole:
            raise
        first = error
    chosen = set(numbers(given, "fc"))
    found = run(f, given, chosen)
    for key in list(whole)[:MOST_TRIALS]:
        refusal = first
        if len(whole.keys() - chosen) > 1:
            try:
                found = run(f, given, chosen | {key})
                chosen.add(key)
                continue
            except _REFUSED as error:
                refusal = error
        is_data = np.ndim(whole[key]) > 0 and key[0] != next(iter(given))  # such as labels
        if isinstance(refusal, TracingError) and not is_data and _takes_a_float(f, given, key):
            raise refusal  # as for math.exp(x): x need not be whole, and would lose its gradient
    return found


def _takes_a_float(f: Function, given: dict[str, Any], key: Leaf) -> bool:
    name, i = key
    leaves, structure = pytree.flatten(given[name])
    leaves[i] = inexact(leaves[i])
    try:
        with np.errstate(all="ignore"):
            f(given | {name: structure.unflatten(leaves)}, Names())
    except _REFUSED:
        return False
    return True
