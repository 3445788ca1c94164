"""With encryption on, users' data is readable nowhere, and runs are still found by it."""

import json
import re
from hashlib import sha256

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from queuety_celery import END, InvalidPayload, Limit, QueuetyError, Refused, SetupError
from queuety_celery.admin import Admin
from queuety_celery.metrics import QueuetyCollector
from queuety_celery.store.queries import search
from queuety_celery.values import codec
from tests.store.test_encryption import NEW, OLD, doctor
from tests.support import marked
from tests.support.cli import cli
from tests.support.marked import MARKER, PAYLOAD, stored_values, tables_with
from tests.support.waiting import wait_for

HEADERS = {"tenant": MARKER}
GUESSES = [
    sha256(MARKER.encode()).digest(),
    search.term(["customer"], MARKER),
    codec.digest("burst", MARKER).encode(),
]


def guessable(site):
    return {table for table, data in stored_values(site) if any(guess[:15] in data for guess in GUESSES)}


def keyed(queuety):
    flow = queuety.workflow("keyed").version(MARKER).search_by("customer").wait_for_signal("go")
    return flow.idempotency_key(MARKER)


def plant(queuety):
    """Returns the keyed run."""
    queuety.signal_by_key("absent", MARKER, MARKER, MARKER, signal_id=MARKER, hold_for=3600)
    queuety.workflow("burst").delay(1).debounce(MARKER, 3600).dispatch(PAYLOAD, headers=HEADERS)
    run = keyed(queuety).dispatch(PAYLOAD, headers=HEADERS)
    queuety.signal(run, MARKER, MARKER, signal_id=MARKER)
    queuety.put_artifact(run, MARKER, MARKER, kind=MARKER)
    queuety.update_state(run, {MARKER: MARKER}, reason=MARKER)
    queuety.set_schedule(
        MARKER, queuety.workflow("ticking").goto(END), every=3600, payload=PAYLOAD, headers=HEADERS
    )
    return run


def assert_still_known(queuety, run):
    assert keyed(queuety).dispatch(PAYLOAD) == queuety.find_workflow("keyed", MARKER) == run
    assert queuety.workflow("keyed").delay(1).dispatch_many([PAYLOAD], keys=[MARKER]) == [run]
    for wanted in ({"where": {"customer": MARKER}}, {"idempotency_key": MARKER}):
        (found,) = queuety.list_workflows(**wanted)
        assert (found.workflow_id, found.idempotency_key, found.definition_version) == (run, MARKER, MARKER)
    queuety.set_schedule(
        MARKER, queuety.workflow("ticking").goto(END), every=3600, payload=PAYLOAD, headers=HEADERS
    )
    assert [one.key for one in queuety.list_schedules()] == [MARKER]
    queuety.signal_by_key("keyed", MARKER, MARKER, "again", signal_id=MARKER)
    assert [(one.name, one.signal_id) for one in queuety.workflow_signals(run)] == [(MARKER, MARKER)]
    queuety.put_artifact(run, MARKER, "new", kind=MARKER)
    assert [(one.key, one.content) for one in queuety.workflow_artifacts(run)] == [(MARKER, "new")]


@pytest.mark.databases("mariadb")
def test_a_marker_is_in_no_table_export_message_log_metric_or_event(lab, database, caplog):
    site = lab.site(database, settings={"queuety_encryption_keys": [OLD], "tracing": "sentry"})
    queuety = site.queuety
    with site.broker.monitor() as monitor:
        worker = site.start_worker(
            "--include=tests.support.marked,tests.support.marked_everywhere", "--task-events"
        )
        run = plant(queuety)
        saga = (
            marked.saga(queuety)
            .then("store")
            .compensate_with("fail")
            .then("task")
            .on_error("ValueError", "last")
        )
        saga = saga.then("task", "last").compensate_on_failure().dispatch(PAYLOAD, headers=HEADERS)
        queuety.signal(saga, "go", {"customer": MARKER})
        queuety.trigger_schedule(MARKER)
        asked = (
            queuety.workflow("asked")
            .wait_for_signal("end")
            .on_signal("ask", "reply")
            .dispatch(PAYLOAD, headers=HEADERS)
        )
        assert queuety.request(asked, "ask", MARKER, timeout=60) == {"reply": MARKER}
        with pytest.raises(Refused, match=MARKER):
            queuety.request(asked, "ask", timeout=60)
        unmatched = (
            queuety.workflow("choice").choose("customer", {"a": END}).dispatch(PAYLOAD, headers=HEADERS)
        )
        one = queuety.workflow("one").wait_for_approval().with_limit(Limit("one", concurrency=1), "skip")
        gate = one.dispatch(headers=HEADERS)
        with site.engine.begin() as db:
            one.idempotency_key(MARKER).dispatch(headers=HEADERS, connection=db)
        site.wait_for_status(gate, status="waiting_for_signal")
        queuety.reject_workflow(gate, MARKER)
        queuety.signal_by_key("never", MARKER, MARKER, hold_for=0.01)
        assert all(MARKER in site.finish(failed).error for failed in (saga, unmatched, gate))
        wait_for(lambda: "has expired" in worker.log() and "The compensation for" in worker.log())
        site.broker.echo(str(site.directory))
        traffic = " ".join(iter(lambda: monitor.next_command()["command"], f"ECHO {site.directory}"))
    events, spans = ((site.directory / f"{name}.jsonl").read_text() for name in ("events", "spans"))
    (registry := CollectorRegistry()).register(QueuetyCollector(queuety))
    cli(site, "export", saga, "-o", path := site.directory / "run.json")

    outside = [
        traffic,
        worker.log(),
        caplog.text,
        events,
        spans,
        generate_latest(registry).decode(),
        path.read_text(),
    ]
    forms = "|".join(map(re.escape, marked.forms_in_messages()))
    assert [
        text[max(at.start() - 150, 0) : at.end()] for text in outside for at in re.finditer(forms, text)
    ] == []
    assert (tables_with(site, MARKER), guessable(site), path.stat().st_mode & 0o777) == (set(), set(), 0o600)
    assert [path.read_text() for path in site.directory.glob("a task lacked its header")] == []
    reported = [json.dumps(json.loads(line).get("exception")) for line in events.splitlines()]
    assert (sum("ValueError" in one for one in reported), '"vars"' in events) == (1, False)
    assert_still_known(queuety, run)
    assert site.status(queuety.replay_workflow(path.read_text())).state["customer"] == MARKER


@pytest.mark.all_databases
@pytest.mark.slow
def test_keys_and_searches_hold_before_during_and_after_rekey(bench, process):
    purged = bench.queuety.workflow("purged").goto(END).idempotency_key(MARKER)
    old_id = purged.dispatch()
    wait_for(lambda: bench.queuety.purge(0))
    run = plant(bench.queuety)
    assert guessable(bench.site) == {
        "runs",
        "search",
        "signals",
        "held_signals",
        "debounces",
        "purged_keys",
        "schedules",
    }

    for keys in ([OLD], [NEW, OLD]):
        other = process(*keys)
        for level in ("warning", "ok"):
            assert doctor(other.site).level == level
            assert_still_known(other.queuety, run)
            assert other.queuety.workflow("burst").delay(1).debounce(MARKER, 3600).dispatch(PAYLOAD) < run
            assert other.queuety.workflow("purged").goto(END).idempotency_key(MARKER).dispatch() == old_id
            list(Admin(other.queuety).rekey())
        assert (tables_with(bench.site, MARKER), guessable(bench.site)) == (set(), set())

    last = process(NEW)
    assert_still_known(last.queuety, run)
    late = last.queuety.workflow("absent").wait_for_signal(MARKER, "got").idempotency_key(MARKER).dispatch()
    assert last.status(late).state == {"got": MARKER}


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["none", "another"])
def test_a_process_that_could_not_know_a_key_again_starts_no_second_run(process, keys):
    keyed(process(OLD).queuety).dispatch(PAYLOAD)
    other = process(*keys).queuety

    for call in (
        lambda: keyed(other).dispatch(PAYLOAD),
        lambda: other.workflow("keyed").delay(1).dispatch_many([{}], keys=[MARKER]),
        lambda: other.find_workflow("keyed", MARKER),
    ):
        with pytest.raises(SetupError, match="hashed under an encryption key that this process lacks"):
            call()


def test_what_encryption_rules_out_is_refused_with_the_reason(process):
    queuety = process(OLD).queuety
    export = queuety.export_workflow(keyed(queuety).dispatch(PAYLOAD))

    with pytest.raises(QueuetyError, match="cannot be searched by their start"):
        queuety.list_workflows(key_prefix="Erika")
    with pytest.raises(InvalidPayload, match="plaintext=True"):
        process(NEW).queuety.replay_workflow(export)
    with pytest.raises(InvalidPayload, match="truncated or edited"):
        queuety.replay_workflow({**export, "encrypted": export["encrypted"][:-8]})
