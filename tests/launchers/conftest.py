import pytest

from tests.support.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    pool = WorkerPool()
    yield pool
    pool.close()
