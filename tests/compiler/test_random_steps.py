import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import loopgrad as lg
from loopgrad.pytree import map_leaves
from tests.support import oracle
from tests.support.engine_fixtures import strict  # noqa: F401
from tests.support.random_steps import FIRST_WITH_CONTROL_FLOW, check, generate


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])  # a smaller seed is no simpler a step
@given(st.integers(0, FIRST_WITH_CONTROL_FLOW - 1))
def test_kernels_equal_the_loop(seed):
    trial = generate(seed, calls=True)
    note(str(trial))
    check(trial)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_loops_that_stop_and_branches_equal_pythons(seed):
    check(generate(FIRST_WITH_CONTROL_FLOW + seed))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.001, lambda y: y + 0.01 * (y - lg.stop_gradient(y)), lambda y: y * np.nan],
    ids=["value", "gradient alone", "nan"],
)
def test_a_planted_fault_is_found(spoil, monkeypatch):
    trial = next(
        trial for trial in map(generate, range(100)) if not trial.options and "x0" in trial.weights["x"]
    )
    monkeypatch.setattr(lg, "scan", oracle.loop)
    assert check(trial)
    monkeypatch.setattr(lg, "scan", lambda *args: map_leaves(spoil, oracle.loop(*args)))
    with pytest.raises(AssertionError, match="differences from the loop"):
        check(trial)
