"""``Quantities``: the values and gradients of one run by name. ``Work`` adds the outputs to it.

A *gate* is a node of the recorded run with its value, as the circuit holds it.
"""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from loopgrad import pytree
from loopgrad.graph.core import CONSTANT, Node
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.show import running
from loopgrad.show.circuit.gates import is_float
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.circuit.wiring import Wiring


@dataclass(frozen=True, eq=False)
class Quantity:
    """A variable's value and gradient, as ``work[name]`` gives them.

    Attributes:
        value: A number, an array or a pytree. For a variable in a scan's step, arrays have time as their
            first axis.
        grad: The gradient of the function's result with respect to ``value``, with the same structure and
            shapes. It is None for what is not differentiated: constants, indices, booleans and text.

    Examples:
        >>> x = lg.explain(lambda x: x**2, 3.0)["x"]
        >>> print(x.value, x.grad)
        3.0 6.0
    """

    value: PyTree
    grad: PyTree


class Quantities(Mapping[str, Quantity]):
    """A read-only mapping from the names of a run's arguments and variables to a ``Quantity`` each."""

    def __init__(self, run: running.Run) -> None:
        self._run, self._wiring = run, Wiring(run)
        self.value = _copied(run.output.value)

    @cached_property
    def _circuit(self) -> Circuit:
        return Circuit(self._wiring)

    @property
    def output(self) -> str:
        """The name of the result: the function's own variable, or else the derivation's letter for it.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).output
            'f'
        """
        output = self._circuit.output
        return output.gate.name if output.gate.name and output.gate.name.isidentifier() else output.name

    @cached_property
    def _gates_by_name(self) -> dict[str, list[Node]]:
        """The gates that each name has held, in order, in the outermost function that uses the name."""
        gates: dict[str, list[Node]] = {}
        depths: dict[str, int] = {}
        # A transformation such as vmap records a copy of each node, which keeps the original's line.
        copies = {gate.line.order: gate for gate in self._wiring.gates if gate.line}
        for name, depth, node in self._run.names.bindings:
            gate = self._wiring.of.get(node) or (node.line and copies.get(node.line.order))
            if not gate:
                continue
            if name not in gates or depth < depths[name]:
                gates[name], depths[name] = [gate], depth
            elif depth == depths[name] and gate is not gates[name][-1]:
                gates[name].append(gate)
        return gates

    @cached_property
    def _pytrees(self) -> dict[str, tuple[list[object], pytree.Structure]]:
        """The flattened variables of the function that hold several computed values, such as ``(h, c)``."""
        found = {}
        for name, tree in self._run.names.pytrees.items():
            with suppress(RecursionError):  # a list that holds itself
                leaves, structure = pytree.flatten(tree)
                nodes = [x.node for x in leaves if type(x) is Tracer]
                is_own = name != "_" and name not in self._wiring.by_step
                if is_own and nodes and all(node in self._wiring.of for node in nodes):
                    found[name] = leaves, structure
        return found

    def __iter__(self) -> Iterator[str]:
        """The names of the arguments, and then of the function's own variables."""
        arguments = [argument.name for argument in self._run.arguments]
        variables = [*filter(str.isidentifier, self._gates_by_name), *self._wiring.by_step]
        variables += [*self._pytrees, *self._run.names.plain]
        return iter(dict.fromkeys(arguments + variables))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    @cached_property
    def grads(self) -> dict[str, PyTree]:
        """The gradient of each argument and variable that has one, by name.

        Examples:
            >>> print(lg.explain(lambda x, y: x * y, 2.0, 5.0).grads["x"])
            5.0
        """
        return {name: x.grad for name, x in self.items() if x.grad is not None}

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Quantity:
        """The value and the gradient of an argument or a variable.

        An argument gives its value as it was passed. A variable gives the last value that it held; if several
        functions use the name, the outermost one's counts. A variable in a scan's step, or in a ``for`` loop
        that is shown as a scan, gives arrays with time as the first axis, and the gradient of a state is its
        delta. So does "h" for a state that the loop keeps in ``hs[t]``, and "H" for one in ``H[t]``.

        Args:
            name: A name in the function or in one that it calls, or one that the derivation shows, such as
                "h#2".

        Returns:
            The value and the gradient. Both are pytrees if the name holds a list, a tuple, a dict or a layer.

        Raises:
            KeyError: If there is no such name.

        Examples:
            >>> work = lg.explain(lambda p: p["a"] * p["b"], {"a": 2.0, "b": 5.0})
            >>> print(work["p"].grad["a"])
            5.0
        """
        for argument in self._run.arguments:
            if argument.name == name:
                return self._argument_quantity(argument)
        if name in self._run.names.plain and name not in self._wiring.by_step:
            return Quantity(_copied(self._run.names.plain[name]), None)
        if name in self._pytrees:
            leaves, structure = self._pytrees[name]
            parts = list(map(self._leaf_quantity, leaves))
            values, grads = [x.value for x in parts], [x.grad for x in parts]
            return Quantity(structure.unflatten(values), structure.unflatten(grads))
        return self._quantity(self._gates(name)[-1])

    def _argument_quantity(self, argument: running.Argument) -> Quantity:
        """An argument as it was passed. Its gradient is None as a whole if no leaf was differentiated."""
        value = pytree.unflatten(argument.structure, map(_copied, argument.leaves))
        if not any(argument.nodes):
            return Quantity(value, None)
        grads = [self._quantity(self._wiring.of[node]).grad if node else None for node in argument.nodes]
        return Quantity(value, pytree.unflatten(argument.structure, grads))

    def _leaf_quantity(self, leaf: object) -> Quantity:
        """One leaf of a variable that holds a pytree. Only a traced leaf has a gradient."""
        if type(leaf) is Tracer:
            return self._quantity(self._wiring.of[leaf.node])
        return Quantity(_copied(leaf), None)

    def history(self, name: str) -> list[Quantity]:
        """Every value that a variable held, as one that is reassigned in a Python loop holds many.

        Args:
            name: The variable's name.

        Returns:
            The value and the gradient for each assignment, in order.

        Raises:
            KeyError: If there is no such name.

        Examples:
            >>> def f(w):
            ...     h = 1.0
            ...     for _ in range(3):
            ...         h = w * h
            ...     return h
            >>> [float(h.value) for h in lg.explain(f, 2.0).history("h")]
            [2.0, 4.0, 8.0]
        """
        if name not in self._gates_by_name and name in list(self):
            return [self[name]]
        return list(map(self._quantity, self._gates_by_name.get(name) or self._gates(name)))

    def _gates(self, name: str) -> list[Node]:
        """The gates that a name has held: one of the user's names, or one that the derivation made up."""
        if name in self._wiring.by_step:
            return [self._wiring.by_step[name]]
        if name in self._gates_by_name:
            return self._gates_by_name[name]
        if shown := [x.gate for x in self._circuit.variables if name in (x.name, f"{x.name}#{x.version}")]:
            return shown
        near = difflib.get_close_matches(str(name), list(self), 1)
        hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(list(self)[:20])}"
        raise KeyError(f"the function has no variable {name}; {hint}")

    def _quantity(self, gate: Node) -> Quantity:
        """A gate's value and gradient; for a gate in a scan, at every step."""
        cell = self._wiring.cell.get(gate)
        value, grad = cell.whole(gate) if cell else (gate.value, self._wiring.grads.get(gate))
        if not is_float(gate) or gate.op is CONSTANT:
            return Quantity(_copied(value), None)
        return Quantity(_copied(value), _copied(np.zeros(gate.shape, gate.dtype) if grad is None else grad))

    # Compare by identity. A Mapping would compare its items, and would not be hashable.
    __eq__, __hash__ = object.__eq__, object.__hash__


def _copied(x: PyTree) -> PyTree:
    """A copy of an array that the caller may change freely. A 0-d array becomes a scalar."""
    return np.array(x)[()] if isinstance(x, np.ndarray | np.generic) else x
