import json
import signal

import pytest

from tests.app import fanning, order, streaming
from tests.support.cli import cli, terminal
from tests.support.site import CELERY_QUEUETY, QUEUETY

pytestmark = pytest.mark.databases("mariadb")


def test_progress_and_chunks_show_while_the_run_is_still_going(site):
    site.gates.hold("c")
    site.gates.hold("word2")
    flow = site.queuety.workflow("live").for_each("items", fanning.shout).then(streaming.dictate, "say")
    run = flow.dispatch({"items": ["a", "b", "c"], "words": ["one ", "two\nthree ", "four"]})
    piped = site.start("watch", [*CELERY_QUEUETY, "watch", run])
    with terminal(site, "watch", run) as screen:
        for text, gate in [("2 of 3 branches succeeded", "c"), ("| three ", "word2")]:
            piped.wait_until(lambda text=text: text in piped.log())
            screen.wait_for(text)
            site.gates.release(gate)

        assert screen.exit_code() == 0
        assert "| three four" in screen.text
    piped.wait_until(lambda: not piped.alive)
    assert piped.exit_code == 0
    assert "\n| one two\n| three four\n" in piped.log()
    assert "\x1b" not in piped.log()


@pytest.mark.databases("sqlite", "mariadb", "mysql")
def test_each_pass_of_a_loop_streams_once_and_in_its_place(site):
    flow = site.queuety.workflow("drafting").then(streaming.draft, "draft").repeat_until("draft", "drafts", 2)
    run = site.finish(flow.dispatch()).workflow_id

    lines = [json.loads(line) for line in cli(site, "watch", run, "--json").stdout.splitlines()]

    passes = [[f"draft {number}", "step_completed", "step_completed"] for number in (1, 2)]
    assert [line.get("kind") or line.get("text") for line in lines[:-1]] == [
        *("dispatched", *passes[0], *passes[1], "completed")
    ]
    assert (lines[-1]["type"], lines[-1]["status"]) == ("status", "completed")


def test_it_ends_with_6_after_a_failed_runs_compensation(site):
    site.faults.inject("charge", permanent=True)
    run = order.order_saga(site.queuety).compensate_on_failure().dispatch()

    result = cli(site, "watch", run, expect=6)

    assert "compensation_completed\treserve" in result.stdout
    assert "is failed at step charge; compensation completed" in result.stderr


def test_a_time_out_and_ctrl_c_leave_the_run_alone(site):
    run = site.queuety.workflow("patient").wait_for_approval().dispatch()

    assert "waiting for signal approval" in cli(site, "watch", run, "--timeout", 0, expect=7).stdout
    with terminal(site, "watch", run) as screen:
        screen.wait_for("waiting for signal approval")
        screen.process.send_signal(signal.SIGINT)
        assert screen.exit_code() == 130
        assert "Traceback" not in screen.text
        assert screen.text.rindex("\x1b[?25h") > screen.text.rindex("\x1b[?25l")  # the cursor is back
    assert site.status(run).status == "waiting_for_signal"


def test_it_sits_out_a_restart_of_the_database(lab):
    server = lab.server("mariadb", durable=True)
    site = lab.site(server)
    run = site.queuety.workflow("patient").wait_for_approval().dispatch()
    watcher = site.start("watch", [*QUEUETY, "watch", run])
    watcher.wait_until(lambda: "waiting for signal" in watcher.log())

    server.kill()
    watcher.wait_until(lambda: "Still trying" in watcher.log())
    for words in (["list"], ["status", run], ["watch", run], ["cancel", "--name", "patient", "--yes"]):
        assert "Cannot reach the database" in cli(site, *words, expect=5).stderr
    server.start()
    cli(site, "approve", run)

    watcher.wait_until(lambda: not watcher.alive)
    assert watcher.exit_code == 0
    assert [watcher.log().count(f"\t{kind}\t") for kind in ("dispatched", "completed")] == [1, 1]
