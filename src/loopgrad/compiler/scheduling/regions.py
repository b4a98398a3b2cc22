"""Schedules all that is outside scans: fuses instructions into regions, and puts all units in running order.

A *region* is one pass over memory. ``lowering/lower_graph.py`` calls ``schedule_units`` on its statements::

    a = x * x                          Region: a = x * x;  s += a          (a stays in registers)
    s = sum(a)                 ->      Region: r = sqrt(s)
    r = sqrt(s)                        Region: y = x / r
    y = x / r

Instructions are fused by how values flow between them, and never merely because their shapes are equal. A new
T or B could make two shapes equal, and that must not call for new code.
"""

from collections.abc import Hashable

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import Compute, Statement, View, Write
from loopgrad.compiler.lowering.units import Region, Unit
from loopgrad.compiler.scheduling.fusion import Dependency, assign_waves, dependencies_of
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.core import ancestors


def schedule_units(statements: list[Statement], results: list[View], tuning: Tuning) -> list[Unit]:
    """Turn instructions and units into units alone, in running order. ``results`` must end up in memory."""
    dependencies: dict[Statement, list[Dependency]] = {}
    for user in statements:  # in the body of a `Repeat`, some producers are outside the list
        dependencies[user] = [need for need in dependencies_of(user) if need.producer in dependencies]
    regions = [Region([], [], body) for body in _fuse(dependencies, tuning)]
    unit_of: dict[Statement, Unit] = {x: x for x in statements if isinstance(x, Unit)}
    for region in regions:
        unit_of.update(dict.fromkeys(region.body, region))

    in_memory = {view.base for view in results}
    needs: dict[Unit, dict[Unit, None]] = {}  # the inner dicts are ordered sets
    for user in statements:
        unit = unit_of[user]
        others = [unit_of[x] for x, _ in dependencies[user] if unit_of[x] is not unit]
        needs.setdefault(unit, {}).update(dict.fromkeys(others))
        loaded = [arg for arg in user.args if not any(unit_of.get(x) is unit for x in arg.base.producers)]
        in_memory.update(arg.base for arg in loaded)
        if unit is not user:
            unit.args += loaded
    for region in regions:
        region.targets += [
            x.target for x in region.body if isinstance(x, Write) or x.target.base in in_memory
        ]
    return _running_order(needs)


class _DisjointSets:
    """A union-find structure, in which anything hashable starts as a set of its own."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, x: Hashable) -> Hashable:
        parent = self._parent
        while x in parent:
            parent[x] = parent.get(parent[x], parent[x])  # halve the path, for the next search
            x = parent[x]
        return x

    def union(self, a: Hashable, b: Hashable) -> None:
        a, b = self.find(a), self.find(b)
        if a != b:
            self._parent[b] = a


def _fuse(dependencies: dict[Statement, list[Dependency]], tuning: Tuning) -> list[list[Compute | Write]]:
    """Group the instructions into the bodies of regions.

    Within a wave (see ``fusion.py``), instructions are fused if one passes a value to the other in a
    register, if both read the same view, or if both are scalar. A group that would compile slowly is cut into
    several.
    """
    wave, groups = assign_waves(dependencies), _DisjointSets()
    instructions = [x for x in dependencies if isinstance(x, Compute | Write)]
    for user in instructions:
        for producer, through_memory in dependencies[user]:
            if not through_memory and wave[producer] == wave[user]:
                groups.union(producer, user)
        if not user.target.shape:
            groups.union((wave[user], "scalars"), user)
        elif not (isinstance(user, Compute) and user.is_indexed):
            for arg in user.args:
                if 0 not in arg.strides:  # a broadcast view would match by the coincidence of shapes
                    groups.union((wave[user], arg), user)

    bodies: list[list[Compute | Write]] = []
    open_body: dict[Hashable, list[Compute | Write]] = {}
    cost: dict[Hashable, int] = {}
    for instruction in instructions:
        group = groups.find(instruction)
        if group not in open_body or cost[group] >= tuning.nest_cost:
            open_body[group], cost[group] = [], 0
            bodies.append(open_body[group])
        open_body[group].append(instruction)
        cost[group] += cost_of(instruction)
    return bodies


def _running_order(needs: dict[Unit, dict[Unit, None]]) -> list[Unit]:
    """Put each unit just before the first that needs it, longest chain first, so that few arrays wait."""
    depth: dict[Unit, int] = {}
    for unit in ancestors(needs, (), needs.__getitem__):
        depth[unit] = 1 + max((depth[x] for x in needs[unit]), default=0)
    deepest_first = {unit: sorted(before, key=lambda x: -depth[x]) for unit, before in needs.items()}
    return ancestors(sorted(needs, key=lambda x: -depth[x]), (), deepest_first.__getitem__)
