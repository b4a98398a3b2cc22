from tests.support.tables import predict, write  # noqa: F401
