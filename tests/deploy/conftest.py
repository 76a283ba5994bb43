import pytest

from tests.deploy.support import ProcessManager


@pytest.fixture
def process_manager(tmp_path):
    """A `ProcessManager` whose processes are killed after the test."""
    manager = ProcessManager(tmp_path)
    yield manager
    manager.kill_processes()
