"""The machine code of each elementwise operation, and a rough count of its instructions.

``loop_nests.py`` and ``region_kernel.py`` call ``emit`` with the operands in registers. The earlier stages
read the same tables, to learn which operations have machine code and what they cost. Each function here
emits what the NumPy function of its name computes, lane by lane.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen import exp_log, rounding, trigonometry
from loopgrad.compiler.codegen.ir import Int, Register, Variable
from loopgrad.compiler.lowering.instructions import Compute, Statement
from loopgrad.graph import ops
from loopgrad.graph.core import Op
from loopgrad.graph.numerics import index_error

OTHER_COST = 3  # instructions of a copy, a look-up or a write

Fail = Callable[[Register, Register | None], None]
"""``fail(bad, value)`` has Python raise the operation's error if a lane that holds real data is ``bad``."""

ROUND_TO_FLOAT16 = Op(
    "round_to_float16",
    lambda x: x.astype(np.float16).astype(x.dtype),
    lambda x: (x.shape, x.dtype),
    elementwise=True,
)
"""The nearest float16 to each entry, in the entry's own dtype. Only ``passes/half.py`` makes it."""


class Emitter(NamedTuple):
    """The machine code of one operation."""

    emit: Callable[..., Register]
    """Takes the operands as registers, and the operation's parameters by keyword."""
    cost: int
    """Roughly how many instructions it takes."""


def _whole_power(x: Register, n: int) -> Register:
    """``x**n`` for n of -1, 0, 2 or 3. ``passes/simplify.py`` has removed ``x**1``."""
    if n == -1:
        return 1 / x
    if n == 0:
        return x.like(1)
    return x * x if n == 2 else x * x * x


def _sign(x: Register) -> Register:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _extreme(a: Register, b: Register, a_wins: Register) -> Register:
    """The maximum or minimum of two numbers. As in NumPy, a NaN on either side gives NaN."""
    if a.dtype.kind == "f":
        a_wins = a_wins | a.differs(a)
    return a_wins.select(a, b)


def _add(a: Register, b: Register) -> Register:
    """Emit ``a + b``. For booleans that is ``or`` in NumPy, where LLVM's addition would wrap round."""
    return a | b if a.dtype.kind == "b" else a + b


def multiply(a: Register, b: Register, fuse: bool = False, guard: tuple[int, ...] = ()) -> Register:
    """Emit ``a * b``. With ``fuse``, LLVM may merge it with the addition that follows.

    ``guard`` lists the operands (0, 1) that are cotangents. Where one of them is 0 the product is 0, even if
    the other factor is infinite or NaN.
    """
    for operand in guard:
        if operand == 0:
            b = a.differs(0).select(b, 0)
        else:
            a = b.differs(0).select(a, 0)
    return a.fusable_times(b) if fuse else a * b


def _scale(g: Register, slope: Register) -> Register:
    """``g * slope``, but 0 where ``g`` is 0.

    Scalars are mostly part of a recurrence, whose time is that of its longest chain of operations. A branch
    that is seldom taken adds nothing to that chain, where a select would double the product's share.
    """
    if g.lanes > 1:
        return g.differs(0).select(g * slope, 0)
    product = g * slope
    result = Variable(product)
    with g.function.when(product.differs(product)):
        result.set(g.differs(0).select(product, 0))
    return result.get()


def scale_by_shared(g: Register, slope: Register) -> Register:
    """``_scale`` for a slope that is the same in every lane, as for the tangents of ``jacfwd``.

    One test of that number then serves all lanes, and a branch on it stays out of the recurrence's chain.
    """
    number, product = slope.shuffle(range(1)), g * slope
    result = Variable(product)
    with g.function.when((number - number).differs(0)):  # it is infinite or NaN
        result.set(g.differs(0).select(product, 0))
    return result.get()


def _shift_is_defined(n: Register) -> Register:
    """Whether LLVM defines a shift by ``n`` bits. In NumPy, any other shift moves every bit out."""
    return (n >= 0) & (n < 8 * n.dtype.itemsize)


def _left_shift(a: Register, n: Register) -> Register:
    return _shift_is_defined(n).select(a << _shift_is_defined(n).select(n, 0), 0)


def _right_shift(a: Register, n: Register) -> Register:
    shifted = a >> _shift_is_defined(n).select(n, 8 * n.dtype.itemsize - 1)
    return shifted if a.dtype.kind == "i" else _shift_is_defined(n).select(shifted, 0)


PLAIN: dict[Op, Emitter] = {
    ops.ADD: Emitter(_add, 1),
    ops.SUBTRACT: Emitter(lambda a, b: a - b, 1),
    ops.NEGATIVE: Emitter(lambda x: -x, 1),
    ops.MULTIPLY: Emitter(multiply, 1),
    ops.DIVIDE: Emitter(lambda a, b: a / b, 4),
    ops.SCALE: Emitter(_scale, 2),
    ops.FLOOR_DIVIDE: Emitter(lambda a, b: rounding.floor_divmod(a, b)[0], 120),
    ops.REMAINDER: Emitter(lambda a, b: rounding.floor_divmod(a, b)[1], 120),
    ops.WHOLE_POWER: Emitter(_whole_power, 1),
    ops.EXP: Emitter(exp_log.exp, 20),
    ops.EXPM1: Emitter(exp_log.expm1, 40),
    ops.LOG: Emitter(exp_log.log, 30),
    ops.LOG1P: Emitter(exp_log.log1p, 40),
    ops.LOG2: Emitter(lambda x: exp_log.log(x, log_of_base=exp_log.LN2), 30),
    ops.LOG10: Emitter(lambda x: exp_log.log(x, log_of_base=exp_log.LN10), 30),
    ops.SQRT: Emitter(lambda x: x.intrinsic("sqrt"), 6),
    ops.SIN: Emitter(trigonometry.sin, 50),
    ops.COS: Emitter(trigonometry.cos, 50),
    ops.TAN: Emitter(trigonometry.tan, 50),
    ops.ARCTAN: Emitter(trigonometry.arctan, 30),
    ops.SINH: Emitter(exp_log.sinh, 45),
    ops.COSH: Emitter(exp_log.cosh, 25),
    ops.TANH: Emitter(exp_log.tanh, 20),
    ops.SIGMOID: Emitter(exp_log.sigmoid, 20),
    ops.SOFTPLUS: Emitter(exp_log.softplus, 60),
    ops.LOGADDEXP: Emitter(exp_log.logaddexp, 65),
    ops.ABS: Emitter(abs, 1),
    ops.RELU: Emitter(lambda x: x.at_least(0), 1),
    ops.SIGN: Emitter(_sign, 4),
    ops.FLOOR: Emitter(lambda x: rounding.floor(x) if x.dtype.kind == "f" else x, 8),
    ops.MAXIMUM: Emitter(lambda a, b: _extreme(a, b, a > b), 3),
    ops.MINIMUM: Emitter(lambda a, b: _extreme(a, b, a < b), 3),
    ops.WHERE: Emitter(lambda condition, a, b: condition.select(a, b), 1),
    ops.LESS: Emitter(lambda a, b: a < b, 1),
    ops.LESS_EQUAL: Emitter(lambda a, b: a <= b, 1),
    ops.EQUAL: Emitter(lambda a, b: a.equals(b), 1),
    ops.NOT_EQUAL: Emitter(lambda a, b: a.differs(b), 1),
    ops.AND: Emitter(lambda a, b: a & b, 1),
    ops.OR: Emitter(lambda a, b: a | b, 1),
    ops.XOR: Emitter(lambda a, b: a ^ b, 1),
    ops.NOT: Emitter(lambda x: ~x, 1),
    ops.LEFT_SHIFT: Emitter(_left_shift, 3),
    ops.RIGHT_SHIFT: Emitter(_right_shift, 3),
    ROUND_TO_FLOAT16: Emitter(rounding.to_float16, 10),
    ops.CAST: Emitter(lambda x, dtype: x.astype(dtype), 1),
}
"""The operations that cannot fail."""


def _check_index(fail: Fail, ids: Register, size: Int, wrap: bool) -> Register:
    """Return indices in ``range(size)``, with 0 for any that fail. With ``wrap``, -1 means the last."""
    shifted = (ids < 0).select(ids + size, ids) if wrap else ids
    bad = (shifted < 0) | (shifted >= size)
    fail(bad, ids)
    return bad.select(0, shifted)


def _power(fail: Fail, a: Register, b: Register) -> Register:
    """``a**b``. Integers are raised by repeated squaring, and fail for a negative ``b``, as in NumPy."""
    if a.dtype.kind == "f":
        return exp_log.power(a, b)
    fail(b < 0, None)
    result, square, bits = Variable(a.like(1)), Variable(a), Variable(b)
    for _ in a.function.loop(0, 8 * a.dtype.itemsize):
        result.set((bits.get() & 1).differs(0).select(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return result.get()


def _check(fail: Fail, ok: Register, x: Register, error: object = None) -> Register:
    """Pass ``x`` through, and fail where ``ok`` is false. Only ``error_of`` needs the ``error``."""
    fail(~ok, None)
    return x


CHECKED: dict[Op, Emitter] = {
    ops.CHECK_INDEX: Emitter(_check_index, 10),
    ops.POWER: Emitter(_power, 160),
    ops.CHECK: Emitter(_check, 4),
}
"""The operations that can fail at run time. Their emitters take a ``Fail`` before the operands."""

EMITTERS = PLAIN | CHECKED


def emit(op: Op, fail: Fail, args: list[Register], params: Mapping[str, object]) -> Register:
    """Emit one elementwise operation on operands that are in registers."""
    if op in PLAIN:
        return PLAIN[op].emit(*args, **params)
    return CHECKED[op].emit(fail, *args, **params)


def accumulate(op: Op, total: Register, term: Register) -> Register:
    """Emit one step of a reduction by ``op``. A float sum may fuse with the product that made the term."""
    if op is ops.ADD and total.dtype.kind == "f":
        return total.fusable_plus(term)
    return PLAIN[op].emit(total, term)


def cost_of_op(op: Op | None) -> int:
    """Estimate the machine instructions of an operation, with one more for moving its operands."""
    return 1 + (EMITTERS[op].cost if op in EMITTERS else OTHER_COST)


def cost_of(statement: Statement) -> int:
    """Estimate the machine instructions that a statement takes for each vector."""
    return cost_of_op(statement.op if isinstance(statement, Compute) else None)


def can_fail(op: Op | None, dtype: np.dtype) -> bool:
    """Whether the operation checks its operands at run time, when its result has this dtype."""
    return op in CHECKED and (op is not ops.POWER or dtype.kind != "f")


def error_of(instruction: Compute, value: int, where: str) -> Exception:
    """Build the exception that NumPy would have raised for an instruction whose check failed.

    ``value`` is the offending index, if there is one, and ``where`` names the step and row in words.
    """
    params = instruction.params
    if instruction.op is ops.CHECK_INDEX:
        return index_error(value, params["size"], params["wrap"])
    if instruction.op is ops.POWER:
        return ValueError("Integers to negative integer powers are not allowed." + where)
    kind, message = params["error"]
    return kind(message + where)
