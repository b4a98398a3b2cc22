"""The machine code that XLA calls: it hands XLA's buffers to the compiler's driver.

There is one handler for all programs. A call's only attribute is the address of a *record*, which
``native_call.py`` makes and which says what to run. Its last result is the workspace. In outline::

    def handler(frame):
        if XLA only asks for our version: write it down, and return
        boxes = the shared team's mailboxes if no other call has them, else mailboxes without workers
        position = driver((plan, boxes, workspace, *arguments, *results), 0)
        while position:                         # a check has failed, or an operation has no machine code
            position = attend(position)         # the only way into Python
            position = position and driver(..., position)
"""

from enum import IntEnum

import numpy as np

from loopgrad.compiler.codegen.argument_table import load_word, store_word
from loopgrad.compiler.codegen.ir import I8, I32, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.launch.commands import LINE_PAIR
from loopgrad.compiler.launch.driver import DATA, TUPLE_ITEMS
from loopgrad.compiler.launch.mailbox import BOX_WORDS
from loopgrad.compiler.target import Target
from loopgrad.jax import abi

WORKSPACE_ALIGNMENT = LINE_PAIR
WRONG_VERSION = -1  # given to `attend` in place of a position


class Record(IntEnum):
    """The words of a program's record. All but ``TASKS`` are addresses."""

    DRIVER = 0
    ATTEND = 1  # of `attend(record, frame, position, error)`, which returns the next position
    PLAN = 2
    TASKS = 3
    BOXES = 4  # the shared team's mailboxes
    BUSY = 5  # of a word that is 1 while a call has that team


def emit_handler(target: Target) -> str:
    """The LLVM text of the handler, ``XLA_FFI_Error* kernel(XLA_FFI_CallFrame*)``."""
    f = Module(target.vector_bytes).function("kernel", [POINTER], returns_int=True)
    (frame,) = f.parameters
    _answer_version_query(frame)

    attribute = load_word(_field(frame, abi.CallFrame.attrs.offset + abi.Attrs.attrs.offset), 0, POINTER)
    record = _field(attribute, abi.Scalar.value.offset).load(Type(POINTER))
    error = _stack_words(frame, 1)
    store_word(error, 0, 0)

    def attend(position: Int) -> Register:
        return _call(load_word(record, Record.ATTEND, POINTER), record, frame, f.integer(position), error)

    api = _field(frame, abi.CallFrame.api.offset)
    major = _field(api, abi.Api.api_version.offset + abi.Api_Version.major_version.offset, I32)
    with f.when(major.differs(abi.MAJOR_VERSION)):
        attend(WRONG_VERSION)
        f.return_early(load_word(error, 0))

    boxes, has_team = _borrow_team(record)
    objects = _driver_objects(frame, load_word(record, Record.PLAN), boxes)
    position = Variable(f.constant(0))
    with f.forever() as break_if:
        stopped_at = _call(load_word(record, Record.DRIVER, POINTER), objects, position.get())
        break_if(stopped_at.equals(0))
        position.set(attend(stopped_at))
        break_if(position.get().equals(0))
    with f.when(has_team):
        _swap(load_word(record, Record.BUSY, POINTER), 0)
    f.return_early(load_word(error, 0))
    return str(f.module)


def _field(structure: Register, offset: int, dtype: np.dtype = POINTER) -> Register:
    """Emit a load of the field that lies ``offset`` bytes into a structure."""
    return structure.at(offset, I8).load(Type(dtype))


def _stack_words(near: Register, count: Int) -> Register:
    """Emit room for ``count`` words on the stack of the function that ``near`` belongs to."""
    f = near.function
    return f.emit(Type(POINTER), f"alloca i64, {f.integer(count)}, align 16")


def _call(function: Register, *args: Register) -> Register:
    """Emit a call of the function at an address, which returns an integer."""
    return function.function.emit(Type(I64), f"call i64 {function.name}({', '.join(map(str, args))})")


def _swap(word: Register, value: int) -> Register:
    """Emit an atomic exchange, whose result is the old value."""
    return word.function.emit(Type(I64), f"atomicrmw xchg {word}, i64 {value} seq_cst")


def _answer_version_query(frame: Register) -> None:
    """Emit the reply to the call by which XLA, when the handler is registered, asks for its version."""
    f = frame.function
    with f.when(_field(frame, abi.CallFrame.extension_start.offset, I64).differs(0)):
        extension = _field(frame, abi.CallFrame.extension_start.offset)
        with f.when(_field(extension, abi.Extension_Base.type.offset, I32).equals(abi.METADATA_EXTENSION)):
            metadata = _field(extension, abi.Metadata_Extension.metadata.offset)
            version = metadata.at(abi.Metadata.api_version.offset, I8)
            for field, number in [
                (abi.Api_Version.major_version, abi.MAJOR_VERSION),
                (abi.Api_Version.minor_version, abi.MINOR_VERSION),
            ]:
                version.at(field.offset, I8).store(f.constant(number, Type(I32)))
            f.return_early(0)


def _borrow_team(record: Register) -> tuple[Register, Register]:
    """Emit the address of the mailboxes for this call, and whether they are the shared team's.

    XLA may run several calls at once. Those that find the team busy get mailboxes that no worker reads. The
    driver then takes each task back and runs it itself, so the results have the same bits.
    """
    f, tasks = record.function, load_word(record, Record.TASKS)
    words = (tasks + 1) * BOX_WORDS
    unread = _stack_words(record, words)
    for i in f.loop(0, words):
        store_word(unread, i, 0)
    has_team = Variable(tasks > 1)
    with f.when(has_team.get()):
        has_team.set(_swap(load_word(record, Record.BUSY, POINTER), 1).equals(0))
    boxes = has_team.get().select(load_word(record, Record.BOXES), unread.convert("ptrtoint", I64))
    return boxes, has_team.get()


def _driver_objects(frame: Register, plan: Register, boxes: Register) -> Register:
    """Emit a stand-in for the tuple of NumPy arrays that the driver takes.

    With a plan that checks no input, the driver uses only each array's pointer to its data. So any address
    that lies ``DATA`` bytes before such a pointer serves as an array.
    """
    f, call = frame.function, abi.CallFrame
    arguments = _field(frame, call.args.offset + abi.Args.args.offset)
    results = _field(frame, call.rets.offset + abi.Rets.rets.offset)
    argument_count = _field(frame, call.args.offset + abi.Args.size.offset, I64)
    result_count = _field(frame, call.rets.offset + abi.Rets.size.offset, I64) - 1
    memory = _field(load_word(results, result_count, POINTER), abi.Buffer.data.offset, I64)
    workspace = (memory + (WORKSPACE_ALIGNMENT - 1)) & -WORKSPACE_ALIGNMENT

    own = [plan, boxes, workspace]
    items = _stack_words(frame, argument_count + result_count + len(own))
    padded_pointers = _stack_words(frame, DATA // 8 + len(own))
    for place, pointer in enumerate(own):
        store_word(padded_pointers, DATA // 8 + place, pointer)
        store_word(items, place, padded_pointers.at(place, I64).convert("ptrtoint", I64))
    shift = abi.Buffer.data.offset - DATA
    for i in f.loop(0, argument_count):
        store_word(items, i + len(own), load_word(arguments, i) + shift)
    for i in f.loop(0, result_count):
        store_word(items, i + argument_count + len(own), load_word(results, i) + shift)
    return items.at(-TUPLE_ITEMS, I8)
