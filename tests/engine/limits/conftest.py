import pytest

from queuety_celery import PermanentError


@pytest.fixture
def broken():
    """The names of the handlers that fail."""
    return set()


@pytest.fixture
def sync(bench, broken):
    def step(name):
        def fail_if_broken(state):
            if name in broken:
                raise PermanentError(name)

        return bench.handler(name, does=fail_if_broken)

    return bench.flow(step("pull")).compensate_with(step("undo")).wait_for_signal("go").then(step("push"))
