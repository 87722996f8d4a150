import pytest

from tests.server.harness import in_thread


@pytest.fixture
def server():
    with in_thread() as running:
        yield running
