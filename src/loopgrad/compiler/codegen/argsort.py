"""The machine code of a stable ``argsort``, which a scan's kernel calls for an axis too long to unroll.

It is a bottom-up merge sort with no branch on the data. The entries are first turned into int64 *keys* that
compare as NumPy sorts them, with NaN last.
"""

from functools import cache

import numpy as np

from loopgrad.compiler.codegen.argument_table import TableReader, load_word, store_word
from loopgrad.compiler.codegen.ir import F64, I64, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.target import Target

LARGEST_KEY = np.iinfo(np.int64).max


def work_size(n: int) -> int:
    """The int64s of work memory for ``n`` entries. A merge may read one word past either half's end."""
    return 4 * n + 2


@cache
def argsort_function(dtype: np.dtype, target: Target) -> NativeFunction:
    """The sort for one dtype. Its table has n, and the addresses of the entries, the order and the work."""
    return NativeFunction(f"argsort {dtype}", lambda: _emit(dtype, target), target)


def _key(x: Register) -> Register:
    """Emit an int64 whose signed order is the order in which NumPy sorts ``x``, with NaN last.

    So one merge, on integers, serves every dtype.
    """
    if x.dtype == np.uint64:
        return x.astype(I64) ^ ~LARGEST_KEY
    if x.dtype.kind != "f":
        return x.astype(I64)
    size = abs(x).astype(F64).convert("bitcast", I64)  # the bits of positive floats are in their order
    return x.differs(x).select(LARGEST_KEY, (x < 0).select(-size, size))


def _emit(dtype: np.dtype, target: Target) -> str:
    """Return the LLVM text of the sort: make the keys, merge runs of 1, 2, 4, ..., and write the order."""
    f = Module(target.vector_bytes).function("kernel", [POINTER])
    words = TableReader(f.parameters[0])
    (n,), entries, order, work = words.integers(1), words.pointer(), words.pointer(), words.pointer()

    # Each half of the work memory holds n keys, and then their n indices. Passes go from one to the other.
    source, merged = Variable(work), Variable(work.at(2 * n + 1, I64))
    for i in f.loop(0, n):
        store_word(work, i, _key(entries.at(i, dtype).load(Type(dtype))))
        store_word(work, n + i, i)
    width = Variable(f.constant(1))
    with f.forever() as break_if:
        run, old, new = width.get(), source.get(), merged.get()
        break_if(run >= n)
        for start in f.dynamic_loop(0, n, 2 * run):
            _merge(old, new, n, start, (start + run).at_most(n), (start + 2 * run).at_most(n))
        source.set(new)
        merged.set(old)
        width.set(2 * run)
    for i in f.loop(0, n):
        store_word(order, i, load_word(source.get(), n + i))
    return str(f.module)


def _merge(
    old: Register, new: Register, n: Register, start: Register, middle: Register, stop: Register
) -> None:
    """Emit the merge of the sorted runs on either side of ``middle``. At a tie the left one goes first."""
    left, right = Variable(start), Variable(middle)
    for place in old.function.loop(start, stop):
        i, j = left.get(), right.get()
        is_smaller = load_word(old, j) < load_word(old, i)
        # Arithmetic, since LLVM could turn a select into a branch, which would be mispredicted half the time.
        from_right = ((j < stop).astype(I64)) & ((i >= middle).astype(I64) | is_smaller.astype(I64))
        taken = i + ((j - i) & -from_right)
        store_word(new, place, load_word(old, taken))
        store_word(new, n + place, load_word(old, n + taken))
        left.set(i + 1 - from_right)
        right.set(j + from_right)
