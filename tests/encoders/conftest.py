from tests.support.families import device  # noqa: F401
