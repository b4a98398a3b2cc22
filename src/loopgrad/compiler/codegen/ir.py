"""A small builder of LLVM text. It has only what kernels need, so that building them is quick."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

BOOL, I8, I32, I64, F32, F64 = map(np.dtype, (bool, np.int8, np.int32, np.int64, np.float32, np.float64))
POINTER = np.dtype(object)


class Type(NamedTuple):
    dtype: np.dtype
    lanes: int = 1

    def __str__(self) -> str:
        return _spelling(*self)[0]

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return _spelling(*self)[1]


@cache
def _spelling(dtype: np.dtype, lanes: int) -> tuple[str, str]:
    bits = 8 * dtype.itemsize
    special = {"f": ("float" if bits == 32 else "double", f"f{bits}"), "b": ("i1", "i1"), "O": ("ptr", "p0")}
    name, short = special.get(dtype.kind, (f"i{bits}",) * 2)
    return (name, short) if lanes == 1 else (f"<{lanes} x {name}>", f"v{lanes}{short}")


def _number(value: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(bool(value)).lower() if dtype.kind == "b" else str(int(value))


def _binary(real: str, signed: str, unsigned: str = "", swap: bool = False) -> Callable[..., "Register"]:
    def method(self: "Register", other: Any) -> "Register":
        name = real if self.dtype.kind == "f" else signed if self.dtype.kind == "i" else unsigned or signed
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        return self.function.emit(
            Type(BOOL, self.lanes) if "cmp" in name else self.type, f"{name} {a}, {b.name}"
        )

    return method


class Register:
    """A number or a vector in a function. Operators emit instructions; Python numbers become constants."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: "Function", type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def like(self, value: Any) -> "Register":
        return (
            value.spread(self.lanes)
            if isinstance(value, Register)
            else self.function.constant(value, self.type)
        )

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swap=True)
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")
    quotient, modulo = _binary("", "sdiv", "udiv"), _binary("", "srem", "urem")
    # LLVM may fuse these two into one instruction. Users' own arithmetic is never fused, so that a value
    # which the backward pass recomputes has the same bits, and `x == max(x)` finds the same entry.
    fusable_times, fusable_plus = _binary("fmul contract", "mul"), _binary("fadd contract", "add")

    def __neg__(self) -> "Register":
        return self.function.emit(self.type, f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def __abs__(self) -> "Register":
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).choose(-self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while code is being generated")

    def intrinsic(self, name: str, *others: Any) -> "Register":
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", self, *map(self.like, others))

    def fma(self, factor: Any, term: Any) -> "Register":
        return self.intrinsic("fmuladd", factor, term)

    def choose(self, a: Any, b: Any) -> "Register":
        """``a`` where this is true, else ``b``. One of them may be a Python number."""
        a, b = (a, a.like(b)) if isinstance(a, Register) else (b.like(a), b)
        return self.function.emit(a.type, f"select {self}, {a}, {b}")

    def at_most(self, high: Any) -> "Register":
        """NaN stays NaN here."""
        return (self > high).choose(self.like(high), self)

    def at_least(self, low: Any) -> "Register":
        return (self < low).choose(self.like(low), self)

    def convert(self, how: str, dtype: np.dtype) -> "Register":
        new = Type(dtype, self.lanes)
        return self.function.emit(new, f"{how} {self} to {new}")

    def astype(self, dtype: np.dtype) -> "Register":
        old = self.dtype
        if old == dtype:
            return self
        if dtype.kind == "b":
            return self.differs(0)
        if dtype.kind == "f":
            widen = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
            return self.convert({"f": widen, "i": "sitofp"}.get(old.kind, "uitofp"), dtype)
        if old.kind == "f":  # out of range, LLVM's result is poison; freezing makes it merely some number
            whole = self.convert("fptoui" if dtype == np.uint64 else "fptosi", dtype if dtype == I32 else I64)
            return self.function.emit(whole.type, f"freeze {whole}").astype(dtype)
        if old.kind != "b" and dtype.itemsize <= old.itemsize:
            return self.convert("trunc" if dtype.itemsize < old.itemsize else "bitcast", dtype)
        return self.convert("sext" if old.kind == "i" else "zext", dtype)

    def shuffle(self, lanes: Sequence[int]) -> "Register":
        if len(lanes) == 1:
            return self.function.emit(Type(self.dtype), f"extractelement {self}, i32 {lanes[0]}")
        picks = self.function.vector(lanes, I32)
        return self.function.emit(
            Type(self.dtype, len(lanes)), f"shufflevector {self}, {self.type} poison, {picks}"
        )

    def spread(self, lanes: int) -> "Register":
        if lanes == self.lanes:
            return self
        wide = Type(self.dtype, lanes)
        first = self.function.emit(wide, f"insertelement {wide} poison, {self}, i32 0")
        return self.function.emit(
            wide, f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer"
        )

    def fold(self, combine: Callable[["Register", "Register"], "Register"]) -> "Register":
        """All lanes combined into one number, by halves."""
        x = self
        while x.lanes > 1:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        return x

    def any(self) -> "Register":
        if self.lanes == 1:
            return self
        return self.function.call(Type(BOOL), f"llvm.vector.reduce.or.{self.type.suffix}", self)

    # Pointers

    def at(self, index: Any, dtype: np.dtype) -> "Register":
        """This pointer moved by ``index`` elements. A vector of indices gives a vector of pointers."""
        if not isinstance(index, Register):
            if index == 0:
                return self
            index = self.function.constant(index)
        element = Type(I8 if dtype == BOOL else dtype)
        return self.function.emit(
            Type(POINTER, max(self.lanes, index.lanes)), f"getelementptr {element}, {self}, {index}"
        )

    def load(self, kind: Type, mask: "Register | None" = None) -> "Register":
        if kind.dtype == BOOL:
            return self.load(Type(I8, kind.lanes), mask).differs(0)
        f, size = self.function, kind.dtype.itemsize
        if mask is None and self.lanes == 1:
            return f.emit(kind, f"load {kind}, {self}, align {size}")
        name = f"llvm.masked.{'load' if self.lanes == 1 else 'gather'}.{kind.suffix}.{self.type.suffix}"
        return f.call(kind, name, self, f.constant(size, Type(I32)), self._or_all(mask), f.constant(0, kind))

    def store(self, value: "Register", mask: "Register | None" = None) -> None:
        value = value.astype(I8) if value.dtype == BOOL else value
        f, size = self.function, value.dtype.itemsize
        if mask is None and self.lanes == 1:
            f.statement(f"store {value}, {self}, align {size}")
        else:
            verb = "store" if self.lanes == 1 else "scatter"
            name = f"llvm.masked.{verb}.{value.type.suffix}.{self.type.suffix}"
            f.call(None, name, value, self, f.constant(size, Type(I32)), self._or_all(mask))

    def _or_all(self, mask: "Register | None") -> "Register":
        return self.function.constant(True, Type(BOOL, self.lanes)) if mask is None else mask

    def prefetch(self, level: int) -> None:
        """Ask for this line in the cache of this level, from 1. It never faults."""
        flags = [self.function.constant(n, Type(I32)) for n in (0, 4 - level, 1)]
        self.function.call(None, "llvm.prefetch.p0", self, *flags)


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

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
    def __init__(self, vector_bytes: int) -> None:
        bits = 8 * vector_bytes
        self.attributes = (
            f'noinline nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        )
        self.declared: dict[str, str] = {}
        self.functions: dict[str, Function] = {}

    def function(self, name: str, parameters: Sequence[np.dtype], gives: bool = False) -> "Function":
        """``gives`` says that it returns a 64-bit integer, which is 0 if it runs to its end."""
        self.functions[name] = Function(self, name, parameters, gives)
        return self.functions[name]

    def __str__(self) -> str:
        parts = [*self.declared.values(), *map(str, self.functions.values())]
        return "\n".join([*parts, f"attributes #0 = {{ {self.attributes} }}"])


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[np.dtype], gives: bool) -> None:
        self.module, self.name, self.gives = module, name, gives
        self.parameters = [Register(self, Type(dtype), f"%p{i}") for i, dtype in enumerate(parameters)]
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        linkage = "" if self.name == "kernel" else "internal "
        result = "i64" if self.gives else "void"
        head = f"define {linkage}{result} @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self._entry, *self._lines, "ret i64 0" if self.gives else "ret void", "}"])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, kind: Type, text: str) -> Register:
        name = self._fresh("%v")
        self._lines.append(f"{name} = {text}")
        return Register(self, kind, name)

    def constant(self, value: Any, kind: Type = Type(I64)) -> Register:  # noqa: B008
        text = _number(value, kind.dtype)
        if kind.lanes > 1:  # written lane by lane, since LLVM 15 lacks the short form `splat (...)`
            text = "<" + ", ".join([f"{Type(kind.dtype)} {text}"] * kind.lanes) + ">"
        return Register(self, kind, text)

    def vector(self, values: Sequence[Any], dtype: np.dtype) -> Register:
        entries = ", ".join(f"{Type(dtype)} {_number(value, dtype)}" for value in values)
        return Register(self, Type(dtype, len(values)), f"<{entries}>")

    def call(self, result: Type | None, name: str, *args: Any) -> Any:
        args = tuple(arg if isinstance(arg, Register) else self.constant(arg) for arg in args)
        if name not in self.module.functions and name not in self.module.declared:
            assert name.startswith("llvm."), "an outside symbol would link silently and then crash"
            self.module.declared[name] = (
                f"declare {result or 'void'} @{name}({', '.join(str(a.type) for a in args)})"
            )
        text = f"call {result or 'void'} @{name}({', '.join(map(str, args))})"
        return self.emit(result, text) if result else self.statement(text)

    def finish(self, value: Any = None) -> None:
        """Return from here."""
        result = self.constant(0).like(value) if self.gives else "void"
        self.statement(f"ret {result}\n{self._fresh('after')}:")

    @contextmanager
    def until(self) -> Iterator[Callable[[Register], None]]:
        """An endless loop. It gives a function that leaves the loop if a condition holds."""
        again, done = self._fresh("again"), self._fresh("done")

        def leave(condition: Register) -> None:
            stay = self._fresh("stay")
            self.statement(f"br {condition}, label %{done}, label %{stay}\n{stay}:")

        self.statement(f"br label %{again}\n{again}:")
        yield leave
        self.statement(f"br label %{again}\n{done}:")

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        then, done = self._fresh("then"), self._fresh("done")
        self.statement(f"br {condition}, label %{then}, label %{done}\n{then}:")
        yield
        self.statement(f"br label %{done}\n{done}:")

    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
        """``for i in f.loop(...)`` emits its body once, inside a loop. A known single pass needs none."""
        known = all(isinstance(n, int) for n in (start, stop, step))
        if known and len(range(start, stop, step)) < 2:
            yield from range(start, stop, step)
            return
        first = start if isinstance(start, Register) else self.constant(start)
        counter, body, done = Variable(first), self._fresh("loop"), self._fresh("done")
        enter = f"br label %{body}" if known else f"br {first < stop}, label %{body}, label %{done}"
        self.statement(f"{enter}\n{body}:")
        i = counter.get()
        yield i
        following = self.emit(i.type, f"add nsw {i}, {i.like(step).name}")
        counter.set(following)
        self.statement(f"br {following < stop}, label %{body}, label %{done}\n{done}:")
