"""Arrays of other libraries beside traced values."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import refused

pd = pytest.importorskip("pandas")
SERIES = pd.Series([1.0, np.nan, 3.0], index=[2, 0, 1])


class Doubling(np.ndarray):
    def __mul__(self, other):
        return 2 * np.asarray(self) * other


@pytest.mark.parametrize(
    "other",
    [SERIES, SERIES.to_frame().T, SERIES.index, np.ma.array([1, 2, 3.0]), np.ones(3).view(Doubling)],
    ids=type,
)
@pytest.mark.parametrize(
    "call", ["w * s", "s - w", "np.maximum(w, s)", "np.clip(w, s, None)", "w[:, None] @ s"]
)
def test_arrays_with_arithmetic_of_their_own_are_refused(call, other):
    f = eval(f"lambda w, s: ({call}).sum()")
    with refused("arithmetic of its own|would drop the gradient"):
        lg.grad(f)(np.ones(3), other)
    with refused("arithmetic of its own"):
        lg.scan(lambda h, _: (h * other, None), np.ones(3), steps=2)


def test_jit_refuses_an_argument_whose_own_arithmetic_it_would_lose():
    with refused("arithmetic of its own"):
        lg.jit(lambda s: s.sum())(SERIES)


def test_a_series_is_taken_where_numpy_reads_it_as_an_array():
    known = pd.Series([1.0, 2.0, 3.0], index=[2, 0, 1])
    gradient = lg.grad(lambda w: np.dot(known, np.where(known > 1, w, 0)) + w[known.index][0])(np.ones(3))
    assert gradient.tolist() == [0, 2, 4]
