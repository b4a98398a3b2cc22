"""The machine code by which a scan's kernel calls a function at an address, for ``kernel.py``.

The address is one of the kernel's operands, so the code links to no outside symbol, and can be cached on
disk. ``lowering/calls.py`` says which functions are called, and ``Convention`` how.
"""

import numpy as np

from loopgrad.compiler.codegen.argument_table import Header, load_word
from loopgrad.compiler.codegen.frame import Frame, Position
from loopgrad.compiler.codegen.ir import I8, I32, I64, POINTER, Function, Int, Register, Type, Variable
from loopgrad.compiler.lowering.instructions import ArrayAt, Call, Convention, Parameter, View


def emit_call(frame: Frame, call: Call, at: Position) -> None:
    """Emit the calls for the rows that run at this position.

    Once a check has failed, no more calls are made, since their arguments could be anything.
    """
    f = frame.f
    function = frame.start_of(call.function.base).load(Type(POINTER))
    with f.when(load_word(frame.table, Header.FAULT).equals(0)):
        if call.convention is Convention.WHOLE_BLOCK:
            words = [f.integer(at.rows), *_parameters(frame, call, at, 0, 0)]
            f.call_pointer(function, _fill_table(frame, call, words))
            return
        for r in frame.rows(at):
            for i in f.loop(0, call.count):
                values = _parameters(frame, call, at, r, i)
                if call.convention is Convention.FORTRAN:
                    f.call_pointer(function, *[_by_reference(x) for x in values])
                else:
                    header = [f.constant(1 if word is Header.TASKS else 0) for word in Header]
                    if frame.share:
                        header[Header.TASK], header[Header.TASKS] = frame.share.number, frame.share.count
                    f.call_pointer(function, _fill_table(frame, call, header + values))


def _parameters(frame: Frame, call: Call, at: Position, r: Int, i: Int) -> list[Register]:
    """Emit the parameters for problem ``i`` of the stack in the block's row ``r``."""
    batch_row = frame.batch_row(at, r)

    def address(view: View) -> Register:
        start = frame.address(view.base, at, r, batch_row)
        return start.at(i * view.strides[0] + view.offset, view.base.dtype)

    return [
        address(call.arrays[x.position]) if isinstance(x, ArrayAt) else _constant(frame.f, x, call.convention)
        for x in call.parameters
    ]


def _constant(f: Function, value: Parameter, convention: Convention) -> Register:
    """Emit a call's constant parameter: a character, a float, or an integer, of 32 bits for LAPACK."""
    if isinstance(value, str):
        return f.constant(ord(value), Type(I8))
    if isinstance(value, np.floating):
        return f.constant(value, Type(value.dtype))
    assert isinstance(value, int)
    return f.constant(value, Type(I32 if convention is Convention.FORTRAN else I64))


def _by_reference(value: Register) -> Register:
    """Emit a pointer to the value, since Fortran takes every argument so. An address stays as it is."""
    return value if value.dtype == POINTER else Variable(value).slot


def _fill_table(frame: Frame, call: Call, words: list[Register]) -> Register:
    """Store the words in the call's table, and return its address.

    A table is an array of 64-bit words. It is the one argument of our own kernels and of callbacks.
    """
    assert call.table is not None and call.table.base.size >= len(words)
    table = frame.address(call.table.base, Position(0, 0, 0, 1), 0)
    for i, word in enumerate(words):
        table.at(i, I64).store(word)
    return table
