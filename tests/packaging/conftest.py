import pytest

from tests.packaging.installs import Installs


@pytest.fixture(scope="session")
def installs(tmp_path_factory):
    return Installs(tmp_path_factory.mktemp("installs"))
