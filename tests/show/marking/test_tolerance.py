"""Which numbers pass: those of a student who works by hand, and no others."""

import pytest

import loopgrad as lg
from tests.show.loops import textbook


@pytest.mark.parametrize(
    ("true", "right", "wrong"),
    [
        (2.656e-5, [2.656e-5, 2.7e-5, 2.6e-5, 0.00003, 0, 7e-5], [-2e-5, 0.0001]),
        (-0.069837, [-0.0698, -0.06983, -0.0700], [-0.069, -0.0705, 0.0698]),
        (1.076809, [1.076, 1.077, 1.0768], [1.08, 1.07]),
        (0.00129, [0.0012, 0.0013], [0.001, 0.0014, 0]),
        (0.0, [0, 1e-17, 4e-5], [1e-4]),
    ],
)
def test_rounding_is_allowed_but_no_more(true, right, wrong):
    work = lg.explain(lambda x: true * x, 1.0)
    assert [x for x in right + wrong if work.check({"x": x}).passed] == right


def test_zero_is_right_to_four_decimals_for_a_small_gradient_unless_rtol_is_given():
    work = lg.explain(lambda x: 1e-5 * x, 1.0)
    assert work.check({"x": 0}).passed and not work.check({"x": 0}, rtol=0.01).passed
    work = lg.explain(lambda w: lg.scan(lambda h, _: (w * h, None), 1.0, steps=3)[0], 0.001)
    assert work.check({"h": [0, 0.001, 1]}).passed


@pytest.mark.slow
def test_the_numbers_of_a_printed_solution_pass():
    answers = {"H": [-0.634, -0.0698, -1.08], "b1": -1.58}
    assert lg.explain(textbook.running_total, **textbook.WEIGHTS, digits=3).check(answers).passed
    marks = lg.explain(textbook.running_total, **textbook.WEIGHTS).check(answers)
    assert not marks.passed and "Keep more digits" in marks.comments["H"]
