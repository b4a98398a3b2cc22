from training.conftest import command  # noqa: F401

from tests.export.models import trained  # noqa: F401
