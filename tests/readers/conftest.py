import pytest

from loopgrad.readers.arguments import in_the_command
from tests.support.tables import predict, write  # noqa: F401


@pytest.fixture(autouse=True)
def spelled_for_the_command():
    """These tests read the questions as the command words them. test_arguments.py has the rest."""
    with in_the_command():
        yield
