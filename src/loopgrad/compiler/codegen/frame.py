"""The table that a scan's kernel is called with, and the address of each value from inside that kernel.

``kernel.py`` makes a ``Frame`` for each LLVM function that it emits, and hands it to ``loop_nests.py`` and
``tiles.py`` with the ``Position`` of the loops round them. ``scheduling/schedule.py`` defines the terms
block, chunk and item.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from loopgrad.compiler.codegen.argument_table import Header, load_word
from loopgrad.compiler.codegen.ir import I8, I64, POINTER, Function, Int, Register, Type, Variable
from loopgrad.compiler.lowering.instructions import Scratch, Value
from loopgrad.compiler.passes.step_program import Scope
from loopgrad.compiler.scheduling.schedule import Schedule


class Slot(IntEnum):
    """The words of a scan kernel's table, after the header.

    A long scan is run in several calls, of one *span* of steps each, so that Ctrl-C is seen between them.
    """

    STEPS = len(Header)  # T
    BATCH = STEPS + 1  # B
    SPAN = STEPS + 2  # the steps of one call
    THREADS = STEPS + 3  # how many work on this task: its own, and its helpers
    # The kernel fills in these two itself.
    ROWS = STEPS + 4  # how many rows this task runs
    FIRST_ROW = STEPS + 5
    # The rest are addresses.
    SPANS_DONE = STEPS + 6  # of the number of calls so far
    SCRATCH = STEPS + 7
    SHARE_MEMORY = STEPS + 8  # of what each share but the first has to itself
    ORDER = STEPS + 9  # with lengths: of the rows' numbers, task by task, longest first
    LENGTHS = STEPS + 10  # of their lengths, in that order
    OPERANDS = STEPS + 11  # of the first operand; the others follow


class Position(NamedTuple):
    """Where the loops over steps and blocks stand. For hoisted work, it covers a whole chunk."""

    t: Int
    first_row: Int
    """The block's first row, counted among the task's rows."""
    first_item: Int
    """Where this step's rows start among the items of the chunk."""
    rows: Int
    """How many of the block's rows run this step. For hoisted work, the items of the chunk. For a share of a
    loop nest or call, which covers one row, that row's number."""

    def passed_as(self, parameters: Sequence[Register]) -> "Position":
        """Return the position as a function sees it that is given its fields. Constants stay constants."""
        return Position(*[x if isinstance(x, int) else passed for x, passed in zip(self, parameters)])


@dataclass
class Share:
    """One thread's piece of a large part: number ``number`` of ``count``. ``shares.py`` makes these."""

    number: Register
    count: Register
    header: Register
    """Where to record a check that fails."""
    copies: dict[Value, Register] = field(default_factory=dict)
    """The addresses of its own copies of what all shares write to. The first share uses the real ones."""

    def piece_of(self, span: range) -> tuple[Register, Register]:
        """Emit the start and the stop of this share's piece of a range. They are whole steps apart."""
        # Rounding up gives the first share, which starts soonest, the larger piece.
        ends = (i * len(span) + (self.count - 1) for i in (self.number, self.number + 1))
        first, stop = (end.quotient(self.count) for end in ends)
        return first * span.step + span.start, stop * span.step + span.start


@dataclass
class Frame:
    """Emits reads of the table, and addresses of values, in the function ``f``."""

    f: Function
    table: Register
    schedule: Schedule
    share: Share | None = None
    """If ``f`` computes only one share of a part, which that is."""
    _words: dict[int, Register] = field(default_factory=dict)
    _variables: dict[Value, Variable] = field(default_factory=dict)

    def word(self, slot: int) -> Register:
        """Return a word of the table. It is loaded once, at the start of the function."""
        if slot not in self._words:
            dtype = POINTER if slot >= Slot.SPANS_DONE else I64
            with self.f.at_entry():
                self._words[slot] = load_word(self.table, slot, dtype)
        return self._words[slot]

    def piece_of(self, span: range) -> tuple[Int, Int]:
        """Return the start and the stop of this share's piece of a range. With no share, that is all."""
        return self.share.piece_of(span) if self.share else (span.start, span.start + len(span) * span.step)

    def start_of(self, value: Value) -> Register:
        """Emit the address at which a value's memory starts."""
        if self._is_local_variable(value):
            if value not in self._variables:
                zero = self.f.constant(0, Type(I8 if value.dtype == bool else value.dtype))
                with self.f.at_entry():
                    self._variables[value] = Variable(zero)
            return self._variables[value].slot
        if isinstance(value.memory_space, Scratch):
            return self.word(Slot.SCRATCH).at(value.address, I8)
        return self.word(Slot.OPERANDS + value.address)

    def _is_local_variable(self, value: Value) -> bool:
        """Whether to keep a value in a local variable, and so in a register, and not in scratch memory.

        That is done for the scalars of a loop with no batch axis, where a trip through memory would double a
        carry's latency. It cannot be if several functions need it: those of a large kernel, or of shares.
        """
        is_scalar = value.size == 1 and value.memory_space in (Scratch.STATE, Scratch.LOCAL)
        in_one_function = not self.schedule.is_outlined and value not in self.schedule.values_in_shares
        return is_scalar and self.schedule.program.one_row and in_one_function

    def address(self, value: Value, at: Position, r: Int, batch_row: Int = 0) -> Register:
        """Emit the address of a value for row ``r`` of the block, at the current step.

        Scratch memory is indexed by ``r``. An operand is indexed by ``batch_row``, that row's place in the
        batch. The address is in two parts: the rows that earlier steps take up, and the row in this step.
        """
        space, start = value.memory_space, self.start_of(value)
        earlier: Int
        row: Int
        if self.is_uniform(value):
            earlier, row = at.t if space is Scope.STEP else 0, 0
        elif isinstance(space, Scratch):
            earlier, row = at.first_item if space is Scratch.CHUNK else 0, r
        elif self.schedule.program.one_row:
            earlier, row = at.t, r
        else:
            earlier, row = at.t * self.word(Slot.BATCH) if space is Scope.BOTH else 0, batch_row
        address = start.at(earlier * value.row_stride, value.dtype).at(row * value.row_stride, value.dtype)
        if self.share and value in self.share.copies:
            return (self.share.number > 0).select(self.share.copies[value], address)
        return address

    def rows(self, at: Position) -> Iterator[Int]:
        """Emit a loop over the rows of a loop nest or call. A share has only one."""
        return iter([at.rows]) if self.share else self.f.loop(0, at.rows)

    def is_uniform(self, value: Value) -> bool:
        """Whether all rows share the value. In a one-row loop, hoisted work treats steps as rows.

        Such a value has no offset for the row, and a vector across the rows loads it once.
        """
        if self.schedule.program.one_row:
            return value.memory_space not in (Scope.STEP, Scope.BOTH, Scratch.CHUNK)
        return value.memory_space in (Scope.SHARED, Scope.STEP, Scratch.TASK)

    def batch_row(self, at: Position, r: Int, lanes: int = 1, mask: Register | None = None) -> Int:
        """Emit the place in the batch of the block's row ``r``.

        Rows with lengths are run in sorted order, so their places are looked up, ``lanes`` at a time.
        """
        if self.schedule.program.one_row:
            return 0
        place = self.word(Slot.FIRST_ROW) + at.first_row + r
        if self.schedule.program.masked:
            return self.word(Slot.ORDER).at(place, I64).load(Type(I64, lanes), mask)
        return place
