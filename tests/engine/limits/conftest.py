import pytest

from tests.support.workbench import Workbench


@pytest.fixture
def bench(private_site):
    bench = Workbench(private_site)
    yield bench
    assert bench.leaks() == []
