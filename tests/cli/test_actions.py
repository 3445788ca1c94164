"""Mending runs: one at a time, and by a filter."""

import json
import signal
import socket
from uuid import uuid4

import pytest

from queuety_celery import END, Queuety
from tests.app import basic, hosted, order, overrunning
from tests.support.cli import cli, cli_json, rows, terminal

pytestmark = pytest.mark.databases("mariadb")


@pytest.fixture
def name():
    return f"flow-{uuid4().hex[:8]}"


def by_operator(site, run):
    return [row["EVENT"] for row in rows(site, "timeline", run) if row["ACTOR"]]


def statuses(site, runs):
    return [site.status(run).status for run in runs]


def test_a_failed_order_is_retried_by_its_key_and_the_timeline_says_by_whom(site, name):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order.order_saga(site.queuety).idempotency_key(name).dispatch()).workflow_id
    assert f"retry {run} " in cli(site, "status", f"key:{name}").stdout
    site.faults.mend()

    cli(site, "retry", f"key:{name}")

    assert site.finish(run).state == order.SHIPPED
    [event] = [event for event in site.queuety.workflow_timeline(run) if event.actor]
    assert (event.kind, event.actor.partition("@")[2]) == ("retried", socket.gethostname())
    assert "it is completed" in cli(site, "retry", run, expect=4).stderr


def test_a_template_is_started_once_and_led_through_its_gates(site, name):
    flow = site.queuety.workflow(name).wait_for_signal("paid", "payment").wait_for_approval()
    site.queuety.register_workflow(flow.wait_for_input().wait_for_decision())
    run = cli_json(site, "run", name, "--key", name, "--data", '{"order": 7}')["workflow_id"]
    assert "--any-payload" in cli(site, "run", name, "--key", name, expect=4).stderr
    assert cli_json(site, "run", name, "--key", name, "--any-payload")["workflow_id"] == run

    assert cli_json(site, "pause", run)["status"] == "paused"
    assert cli(site, "resume", run).stdout == f"Workflow {run} ({name}) is waiting_for_signal at step 0.\n"
    for _ in range(2):
        cli(site, "signal", run, "paid", "--data", "12.5", "--signal-id", "once")
    cli(site, "approve", run, "--gate", "1")
    cli(site, "input", run, "--data-file", "-", stdin='{"size": "L"}')
    cli(site, "reject", run, "--gate", "3", "--data", '"too dear"')

    assert site.finish(run).state == {
        "order": 7,
        "payment": 12.5,
        "approval": {},
        "input": {"size": "L"},
        "decision": {"outcome": "rejected", "signal": "rejected", "data": "too dear"},
    }
    kinds = by_operator(site, run)
    assert [kinds.count(kind) for kind in ("dispatched", "paused", "resumed", "signal_received")] == [
        1,
        1,
        1,
        4,
    ]


def test_an_answer_without_a_gate_names_the_flag(site):
    run = site.queuety.workflow("gateless").wait_for_signal("go").dispatch()

    assert "--signal" in cli(site, "approve", run, expect=4).stderr
    assert cli_json(site, "approve", run, "--signal", "go")["status"] == "completed"


@pytest.mark.parametrize("by_filter", [False, True])
def test_a_failed_compensation_is_listed_and_retried(site, name, by_filter):
    site.faults.inject("refund", permanent=True)
    flow = site.queuety.workflow(name).then(order.charge).compensate_with(order.refund)
    run = flow.wait_for_approval().dispatch()
    site.wait_for_status(run, status="waiting_for_signal")
    cli(site, "cancel", run)
    site.finish(run)
    assert [row["ID"] for row in rows(site, "list", "--compensation", "failed", "--name", name)] == [str(run)]
    site.faults.mend()

    cli(site, "retry-compensation", *(["--name", name, "--yes"] if by_filter else [run]))

    assert site.finish(run).compensation == "completed"
    assert by_operator(site, run) == ["cancelled", "compensation_retried"]


def test_rewind_and_fork(site):
    flow = site.queuety.workflow("counting").then(basic.increment, "first").then(basic.increment)
    run = flow.wait_for_approval().dispatch()
    site.wait_for_status(run, status="waiting_for_signal")

    cli(site, "rewind", run, "first")
    site.wait_for_status(run, status="waiting_for_signal")
    copy = cli_json(site, "fork", run)["workflow_id"]
    cli(site, "approve", copy)

    assert [effect.name for effect in site.effects.of(run)] == ["increment"] * 3
    assert statuses(site, [run, copy]) == ["waiting_for_signal", "completed"]
    assert site.status(copy).state["count"] == 2
    assert "rewound" in by_operator(site, run)
    assert "forked" in by_operator(site, copy)


def test_retry_by_filter_takes_only_what_matches_and_can_be_retried(site, name):
    site.faults.inject("ship", permanent=True)
    saga = order.order_saga(site.queuety, name)
    wanted = [saga.dispatch(), saga.dispatch()]
    others = [
        saga.compensate_on_failure().dispatch(),
        order.order_saga(site.queuety, f"{name}-other").dispatch(),
        site.queuety.workflow(name).then(basic.jump).dispatch({"target": "nowhere"}),
    ]
    for run in wanted + others:
        site.finish(run)
    site.faults.mend()
    command = ["retry", "--name", name, "--error", "was refused"]

    assert [int(row["ID"]) for row in rows(site, *command, "--dry-run", "--yes")] == wanted[::-1]
    assert "Retry 2 runs? There is no terminal" in cli(site, *command, stdin="y\n", expect=2).stderr
    assert statuses(site, wanted) == ["failed"] * 2
    report = cli_json(site, *command, "--yes")

    assert report == {"matched": wanted, "changed": wanted, "skipped": [], "refused": []}
    assert [site.finish(run).status for run in wanted + others] == ["completed"] * 2 + ["failed"] * 3
    assert by_operator(site, wanted[0]) == ["retried"]


def test_a_deadlines_hook_does_not_count_as_undone_and_undoing_nothing_does(site, name):
    flow = site.queuety.workflow(name).wait_for_approval().must_complete_within(0.05)
    late, undone = flow.on_deadline(order.apologise).dispatch(), flow.compensate_on_failure().dispatch()

    assert [site.finish(run).compensation for run in (late, undone)] == ["completed", None]
    assert cli_json(site, "retry", "--name", name, "--dry-run")["matched"] == [late]
    assert [f"retry {run} " in cli(site, "status", run).stdout for run in (late, undone)] == [True, False]


def test_one_refusal_is_reported_and_does_not_stop_the_rest(site, name):
    site.faults.inject("ship", permanent=True)
    site.faults.inject("refund", permanent=True)
    child = order.order_saga(site.queuety).compensate_on_failure()
    blocked = site.queuety.workflow(name).run_workflow("child", child).dispatch()
    free = site.queuety.workflow(name).then(order.ship).dispatch()
    for run in (blocked, free):
        site.finish(run)

    report = cli_json(site, "retry", "--name", name, "--yes", expect=4)

    [refusal] = report["refused"]
    assert (report["changed"], refusal["workflow_id"]) == ([free], blocked)
    assert "the compensation of its child" in refusal["error"]


def test_cancel_by_filter_reaches_every_page_and_status_and_takes_parents_first(private_site, monkeypatch):
    monkeypatch.setattr("queuety_celery.bulk._PAGE", 2)
    site, flow = private_site, private_site.queuety.workflow("all")
    runs = [flow.wait_for_approval().dispatch() for _ in range(5)]
    site.queuety.pause_workflow(runs[2])
    parent = flow.run_workflow("child", flow.wait_for_approval()).dispatch()

    report = cli_json(site, "cancel", "--name", "all", "--yes")

    assert (report["changed"], report["skipped"]) == ([*runs, parent], [parent + 1])
    assert set(statuses(site, report["matched"])) == {"cancelled"}
    assert "No run" in cli(site, "cancel", "--name", "all").stderr


def test_retry_by_filter_retries_a_child_once_though_it_fails_again(site, name, monkeypatch):
    site.faults.inject("charge", permanent=True)
    flow, change = site.queuety.workflow(name), Queuety._change
    parent = site.finish(flow.run_workflow("child", flow.then(order.charge)).dispatch()).workflow_id
    child = site.queuety.list_workflows(name=name)[0].workflow_id
    # In a long list, the workers have time between a parent's turn and its child's.
    monkeypatch.setattr(Queuety, "_change", lambda on, run, *rest: (change(on, run, *rest), site.finish(run)))

    report = cli_json(site, "retry", "--name", name, "--yes")

    assert (report["changed"], report["skipped"]) == ([parent], [child])
    assert site.effects.names(child) == ["charge"] * 2


@pytest.mark.slow
def test_on_a_terminal_it_asks_and_spares_a_run_that_moved_on_meanwhile(site, name):
    flow = site.queuety.workflow(name).wait_for_approval(timeout=3600, on_timeout=END)
    runs = [flow.dispatch() for _ in range(3)]
    command = ["cancel", "--name", name, "--status", "waiting_for_signal"]
    with (
        terminal(site, *command) as no,
        terminal(site, *command) as interrupted,
        terminal(site, *command) as yes,
    ):
        for each in (no, interrupted, yes):
            each.wait_for("Cancel and undo 3 runs? [y/N]")
        no.type("\n")
        interrupted.process.send_signal(signal.SIGINT)
        assert (no.exit_code(), interrupted.exit_code()) == (1, 130)
        assert "Traceback" not in no.text + interrupted.text
        assert statuses(site, runs) == ["waiting_for_signal"] * 3

        site.queuety.pause_workflow(runs[1])
        yes.type("y\n")

        assert yes.exit_code() == 0
        assert "3/3" in yes.text
        assert "Cancelled 2 of 3 runs. Skipped 1" in yes.text
    assert statuses(site, runs) == ["cancelled", "paused", "cancelled"]


def test_purge_asks_first_and_deletes_only_old_finished_runs(private_site):
    site, flow = private_site, private_site.queuety.workflow("short").wait_for_approval()
    finished, live = flow.dispatch(), flow.dispatch()
    site.queuety.approve_workflow(finished)

    assert "--yes" in cli(site, "purge", "--older-than", "0s", expect=2).stderr
    assert cli(site, "purge", "--older-than", "1h", "--yes").stdout == "Deleted 0 runs.\n"
    with terminal(site, "purge", "--older-than", "0s", "--json") as asking:
        asking.wait_for("[y/N]")
        asking.type("y\n")
        assert asking.exit_code() == 0
        assert json.dumps({"deleted": 1})[1:-1] in asking.text
    assert [run.workflow_id for run in site.queuety.list_workflows()] == [live]


@pytest.mark.parametrize(
    "command", [["retry-compensation", "--held"], ["dismiss-compensation", "--reason", "Paid"]]
)
def test_a_held_compensation_is_run_or_dismissed(site, name, command):
    flow = site.queuety.workflow(name).then(hosted.sleep_past_timeout).compensate_with(overrunning.refund)
    run = site.finish(flow.compensate_on_failure().dispatch({"seconds": 600})).workflow_id
    assert f"{command[0]} {run} {command[1]}" in cli(site, "status", run).stdout
    assert "one RUN" in cli(site, "retry-compensation", "--name", name, "--held", expect=2).stderr

    cli(site, command[0], run, *command[1:])

    assert site.finish(run).compensation == "completed"
    assert len(site.effects.of(run, "refund")) == ("--held" in command)
