"""What is far past the limit is refused without being walked or copied whole."""

import sys
from decimal import Decimal

import pytest

from queuety_celery import InvalidPayload
from queuety_celery.values import codec

UNDER_A_MEMORY_CAP = """
import resource
from decimal import Decimal
from queuety_celery import InvalidPayload
from tests.support.desk import Desk

resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
with Desk() as desk:
    huge = Decimal("1e999999999")
    flow = desk.flow("a").wait_for_signal("paid", correlation_key="amount")
    run = desk.settled(flow, {"amount": huge})
    desk.queuety.signal(run, "paid", {"amount": huge})
    assert desk.finish(run).state["amount"] == huge
    row = "x" * 10**6
    for value in ([row] * 10**6, [[0] * 10**6] * 10**6, [{"key": row.encode()}] * 10**6, 1 << 10**9):
        try:
            flow.dispatch({"value": value})
        except InvalidPayload as error:
            print(error)
"""


def test_huge_values_are_stored_or_refused_under_a_memory_cap(lab):
    result = lab.site().run(sys.executable, "-c", UNDER_A_MEMORY_CAP)
    assert result.stdout.count("and the limit is 8 MiB") == 4, result.stdout


@pytest.mark.parametrize("member", [0, 0.1, Decimal("0.1"), None])
def test_few_members_are_visited_one_by_one(monkeypatch, member):
    visits, plain = [], codec.Encoder._plain
    monkeypatch.setattr(codec.Encoder, "_plain", lambda *given: visits.append(1) or plain(*given))

    with pytest.raises(InvalidPayload, match="the limit is 8 MiB"):
        codec.encode([[member] * 100_000] * 10_000)

    assert len(visits) < 400_000


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), 2**3000, -(2**3000), 1e308, True, None])
def test_a_long_list_of_numbers_gives_the_same_as_a_short_one(odd):
    def outcome(padding):
        try:
            return codec.decode(codec.encode([odd, *padding]))[0]
        except InvalidPayload as error:
            return str(error)

    assert repr(outcome([0] * 100)) == repr(outcome([]))


def test_numbers_fill_the_limit_to_the_byte():
    count = (codec.MAX_BYTES - 2) // 2
    assert len(codec.encode([10, *[0] * (count - 1)])) == codec.MAX_BYTES
    with pytest.raises(InvalidPayload):
        codec.encode([100, *[0] * (count - 1)])
