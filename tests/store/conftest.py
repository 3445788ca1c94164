import pytest

from tests.support import marked
from tests.support.workbench import Workbench


@pytest.fixture
def process(lab, bench):
    """Makes another process on the bench's database, with these keys."""

    def start(*keys):
        settings = {"queuety_encryption_keys": keys}
        other = Workbench(lab.site(url=bench.site.database_url, migrate=False, settings=settings))
        marked.register(other.queuety)
        return other

    return start
