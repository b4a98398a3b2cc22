"""What a reader sees of the formulas of a Kalman filter and of gated cells, in real browsers."""

import functools

import numpy as np
import pytest

import loopgrad as lg
from tests.show import looks
from tests.show.filters import by_solve, likelihood
from tests.support.browsers import LAPTOP, PHONE

pytestmark = pytest.mark.slow


@functools.cache
def kalman_page():
    return lg.explain(*likelihood(by_solve, steps=12)).html()


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_kalman_filter_is_written_out(size, tab, tmp_path):
    (tmp_path / "page.html").write_text(kalman_page(), "utf-8")
    tab.open(tmp_path / "page.html", size).press("End")
    seen = tab.text("article")
    assert "logdetSt" in seen.replace(" ", "") and "St-1" in seen and "St=11" in seen and "S11" not in seen
    assert "not written out" not in seen and "Functions, powers" not in seen
    assert "is the inverse of the matrix" in seen and "Q = q I" in tab.text("#picture")
    looks.assert_readable(tab)
    tab.click("#indices")
    assert "not written out" not in tab.text("article") and "(St-1)" in tab.text("article")


@pytest.mark.parametrize("layer", [lg.nn.LSTM, lg.nn.GRU])
def test_a_dot_parts_a_number_from_an_indicator(layer, tab, tmp_path):
    xs = np.ones((30, 1, 2), np.float32)
    lg.explain(lambda net: 2 * np.sum(net(xs)[0][-1]), layer(2, 2)).save(tmp_path / "page.html")
    tab.open(tmp_path / "page.html").press("End")
    assert "2·\N{MATHEMATICAL BOLD DIGIT ONE}(t=30)" in tab.text("article")
