from tests.export.models import trained  # noqa: F401
