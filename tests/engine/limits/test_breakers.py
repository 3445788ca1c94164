"""Circuit breakers: when they open, who probes, and that an outage uses up nobody's attempts."""

import pytest

from queuety_celery import DefinitionError, Limit, PermanentError, RetryAfter, step_context
from queuety_celery.errors import StepTimeout
from queuety_celery.limit import to_document


class Provider:
    def __init__(self, desk, limit, **options):
        self.desk, self.calls, self.down, self.error = desk, [], {"eu", "us"}, ConnectionRefusedError
        desk.queuety.handler(name="charge", limits=[limit], **{"backoff": [1], **options})(self.charge)
        self.flow = desk.flow("reserve", undoable=True).compensate_on_failure().then("charge", "charge")

    def charge(self, state):
        self.calls.append(step_context().workflow_id)
        if state["region"] in self.down:
            raise self.error("no route")

    def order(self, count=1, region="eu", flow=None):
        runs = (flow or self.flow).dispatch_many([{"region": region}] * count)
        self.desk.drain()
        return runs

    @property
    def limit(self):
        return self.desk.queuety.list_limits()[0]


def test_an_outage_refunds_nobody_and_the_waiting_jobs_take_turns_to_probe(desk):
    provider = Provider(desk, Limit("psp", opens_on=(ConnectionError,)))
    runs = provider.order(5)
    assert (provider.calls, provider.limit.open) == (runs[:3], True)

    desk.skip(15)
    assert (len(provider.calls), provider.limit.waiting) == (3, 5)
    assert "Its breaker is open" in desk.queuety.explain_workflow(runs[0]).message
    desk.skip(300)
    probes = provider.calls[3:]
    assert (sorted(probes[:5]), probes[5:]) == (runs, probes[:5])

    provider.down = set()
    desk.skip(30)
    assert [desk.status(run).status for run in runs] == ["completed"] * 5
    assert (provider.limit.open, provider.limit.running, provider.limit.waiting) == (False, 0, 0)
    assert "undo_reserve" not in [call.name for call in desk.calls]
    assert desk.queuety.failures(3600)[0].attempts == 13


def test_the_failure_that_opens_it_uses_no_attempt(desk):
    provider = Provider(desk, Limit("psp", opens_on=ConnectionError, opens_after=2), max_attempts=1)
    assert [desk.status(run).status for run in provider.order(3)] == ["failed", "running", "running"]


@pytest.mark.parametrize("between", [None, ValueError])
def test_only_failures_in_a_row_open_it(desk, between):
    provider = Provider(desk, Limit("psp", opens_on="ConnectionError"), max_attempts=1)
    for error in (ConnectionError, ConnectionError, between, ConnectionError, ConnectionError):
        provider.down, provider.error = {"eu"} if error else set(), error
        provider.order()
    assert not provider.limit.open
    provider.order()
    assert provider.limit.open


def test_each_key_has_a_breaker_and_it_works_beside_a_concurrency_and_a_rate(desk):
    limit = Limit("psp", concurrency=1, rate="5/s", per="region", opens_on=ConnectionError, opens_after=1)
    provider = Provider(desk, limit)
    provider.down = {"eu"}
    stopped, others = provider.order(3), provider.order(3, "us")
    assert [desk.status(run).status for run in stopped + others] == ["running"] * 3 + ["completed"] * 3
    provider.down = set()
    assert [desk.finish(run).status for run in stopped] == ["completed"] * 3


def test_an_urgent_job_that_always_fails_cannot_keep_it_open(desk):
    provider = Provider(desk, Limit("psp", opens_on=ConnectionError, opens_after=1))
    provider.down = {"eu"}
    provider.order(flow=provider.flow.with_priority("urgent"))
    (other,) = provider.order(region="us")
    desk.skip(61)
    assert desk.status(other).status == "completed"


def test_a_job_that_has_probed_keeps_its_priority(desk):
    provider = Provider(desk, Limit("psp", rate="1/s", opens_on=ConnectionError, opens_after=1))
    (urgent,) = provider.order(flow=provider.flow.with_priority("urgent"))
    provider.order(5)
    desk.skip(31)
    assert provider.calls == [urgent] * 2
    provider.down = set()
    desk.skip(60)
    assert provider.calls[3] == urgent


def test_a_probe_that_uses_no_attempt_delays_the_next_all_the_same(desk):
    provider = Provider(desk, Limit("psp", opens_on=ConnectionError, opens_after=1))
    provider.order(10)
    provider.error = lambda _: RetryAfter(1, use_attempt=False)
    desk.skip(45)
    assert len(provider.calls) == 2


def test_a_time_out_is_counted_when_it_is_given_as_a_class():
    assert Limit("psp", opens_on=StepTimeout) == Limit("psp", opens_on="StepTimeout")


def test_a_probe_that_is_cancelled_or_paused_passes_its_turn_on(desk):
    provider = Provider(desk, Limit("psp", opens_on=ConnectionError, opens_after=1))
    first, second, third = provider.order(3)
    desk.queuety.cancel_workflow(first)
    desk.queuety.pause_workflow(second)
    provider.down = set()
    desk.skip(31)
    assert [desk.status(run).status for run in (second, third)] == ["paused", "completed"]


def test_an_error_that_must_not_be_retried_is_counted_and_not_retried(desk):
    provider = Provider(desk, Limit("psp", opens_on=PermanentError, opens_after=1))
    provider.error = PermanentError
    (run,) = provider.order()
    assert (desk.status(run).status, provider.limit.open) == ("failed", True)


def test_a_compensation_waits_out_the_outage_too(desk):
    provider = Provider(desk, Limit("psp", opens_on=ConnectionError))
    run = desk.settled(desk.flow("pay").compensate_with("charge").wait_for_approval(), {"region": "eu"})
    desk.queuety.cancel_workflow(run)
    desk.skip(hours=0.1)
    assert desk.status(run).compensation == "running"
    provider.down = set()
    assert desk.finish(run).compensation == "completed"


@pytest.mark.all_databases
def test_jobs_that_were_published_before_it_opened_do_not_start(bench):
    def refuse(state):
        raise ConnectionError

    flow = bench.flow(
        bench.handler("charge", Limit("psp", opens_on=ConnectionError, opens_after=1), does=refuse)
    )
    runs = flow.dispatch_many([{}] * 4)
    assert bench.released_runs() == runs
    bench.drain()
    assert (len(bench.calls), bench.counts("psp")) == (1, (0, 4))
    for run in runs:
        bench.queuety.cancel_workflow(run)
    assert bench.leaks() == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"opens_on": 5}, "an exception class"),
        ({"opens_on": OSError, "opens_after": 0}, "opens_after"),
        ({"opens_on": OSError, "probe_every": 0}, "above zero"),
        ({"concurrency": 1, "opens_after": 5}, "would never open"),
    ],
)
def test_a_mistake_is_refused(options, words):
    with pytest.raises(DefinitionError, match=words):
        Limit("psp", **options)


def test_it_belongs_to_handlers_and_leaves_other_limits_as_they_are_stored(desk):
    with pytest.raises(DefinitionError, match="counts a handler's failures"):
        desk.flow("a").with_limit(Limit("psp", opens_on=OSError))
    assert to_document(Limit("plain", concurrency=1)) == {"name": "plain", "concurrency": 1}
