from tests.support.engine_fixtures import strict  # noqa: F401
