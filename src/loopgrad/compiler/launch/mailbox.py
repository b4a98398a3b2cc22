"""The machine code by which work is handed to other threads. ``driver.py`` builds on it.

Each worker thread has a *mailbox* of a few words, whose state goes round::

    IDLE  --the caller posts a job-->  POSTED  --a thread claims it-->  RUNNING  --it is done-->  IDLE

A *job* is a call of a function: a task, which the driver posts, or a share of one large part of a step, which
a task posts to its helpers. Claiming is atomic, so any thread may do it: the caller takes back a job whose
worker is late or gone. A thread that waits spins for a short while, and then sleeps on a lock. ``team.py``
owns the mailboxes and the threads.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from loopgrad.compiler.codegen.argument_table import load_word, store_word
from loopgrad.compiler.codegen.ir import BOOL, I32, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.target import Target

SPINS = 4096  # of a waiting thread before it sleeps: about a tenth of a millisecond
BOX_WORDS = 32  # so that no two mailboxes share a pair of cache lines
JOB_ARGUMENTS = 6  # the most that a job has
IDLE, POSTED, RUNNING, DISMISSED = range(4)  # the last sends one of OpenMP's threads back to its owner
LOCK_ACQUIRED = 1  # as PyThread_acquire_lock_timed returns it
ARM_FULL_BARRIER = 15  # the operand of `isb`, which serves there as a pause

SPIN_CYCLES = 100  # roughly, of one spin
WAKE_CYCLES = SPINS * SPIN_CYCLES  # what a woken helper wastes, at worst, before it sleeps again
NAP_CYCLES = 1_500_000  # of a caller that waits for a job: half a millisecond
# The first spins of a wait show how far apart the two cores are. Each is charged several times over, since
# the cache lines of a share's data have to go the same way. A longer wait only means that shares are uneven.
HANDOVER_SPINS, HANDOVER_CYCLES = 32, 3 * SPIN_CYCLES
MOST_DEBT, MOST_CREDIT = 2 * WAKE_CYCLES, 8 * NAP_CYCLES
REST_FACTOR = 16  # a helper rests for so many times its debt, so that trying it again costs little


class Box(IntEnum):
    """The words of a mailbox."""

    # The first cache line has all that a job needs, so that it moves to the other core in one piece.
    STATE = 0
    FUNCTION = 1
    ARGUMENTS = 2
    WORKER_ASLEEP = 8
    WORKER_LOCK = 9
    CALLER_ASLEEP = 10
    CALLER_LOCK = 11
    # The addresses of CPython's functions for locks, since our code may link to nothing.
    ACQUIRE = 12
    RELEASE = 13
    # The caller's account of what this helper has been worth lately, in cycles: see `define_run_shares`. It
    # is in a cache line that the helper never reads.
    DEBT = 16
    REST = 17


class HostWord(IntEnum):
    """The words of mailbox 0, which has no worker. They are 0 unless OpenMP's threads stand in for ours."""

    PARALLEL = 0  # the address of GOMP_parallel
    THREAD_NUMBER = 1  # the address of omp_get_thread_num
    TASKS = 2
    HELPERS = 3  # of each task


class Sleeper(NamedTuple):
    """The words through which one side of a mailbox sleeps. The lock is kept held, so taking it blocks."""

    asleep: Box
    lock: Box
    nap: int
    """The longest sleep in microseconds, or -1 for no limit. Counting naps tells how long a wait was."""


WORKER = Sleeper(Box.WORKER_ASLEEP, Box.WORKER_LOCK, nap=-1)
CALLER = Sleeper(Box.CALLER_ASLEEP, Box.CALLER_LOCK, nap=500)


class Waited(NamedTuple):
    """How long a wait took."""

    spins: Register
    naps: Register


def _atomic_load(box: Register, word: Box) -> Register:
    return box.function.emit(Type(I64), f"load atomic i64, {box.at(word, I64)} seq_cst, align 8")


def _atomic_swap(box: Register, word: Box, value: int) -> Register:
    return box.function.emit(Type(I64), f"atomicrmw xchg {box.at(word, I64)}, i64 {value} seq_cst")


def box_at(boxes: Register, number: Int) -> Register:
    """Emit the address of a mailbox."""
    return boxes.at(number * BOX_WORDS, I64)


def claim(box: Register, new_state: int) -> Register:
    """Emit an attempt to take the posted job. The result is true for the one thread that gets it."""
    f, state = box.function, box.at(Box.STATE, I64)
    pair = f.emit(Type(I64), f"cmpxchg {state}, i64 {POSTED}, i64 {new_state} seq_cst seq_cst")
    return f.emit(Type(BOOL), f"extractvalue {{ i64, i1 }} {pair.name}, 1")


def _wait(
    box: Register, until: Callable[[Register], Register], who: Sleeper, target: Target, patience: Int = SPINS
) -> Waited:
    """Emit a wait until the mailbox's state meets a condition."""
    f = box.function
    spins, naps = Variable(f.constant(0)), Variable(f.constant(0))
    with f.forever() as break_if:
        break_if(until(_atomic_load(box, Box.STATE)))
        if target.is_x86:
            f.call_void("llvm.x86.sse2.pause")
        elif target.is_arm:
            f.call_void("llvm.aarch64.isb", f.constant(ARM_FULL_BARRIER, Type(I32)))
        spins.set(spins.get() + 1)
        with f.when(spins.get() > patience):
            _atomic_swap(box, who.asleep, 1)
            # The state may have changed meanwhile. If the other side has already cleared the flag, it is
            # about to release the lock, which must then be taken all the same.
            with f.when(until(_atomic_load(box, Box.STATE))):
                break_if(_atomic_swap(box, who.asleep, 0).equals(1))
            acquire, lock = load_word(box, Box.ACQUIRE, POINTER), load_word(box, who.lock, POINTER)
            with f.forever() as awake_if:
                naps.set(naps.get() + 1)
                status = f.emit(Type(I32), f"call i32 {acquire.name}({lock}, i64 {who.nap}, i32 0)")
                awake_if(status.equals(LOCK_ACQUIRED))
            spins.set(f.constant(0))
    return Waited(spins.get(), naps.get())


def wait_until_idle(box: Register, target: Target, patience: Int = SPINS) -> Waited:
    """Emit the caller's wait for a job that another thread has claimed."""
    return _wait(box, lambda state: state.equals(IDLE), CALLER, target, patience)


def _set_state(box: Register, state: int, wake: Sleeper) -> None:
    """Emit a change of state, and wake the other side if it sleeps."""
    f = box.function
    _atomic_swap(box, Box.STATE, state)
    # Reading the flag first keeps its cache line from moving between the cores.
    with (
        f.when(_atomic_load(box, wake.asleep).equals(1)),
        f.when(_atomic_swap(box, wake.asleep, 0).equals(1)),
    ):
        f.call_pointer(load_word(box, Box.RELEASE, POINTER), load_word(box, wake.lock, POINTER))


def post(box: Register, function: Register, arguments: Sequence[Register]) -> None:
    """Emit code that puts a job in a mailbox, and wakes its worker. Each argument is one word."""
    assert len(arguments) <= JOB_ARGUMENTS
    for i, word in enumerate([function, *arguments]):
        store_word(box, Box.FUNCTION + i, word)
    _set_state(box, POSTED, wake=WORKER)


def _run_claimed_job(box: Register) -> None:
    """Emit the call of a job. A function with fewer parameters ignores the rest, as C's conventions allow."""
    arguments = [load_word(box, Box.ARGUMENTS + i) for i in range(JOB_ARGUMENTS)]
    box.function.call_pointer(load_word(box, Box.FUNCTION, POINTER), *arguments)
    _set_state(box, IDLE, wake=CALLER)


def _serve(box: Register, target: Target) -> None:
    """Emit a loop that runs the jobs of one mailbox, until the thread is dismissed."""
    f = box.function
    with f.forever() as break_if:
        _wait(box, lambda state: state.equals(POSTED) | state.equals(DISMISSED), WORKER, target)
        is_claimed = claim(box, RUNNING)
        with f.when(is_claimed):
            _run_claimed_job(box)
        with f.when(~is_claimed):
            break_if(_atomic_load(box, Box.STATE).equals(DISMISSED))


def define_worker(module: Module, target: Target) -> None:
    """Define ``kernel(box)``, the loop of a worker thread. Our own workers are never dismissed."""
    (box,) = module.function("kernel", [POINTER]).parameters
    _serve(box, target)


def define_run_shares(module: Module, target: Target) -> None:
    """Define ``run_shares(boxes, count, cycles, function, share, *rest)``, which a scan's kernel calls.

    It calls ``function(share + i, *rest)``, of about ``cycles``, for each ``i`` below ``count``, and returns
    when all are done. The first call is this thread's, and the others are offered to the helpers whose
    mailboxes start at ``boxes``.

    A helper can do harm. On a busy machine it spins on the core that the caller needs, or loses its own in
    the middle of a share, and on a distant core a small share is not worth the trip. So each has an account.
    Waking it and waiting for it add to its debt, and the shares that it runs pay that off. With too much debt
    it rests for a while, and the caller runs its shares.
    """
    f = module.function("run_shares", [POINTER, I64, I64, POINTER] + [I64] * JOB_ARGUMENTS)
    boxes, count, cycles, function, share, *rest = f.parameters

    def add_to(box: Register, word: Box, amount: Int) -> None:
        store_word(box, word, (load_word(box, word) + amount).at_least(-MOST_CREDIT))

    for i in f.loop(1, count):
        box = box_at(boxes, i - 1)
        with f.when(load_word(box, Box.REST) <= 0):
            add_to(box, Box.DEBT, _atomic_load(box, Box.WORKER_ASLEEP) * WAKE_CYCLES)
            post(box, function, [share + i, *rest])
    f.call_pointer(function, share, *rest)
    for i in f.loop(1, count):
        box = box_at(boxes, i - 1)
        is_mine = Variable(load_word(box, Box.REST) > 0)
        with f.when(_atomic_load(box, Box.STATE).equals(POSTED)):
            is_mine.set(claim(box, IDLE))
        with f.when(is_mine.get()):
            f.call_pointer(function, share + i, *rest)
            add_to(box, Box.REST, 0 - cycles)
        with f.when(~is_mine.get()):
            add_to(box, Box.DEBT, 0 - cycles)
    for i in f.loop(1, count):
        box = box_at(boxes, i - 1)
        spins, naps = wait_until_idle(box, target, patience=cycles.quotient(SPIN_CYCLES) + SPINS)
        add_to(box, Box.DEBT, spins.at_most(HANDOVER_SPINS) * HANDOVER_CYCLES + naps * NAP_CYCLES)
        with f.when(load_word(box, Box.DEBT) > MOST_DEBT):
            store_word(box, Box.REST, load_word(box, Box.DEBT).at_most(MOST_CREDIT) * REST_FACTOR)
            store_word(box, Box.DEBT, 0)


def define_openmp_body(module: Module, target: Target) -> None:
    """Define ``in_team(boxes)``, which each of OpenMP's threads runs.

    The first threads run their own tasks, and then any that are left. The next are helpers, each until the
    task that it serves has ended. Thread 0 tries every task, so none waits for a thread that OpenMP lacks.
    """
    f = module.function("in_team", [POINTER])
    (boxes,) = f.parameters
    thread_number = load_word(boxes, HostWord.THREAD_NUMBER, POINTER)
    thread = f.emit(Type(I32), f"call i32 {thread_number.name}()").astype(I64)
    tasks, helpers = (load_word(boxes, word) for word in (HostWord.TASKS, HostWord.HELPERS))
    with f.when(thread < tasks):
        for i in f.loop(0, tasks):
            task = (thread + i).modulo(tasks)
            box = box_at(boxes, task + 1)
            with f.when(claim(box, RUNNING)):
                _run_claimed_job(box)
                for j in f.loop(0, helpers):
                    _set_state(box_at(boxes, tasks + 1 + task * helpers + j), DISMISSED, wake=WORKER)
    with f.when((thread >= tasks) & (thread < tasks * (helpers + 1))):
        _serve(box_at(boxes, thread + 1), target)
