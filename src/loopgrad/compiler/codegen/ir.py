"""A small builder of LLVM IR, as text. It has only what our kernels need, so that building them is quick.

All of ``codegen`` and the driver are written with it. Python runs once, while the code is generated, and
each operator on a ``Register`` appends one instruction to the function being built::

    for i in f.loop(0, n):                       # emits a loop; the Python body runs once
        x = source.at(i, F32).load(Type(F32))    # getelementptr, load
        target.at(i, F32).store(x * x + 1)       # getelementptr, fmul, fadd, store

So a Python ``if`` or ``for`` decides or unrolls at compile time, while ``f.when`` and ``f.loop`` branch at
run time. A *lane* is one entry of a SIMD vector, and a *mask* is a vector of booleans that says which lanes
hold real data.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, SupportsFloat, TypeAlias

import numpy as np

BOOL, I8, I32, I64, F32, F64 = map(np.dtype, (bool, np.int8, np.int32, np.int64, np.float32, np.float64))
POINTER = np.dtype(object)  # stands for LLVM's `ptr`

Number: TypeAlias = "float | np.number | np.bool_ | np.ndarray"
"""A single number that is known at compile time."""
Operand: TypeAlias = "Register | Number"
Int: TypeAlias = "Register | int"
"""An integer that is known either at run time or at compile time."""


class Type(NamedTuple):
    """An LLVM type: a scalar, or a vector of ``lanes`` scalars."""

    dtype: np.dtype
    lanes: int = 1

    def __str__(self) -> str:
        return _spellings(*self)[0]

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it, such as ``v8f32``."""
        return _spellings(*self)[1]


@cache
def _spellings(dtype: np.dtype, lanes: int) -> tuple[str, str]:
    """Spell a type as instructions do (``<8 x float>``) and as intrinsics' names do (``v8f32``)."""
    bits = 8 * dtype.itemsize
    if dtype.kind == "f":
        name, suffix = "float" if bits == 32 else "double", f"f{bits}"
    elif dtype == POINTER:
        name, suffix = "ptr", "p0"
    else:
        name = suffix = "i1" if dtype == BOOL else f"i{bits}"
    return (name, suffix) if lanes == 1 else (f"<{lanes} x {name}>", f"v{lanes}{suffix}")


def _number_text(value: Number, dtype: np.dtype) -> str:
    """Spell a constant. LLVM takes a float of either width as the bits of a double, which is exact."""
    if dtype.kind == "f":
        rounded: SupportsFloat = dtype.type(value)
        return "0x" + struct.pack(">d", float(rounded)).hex()
    if dtype.kind == "b":
        return "true" if value else "false"
    return str(int(value))


def _binary(
    for_floats: str, for_signed: str, for_unsigned: str = "", reflected: bool = False
) -> Callable[[Register, Operand], Register]:
    """Make a binary method of ``Register``, given its LLVM instruction for each kind of number."""

    def method(self: Register, other: Operand) -> Register:
        if self.dtype.kind == "f":
            instruction = for_floats
        elif self.dtype.kind == "i":
            instruction = for_signed
        else:
            instruction = for_unsigned or for_signed
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        result = Type(BOOL, self.lanes) if "cmp" in instruction else self.type
        return self.function.emit(result, f"{instruction} {a}, {b.name}")

    return method


class Register:
    """An SSA value or constant of a function: a number, a pointer, or a vector of either.

    Its operators and methods emit instructions. The other operand may be a Python number, or a scalar beside
    a vector. ``str(register)`` is its type and name, as an instruction takes it.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def like(self, value: Operand) -> Register:
        """Return ``value`` with as many lanes as this register. A Python number takes its dtype too."""
        if isinstance(value, Register):
            return value.splat(self.lanes)
        return self.function.constant(value, self.type)

    # Arithmetic

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __rsub__ = _binary("fsub", "sub", reflected=True)
    __truediv__ = _binary("fdiv", "")
    __rtruediv__ = _binary("fdiv", "", reflected=True)
    __and__ = _binary("", "and")
    __or__ = _binary("", "or")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "ashr", "lshr")
    __lt__ = _binary("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _binary("fcmp oge", "icmp sge", "icmp uge")
    equals = _binary("fcmp oeq", "icmp eq")
    differs = _binary("fcmp une", "icmp ne")
    quotient = _binary("", "sdiv", "udiv")  # as in C, it rounds towards zero
    modulo = _binary("", "srem", "urem")
    # LLVM may fuse these two into one instruction. Users' own arithmetic is never fused, so that a value
    # which the backward pass recomputes has the same bits, and `x == max(x)` finds the same entry.
    fusable_times = _binary("fmul contract", "mul")
    fusable_plus = _binary("fadd contract", "add")

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    def __abs__(self) -> Register:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while code is being generated")

    def intrinsic(self, name: str, *others: Operand) -> Register:
        """Call ``llvm.<name>`` on this and further operands, all of this type."""
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", self, *map(self.like, others))

    def fma(self, factor: Operand, term: Operand) -> Register:
        """Return ``self * factor + term``, as one fused instruction where the CPU has one."""
        return self.intrinsic("fmuladd", factor, term)

    def select(self, a: Operand, b: Operand) -> Register:
        """Return ``np.where(self, a, b)``. One of ``a`` and ``b`` may be a Python number."""
        if isinstance(a, Register):
            b = a.like(b)
        else:
            assert isinstance(b, Register)
            a = b.like(a)
        return self.function.emit(a.type, f"select {self}, {a}, {b}")

    def at_most(self, high: Operand) -> Register:
        """Return ``min(self, high)``, or NaN where this is NaN."""
        return (self > high).select(self.like(high), self)

    def at_least(self, low: Operand) -> Register:
        """Return ``max(self, low)``, or NaN where this is NaN."""
        return (self < low).select(self.like(low), self)

    # Conversions

    def convert(self, instruction: str, dtype: np.dtype) -> Register:
        """Apply one of LLVM's conversion instructions, such as ``bitcast`` or ``zext``."""
        new = Type(dtype, self.lanes)
        return self.function.emit(new, f"{instruction} {self} to {new}")

    def astype(self, dtype: np.dtype) -> Register:
        """Convert the value as NumPy's ``astype`` does."""
        old = self.dtype
        if old == dtype:
            return self
        if dtype.kind == "b":
            return self.differs(0)
        if dtype.kind == "f":
            if old.kind == "f":
                return self.convert("fpext" if dtype.itemsize > old.itemsize else "fptrunc", dtype)
            return self.convert("sitofp" if old.kind == "i" else "uitofp", dtype)
        if old.kind == "f":  # out of range, LLVM's result is poison; freezing makes it merely some number
            whole = self.convert("fptoui" if dtype == np.uint64 else "fptosi", dtype if dtype == I32 else I64)
            return self.function.emit(whole.type, f"freeze {whole}").astype(dtype)
        if old.kind != "b" and dtype.itemsize <= old.itemsize:
            return self.convert("trunc" if dtype.itemsize < old.itemsize else "bitcast", dtype)
        return self.convert("sext" if old.kind == "i" else "zext", dtype)

    # Across the lanes of a vector

    def shuffle(self, lanes: Sequence[int]) -> Register:
        """Pick these lanes, as a vector, or as a scalar if there is only one."""
        f = self.function
        if len(lanes) == 1:
            return f.emit(Type(self.dtype), f"extractelement {self}, i32 {lanes[0]}")
        picks = f.vector(lanes, I32)
        return f.emit(Type(self.dtype, len(lanes)), f"shufflevector {self}, {self.type} poison, {picks}")

    def splat(self, lanes: int) -> Register:
        """Broadcast a scalar to a vector. What has so many lanes already is returned as it is."""
        if lanes == self.lanes:
            return self
        f, wide = self.function, Type(self.dtype, lanes)
        first = f.emit(wide, f"insertelement {wide} poison, {self}, i32 0")
        return f.emit(wide, f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer")

    def reduce(self, combine: Callable[[Register, Register], Register]) -> Register:
        """Reduce all lanes to one scalar, by combining the two halves of the vector again and again."""
        x = self
        while x.lanes > 1:
            half = x.lanes // 2
            x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
        return x

    def any(self) -> Register:
        """Return a scalar that is true if any lane is."""
        if self.lanes == 1:
            return self
        return self.function.call(Type(BOOL), f"llvm.vector.reduce.or.{self.type.suffix}", self)

    # Pointers. In memory a boolean takes a byte, as in NumPy.

    def at(self, index: Int, dtype: np.dtype) -> Register:
        """Return ``&self[index]`` for an array of ``dtype``. A vector of indices gives one of pointers."""
        if not isinstance(index, Register):
            if index == 0:
                return self
            index = self.function.constant(index)
        element = Type(I8 if dtype == BOOL else dtype)
        result = Type(POINTER, max(self.lanes, index.lanes))
        return self.function.emit(result, f"getelementptr {element}, {self}, {index}")

    def load(self, kind: Type, mask: Register | None = None) -> Register:
        """Load from this pointer, or gather from a vector of pointers. Masked-off lanes read as 0."""
        if kind.dtype == BOOL:
            return self.load(Type(I8, kind.lanes), mask).differs(0)
        f, alignment = self.function, kind.dtype.itemsize
        if mask is None and self.lanes == 1:
            return f.emit(kind, f"load {kind}, {self}, align {alignment}")
        verb = "load" if self.lanes == 1 else "gather"
        name = f"llvm.masked.{verb}.{kind.suffix}.{self.type.suffix}"
        aligned = f.constant(alignment, Type(I32))
        return f.call(kind, name, self, aligned, self._mask_or_all_lanes(mask), f.constant(0, kind))

    def store(self, value: Register, mask: Register | None = None) -> None:
        """Store at this pointer, or scatter to a vector of pointers. Masked-off lanes touch no memory."""
        if value.dtype == BOOL:
            value = value.astype(I8)
        f, alignment = self.function, value.dtype.itemsize
        if mask is None and self.lanes == 1:
            f.statement(f"store {value}, {self}, align {alignment}")
            return
        verb = "store" if self.lanes == 1 else "scatter"
        name = f"llvm.masked.{verb}.{value.type.suffix}.{self.type.suffix}"
        f.call_void(name, value, self, f.constant(alignment, Type(I32)), self._mask_or_all_lanes(mask))

    def _mask_or_all_lanes(self, mask: Register | None) -> Register:
        """The mask, or an all-true one for None, since LLVM's gather and scatter always take a mask."""
        return self.function.constant(True, Type(BOOL, self.lanes)) if mask is None else mask

    def prefetch(self, level: int) -> None:
        """Ask the CPU to fetch this cache line into the L1 or L2 cache. Any address is safe."""
        for_reading, locality, is_data = 0, 4 - level, 1
        flags = [self.function.constant(n, Type(I32)) for n in (for_reading, locality, is_data)]
        self.function.call_void("llvm.prefetch.p0", self, *flags)


class Variable:
    """A mutable local, such as a loop's accumulator. It is a stack slot, which LLVM moves into a register."""

    def __init__(self, first: Register) -> None:
        self.type = first.type
        with first.function.at_entry():
            self.slot = first.function.emit(Type(POINTER), f"alloca {self.type}")
        self.set(first)

    def get(self) -> Register:
        return self.slot.function.emit(self.type, f"load {self.type}, {self.slot}")

    def set(self, value: Register) -> None:
        self.slot.function.statement(f"store {value}, {self.slot}")


class Module:
    """The functions that are compiled together. Only the one named ``kernel`` is visible from outside.

    ``str(module)`` is its LLVM text.
    """

    def __init__(self, vector_bytes: int) -> None:
        bits = 8 * vector_bytes
        widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        self.attributes = f"noinline nounwind {widths}"
        self.intrinsics: dict[str, str] = {}  # the declaration of each one that is called
        self.functions: dict[str, Function] = {}

    def function(self, name: str, parameters: Sequence[np.dtype], returns_int: bool = False) -> Function:
        """Start a function. With ``returns_int`` it returns an int64, which is 0 if it runs to its end."""
        self.functions[name] = Function(self, name, parameters, returns_int)
        return self.functions[name]

    def __str__(self) -> str:
        parts = [*self.intrinsics.values(), *map(str, self.functions.values())]
        return "\n".join([*parts, f"attributes #0 = {{ {self.attributes} }}"])


class Function:
    """One LLVM function under construction. Instructions are appended at its end."""

    def __init__(self, module: Module, name: str, parameters: Sequence[np.dtype], returns_int: bool) -> None:
        self.module, self.name, self.returns_int = module, name, returns_int
        self.parameters = [Register(self, Type(dtype), f"%p{i}") for i, dtype in enumerate(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names_used = 0

    def __str__(self) -> str:
        linkage = "" if self.name == "kernel" else "internal "
        result, end = ("i64", "ret i64 0") if self.returns_int else ("void", "ret void")
        head = f"define {linkage}{result} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self._entry, *self._lines, end, "}"])

    def address_in(self, user: Function) -> Register:
        """Return this function's address, as a constant of another function of the module."""
        return Register(user, Type(POINTER), f"@{self.name}")

    def _new_name(self, prefix: str) -> str:
        self._names_used += 1
        return f"{prefix}{self._names_used}"

    def statement(self, text: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(text)

    def emit(self, kind: Type, text: str) -> Register:
        """Append an instruction, and return its result."""
        name = self._new_name("%v")
        self._lines.append(f"{name} = {text}")
        return Register(self, kind, name)

    def constant(self, value: Number, kind: Type = Type(I64)) -> Register:  # noqa: B008
        """Make a constant with ``value`` in every lane."""
        text = _number_text(value, kind.dtype)
        if kind.lanes > 1:  # written lane by lane, since LLVM 15 lacks the short form `splat (...)`
            text = "<" + ", ".join([f"{Type(kind.dtype)} {text}"] * kind.lanes) + ">"
        return Register(self, kind, text)

    def integer(self, value: Int) -> Register:
        """Return a register as it is, and a Python integer as an int64 constant."""
        return value if isinstance(value, Register) else self.constant(value)

    def vector(self, values: Sequence[Number], dtype: np.dtype) -> Register:
        """Make a constant vector with these lanes."""
        entries = ", ".join(f"{Type(dtype)} {_number_text(value, dtype)}" for value in values)
        return Register(self, Type(dtype, len(values)), f"<{entries}>")

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """Make the mask for the end of a row: true in the first ``count`` of ``lanes`` lanes."""
        return self.vector(range(lanes), I32) < count.at_most(lanes).astype(I32)

    def call(self, result: Type, name: str, *args: Int) -> Register:
        """Call an LLVM intrinsic or another function of this module, and return its result."""
        return self.emit(result, self._call_text(str(result), name, args))

    def call_void(self, name: str, *args: Int) -> None:
        """Call an LLVM intrinsic or another function of this module that returns nothing."""
        self.statement(self._call_text("void", name, args))

    def call_pointer(self, function: Register, *args: Register) -> None:
        """Call the function at an address, and ignore its result."""
        self.statement(f"call void {function.name}({', '.join(map(str, args))})")

    def _call_text(self, result: str, name: str, args: Sequence[Int]) -> str:
        """Spell a call, and declare the callee if it is an intrinsic that this module has not used yet."""
        registers = [self.integer(arg) for arg in args]
        if name not in self.module.functions and name not in self.module.intrinsics:
            assert name.startswith("llvm."), "an outside symbol would link silently and then crash"
            types = ", ".join(str(register.type) for register in registers)
            self.module.intrinsics[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, registers))})"

    # Control flow

    def return_early(self, value: Int) -> None:
        """Return ``value`` from here, in a function that returns an integer."""
        self.statement(f"ret {self.integer(value)}\n{self._new_name('after')}:")

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the block's instructions at the start of the function, so that all of it can use them."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """Emit ``if condition:`` round the block."""
        then, done = self._new_name("then"), self._new_name("done")
        self.statement(f"br {condition}, label %{then}, label %{done}\n{then}:")
        yield
        self.statement(f"br label %{done}\n{done}:")

    @contextmanager
    def forever(self) -> Iterator[Callable[[Register], None]]:
        """Emit ``while True:`` round the block. ``with f.forever() as break_if`` gives the way out."""
        again, done = self._new_name("again"), self._new_name("done")

        def break_if(condition: Register) -> None:
            stay = self._new_name("stay")
            self.statement(f"br {condition}, label %{done}, label %{stay}\n{stay}:")

        self.statement(f"br label %{again}\n{again}:")
        yield break_if
        self.statement(f"br label %{again}\n{done}:")

    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Int]:
        """Emit ``for i in range(start, stop, step):``, for a positive ``step``.

        This yields the counter once, so the Python body emits the loop's body once. If the bounds are Python
        integers that allow at most one pass, no loop is emitted, and the counter is a Python integer too.
        """
        if not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)):
            return self.dynamic_loop(start, stop, step)
        passes = range(start, stop, step)
        return iter(passes) if len(passes) < 2 else self.dynamic_loop(start, stop, step, may_be_empty=False)

    def dynamic_loop(
        self, start: Int, stop: Int, step: Int = 1, may_be_empty: bool = True
    ) -> Iterator[Register]:
        """Emit ``for i in range(start, stop, step):`` as a real loop, whose counter is always a register.

        It yields the counter once, so the Python body emits the loop's body once. ``step`` is positive. If
        the caller knows that there is at least one pass, ``may_be_empty=False`` leaves out the first test.
        """
        first = self.integer(start)
        counter, body, done = Variable(first), self._new_name("loop"), self._new_name("done")
        enter = f"br {first < stop}, label %{body}, label %{done}" if may_be_empty else f"br label %{body}"
        self.statement(f"{enter}\n{body}:")
        i = counter.get()
        yield i
        following = self.emit(i.type, f"add nsw {i}, {i.like(step).name}")
        counter.set(following)
        self.statement(f"br {following < stop}, label %{body}, label %{done}\n{done}:")
