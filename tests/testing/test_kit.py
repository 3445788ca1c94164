import os
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import Celery
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.orm import Session

from queuety_celery import DefinitionError, PermanentError, Queuety, QueuetyError, step_context
from queuety_celery.errors import SetupError
from queuety_celery.testing import WorkflowKit


@pytest.fixture
def queuety():
    """With no broker and no URL."""
    return Queuety(Celery("shop", set_as_current=False))


@pytest.fixture
def kit(queuety, queuety_kit):
    return queuety_kit(queuety)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def step(queuety, calls):
    def make(name, output=None, **options):
        return queuety.handler(name=name, **options)(lambda *_: calls.append(name) or output)

    return make


def test_nothing_runs_until_drain_and_drain_stops_at_a_timer(queuety, kit, step, calls):
    run = queuety.workflow("w").then(step("a", queue="mail")).delay(hours=1).then(step("b")).dispatch()
    assert calls == []

    assert (kit.drain(), calls) == (1, ["a"])
    assert (kit.drain(), queuety.workflow_status(run).status) == (0, "running")


def test_a_campaign_of_30_days_sends_each_mail_on_its_day(queuety, kit):
    began, days = kit.now, []
    mail = queuety.handler(name="mail")(lambda state: days.append((kit.now - began).days))
    flow = queuety.workflow("campaign")
    for _ in range(30):
        flow = flow.delay(days=1).then(mail)
    run = flow.dispatch()

    kit.skip(days=9, hours=23)
    assert days == list(range(1, 10))
    status = kit.finish(run)
    assert days == list(range(1, 31))
    assert (status.status, (status.finished_at - status.created_at).days) == ("completed", 30)


def test_signals_and_their_timeouts(queuety, kit, step, calls):
    flow = queuety.workflow("w").wait_for_approval(timeout=timedelta(days=2)).then(step("publish"))
    approved, forgotten = flow.dispatch(), flow.dispatch()
    kit.skip(days=1)
    queuety.approve_workflow(approved, {"by": "editor"})

    assert kit.finish(approved).state == {"approval": {"by": "editor"}}
    assert queuety.workflow_status(forgotten).status == "waiting_for_signal"
    assert kit.finish(forgotten).status == "failed"
    assert calls == ["publish"]


def test_finish_returns_when_only_a_signal_can_help(queuety, kit):
    assert kit.run(queuety.workflow("w").wait_for_signal("paid")).status == "waiting_for_signal"


def test_a_deadline_passes(queuety, kit, step, calls):
    flow = (
        queuety.workflow("w").wait_for_signal("paid").must_complete_within(days=3).on_deadline(step("late"))
    )

    assert (kit.run(flow).status, calls) == ("failed", ["late"])


def test_children_and_fan_outs(queuety, kit, step):
    square = queuety.handler(name="square")(lambda state, item, index: item * item)
    child = queuety.workflow("child").delay(days=1).parallel([step("a", {"a": 1}), step("b", {"b": 2})])
    flow = (
        queuety.workflow("w").run_workflow("child", child).for_each("items", square, "out", max_concurrency=2)
    )
    state = kit.run(flow.start_agents("items", child).wait_for_agents(), {"items": [1, 2, 3]}).state

    assert (state["a"], state["b"], len(state["agent_results"])) == (1, 2, 3)
    assert [result["output"] for result in state["out"]["results"]] == [1, 4, 9]


def test_a_failure_compensates(queuety, kit, step, calls):
    flow = queuety.workflow("w").then(step("charge")).compensate_with(step("refund")).then(step("ship"))
    kit.fail("ship", PermanentError("no stock"))
    status = kit.run(flow.compensate_on_failure())

    assert (status.status, status.compensation, calls) == ("failed", "completed", ["charge", "refund"])
    assert "no stock" in status.error


@pytest.mark.parametrize(("times", "outcome"), [(0, "completed"), (2, "completed"), (3, "failed")])
def test_failing_some_times_uses_attempts(queuety, kit, step, times, outcome):
    flow = queuety.workflow("w").then(charge := step("charge"))
    kit.fail(charge, times=times)
    status = kit.run(flow)

    assert status.status == outcome
    assert [event.kind for event in queuety.workflow_timeline(status.workflow_id)].count(
        "attempt_failed"
    ) == times


def test_stand_ins_and_runs_end_with_the_kit(queuety, step):
    flow = queuety.workflow("w").then(charge := step("charge", {"real": True}))
    with WorkflowKit(queuety) as kit:
        kit.replace(charge, lambda state: {"attempt": step_context().attempt})
        kit.replace("elsewhere", lambda state: {"far": True})
        kit.fail(charge, times=1)
        assert kit.run(flow.then("elsewhere")).state == {"attempt": 2, "far": True}
    with WorkflowKit(queuety) as kit:
        assert queuety.list_workflows() == []
        assert kit.run(flow).state == {"real": True}
    with pytest.raises(SetupError, match="No database is set"):
        flow.dispatch()


def test_a_missing_handler_is_named(queuety, kit):
    assert "'nowhere'" in kit.run(queuety.workflow("w").then("nowhere")).error


def test_rich_values_come_back_equal(queuety, kit, step):
    values = {"price": Decimal("1.10"), "at": datetime.now(timezone(timedelta(hours=2))), "id": uuid4()}

    assert kit.run(queuety.workflow("w").then(step("a", values))).state == values


@pytest.mark.parametrize("value", [{1: "a"}, float("nan")])
def test_values_that_production_refuses_fail_once(queuety, kit, step, calls, value):
    status = kit.run(queuety.workflow("w").then(step("a", {"culprit": value})))

    assert (status.status, calls) == ("failed", ["a"])
    assert "culprit" in status.error


def test_eager_apps_and_task_steps(queuety, kit):
    queuety.app.conf.task_always_eager = True

    @queuety.app.task(bind=True, shared=False)
    def add(self, left, right):
        if not self.request.retries:
            raise self.retry(countdown=7200)
        return left + right

    began = kit.now
    status = kit.run(queuety.workflow("w").then(queuety.task_step(add, "sum")), {"left": 1, "right": 2})
    assert status.state["sum"] == 3
    assert kit.now - began >= timedelta(hours=2)


def test_transactional_handlers_use_the_kits_database(queuety, kit, step, calls):
    follow_up = queuety.workflow("follow_up").then(step("mail"))

    @queuety.handler(transactional=True)
    def book(state):
        with Session(step_context().connection) as session:
            session.execute(text("INSERT INTO ledger VALUES (1)"))
            follow_up.dispatch(connection=session)
        if step_context().attempt == 1:
            raise ConnectionError

    with create_engine(kit.url, poolclass=NullPool).connect() as db:
        db.execute(text("CREATE TABLE ledger (amount INT)"))
        db.commit()
        assert kit.run(queuety.workflow("w").then(book)).error is None
        assert (db.scalar(text("SELECT COUNT(*) FROM ledger")), calls) == (1, ["mail"])


def test_application_code_may_migrate_pass_its_connection_and_wait(queuety, kit, step):
    queuety.migrate()
    with create_engine("sqlite://", poolclass=NullPool).begin() as theirs:
        run = queuety.workflow("w").then(step("a")).dispatch(connection=theirs)

    assert queuety.wait_until_finished(run, timeout=30).status == "completed"


def test_misuse_is_explained(queuety, step):
    kit, charge = WorkflowKit(queuety), step("charge")
    with pytest.raises(QueuetyError, match="not open"):
        kit.run(queuety.workflow("w").then(charge))
    with pytest.raises(DefinitionError, match="times"):
        kit.fail(charge, times=-1)
    with pytest.raises(DefinitionError, match="an exception"):
        kit.fail(charge, "declined")
    with pytest.raises(DefinitionError, match="not a registered handler"):
        kit.replace(print, print)


USERS_TEST = """
from celery import Celery
from queuety_celery import Queuety

queuety = Queuety(Celery("shop"))

@queuety.handler
def greet(state):
    return {"greeted": True}

def test_welcome(queuety_kit):
    assert queuety_kit(queuety).run(queuety.workflow("welcome").delay(days=1).then(greet)).state["greeted"]
"""


@pytest.mark.slow
def test_the_fixture_is_there_in_a_users_own_project(tmp_path):
    (tmp_path / "test_shop.py").write_text(USERS_TEST)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "CELERY_"))}
    command = [sys.executable, "-m", "pytest", "-q"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    assert "1 passed" in result.stdout, result.stdout + result.stderr
