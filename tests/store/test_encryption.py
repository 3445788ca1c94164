import json
from functools import partial
from hashlib import sha256

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import select

from queuety_celery import Limit, SetupError
from queuety_celery.admin import Admin
from queuety_celery.engine.limits import needs
from queuety_celery.store.queries import rekeying
from queuety_celery.store.tables import schema
from queuety_celery.values.formats import MissingKey
from tests.support import marked
from tests.support.cli import cli
from tests.support.marked import LONG, MARKER, PAYLOAD, tables_with
from tests.support.waiting import wait_for
from tests.support.workbench import Workbench

OLD, NEW = (Fernet.generate_key().decode() for _ in range(2))
HASHES = [
    sha256(json.dumps(LONG).encode()).hexdigest(),
    needs.digest("each", needs.digest(json.dumps(MARKER))),
]
WITH_VALUES = {
    "runs",
    "jobs",
    "events",
    "blobs",
    "branches",
    "snapshots",
    "signals",
    "chunks",
    "artifacts",
    "held_signals",
}


def everything_read(queuety, runs):
    reads = (queuety.workflow_timeline, queuety.workflow_signals, queuety.workflow_artifacts)
    return [[queuety.workflow_status(run).state, *(read(run) for read in reads)] for run in runs]


def match_keys(bench):
    return {
        row.match_key
        for row in bench.rows(schema.signals.select().with_only_columns(schema.signals.c.match_key))
    }


def doctor(site):
    (finding,) = (
        one
        for one in Admin(site.queuety).check_deployment(["consumers", "versions", "handlers"])
        if one.check == "encryption"
    )
    return finding


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_plain_rows_stay_readable_and_rekey_takes_them_through_two_keys(bench, process):
    plain = process()
    runs = marked.dispatch_all(plain.queuety)
    plain.drain()
    before = everything_read(plain.queuety, runs)
    assert tables_with(bench.site, MARKER) == WITH_VALUES  # so the search can find it
    assert (tables_with(bench.site, *HASHES) >= {"blobs", "allowances"}, match_keys(bench) != {None}) == (
        True,
        True,
    )

    assert everything_read(process(OLD).queuety, runs) == before
    passes = Admin(process(OLD).queuety).rekey()
    next(progress for progress in passes if progress.rewritten)
    passes.close()  # stopped half-way
    assert everything_read(process(OLD).queuety, runs) == before
    assert "Every stored value is under the first key" in cli(process(OLD).site, "rekey").stderr
    assert (tables_with(bench.site, MARKER, HASHES[0]), match_keys(bench)) == (set(), {None})

    both = process(NEW, OLD)
    assert doctor(both.site).level == "warning"
    assert json.loads(cli(both.site, "rekey", "--json").stdout)["rewritten"] > 100
    assert json.loads(cli(both.site, "rekey", "--json").stdout)["rewritten"] == 0
    last = process(NEW)
    assert (everything_read(last.queuety, runs), doctor(last.site).level) == (before, "ok")
    for run in runs[:3]:
        last.queuety.cancel_workflow(run)
    last.drain()
    assert [last.status(run).compensation for run in runs[:3]] == ["completed"] * 3


def test_with_keys_no_table_and_no_message_has_a_value_even_while_rekey_runs(lab, database):
    site = lab.site(database, settings={"queuety_encryption_keys": [OLD]})
    runs = marked.dispatch_all(site.queuety)
    rotated = lab.site(url=site.database_url, migrate=False, settings={"queuety_encryption_keys": [NEW, OLD]})
    with site.broker.monitor() as monitor:
        options = ("--include=tests.support.marked", "--task-events")
        site.start_worker(*options, settings={"queuety_encryption_keys": [NEW, OLD]})
        list(Admin(rotated.queuety).rekey())
        assert rotated.finish(runs[0]).error == f"PermanentError: declined for {MARKER}"
        assert rotated.finish(runs[3]).compensation == "failed"
        rotated.wait_for_status(runs[2], waiting_for=["more"])
        wait_for(
            lambda: sum(e.kind == "attempt_failed" for e in rotated.queuety.workflow_timeline(runs[1])) == 4
        )
        site.broker.echo(str(site.directory))
        traffic = " ".join(iter(lambda: monitor.next_command()["command"], f"ECHO {site.directory}"))

    assert "celeryev/task." in traffic
    assert [form for form in marked.forms_in_messages() if form in traffic] == []
    assert (tables_with(site, MARKER, *HASHES), match_keys(Workbench(site))) == (set(), {None})


@pytest.mark.parametrize("keys", [(), (NEW,)], ids=["none", "wrong"])
def test_a_worker_without_the_key_loses_nothing_and_is_named(process, caplog, keys):
    right, wrong = process(OLD), process(*keys)
    run = (
        right.queuety.workflow("secret")
        .max_attempts(1)
        .for_each("items", "write")
        .dispatch({**PAYLOAD, "items": [MARKER]})
    )
    wrong.queuety._runtime().relay.send_due()
    wrong.work_on(right.released()[0])

    assert "queuety_encryption_keys" in caplog.text
    explanations = right.explain(run), wrong.queuety.explain_workflow(run)
    assert [one.cause for one in explanations] == ["handler_missing", "unreadable"]
    assert all("queuety_encryption_keys" in one.message for one in explanations)
    assert "this process lacks" in doctor(wrong.site).message
    with pytest.raises(SetupError, match="Add that key"):
        wrong.status(run)
    wait_for(right.released)
    right.drain()
    assert [event.attempt for event in right.events(run, "branch_completed")] == [1]


def test_a_long_value_under_a_newer_key_than_its_run_uses_no_attempt(bench, process):
    old, both = process(OLD), process(NEW, OLD)
    run = (
        old.queuety.workflow("secret")
        .max_attempts(1)
        .for_each("items", "write")
        .dispatch({**PAYLOAD, "items": [1]})
    )
    next(progress for progress in Admin(both.queuety).rekey() if progress.table == "queuety_blobs")
    old.work()
    wait_for(both.released)
    both.drain()

    assert [event.attempt for event in both.events(run, "branch_completed")] == [1]


def test_a_limit_holds_for_its_key_through_a_rotation(process):
    limit = Limit("customer", concurrency=1, per="customer")
    process(OLD).flow("write").with_limit(limit).dispatch(PAYLOAD)
    process(NEW).queuety.list_workflows()  # started too early with the new key alone
    for keys in ([OLD, NEW], [NEW, OLD], [NEW]):
        (other := process(*keys)).flow("write").with_limit(limit).dispatch(PAYLOAD)
    assert other.counts("customer") == (1, 3)


def test_a_plaintext_export_is_encrypted_again_when_replayed(bench, process):
    source = process(OLD)
    run = marked.saga(source.queuety).dispatch(PAYLOAD)
    source.drain()
    export, target = json.dumps(source.queuety.export_workflow(run, plaintext=True)), process(NEW)
    copy = target.queuety.replay_workflow(export)

    assert MARKER in export
    assert (target.status(copy).state, tables_with(bench.site, MARKER, HASHES[0])) == (
        source.status(run).state,
        set(),
    )


@pytest.mark.parametrize("keys", [OLD, ["hunter2"], [7]], ids=["no list", "no key", "no text"])
def test_a_bad_setting_is_named_without_showing_a_key(lab, keys):
    with pytest.raises(SetupError, match="queuety_encryption_keys") as raised:
        lab.site(settings={"queuety_encryption_keys": keys})
    assert [secret for secret in (OLD, "hunter2") if secret in str(raised.value)] == []


def test_keys_that_are_set_after_the_first_call_stop_the_next_write(bench):
    flow = bench.flow(bench.handler("step"))
    flow.dispatch()
    bench.site.app.conf.queuety_encryption_keys = [OLD]
    with pytest.raises(SetupError, match="before the first call"):
        flow.dispatch({"card": MARKER})


def test_rekey_leaves_the_signals_of_a_run_that_is_looking_for_them(bench, process):
    run = bench.queuety.workflow("wait").wait_for_signal("go").dispatch()
    bench.queuety.signal(run, "other", {"n": 1})
    keys = [tuple(row) for row in bench.rows(select(*schema.signals.primary_key))]
    rewrite = partial(
        process(OLD).engine.database.transact, partial(rekeying.rewrite, table=schema.signals, keys=keys)
    )

    assert (bench.queuety._change(run, lambda _: rewrite()), rewrite()) == (0, 1)


def test_a_jobs_values_that_cannot_be_read_are_not_written_over(process):
    column = schema.jobs.c.details.type
    with process(NEW).engine.database.using_keys():
        stored = column.process_bind_param({"item": "1"}, None)
    with process(OLD).engine.database.using_keys(), pytest.raises(MissingKey):
        column.process_bind_param({**column.process_result_value(stored, None), "failure": "lost"}, None)
