import os
import tempfile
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


@pytest.fixture
def data():
    """Looks up a public data file by name, and skips the test where it is absent."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"needs ../shared/data/{name}, which is not part of the project")
        return DATA / name

    return find
