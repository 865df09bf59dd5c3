import pytest

from tests.distributed.ranks import started


@pytest.fixture(scope="package")
def trio():
    with started(3) as ranks:
        yield ranks


@pytest.fixture
def pair():
    """For a test that harms its ranks."""
    with started(2) as ranks:
        yield ranks
