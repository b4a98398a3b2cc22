import warnings

import pytest

from tests.support.oracle import threads


@pytest.fixture(autouse=True)
def strict():
    """A warning from loopgrad, such as "not compiled", fails any test that does not expect it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".* encountered in ", RuntimeWarning)  # NumPy's, on NaN and inf
        warnings.filterwarnings("ignore", module="matplotlib")  # an old one uses old names of pyparsing
        yield


@pytest.fixture(params=[1, 2, 5])
def thread_count(request):
    with threads(request.param):
        yield request.param
