"""Every kernel takes one argument: a table of 64-bit words, which starts with this header."""

from enum import IntEnum
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.ir import I64, POINTER, Register, Type


class Header(IntEnum):
    FAULT = 0  # written by the kernel: which of its checks failed, from 1; then on what, and where
    VALUE = 1
    STEP = 2
    ROW = 3
    TASK = 4  # which of how many parts of the work this call does
    TASKS = 5


class Words:
    """Reads a table's words in turn."""

    def __init__(self, table: Register, start: int = len(Header)) -> None:
        self.table, self.position = table, start

    def _next(self, dtype: np.dtype) -> Register:
        self.position += 1
        return self.table.at(self.position - 1, I64).load(Type(dtype))

    def numbers(self, count: int) -> list[Register]:
        return [self._next(I64) for _ in range(count)]

    def pointer(self) -> Register:
        return self._next(POINTER)


def share(table: Register, size: Register, grain: int = 1) -> tuple[Register, Register]:
    """This task's part of ``range(size)``, in whole grains. The first tasks get what does not divide."""
    task, tasks = Words(table, Header.TASK).numbers(2)
    grains = (size + (grain - 1)).quotient(grain)
    each = grains.quotient(tasks)
    start, stop = ((i * each + i.at_most(grains - each * tasks)) * grain for i in (task, task + 1))
    return start, stop.at_most(size)


def report(table: Register, check: int, bad: Register, value: Any, step: Any = 0, row: Any = 0) -> None:
    """Note that a check has failed in the lanes that are ``bad``, unless one did before."""
    f = table.function
    with f.when(bad.any()), f.when(table.at(Header.FAULT, I64).load(Type(I64)).equals(0)):
        for slot, word in enumerate((check + 1, 0 if value is None else value, step, row)):
            word = word if isinstance(word, Register) else f.constant(word)
            if word.lanes > 1:
                word = bad.choose(word, np.iinfo(np.int64).max).fold(Register.at_most)
            table.at(slot, I64).store(word)
