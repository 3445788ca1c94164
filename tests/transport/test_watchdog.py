"""Handlers that a prefork process can neither interrupt nor renew a lease for."""

import os
import signal
from pathlib import Path

import pytest

from tests.app import basic, hosted, native, order
from tests.support.config import LEASE_SECONDS
from tests.support.lab import Lab
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        site.start_worker("--concurrency=3")
        yield site


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


def errors(site, run):
    return [event.error for event in site.queuety.workflow_timeline(run) if event.error]


def test_a_step_a_branch_and_a_compensation_that_hold_the_gil_for_three_leases_run_once(site):
    payload = {"seconds": 3 * LEASE_SECONDS, "items": [1]}
    flow = site.queuety.workflow
    undone = flow("undo").then(order.reserve).compensate_with(native.hold_gil).wait_for_signal("never")
    runs = [undone.dispatch(payload)]
    site.wait_for_status(runs[0], status="waiting_for_signal")
    site.queuety.cancel_workflow(runs[0])
    runs.append(flow("step").then(native.hold_gil).dispatch(payload))
    runs.append(flow("branch").for_each("items", native.hold_gil).dispatch(payload))

    assert [site.finish(run).status for run in runs] == ["cancelled", "completed", "completed"]
    assert [len(site.effects.of(run, "hold_gil")) for run in runs] == [1, 1, 1]


def test_a_frozen_process_loses_its_lease(site):
    run = site.queuety.workflow("frozen").then(native.hold_gil).dispatch({"seconds": 600})
    frozen = site.effects.wait_for(run, "hold_gil").pid
    os.kill(frozen, signal.SIGSTOP)
    try:
        assert site.finish(run).status == "completed"
    finally:
        os.kill(frozen, signal.SIGKILL)
    assert ["WorkerLost" in error for error in errors(site, run)] == [True]


def test_a_process_stuck_past_the_timeout_is_replaced_and_one_that_stopped_in_time_is_not(site):
    flow = site.queuety.workflow("stuck").then(native.stick_once)
    runs = [flow.dispatch({"holding_gil": holding_gil}) for holding_gil in (True, False)]
    stuck = [site.effects.wait_for(run, "stick_once").pid for run in runs]
    timely = site.queuety.workflow("timely").then(hosted.sleep_past_timeout).dispatch({"seconds": 600})
    spared = site.effects.wait_for(timely, "sleep_past_timeout", phase="left").pid

    wait_for(lambda: not any(map(is_alive, stuck)), what="the stuck processes to end")
    for run in runs:
        assert site.finish(run).status == "completed"
        assert ["StepTimeout" in error for error in errors(site, run)] == [True]
        assert f"Workflow {run}: the handler of job" in site.processes[0].log()
    site.gates.hold("report_pid")
    held = [site.queuety.workflow("slot").then(basic.report_pid).dispatch() for _ in range(3)]
    pids = {site.effects.wait_for(run, "report_pid").pid for run in held}
    site.gates.release_all()
    assert len(pids) == 3
    assert spared in pids


def test_a_warm_shutdown_keeps_the_lease_of_a_step_that_holds_the_gil_and_leaves_no_files(site):
    leaving = site.processes[0]
    site.start_relay()
    run = site.queuety.workflow("deploy").then(native.hold_gil).dispatch({"seconds": 3 * LEASE_SECONDS})
    site.effects.wait_for(run, "hold_gil")
    assert len(list(site.directory.glob("queuety-leases-*"))) == 1

    assert leaving.stop() == 0
    assert (site.status(run).status, errors(site, run)) == ("completed", [])
    assert list(site.directory.glob("queuety-leases-*")) == []
