import json
from uuid import uuid4

import pytest

from queuety_celery import InvalidPayload, step_context
from queuety_celery.store.tables import schema
from tests.support.tenants import request_of

OWNERS = ["acme", "globex", None]


def everything(queuety):
    inner = queuety.workflow("inner").then("note").compensate_with("note")
    return (
        queuety.workflow("everything")
        .inline(60)
        .compensate_on_failure()
        .on_failure("note")
        .then("note", "first")
        .compensate_with("note")
        .then("note", "inline")
        .delay(0.1)
        .then("note", "after_delay")
        .wait_for_signal("go")
        .then("note", "after_signal")
        .for_each("items", "note", reducer="note", name="chord")
        .for_each("items", "note", batch_size=2, name="batch")
        .parallel([inner, "note"], "legs")
        .run_workflow("child", inner)
        .start_workflows("items", inner)
        .wait_for_workflow("other_run", "its_state")
        .then("note_and_wait", "killed")
        .then("note_and_fail")
    )


@pytest.mark.parametrize("broker", ["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)])
def test_every_handler_sees_its_own_runs_tenant_and_no_other(lab, database, broker):
    site = lab.site(database, lab.shared_server(broker))
    queuety, options = site.queuety, ("--include=tests.support.tenants", "--concurrency=3")
    doomed, runs = site.start_worker(*options), {}
    with request_of("initech"):
        other_run = (
            queuety.workflow("other").wait_for_signal("go").then("note").dispatch({"owner": "initech"})
        )
    for owner in OWNERS:
        site.gates.hold(f"gate of {owner}", attempt=1)
        with request_of(owner), site.engine.begin() as db:
            payload = {"owner": owner, "items": [1, 2], "other_run": other_run}
            runs[owner] = everything(queuety).dispatch(payload, connection=db if owner == "globex" else None)
    for run in runs.values():
        site.wait_for_status(run, status="waiting_for_signal")
        with request_of("initech"):
            queuety.signal(run, "go")
    for run in runs.values():
        site.wait_for_status(run, waiting_for=[str(other_run)])
    with request_of("acme"):
        queuety.signal(other_run, "go")
    for owner, run in runs.items():
        site.effects.wait_for(run, f"gate of {owner}")
    doomed.kill()
    site.start_worker(*options)

    assert [site.finish(run).compensation for run in runs.values()] == ["completed"] * 3
    notes = [effect.details for effect in site.effects.all() if effect.name == "tenant"]
    assert [note for note in notes if note["seen"] != [note["expected"]] * 3] == []
    tasks = [note["task"] for note in notes if note["expected"] == "globex"]
    assert {"everything.chord.join", "everything.first.compensate", "everything.on_failure"} <= set(tasks)
    assert (tasks.count("everything.killed"), tasks.count("inner.note")) == (2, 4)


def queued_headers(bench):
    found = [json.loads(message)["headers"] for message in bench.site.queued_messages()]
    bench.site.purge_queue()
    return found


def test_given_headers_outrank_the_receivers_and_go_with_a_fork_and_an_export(bench):
    seen = []
    flow = bench.flow(bench.handler("look", does=lambda state: seen.append(dict(step_context().headers))))
    with request_of("acme"):
        run = flow.dispatch(headers={"request": ["a", 1]})
        flow.dispatch_many([{}], headers={"tenant": "globex"})
    with request_of("initech"):
        bench.queuety.fork_workflow(run)
        bench.queuety.replay_workflow(bench.queuety.export_workflow(run))

    assert [headers["tenant"] for headers in queued_headers(bench)][::-1] == [
        "acme",
        "globex",
        "acme",
        "acme",
    ]
    bench.drain()
    assert seen.count({"tenant": "acme", "request": ["a", 1]}) == 3


def test_a_run_of_the_first_release_still_gets_its_publishers_headers(bench):
    run = bench.queuety.workflow("old").wait_for_signal("go").then("next").dispatch()
    with bench.site.engine.begin() as db:
        db.execute(schema.runs.update().values(headers=None))
    with request_of("acme"):
        bench.queuety.signal(run, "go")

    assert [headers["tenant"] for headers in queued_headers(bench)] == ["acme"]


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ({"meta": {"k" * 300: 1}}, "at most 128 bytes"),
        ({"note": "x" * 8200}, "limit is 8 KiB. The largest is 'note'"),
        ({"id": "mine"}, "Celery's or ours"),
        ({"hostname": "mine"}, "Celery's or ours"),
        ({"user": uuid4()}, "through str"),
        ({1: "one"}, "A header's name"),
        (["tenant"], "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_headers_are_refused(desk, headers, error):
    with pytest.raises(InvalidPayload, match=error):
        desk.flow("a").dispatch(headers=headers)
