"""The usual mistakes in a backward pass, each as a change to a ``Chain`` with the sentence that describes it.

A slip in a scan's step is made at every step, as one in a formula would be, unless it is ``at`` one step.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loopgrad.autodiff.tape import unbroadcast
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.formulas.lifting import is_view
from loopgrad.show.language import translate
from loopgrad.show.marking import messages
from loopgrad.show.marking.chain import Chain, Link, Place, Slip, use_of

_WITHOUT_SLOPE = (ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.CAST)  # their slopes are 1, or only a sign
_OF_SCORES = (ops.EXP, kinds.SOFTMAX, kinds.LOG_SOFTMAX, kinds.LOGSUMEXP, kinds.CROSS_ENTROPY)


@dataclass(eq=False)
class Usual(Slip):
    """A slip that has a description. ``at`` is the one time index at which it is made, or None for all."""

    sentence: str
    at: int | None = None
    on_links: Callable[[Link], bool] = lambda link: False
    change_term: Callable[[Link, Value, Value], Value] = lambda link, g, term: np.zeros_like(term)
    on_gate: Node | None = None
    change_gradient: Callable[[Place, Value], Value] = lambda place, g: -g

    def gradient(self, place: Place, g: Value) -> Value:
        if place.gate is self.on_gate and self.at in (None, place.t):
            return self.change_gradient(place, g)
        return g

    def term(self, link: Link, g: Value, term: Value) -> Value:
        step = link.user.t if link.source.t is None else link.source.t
        if self.at in (None, step) and self.on_links(link):
            return self.change_term(link, g, term)
        return term

    def only_at(self, t: int) -> "Usual":
        """The same slip, made at one time index alone."""
        return replace(self, at=t)


@dataclass(eq=False)
class AsClaimed(Slip):
    """Goes on from the gradients that an answer claims, however they came about."""

    claims: Mapping[Place, Value]

    def gradient(self, place: Place, g: Value) -> Value:
        return self.claims.get(place, g)


class Catalogue:
    """Lists the slips that can be made in one chain, and words them with the circuit's names."""

    def __init__(self, chain: Chain, circuit: Circuit) -> None:
        self.chain, self.circuit, self.uses = chain, circuit, chain.uses()

    def toward(self, places: Collection[Place]) -> Iterator[Usual]:
        """The slips that can change the gradients of ``places``.

        Where two give the same numbers the earlier one is reported, so the more telling kinds come first, and
        within a kind the slips that are nearest to the places.
        """
        links = list({use_of(link): link for link in self.chain.links_toward(places)}.values())
        gates = dict.fromkeys(gate for link in links for gate in (link.source.gate, link.user.gate))
        variables = [gate for gate in gates if gate in self.circuit.of]
        yield from self._through_time(links)
        yield from self._softmax_signs(variables)
        yield from self._transposes(links)
        yield from self._branches(links)
        yield from self._signs(links, variables)
        yield from self._slopes(links, variables)

    # Names.

    def _variable(self, gate: Node) -> Node | None:
        """The variable that a gate is, or that it only passes on, as a port or a transpose does."""
        while gate not in self.circuit.of or gate.op in (kinds.START, kinds.STACKED):
            if gate.op is kinds.PREVIOUS:
                gate = self.circuit.cell_of(gate).states[gate.params["state"]]
            elif gate.op in (*kinds.PORTS, kinds.START) or (gate.args and is_view(gate)):
                gate = gate.args[0]
            else:
                return None
        return gate

    def _name(self, gate: Node) -> str:
        """The name of the variable that a gate is, or else of the one in whose formula it lies."""
        while (own := self._variable(gate)) is None:
            gate = self._user(gate)
        variable = self.circuit.of[own]
        return f"{variable.name}#{variable.version}" if variable.version else variable.name

    def _user(self, gate: Node) -> Node:
        """The first variable from ``gate`` on, in the direction of the output."""
        while gate not in self.circuit.of:
            gate = self.uses[gate][0][0] if gate in self.uses else self.circuit.output.gate
        return gate

    def _ends(self, link: Link) -> dict[str, str]:
        """The fields that name the two ends of a link in a sentence."""
        return {"user": self._name(self._user(link.user.gate)), "source": self._name(link.source.gate)}

    # The kinds of slip.

    def _through_time(self, links: Sequence[Link]) -> Iterator[Usual]:
        """Nothing is carried back to a state, or the weights get the term of one step only."""
        users = {link.user.gate for link in links}
        for cell in self.chain.wiring.cells:
            entering = [gate for gate in cell.previous if gate in users]
            groups = [entering, *([gate] for gate in entering)] if len(entering) > 1 else [entering]
            for group in filter(None, groups):
                sentence = translate(messages.NOT_CARRIED, state=", ".join(map(self._name, group)))
                yield Usual(sentence, on_links=_carries_of(group))
            if cell.steps > 1 and any(link.user.gate in cell.inner and _is_shared(link) for link in links):
                for t in reversed(cell.shown):
                    yield Usual(
                        translate(messages.ONE_STEP, step=t + 1), on_links=_shared_but_at(cell.inner, t)
                    )

    def _softmax_signs(self, variables: Sequence[Node]) -> Iterator[Usual]:
        """The gradient of a classifier's scores is taken as ``q + 1(y = k)``."""
        for gate in variables:
            users = [user for user, _ in self.uses.get(gate, ())]
            # Scores are often shifted by their maximum first.
            users += [
                later for user in users if user.op is ops.SUBTRACT for later, _ in self.uses.get(user, ())
            ]
            if gate.dtype.kind == "f" and any(user.op in _OF_SCORES for user in users):
                sentence = translate(messages.SOFTMAX_SIGN, name=self._name(gate))
                for axis in reversed(range(len(gate.shape))):
                    yield Usual(sentence, on_gate=gate, change_gradient=self._label_added(axis))

    def _label_added(self, axis: int) -> Callable[[Place, Value], Value]:
        """Turns ``c (q - 1(y = k))`` into ``c (q + 1(y = k))``, and leaves any other gradient as it is."""

        def change(place: Place, g: Value) -> Value:
            scores = self.chain.values[place]
            q = np.exp(scores - scores.max(axis, keepdims=True))
            q = q / q.sum(axis, keepdims=True)
            label = np.zeros_like(q)
            np.put_along_axis(label, np.argmin(g, axis, keepdims=True), 1, axis)
            weight = np.sum(g * (1 - label), axis, keepdims=True) / np.sum(
                q * (1 - label), axis, keepdims=True
            )
            return weight * (q + label) if np.allclose(g, weight * (q - label), 1e-4, 1e-7) else g

        return change

    def _transposes(self, links: Sequence[Link]) -> Iterator[Usual]:
        """A product's gradient goes back through a square matrix the wrong way round."""

        def change(link: Link, g: Value, term: Value) -> Value:
            args = [self.chain.values[source] for source in self.chain.sources(link.user)]
            args[1 - link.position] = np.swapaxes(args[1 - link.position], -1, -2)
            return self.chain.record(link.user, args)[1](g)[link.position]

        for link in links:
            if link.user.gate.op is ops.EINSUM:
                matrix = link.user.gate.args[1 - link.position]
                if len(matrix.shape) >= 2 and matrix.shape[-1] == matrix.shape[-2] > 1:
                    sentence = translate(
                        messages.TRANSPOSED_MATRIX, matrix=self._name(matrix), **self._ends(link)
                    )
                    yield Usual(sentence, on_links=_copies_of(link), change_term=change)

    def _branches(self, links: Sequence[Link]) -> Iterator[Usual]:
        """Of the terms for a value that is used several times, one is left out, or all but one."""
        for link in links:
            uses = self.uses[link.source.gate]
            if len(uses) > 1 and link.user.gate.op is not kinds.PREVIOUS:
                yield Usual(translate(messages.MISSING_BRANCH, **self._ends(link)), on_links=_copies_of(link))
        for link in links:
            others = [use for use in self.uses[link.source.gate] if use != use_of(link)]
            if len(others) > 1:
                yield Usual(translate(messages.ONE_BRANCH, **self._ends(link)), on_links=_any_of(others))

    def _signs(self, links: Sequence[Link], variables: Sequence[Node]) -> Iterator[Usual]:
        """One term is negated, or the whole gradient of a variable."""
        for link in links:
            ends = self._ends(link)
            template = messages.SIGN_INSIDE if ends["user"] == ends["source"] else messages.SIGN
            yield Usual(
                translate(template, **ends), on_links=_copies_of(link), change_term=lambda _, g, x: -x
            )
        for gate in variables:
            if len(self.uses.get(gate, ())) > 1:
                yield Usual(translate(messages.SIGN_OF, name=self._name(gate)), on_gate=gate)

    def _slopes(self, links: Sequence[Link], variables: Sequence[Node]) -> Iterator[Usual]:
        """One of the two factors of the chain rule is left out: the local slope, or the incoming gradient."""

        def passed_on(link: Link, g: Value, term: Value) -> Value:
            return unbroadcast(np.asarray(g), link.source.gate.shape)

        for link in links:
            user, ends = link.user.gate, self._ends(link)
            is_product = user.op is ops.EINSUM and user.shape == link.source.gate.shape
            if not is_product and (not user.op.elementwise or user.op in _WITHOUT_SLOPE):
                continue
            if self._variable(link.source.gate) is not None and ends["user"] != ends["source"]:
                sentence = translate(messages.FORGOTTEN_FORMULA, **ends)
            else:
                sentence = translate(messages.FORGOTTEN_SLOPE, operation=user.op.name, **ends)
            yield Usual(sentence, on_links=_copies_of(link), change_term=passed_on)
        for gate in variables:  # a formula of several operations, such as a sigmoid that is written out
            inner = self.circuit.sources[gate].inner if gate in self.circuit.sources else []
            own = [link for link in links if link.user.gate in inner]
            if 1 < len(own) == len(inner) and all(x.op.elementwise for x in inner):
                sentence = translate(messages.FORGOTTEN_FORMULA, **self._ends(own[0]))
                yield Usual(sentence, on_links=_any_of(list(map(use_of, own))), change_term=passed_on)
        for link in links:
            if link.user.gate in self.circuit.of and link.user.gate.op not in kinds.PORTS:
                yield Usual(
                    translate(messages.ONLY_SLOPE, **self._ends(link)),
                    on_links=_from_gate(link.user.gate),
                    change_term=lambda x, g, term: self.chain.terms(x.user, np.ones_like(g))[x.position],
                )


# Tests for the links on which a slip is made.


def _any_of(uses: Collection[tuple[Node, int]]) -> Callable[[Link], bool]:
    return lambda link: use_of(link) in uses


def _copies_of(link: Link) -> Callable[[Link], bool]:
    return _any_of([use_of(link)])


def _from_gate(gate: Node) -> Callable[[Link], bool]:
    return lambda link: link.user.gate is gate


def _carries_of(entering: Collection[Node]) -> Callable[[Link], bool]:
    """The links from those entering states to the states that the step before computed."""
    return lambda link: link.user.gate in entering and link.position == 0 and link.source.t is not None


def _is_shared(link: Link) -> bool:
    """Whether a link leads from a step to a value that all the steps read, such as a weight."""
    return link.user.t is not None and link.source.t is None and link.user.gate.op not in kinds.PORTS


def _shared_but_at(gates: Collection[Node], t: int) -> Callable[[Link], bool]:
    """The links from a cell's ``gates`` to its weights, at every time index but ``t``."""
    return lambda link: link.user.gate in gates and link.user.t != t and _is_shared(link)
