"""The machine code by which the driver hands tasks to other threads. ``driver.py`` builds on it.

Each worker thread has a *mailbox* of a few words, whose state goes round::

    IDLE  --the caller posts a task-->  POSTED  --a thread claims it-->  RUNNING  --it is done-->  IDLE

Claiming is atomic, so any thread may do it: the caller takes back a task whose worker is late or gone. A
thread that waits spins for a short while, and then sleeps on a lock. ``team.py`` owns the mailboxes and the
threads.
"""

from enum import IntEnum
from typing import NamedTuple

from loopgrad.compiler.codegen.argument_table import load_word, store_word
from loopgrad.compiler.codegen.ir import BOOL, I32, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.target import Target

SPINS = 4096  # of a waiting thread before it sleeps: about a tenth of a millisecond
BOX_WORDS = 16  # so that no two mailboxes share a pair of cache lines
IDLE, POSTED, RUNNING = range(3)
ARM_FULL_BARRIER = 15  # the operand of `isb`, which serves there as a pause


class Box(IntEnum):
    """The words of a mailbox."""

    STATE = 0
    WORKER_ASLEEP = 1
    WORKER_LOCK = 2
    CALLER_ASLEEP = 3
    CALLER_LOCK = 4
    # The posted task, as the arguments of the driver's function `task`.
    COMMAND = 5
    WORKSPACE = 6
    TABLE = 7
    TASK = 8
    # The addresses of CPython's functions for locks, since our code may link to nothing.
    ACQUIRE = 9
    RELEASE = 10


class HostWord(IntEnum):
    """The words of mailbox 0, which has no worker. They are 0 unless OpenMP's threads stand in for ours."""

    PARALLEL = 0  # the address of GOMP_parallel
    THREAD_NUMBER = 1  # the address of omp_get_thread_num
    TASKS = 2


class Sleeper(NamedTuple):
    """The words through which one side of a mailbox sleeps. The lock is kept held, so taking it blocks."""

    asleep: Box
    lock: Box


WORKER = Sleeper(Box.WORKER_ASLEEP, Box.WORKER_LOCK)
CALLER = Sleeper(Box.CALLER_ASLEEP, Box.CALLER_LOCK)


def _atomic_load(box: Register, word: Box) -> Register:
    return box.function.emit(Type(I64), f"load atomic i64, {box.at(word, I64)} seq_cst, align 8")


def _atomic_swap(box: Register, word: Box, value: int) -> Register:
    return box.function.emit(Type(I64), f"atomicrmw xchg {box.at(word, I64)}, i64 {value} seq_cst")


def claim(box: Register, new_state: int) -> Register:
    """Emit an attempt to take the posted task. The result is true for the one thread that gets it."""
    f, state = box.function, box.at(Box.STATE, I64)
    pair = f.emit(Type(I64), f"cmpxchg {state}, i64 {POSTED}, i64 {new_state} seq_cst seq_cst")
    return f.emit(Type(BOOL), f"extractvalue {{ i64, i1 }} {pair.name}, 1")


def wait_for(box: Register, state: int, who: Sleeper, target: Target) -> None:
    """Emit a wait until the mailbox is in this state."""
    f = box.function
    spins = Variable(f.constant(0))
    with f.forever() as break_if:
        break_if(_atomic_load(box, Box.STATE).equals(state))
        if target.is_x86:
            f.call_void("llvm.x86.sse2.pause")
        elif target.is_arm:
            f.call_void("llvm.aarch64.isb", f.constant(ARM_FULL_BARRIER, Type(I32)))
        spins.set(spins.get() + 1)
        with f.when(spins.get() > SPINS):
            _atomic_swap(box, who.asleep, 1)
            # The state may have changed meanwhile. If the other side has already cleared the flag, it is
            # about to release the lock, which must then be taken all the same.
            with f.when(_atomic_load(box, Box.STATE).equals(state)):
                break_if(_atomic_swap(box, who.asleep, 0).equals(1))
            acquire, lock = load_word(box, Box.ACQUIRE, POINTER), load_word(box, who.lock, POINTER)
            f.call_pointer(acquire, lock, f.constant(1, Type(I32)))  # 1 means to block
            spins.set(f.constant(0))


def _set_state(box: Register, state: int, wake: Sleeper) -> None:
    """Emit a change of state, and wake the other side if it sleeps."""
    _atomic_swap(box, Box.STATE, state)
    with box.function.when(_atomic_swap(box, wake.asleep, 0).equals(1)):
        box.function.call_pointer(load_word(box, Box.RELEASE, POINTER), load_word(box, wake.lock, POINTER))


def post(box: Register, command: Register, workspace: Register, table: Register, task: Int) -> None:
    """Emit code that puts a task in a mailbox, and wakes its worker."""
    for word, value in zip(
        (Box.COMMAND, Box.WORKSPACE, Box.TABLE, Box.TASK), (command, workspace, table, task)
    ):
        store_word(box, word, value)
    _set_state(box, POSTED, wake=WORKER)


def _run_posted_task(box: Register) -> None:
    """Emit code that runs the posted task, unless another thread has claimed it."""
    with box.function.when(claim(box, RUNNING)):
        pointers = [load_word(box, word, POINTER) for word in (Box.COMMAND, Box.WORKSPACE, Box.TABLE)]
        box.function.call_void("task", *pointers, load_word(box, Box.TASK))
        _set_state(box, IDLE, wake=CALLER)


def define_worker(module: Module, target: Target) -> None:
    """Define ``kernel(box)``, the endless loop of a worker thread. The module must have ``task``."""
    f = module.function("kernel", [POINTER])
    (box,) = f.parameters
    with f.forever():
        wait_for(box, POSTED, WORKER, target)
        _run_posted_task(box)


def define_openmp_body(module: Module) -> None:
    """Define ``share(boxes)``, in which each OpenMP thread runs its own task, and then any that are left."""
    f = module.function("share", [POINTER])
    (boxes,) = f.parameters
    thread_number = load_word(boxes, HostWord.THREAD_NUMBER, POINTER)
    thread = f.emit(Type(I32), f"call i32 {thread_number.name}()").astype(I64)
    tasks = load_word(boxes, HostWord.TASKS)
    for i in f.loop(0, tasks):
        _run_posted_task(boxes.at(((thread + i).modulo(tasks) + 1) * BOX_WORDS, I64))
