"""Fusing the instructions of a whole graph into regions, and putting all units in order."""

from typing import Any

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.compiler.lowering.units import Region, Unit
from loopgrad.compiler.scheduling.fusion import in_register, waves
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.core import ancestors

Links = dict[Any, list[tuple[Any, bool]]]


def in_order(instructions: list[Any], results: list[View], tuning: Tuning) -> list[Unit]:
    """Units that do what the instructions do. Only ``results`` are needed in memory afterwards."""
    links: Links = {}
    for user in instructions:
        makers = [(x, not in_register(user, i)) for i, arg in enumerate(user.args) for x in arg.base.makers]
        makers += [(x, True) for x in getattr(user, "after", ())]
        links[user] = [link for link in makers if link[0] in links]
    bodies = _fused(links, tuning)
    unit_of: dict[Any, Any] = {x: x for x in links}
    for body in bodies:
        unit_of.update(dict.fromkeys(body, Region([], [], body)))
    stored: set[Value] = {view.base for view in results}
    needs: dict[Unit, dict[Unit, None]] = {}
    for user, makers in links.items():
        unit = unit_of[user]
        outside = {maker for maker, _ in makers if unit_of[maker] is not unit}
        needs.setdefault(unit, {}).update(dict.fromkeys(unit_of[x] for x, _ in makers if x in outside))
        read = [arg for arg in user.args if not any(unit_of.get(x) is unit for x in arg.base.makers)]
        stored.update(arg.base for arg in read)
        if unit is not user:
            unit.args += read
    for body in bodies:
        unit_of[body[0]].targets += [
            x.target for x in body if isinstance(x, Write) or x.target.base in stored
        ]
    return _on_demand(needs)


def _fused(links: Links, tuning: Tuning) -> list[list[Any]]:
    """Groups within each wave: what passes values in registers, what reads one array, and all single numbers.

    Equal shapes alone are no reason, since a new T or B could make them equal, and so make new code.
    """
    wave, parent = waves(links), dict[Any, Any]()

    def find(x: Any) -> Any:
        while x in parent:
            parent[x] = parent.get(parent[x], parent[x])
            x = parent[x]
        return x

    members = [x for x in links if isinstance(x, Compute | Write)]
    for user in members:
        keys = [maker for maker, gap in links[user] if not gap and wave[maker] == wave[user]]
        if not user.target.shape:
            keys.append(wave[user])
        elif getattr(user, "op", None) is not ops.GATHER:
            keys += [(wave[user], arg) for arg in user.args if 0 not in arg.strides]
        for key in keys:
            if (a := find(key)) != (b := find(user)):
                parent[b] = a
    bodies: list[list[Any]] = []
    latest: dict[Any, tuple[list[Any], int]] = {}
    for user in members:
        body, cost = latest.get(root := find(user), ([], tuning.nest_cost))
        if cost >= tuning.nest_cost:
            bodies.append(body := [])
            cost = 0
        body.append(user)
        latest[root] = body, cost + cost_of(user)
    return bodies


def _on_demand(needs: dict[Unit, dict[Unit, None]]) -> list[Unit]:
    """Each unit just before the first that needs it, the longest chain first, so that little waits in memory.

    What nothing needs comes last, where it may overwrite an input.
    """
    depth: dict[Unit, int] = {}
    for unit in ancestors(needs, (), needs.__getitem__):
        depth[unit] = 1 + max(map(depth.__getitem__, needs[unit]), default=0)
    deepest = {unit: sorted(before, key=lambda x: -depth[x]) for unit, before in needs.items()}
    needed = {x for before in needs.values() for x in before}
    order = ancestors(sorted(needs, key=lambda x: -depth[x]), (), deepest.__getitem__)
    return sorted(order, key=lambda unit: isinstance(unit, Region) and unit not in needed)
