import pytest

from tests.support.browsers import Chromium, Firefox


@pytest.fixture(
    scope="module",
    params=[Chromium, pytest.param(Firefox, marks=pytest.mark.slow)],
    ids=["chromium", "firefox"],
)
def browser(request):
    yield (browser := request.param())
    browser.close()


@pytest.fixture
def tab(browser):
    """The browser's one tab, in which no script may fail and nothing may be fetched."""
    yield browser
    assert not browser.run("() => window.failures")
    fetched = browser.run("() => performance.getEntriesByType('resource').map((x) => x.name)")
    assert all(url.startswith("data:") for url in fetched)
