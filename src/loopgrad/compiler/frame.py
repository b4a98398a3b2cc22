"""What a kernel is called with, and the address of any value from inside it."""

import ctypes
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from loopgrad.compiler.instructions import Scratch, Value
from loopgrad.compiler.ir import I8, I64, POINTER, Function, Register, Type
from loopgrad.compiler.plan import Schedule
from loopgrad.compiler.split import Role

# NumPy's C interface fixes that an array's data pointer follows the object's header. Reading it there
# is free, where asking for each address in Python would be a tenth of a small scan.
DATA = object.__basicsize__
_probe = np.empty(1)
if ctypes.c_void_p.from_address(id(_probe) + DATA).value != _probe.ctypes.data:
    raise ImportError("loopgrad needs CPython, with NumPy's usual layout of arrays")


class Slot(IntEnum):
    """A kernel's one argument is a table of 64-bit words: these, and then each operand."""

    FAULT = 0  # written by the kernel: a Fault, and for a bad index its value and the axis's size
    INDEX = 1
    SIZE = 2
    BATCH = 3  # B
    ROWS = 4  # how many this thread runs
    BLOCK = 5  # how many of them at a time
    FIRST_ROW = 6
    START = 7  # the steps to run
    STOP = 8
    SCRATCH = 9  # from here on, each word is the id() of a NumPy array
    ORDER = 10  # with lengths: this thread's rows, longest first, and their lengths
    LENGTHS = 11
    OPERANDS = 12


class Fault(IntEnum):
    NONE = 0
    INDEX = 1
    LABEL = 2
    POWER = 3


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

    def word(self, slot: int) -> Register:
        if slot not in self._words:
            with self.f.at_entry():
                word = self.table.at(slot, I64).load(Type(POINTER if slot >= Slot.SCRATCH else I64))
                self._words[slot] = word.at(DATA, I8).load(Type(POINTER)) if slot >= Slot.SCRATCH else word
        return self._words[slot]

    def start_of(self, value: Value) -> Register:
        if isinstance(value.memory_space, Scratch):
            return self.word(Slot.SCRATCH).at(value.address, I8)
        return self.word(Slot.OPERANDS + value.address)

    def address(self, value: Value, step: Step, r: Any, row: Any = None) -> Register:
        """Of the block's row ``r``. Users' arrays are indexed by ``row``, its place in the batch."""
        memory_space, start = value.memory_space, self.start_of(value)
        if memory_space in (Role.SHARED, Scratch.ONE):
            return start
        if memory_space is Role.BOTH:
            start = start.at(step.t * self.batch() * value.stride, value.dtype)
        before = step.item if memory_space is Scratch.CHUNK else step.t if memory_space is Role.STEP else 0
        index = r if isinstance(memory_space, Scratch) else 0 if memory_space is Role.STEP else row
        return start.at(before * value.stride, value.dtype).at(index * value.stride, value.dtype)

    def batch(self) -> Any:
        return 1 if self.plan.program.one_row else self.word(Slot.BATCH)

    def row(self, step: Step, r: Any, lanes: int = 1, mask: Register | None = None) -> Any:
        """The place in the batch of the block's row ``r``. With lengths, a vector of such places."""
        if self.plan.program.masked:
            return self.word(Slot.ORDER).at(step.first + r, I64).load(Type(I64, lanes), mask)
        return 0 if self.plan.program.one_row else self.word(Slot.FIRST_ROW) + step.first + r

    def report(self, *words: Any) -> None:
        for slot, word in enumerate(words):
            self.table.at(slot, I64).store(word if isinstance(word, Register) else self.f.constant(word))
