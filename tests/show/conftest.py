import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium))
        browser.close()


@pytest.fixture
def tab(browser):
    """A tab with no network, in which no script may fail."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 900})
    tab, errors = context.new_page(), []
    tab.on("pageerror", errors.append)
    tab.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url)
    )
    yield tab
    context.close()
    assert not errors
