"""Every ufunc on every pair of extreme operands gives what NumPy or SciPy gives, traced and compiled."""

import numpy as np
import pytest
import scipy.special

import loopgrad as lg
from loopgrad.graph import ops, special
from loopgrad.graph.core import Op
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import HANDLERS

inf, nan = np.inf, np.nan


def traced(f, *args):
    graph, _ = to_graph(f, args, fixed=True)
    return graph(*args)


def in_a_step(f, *args):
    return [y[0] for y in lg.scan(lambda _, x: (None, f(*x)), None, tuple(x[None] for x in args))[1]]


def jitted(f, *args):
    return lg.jit(f)(*args)


SLOW = pytest.mark.slow
WAYS = pytest.mark.parametrize(
    "run", [traced, pytest.param(in_a_step, marks=SLOW), pytest.param(jitted, marks=SLOW)]
)
UFUNCS = [
    f
    for f in HANDLERS
    if isinstance(f, np.ufunc) and f.nout == 1 and not f.signature and hasattr(np, f.__name__)
]


def mismatches(run, ufuncs, values, tolerance=0):
    """For each ufunc that differs from the plain call, the first operands, its result and the right one."""
    a, b = (x.ravel() for x in np.meshgrid(values, values))

    def results(a, b):
        return [f(*(a, b)[: f.nin]) for f in ufuncs]

    wrong = {}
    with np.errstate(all="ignore"):
        for f, found, right in zip(ufuncs, run(results, a, b), results(a, b), strict=True):
            assert found.dtype == right.dtype, f
            same = np.isclose(found, right, tolerance, tolerance, True) if tolerance else found == right
            if not same.all():
                wrong[f.__name__] = [x[~same][:12].tolist() for x in (a, b, found, right)]
    return wrong


@WAYS
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers(dtype, run):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([x for x in {low, low + 1, -3, -1, 0, 1, 2, 7, 64, high - 1, high} if x >= low], dtype)
    code = np.dtype(dtype).char
    # NumPy refuses negative powers of integers, and the reciprocal of 0 depends on the processor.
    ufuncs = [f for f in UFUNCS if any(t.startswith(code * f.nin) for t in f.types)]
    assert np.fmod in ufuncs
    assert not mismatches(run, [f for f in ufuncs if f not in (np.power, np.reciprocal)], values)
    assert not mismatches(run, [np.power, np.reciprocal], values[values > 0])


@WAYS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats(dtype, run):
    values = np.array([-inf, -3, -1, -0.5, -0.0, 0, 0.5, 1, 2, 1e30, inf, nan], dtype)
    ufuncs = [f for f in UFUNCS if any(t.startswith(values.dtype.char * f.nin) for t in f.types)]
    assert np.arctan2 in ufuncs
    assert not mismatches(run, ufuncs, values, 1e-5)


@WAYS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions(dtype, run):
    values = np.array([-inf, -12, -3, -2.5, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, 12, 1e30, inf, nan], dtype)
    assert not mismatches(run, [getattr(scipy.special, name) for name in special.UFUNCS], values, 1e-5)


@pytest.mark.parametrize("wide", [0, 1, 2])
def test_an_elementwise_operation_broadcasts_every_argument(wide):
    """The compiler moves a broadcast from an argument to the result, so any one of them may be the wide
    one."""
    arity = {f: ufunc.nin for ufunc, f in ops.UFUNCS.items()} | {ops.COMPLEX: 2, ops.SCALE: 2}
    arity |= dict.fromkeys([ops.WHERE, ops.PATCH, ops.TIP, ops.KINK], 3)
    for op, count in arity.items():
        args = [
            np.ones((2, 3) if i == wide % count else (1,), np.int64 if _takes_integers(op) else float)
            for i in range(count)
        ]
        assert op.infer(*args)[0] == op(*args).shape == (2, 3), op


def _takes_integers(op: Op):
    return op in (ops.AND, ops.OR, ops.XOR, ops.NOT, ops.LEFT_SHIFT, ops.RIGHT_SHIFT)
