"""The machine code of each elementwise operation."""

from collections.abc import Callable
from typing import Any

from loopgrad.compiler.codegen import angles, elementary
from loopgrad.compiler.codegen.ir import Register, Variable
from loopgrad.compiler.lowering.instructions import Compute, Write
from loopgrad.graph import ops
from loopgrad.graph.core import Op
from loopgrad.graph.numerics import index_error

Fail = Callable[[Register, Register | None], None]
"""``fail(bad, value)`` has Python raise the operation's error if a lane that holds real data is ``bad``."""


def _whole_power(x: Register, n: int) -> Register:
    return 1 / x if n == -1 else x.like(1) if n == 0 else x * x if n == 2 else x * x * x


def _sign(x: Register) -> Register:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def _extreme(a: Register, b: Register, a_wins: Register) -> Register:
    return (a_wins | a.differs(a) if a.dtype.kind == "f" else a_wins).choose(a, b)


def _add(a: Register, b: Register) -> Register:
    return a | b if a.dtype.kind == "b" else a + b


def multiply(a: Register, b: Register, fuse: bool = False, guard: tuple[int, ...] = ()) -> Register:
    for i in guard:
        a, b = (b.differs(0).choose(a, 0), b) if i else (a, a.differs(0).choose(b, 0))
    return a.fusable_times(b) if fuse else a * b


def _divmod(a: Register, b: Register) -> tuple[Register, Register]:
    if a.dtype.kind == "f":
        return elementary.divide_down(a, b)
    negates = b.equals(-1) & (b < 0)  # dividing by 0, or the lowest integer by -1, would stop the process
    divisor = (b.equals(0) | negates).choose(1, b)
    q = a.quotient(divisor)
    r = a - q * divisor
    over = r.differs(0) & ((r < 0) ^ (b < 0))
    return b.equals(0).choose(0, negates.choose(-a, over.choose(q - 1, q))), over.choose(r + b, r)


def _is_short(n: Register) -> Register:
    """Whether LLVM defines a shift by ``n`` bits. NumPy's other shifts move every bit out."""
    return (n >= 0) & (n < 8 * n.dtype.itemsize)


def _right_shift(a: Register, n: Register) -> Register:
    shifted = a >> _is_short(n).choose(n, 8 * n.dtype.itemsize - 1)
    return shifted if a.dtype.kind == "i" else _is_short(n).choose(shifted, 0)


PLAIN: dict[Op, tuple[Callable[..., Register], int]] = {  # and roughly how many instructions that is
    ops.ADD: (_add, 1),
    ops.SUBTRACT: (lambda a, b: a - b, 1),
    ops.NEGATIVE: (lambda x: -x, 1),
    ops.MULTIPLY: (multiply, 1),
    ops.DIVIDE: (lambda a, b: a / b, 4),
    ops.SCALE: (lambda g, slope: g.differs(0).choose(g * slope, 0), 2),
    ops.FLOOR_DIVIDE: (lambda a, b: _divmod(a, b)[0], 120),
    ops.REMAINDER: (lambda a, b: _divmod(a, b)[1], 120),
    ops.WHOLE_POWER: (_whole_power, 1),
    ops.EXP: (elementary.exp, 20),
    ops.EXPM1: (elementary.expm1, 40),
    ops.LOG: (elementary.log, 30),
    ops.LOG1P: (elementary.log1p, 40),
    ops.LOG2: (lambda x: elementary.log(x, unit=elementary.LN2), 30),
    ops.LOG10: (lambda x: elementary.log(x, unit=elementary.LN10), 30),
    ops.SQRT: (lambda x: x.intrinsic("sqrt"), 6),
    ops.SIN: (angles.sin, 50),
    ops.COS: (angles.cos, 50),
    ops.TAN: (angles.tan, 50),
    ops.ARCTAN: (angles.arctan, 30),
    ops.SINH: (elementary.sinh, 45),
    ops.COSH: (elementary.cosh, 25),
    ops.TANH: (elementary.tanh, 20),
    ops.SIGMOID: (elementary.sigmoid, 20),
    ops.SOFTPLUS: (elementary.softplus, 60),
    ops.LOGADDEXP: (elementary.logaddexp, 65),
    ops.ABS: (abs, 1),
    ops.RELU: (lambda x: x.at_least(0), 1),
    ops.SIGN: (_sign, 4),
    ops.FLOOR: (lambda x: elementary.floor(x) if x.dtype.kind == "f" else x, 8),
    ops.MAXIMUM: (lambda a, b: _extreme(a, b, a > b), 3),
    ops.MINIMUM: (lambda a, b: _extreme(a, b, a < b), 3),
    ops.WHERE: (lambda c, a, b: c.choose(a, b), 1),
    ops.LESS: (lambda a, b: a < b, 1),
    ops.LESS_EQUAL: (lambda a, b: a <= b, 1),
    ops.EQUAL: (lambda a, b: a.equals(b), 1),
    ops.NOT_EQUAL: (lambda a, b: a.differs(b), 1),
    ops.AND: (lambda a, b: a & b, 1),
    ops.OR: (lambda a, b: a | b, 1),
    ops.XOR: (lambda a, b: a ^ b, 1),
    ops.NOT: (lambda x: ~x, 1),
    ops.LEFT_SHIFT: (lambda a, n: _is_short(n).choose(a << _is_short(n).choose(n, 0), 0), 3),
    ops.RIGHT_SHIFT: (_right_shift, 3),
    ops.CAST: (lambda x, dtype: x.astype(dtype), 1),
}


def _check_index(fail: Fail, ids: Register, size: Any, wrap: bool) -> Register:
    shifted = (ids < 0).choose(ids + size, ids) if wrap else ids
    bad = (shifted < 0) | (shifted >= size)
    fail(bad, ids)
    return bad.choose(0, shifted)


def _power(fail: Fail, a: Register, b: Register) -> Register:
    if a.dtype.kind == "f":
        return elementary.power(a, b)
    fail(b < 0, None)
    result, square, bits = Variable(a.like(1)), Variable(a), Variable(b)
    for _ in a.function.loop(0, 8 * a.dtype.itemsize):
        result.set((bits.get() & 1).differs(0).choose(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return result.get()


def _check(fail: Fail, ok: Register, x: Register, error: Any = None) -> Register:
    fail(~ok, None)
    return x


CHECKED: dict[Op, tuple[Callable[..., Register], int]] = {
    ops.CHECK_INDEX: (_check_index, 10),
    ops.POWER: (_power, 160),
    ops.CHECK: (_check, 4),
}


def can_fail(op: Op | None, dtype: Any) -> bool:
    return op in CHECKED and (op is not ops.POWER or dtype.kind != "f")


def may_fail(instruction: Compute | Write) -> bool:
    return isinstance(instruction, Compute) and can_fail(instruction.op, instruction.target.base.dtype)


def error_of(instruction: Compute, value: int, where: str) -> Exception:
    """What the NumPy meaning of an instruction that has failed would have raised."""
    params = instruction.params
    if instruction.op is ops.CHECK_INDEX:
        return index_error(value, params["size"], params["wrap"])
    kind, message = params.get("error", (ValueError, "Integers to negative integer powers are not allowed."))
    return kind(message + where)


def emit(op: Op, fail: Fail, args: list[Register], params: dict[str, Any]) -> Register:
    return PLAIN[op][0](*args, **params) if op in PLAIN else CHECKED[op][0](fail, *args, **params)


def combined(op: Op, a: Register, b: Register) -> Register:
    """One step of a reduction."""
    return a.fusable_plus(b) if op is ops.ADD and a.dtype.kind == "f" else PLAIN[op][0](a, b)


def cost_of(instruction: Any) -> int:
    op: Any = getattr(instruction, "op", None)
    return (PLAIN.get(op) or CHECKED.get(op) or (None, 3))[1] + 1
