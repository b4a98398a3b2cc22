"""Finding the variables that are plain numbers at some steps of a loop, as h is in ``h = max(0, a)``.

At such a step nothing of h is recorded, and its gradient is unknown. The step of a scan computes a at every
time, so to call that h would give h values and gradients that it never had.
"""

from collections import defaultdict
from numbers import Real

from loopgrad.graph.core import Node
from loopgrad.show.loops.places import Place, PythonLoop
from loopgrad.show.running import Run

WARNING = (
    "{name} is a plain number at some steps of the loop in {owner}, so its gradient there is unknown and it "
    "is not shown step by step; write np.maximum(0, a) for max(0, a), and np.where for an if"
)


def find_gaps(run: Run) -> dict[PythonLoop, list[str]]:
    """For each loop, the variables that are traced after some of its iterations and plain after others."""
    held: dict[tuple[PythonLoop, str], dict[int, Place]] = defaultdict(dict)
    for name, depth, node in run.names.bindings:
        if node.line and name.isidentifier():
            for loop, number in node.line.place.turns:
                if loop.depth == depth:
                    held[loop, name][number] = node.line.place
    gaps: dict[PythonLoop, list[str]] = defaultdict(list)
    recorded: set[Place] = set()
    for (loop, name), places in held.items():
        first = min(places)
        for number in loop.began.keys() - places.keys():
            at_end = run.names.plain if loop.depth == 0 else loop.assigned[number]
            value = loop.began.get(number + 1, at_end).get(name)
            if not isinstance(value, Real):
                continue
            recorded = recorded or {node.line.place for node in run.nodes if node.line}
            site, turns = places[first]
            here = tuple(turn._replace(number=number) if turn.loop is loop else turn for turn in turns)
            # What a step does not compute is shown as 0, and plain first steps are put back (``first_step``).
            if Place(site, here) in recorded or (number > first and value != 0):
                gaps[loop].append(name)
                break
    return gaps


def other_names(run: Run, nodes: list[Node], names: list[str]) -> dict[Node, str | None]:
    """For those of the nodes that have one of these names, another that they have had, or None."""
    others = dict.fromkeys(node for node in nodes if node.name in names)
    for name, _, node in run.names.bindings:
        if node in others and others[node] is None and name not in names and name.isidentifier():
            others[node] = name
    return others
