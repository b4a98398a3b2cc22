"""A kernel as data, ready to be emitted. Printing it shows its loops."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from loopgrad.compiler.codegen.elementwise import may_fail
from loopgrad.compiler.lowering.instructions import Compute, Product, Value, Write
from loopgrad.compiler.lowering.lower_step import Code
from loopgrad.compiler.passes.split import Program
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.core import Shape, once


@dataclass(eq=False)
class Nest:
    """Instructions that run in one loop over ``shape``, for each row. A ``serial`` one uses no vectors."""

    shape: Shape
    serial: bool = False
    body: list[Compute | Write] = field(default_factory=list)
    cost: int = 0


@dataclass
class Stage:
    hoisted: list[Nest | Product] = field(default_factory=list)
    """Run first, for the whole chunk."""
    stepped: list[Nest | Product] = field(default_factory=list)
    """Run next, once for each step of the chunk."""


@dataclass
class Schedule:
    program: Program
    code: Code
    tuning: Tuning
    stages: list[Stage]
    enter: list[Nest]
    leave: list[Nest]
    blanks: list[Nest]
    flushes: list[Nest]
    values: list[Value] = field(default_factory=list)
    """All that is in memory."""
    operands: list[Value] = field(default_factory=list)
    block: int = 1
    """The most rows that go through time together."""
    items: int = 1
    """The most rows times steps in a chunk."""
    scratch_bytes: int = 0
    cycles: float = 0
    """A rough count for one step of one row."""

    def units(self) -> Iterator[Nest | Product]:
        for stage in self.stages:
            yield from (*stage.hoisted, *stage.stepped)

    @once
    def checks(self) -> list[Any]:
        """The instructions that may fail."""
        return [i for unit in self.units() if isinstance(unit, Nest) for i in unit.body if may_fail(i)]

    @once
    def is_outlined(self) -> bool:
        """Whether each unit is a function of its own."""
        return (
            sum(unit.cost if isinstance(unit, Nest) else 20 for unit in self.units())
            > self.tuning.inline_cost
        )

    def __str__(self) -> str:
        lines = [
            f"blocks of {self.block} rows, chunks of {self.items}, {self.scratch_bytes} bytes of scratch"
        ]
        for number, stage in enumerate(self.stages):
            lines += [f"stage {number}, for a chunk: {_describe(unit)}" for unit in stage.hoisted]
            lines += [f"stage {number}, each step: {_describe(unit)}" for unit in stage.stepped]
        return "\n".join(lines)


def _describe(unit: Nest | Product) -> str:
    if isinstance(unit, Product):
        return f"{'outer ' * unit.outer}product {unit.args[0].shape} by {unit.args[1].shape} in {unit.tile}"
    return f"loop over {unit.shape}: {', '.join(map(instruction_name, unit.body))}"


def instruction_name(instruction: Compute | Write) -> str:
    if isinstance(instruction, Write):
        return instruction.combine.name + " into" if instruction.combine else "write"
    return instruction.op.name if instruction.op else "copy"
