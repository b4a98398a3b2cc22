"""Steps that use float16, which kernels hold as float32 and round after each operation."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support import oracle
from tests.support.oracle import assert_same, normal

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")
F16 = np.float16


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_has_numpys_bits_at_and_beside_every_tie(dtype):
    every = np.arange(0x7C00, dtype=np.uint16).view(F16).astype(dtype)
    ties = np.append(every[1:] + every[:-1], dtype(2 * 65520)) / 2
    beside = [np.nextafter(ties, dtype(towards)) for towards in (0, np.inf)]
    x = np.concatenate([every, ties, *beside, np.array([1e30, np.finfo(dtype).max, np.inf, 1e-30], dtype)])
    x = np.stack([x, -x])
    _, found = lg.scan(lambda _, x: (None, x.astype(F16).astype(dtype)), None, x)
    with np.errstate(over="ignore"):
        assert found.tobytes() == x.astype(F16).astype(dtype).tobytes()
    assert np.isnan(lg.scan(lambda _, x: (None, x.astype(F16)), None, x * np.nan)[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, lg.jit], ids=["eager", "jit"])
def test_arithmetic_has_the_bits_of_the_loop(transform):
    def step(h, x):
        new = np.where(x > 0, h * F16(0.9) + x / 3, np.sqrt(abs(h)) - np.roll(x, 1, -1))
        return new, (new.max(-1), (new * 1000).astype(np.int32).astype(F16), new.astype(np.float64) / 7)

    h, xs = normal(3, 40, dtype=F16), normal(50, 3, 40, dtype=F16)
    assert_same(transform(lambda h, xs: lg.scan(step, h, xs))(h, xs), oracle.loop(step, h, xs), 0)


def inner_scan(scan, h):
    return scan(lambda c, _: (c * F16(0.999), None), h, steps=600)[0]


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [None, [4, 0, 2]])
@pytest.mark.parametrize("inner", [lambda scan, h: lg.softmax(h), lambda scan, h: np.arcsinh(h), inner_scan])
def test_gradients_are_those_of_the_loop(inner, lengths):
    p, xs = {"w": normal(6, 6, dtype=F16) / 3, "h": normal(3, 6, dtype=F16)}, normal(4, 3, 6, dtype=F16)

    def run(scan, p):
        def step(h, x):
            return np.tanh(inner(scan, h) @ p["w"] + x), h.sum(-1)

        if lengths is None:
            return scan(step, p["h"], xs)
        if scan is oracle.loop:
            return oracle.loop_by_rows(lambda _: step, p["h"], xs, lengths)
        return scan(step, p["h"], xs, lengths=lengths)

    oracle.assert_like_loop(run, p, tolerance=1e-2)


@pytest.mark.slow
def test_a_while_loop_stops_where_float16_does():
    def count(while_loop):
        return while_loop(lambda x: x + F16(1) != x, lambda x: x + F16(1), F16(0))

    assert count(lg.while_loop) == count(oracle.plain_while) == 2048
