"""The calling convention of kernels: each takes one argument, a table of 64-bit words.

The driver (``launch/driver.py``) fills in one table for each *task*, which is one thread's part of the work.
Every table starts with the ``Header``. The words after it are the kernel's own sizes, strides and addresses,
which ``launch/commands.py`` lists in the order in which the kernel reads them.
"""

from enum import IntEnum

import numpy as np

from loopgrad.compiler.codegen.ir import I64, POINTER, Int, Register, Type


class Header(IntEnum):
    """The first words of every table. The kernel writes the first four if one of its checks fails."""

    FAULT = 0  # 0, or the number of the check that failed, counted from 1
    VALUE = 1  # the offending value, such as an index that is out of range
    STEP = 2
    ROW = 3
    TASK = 4  # which task this call is, from 0
    TASKS = 5  # how many tasks share the work
    # These two are set only for a task that has helpers: further threads, which take shares of its work.
    HELPERS = 6  # the address of their mailboxes
    RUN_SHARES = 7  # the address of the driver's function of that name


def load_word(words: Register, index: Int, dtype: np.dtype = I64) -> Register:
    """Emit a load of ``words[index]``, from an array of 64-bit words, as an integer or a pointer."""
    return words.at(index, I64).load(Type(dtype))


def store_word(words: Register, index: Int, value: Int) -> None:
    """Emit ``words[index] = value``, for an array of 64-bit words."""
    words.at(index, I64).store(words.function.integer(value))


class TableReader:
    """Emits loads of a table's words, one after another. By default it starts after the header."""

    def __init__(self, table: Register, start: int = len(Header)) -> None:
        self.table, self.position = table, start

    def _next(self, dtype: np.dtype) -> Register:
        word = load_word(self.table, self.position, dtype)
        self.position += 1
        return word

    def integers(self, count: int) -> list[Register]:
        return [self._next(I64) for _ in range(count)]

    def pointer(self) -> Register:
        return self._next(POINTER)


def task_range(table: Register, size: Register, grain: int = 1) -> tuple[Register, Register]:
    """Emit the start and stop of this task's part of ``range(size)``.

    Parts start at multiples of ``grain``. If the grains do not divide evenly, the first tasks get one more.
    """
    task, tasks = TableReader(table, Header.TASK).integers(2)
    grains = (size + (grain - 1)).quotient(grain)
    each = grains.quotient(tasks)
    start, stop = ((i * each + i.at_most(grains - each * tasks)) * grain for i in (task, task + 1))
    return start, stop.at_most(size)


def report_failure(
    table: Register, check: int, bad: Register, value: Register | None, step: Int = 0, row: Int = 0
) -> None:
    """Emit code that records a failed check in the header, if any lane is ``bad`` and none failed before.

    The kernel then runs on. Afterwards the driver sees the record, and Python raises the error. Where
    ``value``, ``step`` or ``row`` is a vector, the least of its bad lanes is recorded.
    """
    f = table.function
    record = {
        Header.FAULT: f.constant(check + 1),
        Header.VALUE: f.integer(0 if value is None else value),
        Header.STEP: f.integer(step),
        Header.ROW: f.integer(row),
    }
    with f.when(bad.any()), f.when(load_word(table, Header.FAULT).equals(0)):
        for slot, word in record.items():
            if word.lanes > 1:
                word = bad.select(word, np.iinfo(np.int64).max).reduce(Register.at_most)
            store_word(table, slot, word)
