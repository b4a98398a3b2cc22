"""The kernel that orders the rows of a scan with ``lengths``. It runs just before the scan's own kernel.

Each task then has its rows longest first, so the rows that are still running at any step come first, and
padded steps are skipped by shortening a loop. With lengths ``[2, 9, 5, 7]`` and two tasks::

    order = [1, 0,  3, 2]          lengths = [9, 2,  7, 5]
"""

from functools import cache

from loopgrad.compiler.codegen.argument_table import TableReader, load_word, store_word
from loopgrad.compiler.codegen.ir import POINTER, Module, Register, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.target import Target


@cache
def sort_function(target: Target) -> NativeFunction:
    """Compile the kernel. Its table has B, T, the scan's number of tasks, and five arrays of B int64s.

    The arrays are the given lengths, the two results (rows and their lengths), and two for working in.
    """
    return NativeFunction("sort", lambda: _emit_sort(target), target, hastily=True)


def _emit_sort(target: Target) -> str:
    module = Module(target.vector_bytes)
    f = module.function("kernel", [POINTER])
    words = TableReader(f.parameters[0])
    rows, steps, tasks = words.integers(3)
    lengths, order, ordered_lengths, ranked, spare = (words.pointer() for _ in range(5))

    def length_of(row: Register) -> Register:
        return load_word(lengths, row).at_least(0).at_most(steps)

    # A radix sort, from the lowest bit up: each pass moves the rows that have that bit set to the front.
    for i in f.loop(0, rows):
        store_word(ranked, i, i)
    bit = Variable(f.constant(0))
    with f.forever() as break_if:
        break_if((steps >> bit.get()).equals(0))
        place = Variable(f.constant(0))
        for skipped_digit in f.loop(0, 2):
            for i in f.loop(0, rows):
                row = load_word(ranked, i)
                with f.when(((length_of(row) >> bit.get()) & 1).differs(skipped_digit)):
                    store_word(spare, place.get(), row)
                    place.set(place.get() + 1)
        for i in f.loop(0, rows):
            store_word(ranked, i, load_word(spare, i))
        bit.set(bit.get() + 1)

    # Deal the rows to the tasks like cards, every other round backwards, so that all get about equal work.
    full_rounds, left_over = rows.quotient(tasks), rows.modulo(tasks)
    for i in f.dynamic_loop(0, rows):
        this_round, seat, row = i.quotient(tasks), i.modulo(tasks), load_word(ranked, i)
        backwards = (this_round & 1).equals(1) & (this_round < full_rounds)
        task = backwards.select(tasks - 1 - seat, seat)
        at = task * full_rounds + task.at_most(left_over) + this_round  # as `task_range` divides the rows
        store_word(order, at, row)
        store_word(ordered_lengths, at, length_of(row))
    return str(module)
