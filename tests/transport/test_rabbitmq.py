import pytest
from amqp.exceptions import PreconditionFailed

from tests.app import basic, failing
from tests.support import tours
from tests.support.lab import Lab
from tests.support.waiting import wait_for

QUORUM = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}


@pytest.fixture(scope="module")
def rabbit(session_lab):
    with Lab(parent=session_lab) as lab:
        yield lab.server("rabbitmq")


@pytest.fixture
def rabbit_site(lab, rabbit):
    return lambda **settings: lab.site("mariadb", rabbit, {**tours.NO_SECOND_CHANCE, **settings})


def on_channel(site, method, *arguments, **options):
    with site.app.connection_for_write() as connection:
        return getattr(connection.default_channel, method)(*arguments, **options)


def declare(site, queue, arguments):
    on_channel(site, "queue_declare", queue, durable=True, auto_delete=False, arguments=arguments)


def depth(site, queue="celery"):
    return on_channel(site, "queue_declare", queue, passive=True).message_count


def count_up(site):
    return site.queuety.workflow("count").then(basic.increment)


@pytest.mark.parametrize(
    "settings",
    [{}, {**QUORUM, "result_backend": "rpc://"}, QUORUM],
    ids=["classic", "quorum-rpc", "quorum-chords"],
)
def test_workflows_run(rabbit_site, settings):
    site = rabbit_site(**settings)
    worker = site.start_worker()

    tours.check_sequence_fan_out_and_timers(site)
    tours.check_compensation(site)
    if not settings:
        tours.check_dispatch_from_forks(site)
    declare(site, "celery", {"x-queue-type": "quorum"} if settings else {})  # refused if it is another type
    if "result_backend" not in settings:
        tours.wait_for_chord_bodies(worker, 1)
    assert "Cannot publish" not in worker.log()


def test_a_message_that_the_broker_refuses_is_sent_again_and_holds_up_no_other_queue(rabbit_site, caplog):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queues = {"celery": {}, "small": {"queue_arguments": arguments}}
    site = rabbit_site(task_queues=queues, queuety_republish_seconds=1, queuety_countdown_horizon_seconds=0.1)
    runs = [count_up(site).on_queue("small").dispatch() for _ in range(2)]

    assert "'small' refused a message" in caplog.text  # only a confirm can tell
    site.start_worker("--queues=celery")
    through_the_relay = count_up(site).delay(seconds=1).then(basic.increment).dispatch()
    assert site.finish(through_the_relay).state == {"count": 2}
    assert depth(site, "small") == 1
    site.app.control.add_consumer("small", reply=True, limit=1, timeout=20)
    assert [site.finish(run).state for run in runs] == [{"count": 1}] * 2


def test_a_frozen_broker_does_not_hang_the_caller(rabbit_site, rabbit, caplog):
    site = rabbit_site()
    count_up(site).dispatch()
    rabbit.freeze()
    try:
        run = count_up(site).on_queue("undeclared").dispatch()
    finally:
        rabbit.thaw()

    assert "Cannot publish" in caplog.text
    assert site.status(run).status == "running"


def test_a_message_goes_to_its_queue_only_whatever_else_is_bound(rabbit_site):
    queues = {name: {"exchange": "all", "exchange_type": "fanout"} for name in ("celery", "audit")}
    site = rabbit_site(task_queues=queues)
    for name in queues:
        count_up(site).on_queue(name).dispatch()

    assert [depth(site, name) for name in queues] == [1, 1]


def test_a_deleted_queue_is_declared_again_by_the_next_publish(rabbit_site):
    site = rabbit_site()
    count_up(site).dispatch()
    on_channel(site, "queue_delete", "celery")
    count_up(site).dispatch()

    assert depth(site) == 1


def test_messages_deleted_with_their_queue_are_published_again(rabbit_site):
    site = rabbit_site(queuety_republish_seconds=1)
    run = count_up(site).dispatch()

    assert on_channel(site, "queue_delete", "celery") == 1
    site.start_worker()
    assert site.finish(run).state == {"count": 1}


def test_a_queue_that_exists_with_other_arguments_is_used_as_it_is(rabbit_site):
    site = rabbit_site()
    declare(site, "billing", {"x-max-priority": 3})
    for _ in range(2):
        count_up(site).on_queue("billing").dispatch()

    assert depth(site, "billing") == 2


@pytest.mark.parametrize("broker", ["rabbitmq", "redis"])
def test_higher_priorities_start_first_on_a_queue_that_we_declare(lab, rabbit, broker):
    settings = {**tours.NO_SECOND_CHANCE, "task_queue_max_priority": 5}
    site = lab.site("mariadb", rabbit if broker == "rabbitmq" else None, settings)
    flow = count_up(site).on_queue("billing")
    runs = {name: flow.with_priority(name).dispatch() for name in ("normal", "low", "urgent", "high")}
    site.start_worker("--pool=solo", "--queues=billing")
    for run in runs.values():
        site.finish(run)

    expected = [runs[name] for name in ("urgent", "high", "normal", "low")]
    assert [effect.workflow_id for effect in site.effects.all()] == expected


@pytest.mark.slow
def test_runs_outlive_a_killed_broker(rabbit_site, rabbit):
    site = rabbit_site(queuety_republish_seconds=2)
    queued = count_up(site).on_queue("later").dispatch()
    worker = site.start_worker()
    site.gates.hold("look")
    in_flight = site.queuety.workflow("across").then(basic.look).then(basic.increment).dispatch()
    site.effects.wait_for(in_flight, "look")
    rabbit.kill()
    try:
        site.gates.release("look")
        site.wait_for_status(in_flight, current_step=1)
        meanwhile = count_up(site).dispatch()
    finally:
        rabbit.start()

    assert [site.finish(run, timeout=90).state for run in (in_flight, meanwhile)] == [{"count": 1}] * 2
    assert site.effects.names(in_flight) == ["look", "increment"]
    site.app.control.add_consumer("later", reply=True, limit=1, timeout=20)
    assert site.finish(queued).state == {"count": 1}
    assert worker.alive


@pytest.fixture
def consumer_timeout(rabbit):
    def set_milliseconds(timeout, tick):
        rabbit.evaluate(
            f"application:set_env(rabbit, consumer_timeout, {timeout}), "
            f"application:set_env(rabbit, channel_tick_interval, {tick})"
        )

    set_milliseconds(2500, 100)
    yield 2.5
    set_milliseconds(1_800_000, 60_000)


@pytest.mark.slow
def test_a_delay_and_a_backoff_outlast_the_consumer_timeout(rabbit_site, consumer_timeout):
    site = rabbit_site(queuety_countdown_horizon_seconds=0.5)
    worker = site.start_worker()
    seconds = consumer_timeout + 1.5
    runs = [
        site.queuety.workflow("nap").delay(seconds=seconds).then(basic.increment).dispatch(),
        site.queuety.workflow("wait").then(failing.ask_to_wait).dispatch({"refusals": 1, "seconds": seconds}),
    ]
    # Meanwhile, proof that this broker does cut off whoever holds a message for that long.
    with site.app.connection_for_read() as connection:
        held = connection.SimpleQueue("held")
        held.put("never acknowledged")
        held.get(timeout=10)
        with pytest.raises(PreconditionFailed, match="timed out"):
            connection.drain_events(timeout=20)

    assert [site.finish(run).status for run in runs] == ["completed"] * 2
    assert worker.alive
    assert "PRECONDITION_FAILED" not in worker.log()


@pytest.mark.slow
def test_ten_thousand_sleeping_runs_hold_no_messages(rabbit_site, rabbit):
    site = rabbit_site()
    site.start_worker()
    sleeper = site.queuety.workflow("sleeper").delay(days=1).then(basic.increment)
    flow = site.queuety.workflow("campaign").start_workflows("items", sleeper, inherit_state=False)
    started = site.finish(flow.dispatch({"items": list(range(10_000))}), timeout=150).state
    # Queued behind any message that the sleepers have, which the worker would then be holding.
    site.finish(count_up(site).dispatch())

    assert len(set(started["started_workflow_ids"])) == 10_000
    assert site.status(started["started_workflow_ids"][-1]).status == "running"
    wait_for(lambda: rabbit.messages_held(site.broker_url) == 0, timeout=10, what="an empty queue")
