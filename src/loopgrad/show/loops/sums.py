"""Finding running totals, such as ``loss += l``, to show them as a sum over time and not as a state.

A running total is a chain of additions of which nothing but the next link reads any. Python's ``sum`` makes
one too.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, Op
from loopgrad.show.loops.program import Program


@dataclass(eq=False)
class Total:
    """A chain of additions. Each link is an addition, with the position of the argument that is its term."""

    links: list[tuple[Node, int]]

    @property
    def terms(self) -> list[Node]:
        return [link.args[position] for link, position in self.links]

    def name_terms(self, name: str) -> None:
        """Give the terms a name, if the user gave them none and one statement adds them all."""
        terms = self.terms
        if not any(term.name for term in terms) and len({link.line for link, _ in self.links}) == 1:
            for term in terms:
                term.name = name

    def rewrite(self, program: Program) -> None:
        """Replace the chain by a sum over time for each statement that adds to it."""
        by_statement: dict[tuple[Op, Hashable], list[Node]] = defaultdict(list)
        for link, position in self.links:
            by_statement[link.op, program.places[link].site].append(link.args[position])
        (first, position), (last, _) = self.links[0], self.links[-1]
        start = first.args[1 - position]
        total = None if start.op is CONSTANT and not np.any(start.value) else program.value(start)
        for (op, _), terms in by_statement.items():
            part = np.sum(program.stacked(terms, last.shape), axis=0)
            if total is not None:
                total = op(total, part)
            elif op is ops.ADD:
                total = part
            else:
                total = -part
        program.removed.update(link for link, _ in self.links)
        program.rewrite(last, total)


def find_totals(program: Program) -> dict[Node, Total]:
    """The running totals of a program, under each of their terms."""
    totals: dict[Node, Total] = {}
    seen: set[Node] = set()
    for last in reversed(program.nodes):
        if last in seen or last.op not in (ops.ADD, ops.SUBTRACT):
            continue
        links = _repeated_links(program, last)
        seen.update(link for link, _ in links)
        total = Total(links)
        if links and all(term.shape == last.shape for term in total.terms):
            totals.update(dict.fromkeys(total.terms, total))
    return totals


def _repeated_links(program: Program, last: Node) -> list[tuple[Node, int]]:
    """The longest chain that ends in ``last`` and whose statements all come round again, in running order."""
    chain, link = [], last
    while True:
        # In `l + loss` the total is the second argument. It is known by coming from the same statement.
        is_second = link.op is ops.ADD and _is_same_statement(program, link.args[1], link)
        chain.append((link, 0 if is_second else 1))
        earlier = link.args[1 if is_second else 0]
        is_link = earlier.op in (ops.ADD, ops.SUBTRACT) and len(program.users[earlier]) == 1
        if not is_link or earlier.shape != last.shape:
            break
        link = earlier
    counts = Counter(program.places[link].site for link, _ in chain)
    links: list[tuple[Node, int]] = []
    for link, position in chain:
        if counts[program.places[link].site] < 2:
            break
        links.append((link, position))
    if links and links[-1][0].op is ops.ADD:
        # The first link has no earlier one to tell its sides by. Its term is like that of the next.
        first, _ = links[-1]
        terms = [link.args[at] for link, at in links[:-1] if _is_same_statement(program, link, first)]
        is_term = [bool(terms) and _is_same_statement(program, arg, terms[-1]) for arg in first.args]
        if is_term == [True, False]:
            links[-1] = (first, 0)
    return links[::-1]


def _is_same_statement(program: Program, a: Node, b: Node) -> bool:
    return a.op is b.op and bool(a.args) and program.places[a].site == program.places[b].site
