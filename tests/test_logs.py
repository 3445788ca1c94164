import logging
import re
import textwrap

import pytest

from queuety_celery import log_context
from queuety_celery.logs import RunFilter
from queuety_celery.testing import WorkflowKit
from tests.app import failing, talking
from tests.support.lab import Lab
from tests.support.site import CELERY, PROJECT_ROOT
from tests.support.waiting import wait_for

HOSTILE = "x\n[forged] paid\r\x1b[2J\x9b\u2028\u202e 100%s"
ESCAPED = r"x\n[forged] paid\r\x1b[2J\x9b\u2028\u202e 100%s"


def start_worker_as_documented(site, *options):
    manual = (PROJECT_ROOT / "docs" / "monitoring.rst").read_text(encoding="utf-8")
    snippet = re.search(r"^    import logging\n(?:(?:    .*)?\n)+", manual, re.MULTILINE)[0]
    (site.directory / "documented_logging.py").write_text(textwrap.dedent(snippet))
    command = [*CELERY, "worker", "--without-mingle", "--without-gossip", "--loglevel=INFO"]
    return site.start("worker", [*command, "--include=documented_logging", *options], "ready")


@pytest.fixture(scope="module")
def logged_site(session_lab):
    with Lab(parent=session_lab) as lab:
        site = lab.site()
        start_worker_as_documented(site, "--concurrency=1")
        yield site


def fields_of(site, text, count=1):
    """The run, step and attempt of each log line with ``text``, once there are ``count``."""
    pattern = re.compile(rf"^\[.* run=(\S+) step=(.+) attempt=(\S+)\] .*{re.escape(text)}", re.MULTILINE)
    wait_for(lambda: len(pattern.findall(site.processes[0].log())) >= count, what=text)
    return pattern.findall(site.processes[0].log())


def test_a_handlers_lines_and_celerys_carry_the_run_step_and_attempt(logged_site):
    run = logged_site.queuety.workflow("shop").then(talking.talk, "pay 100%").dispatch({"text": "hello"})
    first, second = [(str(run), "pay 100%", attempt) for attempt in "12"]

    assert fields_of(logged_site, "plain says hello", 2) == [first, second]
    assert fields_of(logged_site, "task logger says hello", 2) == [first, second]
    assert {first, second} <= set(fields_of(logged_site, "print says", 2))
    assert first in fields_of(logged_site, "retry: ")
    wait_for(lambda: second in fields_of(logged_site, "succeeded in"))
    task_id = next(event.task_id for event in logged_site.queuety.workflow_timeline(run) if event.error)
    line = f"Workflow {run}, shop.pay 100%: attempt 1 failed in task {task_id}. ValueError: hello"
    assert fields_of(logged_site, line) == [first]


def test_the_hosts_next_task_in_the_same_process_is_left_alone(logged_site):
    logged_site.finish(logged_site.queuety.workflow("shop").then(talking.talk).dispatch({"text": "before"}))
    logged_site.task(talking.chat).delay()

    assert fields_of(logged_site, "the host says\ntwo lines") == [("None", "None", "None")]


def test_users_text_forges_no_line_and_carries_no_control_character(logged_site):
    flow = logged_site.queuety.workflow("hostile").then(talking.talk).then(talking.complain, "last")
    run = flow.dispatch({"text": HOSTILE})

    assert (str(run), "last", "1") in fields_of(logged_site, "raised unexpected")
    lines = logged_site.processes[0].log().split("\n")
    assert any(line.endswith(f"plain says {ESCAPED}") for line in lines)
    assert any("Concealed" in line and line.endswith(ESCAPED) for line in lines)  # from the traceback
    assert not [line for line in lines if line.startswith("[forged]") or not line.isprintable()]


def test_the_relays_line_about_a_lost_worker_names_the_attempt(logged_site):
    flow = logged_site.queuety.workflow("lost").then(failing.kill_own_process, "boom")
    run = flow.dispatch()

    assert fields_of(logged_site, "was lost during attempt 1") == [(str(run), "boom", "1")]
    logged_site.queuety.cancel_workflow(run)


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_concurrent_steps_in_one_process_keep_their_own_fields(lab, pool):
    site = lab.site()
    start_worker_as_documented(site, f"--pool={pool}", "--concurrency=6")
    flow = site.queuety.workflow("crowd").for_each("items", talking.talk_async, name="each")
    runs = {owner: flow.dispatch({"owner": owner, "items": [1, 2, 3]}) for owner in ("ada", "bob")}

    for owner, run in runs.items():
        assert fields_of(site, f"branch of {owner} says", 3) == [(str(run), "each", "1")] * 3


@pytest.fixture
def hosts_record_factory():
    original = logging.getLogRecordFactory()

    def with_attempt(*arguments, **options):
        record = original(*arguments, **options)
        record.attempt = "the host's"
        return record

    logging.setLogRecordFactory(with_attempt)
    yield
    logging.setLogRecordFactory(original)


def test_the_librarys_records_need_no_set_up(offline_queuety, caplog, hosts_record_factory):
    flow = offline_queuety.workflow("shop").then(talking.complain, "pay")
    with WorkflowKit(offline_queuety) as kit:
        run = kit.run(flow, {"text": HOSTILE}).workflow_id

    records = [record for record in caplog.records if record.name.startswith("queuety_celery")]
    assert [record.levelname for record in records] == ["WARNING", "ERROR"]
    for record in records:
        assert (record.workflow_id, record.step_name, record.attempt) == (run, "pay", 1)
        assert record.getMessage().endswith(f"ValueError: {ESCAPED}")


def test_the_filter_keeps_given_values_and_survives_a_bad_format():
    record = logging.makeLogRecord({"msg": "%d", "args": ("text",), "attempt": "mine"})
    with log_context.working_on(7, "pay", 2):
        assert RunFilter().filter(record)

    assert (record.workflow_id, record.step_name, record.attempt, record.msg) == (7, "pay", "mine", "%d")
