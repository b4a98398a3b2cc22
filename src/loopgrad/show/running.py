"""Running the user's function once, and recording its graph with names, values and gradients.

This is the first stage of ``explain``, ``gradient_flow`` and ``find_origin``. They call ``by_name`` to give
each argument a name, and then ``run`` or ``run_for_all`` to get a ``Run``.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import pytree
from loopgrad.autodiff.record import Recorder, Scanned
from loopgrad.autodiff.tape import backward_pass
from loopgrad.graph.core import Node, constant
from loopgrad.graph.numpy_api.operands import inexact, is_weak, operand
from loopgrad.graph.source import TracingError, call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.show.names import Names

MOST_TRIALS = 8  # integer leaves that are tried one by one, to see whether they can be differentiated
# What a function raises when it is given a traced float where it needs an integer.
_REFUSED = (TypeError, IndexError, KeyError, ValueError)
_NUMBERS = (np.ndarray, np.generic, complex, float, int)

Arguments = dict[str, PyTree]
"""A function's arguments by name."""
Function = Callable[[Arguments, Names], PyTree]
"""The form in which a function is run. A typed formula uses the ``Names`` to name its own variables."""
Leaf = tuple[str, int]
"""An argument's name, and the position of a leaf in that argument's pytree."""
Cotangents = dict[Node, Any]
"""The cotangent of each node that gets one: an array, or for a scan a list with one for each result."""


@dataclass
class Argument:
    """One flattened argument of the function. A leaf that is not differentiated has None as its node."""

    name: str
    structure: pytree.Structure
    leaves: list[object]
    nodes: list[Node | None]

    @property
    def leaf_names(self) -> list[str]:
        """The path to each leaf as the user would write it, such as ``p['w']``."""
        return pytree.leaf_names(self.structure, self.name)


@dataclass
class Run:
    """One recorded call of a function. ``nodes`` are its operations in running order, each with its value."""

    arguments: list[Argument]
    names: Names
    nodes: list[Node]
    output: Node
    scans: list[Scanned]
    cuts: dict[Node, Node] = field(default_factory=dict)
    """For each constant that came out of ``stop_gradient``, the node that went in."""
    unrolled: list[str] = field(default_factory=list)
    """The function of each Python loop that has a state, but whose iterations make no one step."""
    by_step: dict[str, Node] = field(default_factory=dict)
    """For the variables of Python loops that have become scans (``loops``): each one's node in the step."""
    replaced: Cotangents = field(default_factory=dict)
    """The recorded nodes that such scans now stand for, with the cotangents that they had, or None."""

    @cached_property
    def weights(self) -> dict[Node, str]:
        """The input node of each leaf that is differentiated, with the path to that leaf."""
        return {node: path for x in self.arguments for node, path in zip(x.nodes, x.leaf_names) if node}

    @cached_property
    def grads(self) -> Cotangents:
        """The cotangents from a backward pass through the whole run."""
        return self.grads_until(self.nodes, list(self.weights))

    def grads_until(self, nodes: list[Node], inputs: list[Node]) -> Cotangents:
        """The cotangents from a backward pass through only the last ``nodes``, as far as ``inputs``.

        ``gradient_flow`` uses this to stop at the first scan, since it needs no gradient from before that.
        """
        found: Cotangents = {}
        seeds = [(self.output, np.ones(self.output.shape, self.output.dtype)[()])]
        grads = backward_pass(nodes, seeds, inputs, found)
        return found | {node: g for node, g in zip(inputs, grads) if g is not None}


def by_name(
    f: Callable[..., object], args: Sequence[PyTree], kwargs: Arguments
) -> tuple[Function, Arguments]:
    """Turn the call ``f(*args, **kwargs)`` into a ``Function`` and its arguments by name."""
    if not callable(f):
        raise TypeError(f"this takes a function and its arguments, but the first is a {type(f).__name__}")
    positional = _positional_names(f, len(args))
    if twice := [name for name in positional if name in kwargs]:
        raise TypeError(f"the argument {twice[0]} was given twice, by position and by name")

    def call(given: Arguments, names: Names) -> PyTree:
        return call_user(f, *[given[name] for name in positional], **{name: given[name] for name in kwargs})

    return call, dict(zip(positional, args)) | kwargs


def _positional_names(f: Callable[..., object], count: int) -> list[str]:
    """Names for ``count`` positional arguments of ``f``. Those that go to ``*args`` are args0, args1..."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # a function written in C
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "x")
    names += [f"{rest}{i}" for i in range(count)]
    return names[:count]


def numbers(
    given: Arguments, kinds: str = "fciu", names: Iterable[str] | None = None
) -> dict[Leaf, ArrayLike]:
    """The numeric leaves whose ``dtype.kind`` is in ``kinds``, in the arguments ``names``, or in all.

    These are the candidates for differentiation. The kinds are NumPy's: f for float, c for complex, and i and
    u for integers.
    """
    found: dict[Leaf, ArrayLike] = {}
    for name in given if names is None else names:
        for i, leaf in enumerate(pytree.leaves(given[name])):
            if isinstance(leaf, _NUMBERS) and np.asarray(leaf).dtype.kind in kinds:
                found[name, i] = leaf
    return found


def run(f: Function, given: Arguments, differentiated: Collection[Leaf], wide: bool = False) -> Run:
    """Record one call of ``f``, tracing the ``differentiated`` leaves. With ``wide`` it runs in float64.

    ``f`` returns one number, or a pair of that and anything.
    """
    recorded, tape = _record(f, given, differentiated, wide)
    if _loses_a_state(tape, recorded.names):
        with suppress(*_REFUSED, AttributeError):  # f may need the stopped values as plain arrays
            before = {x.name: x.structure.unflatten(x.leaves) for x in recorded.arguments}
            return _record(f, before, differentiated, wide, past_cuts=True)[0]
    return recorded


def _loses_a_state(tape: Recorder, names: Names) -> bool:
    """Whether a loop stopped the gradient of a variable, and nothing recorded has read the stopped value.

    The rest of such a loop may have been plain NumPy, as it is where only the initial state is an argument.
    """
    read = set(tape.cuts.values())
    stopped = [x for _, x in tape.stopped.values() if x.line and x.line.place.turns]
    sites_read = {x.line.place.site for x in stopped if x in read}
    lost = {x.line.place.site for x in stopped} - sites_read
    variables = (
        {name for name, _, x in names.bindings if x.line and x.line.place.site in lost} if lost else ()
    )
    return any(name in names.plain for name in variables)


def _record(
    f: Function, given: Arguments, differentiated: Collection[Leaf], wide: bool, past_cuts: bool = False
) -> tuple[Run, Recorder]:
    arguments, passed = [], {}
    with Names().watching() as names, Recorder(wide, past_cuts) as tape, np.errstate(all="ignore"):
        for name, tree in given.items():
            leaves, structure = pytree.flatten(tree)
            if Tracer in map(type, leaves):
                raise TypeError(
                    f"{name} is being differentiated already; call this outside grad, jit and scan"
                )
            traced = [
                tape.input(inexact(x), is_weak(x)) if (name, i) in differentiated else x
                for i, x in enumerate(leaves)
            ]
            nodes = [x.node if tape.owns(x) else None for x in traced]
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]  # f may write into them
            arguments.append(Argument(name, structure, copies, nodes))
            passed[name] = structure.unflatten(traced) if any(nodes) else tree
        result = f(passed, names)
    names.bindings = [binding for binding in names.bindings if binding.node not in tape.cuts]
    return Run(arguments, names, tape.nodes, _loss_node(result, tape), tape.scans, tape.cuts), tape


def _loss_node(result: PyTree, tape: Recorder) -> Node:
    """Check that the function's result is a real number or a pair ``(number, aux)``, and give its node."""
    loss = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
    if not isinstance(loss, (Tracer, *_NUMBERS)) or operand(loss).size != 1:
        what = f"an array of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise TypeError(
            f"a gradient needs a function that returns one number, but this returned {what}; sum it"
        )
    if np.iscomplexobj(loss):
        raise TypeError("a gradient needs a real loss, but this one is complex")
    return loss.node if type(loss) is Tracer and tape.owns(loss) else constant(operand(loss))


def run_for_all(f: Function, given: Arguments) -> Run:
    """Record ``f`` with every number differentiated, except the integers that it needs as integers.

    If tracing them all fails, this starts from the floats alone, and tries adding the integers one by one.
    """
    integers = numbers(given, "iu")
    try:
        return run(f, given, numbers(given))
    except _REFUSED as error:
        if not integers:
            raise
        refusal_of_all = error
    chosen = set(numbers(given, "fc"))
    best = run(f, given, chosen)
    for leaf in list(integers)[:MOST_TRIALS]:
        refusal = refusal_of_all
        if len(integers.keys() - chosen) > 1:  # otherwise this trial would repeat the first run
            try:
                best = run(f, given, chosen | {leaf})
                chosen.add(leaf)
                continue
            except _REFUSED as error:
                refusal = error
        name, _ = leaf
        is_data = np.ndim(integers[leaf]) > 0 and name != next(iter(given))  # such as labels
        if isinstance(refusal, TracingError) and not is_data and _takes_a_float(f, given, leaf):
            raise refusal  # as for math.exp(x): x need not be an integer, and would lose its gradient
    return best


def _takes_a_float(f: Function, given: Arguments, leaf: Leaf) -> bool:
    """Whether ``f`` runs with a plain, untraced float in place of an integer leaf.

    If it does, ``f`` did not refuse the traced leaf for want of an integer, and ``run_for_all`` reports the
    refusal instead of silently leaving that gradient out.
    """
    name, i = leaf
    leaves, structure = pytree.flatten(given[name])
    leaves[i] = inexact(leaves[i])
    try:
        with np.errstate(all="ignore"):
            f(given | {name: structure.unflatten(leaves)}, Names())
    except _REFUSED:
        return False
    return True
