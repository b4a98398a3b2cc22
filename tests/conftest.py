import os
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

from loopgrad.graph import check
from tests.support.commands import command, text, text_file  # noqa: F401
from tests.support.engine_fixtures import thread_count  # noqa: F401

# Tests never read or fill the user's own kernel cache.
_cache = tempfile.TemporaryDirectory(prefix="loopgrad-tests-")
os.environ["LOOPGRAD_CACHE"] = _cache.name

check.checks_every_rewrite = True  # users' programs are checked only on their way to machine code

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow all but a few cases, evenly spread, of each test with ``quick_cases(count)``."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick_cases") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for group in cases.values():
        (count,) = group[0].get_closest_marker("quick_cases").args
        quick = {(2 * i + 1) * len(group) // (2 * count) for i in range(count)}
        for position, item in enumerate(group):
            if position not in quick:
                item.add_marker(pytest.mark.slow)


@pytest.fixture
def data():
    """Looks up a public data file by name, and skips the test where it is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"needs ../shared/data/{name}, which is not part of the project")
        return DATA / name

    return find
