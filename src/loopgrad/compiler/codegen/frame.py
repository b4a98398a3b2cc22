"""What a kernel is called with, and the address of any value from inside it."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from loopgrad.compiler.codegen.ir import I8, I64, POINTER, Function, Register, Type, Variable
from loopgrad.compiler.codegen.table import Header
from loopgrad.compiler.lowering.instructions import Scratch, Value
from loopgrad.compiler.passes.split import Role
from loopgrad.compiler.scheduling.plan import Schedule


class Slot(IntEnum):
    """The words of a loop kernel's table, after the header. Each operand's address follows."""

    STEPS = len(Header)  # T
    BATCH = STEPS + 1  # B
    SPAN = STEPS + 2  # the steps of one call
    ROWS = STEPS + 3  # set by the kernel: how many this task runs
    FIRST_ROW = STEPS + 4
    TURN = STEPS + 5  # from here on, addresses: of the number of spans that have been run
    SCRATCH = STEPS + 6
    ORDER = STEPS + 7  # with lengths: each task's rows, longest first, and their lengths
    LENGTHS = STEPS + 8
    OPERANDS = STEPS + 9


@dataclass
class Step:
    """Where the loops stand. Each field is a register or an int."""

    t: Any
    first: Any  # the block's first row, among the thread's
    item: Any  # the step's first row, in the chunk
    rows: Any  # how many of the block's rows run this step


@dataclass
class Frame:
    """One function's view of the table."""

    f: Function
    table: Register
    plan: Schedule
    _words: dict[int, Register] = field(default_factory=dict)
    _variables: dict[Value, Variable] = field(default_factory=dict)

    def word(self, slot: int) -> Register:
        if slot not in self._words:
            with self.f.at_entry():
                self._words[slot] = self.table.at(slot, I64).load(Type(POINTER if slot >= Slot.TURN else I64))
        return self._words[slot]

    def start_of(self, value: Value) -> Register:
        if self._in_register(value):
            if value not in self._variables:
                with self.f.at_entry():
                    self._variables[value] = Variable(
                        self.f.constant(0, Type(I8 if value.dtype == bool else value.dtype))
                    )
            return self._variables[value].slot
        if isinstance(value.memory_space, Scratch):
            return self.word(Slot.SCRATCH).at(value.address, I8)
        return self.word(Slot.OPERANDS + value.address)

    def _in_register(self, value: Value) -> bool:
        """One row's single numbers stay out of memory, which would double the latency of a scalar state."""
        small = value.size == 1 and value.memory_space in (Scratch.STATE, Scratch.LOCAL)
        return small and self.plan.program.one_row and not self.plan.is_outlined

    def address(self, value: Value, step: Step, r: Any, row: Any = None) -> Register:
        """Of the block's row ``r``. Users' arrays are indexed by ``row``, its place in the batch."""
        memory_space, start = value.memory_space, self.start_of(value)
        if self.is_uniform(value):
            before, index = step.t if memory_space is Role.STEP else 0, 0
        elif isinstance(memory_space, Scratch):
            before, index = step.item if memory_space is Scratch.CHUNK else 0, r
        elif self.plan.program.one_row:
            before, index = step.t, r
        else:
            before, index = step.t * self.word(Slot.BATCH) if memory_space is Role.BOTH else 0, row
        return start.at(before * value.stride, value.dtype).at(index * value.stride, value.dtype)

    def is_uniform(self, value: Value) -> bool:
        """Whether all rows share it. With one row, the rows of what is hoisted are the steps of a chunk."""
        if self.plan.program.one_row:
            return value.memory_space not in (Role.STEP, Role.BOTH, Scratch.CHUNK)
        return value.memory_space in (Role.SHARED, Role.STEP, Scratch.ONE)

    def row(self, step: Step, r: Any, lanes: int = 1, mask: Register | None = None) -> Any:
        """The place in the batch of the block's row ``r``. With lengths, a vector of such places."""
        if self.plan.program.one_row:
            return 0
        place = self.word(Slot.FIRST_ROW) + step.first + r
        return (
            self.word(Slot.ORDER).at(place, I64).load(Type(I64, lanes), mask)
            if self.plan.program.masked
            else place
        )
