"""What the buttons and forms do, and what they refuse."""

import pytest

from queuety_celery.admin import acting_as
from queuety_celery.dashboard import create_app
from tests.support.dashboards import form_of, text_of
from tests.support.tills import charging, raising


class Tab:
    """A run's page as it was when it was opened."""

    def __init__(self, desk, run, user="ada"):
        self.client = create_app(desk.queuety, authenticate=lambda environ: user).test_client()
        self.url = f"/runs/{run}"
        self.page = self.client.get(self.url)

    def press(self, name, **fields):
        assert f'action="{self.url}/{name}"' in self.page.text
        data = {**form_of(self.page), **fields}
        return self.client.post(f"{self.url}/{name}", data=data, follow_redirects=True)


def refused_without_a_trace(desk, run, press, status=409):
    before = desk.queuety.workflow_timeline(run)
    response = press()
    assert response.status_code == status
    assert desk.queuety.workflow_timeline(run) == before
    return text_of(response)


@pytest.mark.parametrize("name", ["retry", "cancel", "update-state", "skip-step", "upgrade"])
def test_an_old_tab_is_refused_although_the_run_has_failed_again(desk, name):
    flow = desk.queuety.register_workflow(desk.flow("pay"))
    desk.fail("pay")
    run = desk.settled(flow)
    old = Tab(desk, run)
    Tab(desk, run, "grace").press("retry")
    assert desk.finish(run).status == "failed"
    fields = {"reason": "why", "values": '{"a": 1}', "template": "desk"}
    text = refused_without_a_trace(desk, run, lambda: old.press(name, **fields))
    assert "The run has moved on It was retried by grace (dashboard) at" in text
    assert "Nothing was changed" not in text
    assert Tab(desk, run).press(name, **fields).status_code == 200


def test_an_old_tab_cannot_resume_a_later_pause(desk):
    run = desk.settled(desk.flow().wait_for_approval())
    desk.queuety.pause_workflow(run)
    old = Tab(desk, run)
    desk.queuety.resume_workflow(run)
    with acting_as("grace@laptop"):
        desk.queuety.pause_workflow(run)
    text = refused_without_a_trace(desk, run, lambda: old.press("resume"))
    assert "It was resumed by the application" in text
    assert "It was paused by grace@laptop" in text


def test_a_compensation_is_retried_once_from_one_page(desk):
    run = desk.settled(desk.flow("pay", undoable=True).wait_for_approval())
    desk.fail("undo_pay")
    desk.cancel(run)
    tab = Tab(desk, run)
    tab.press("retry-compensation")
    assert desk.finish(run).compensation == "failed"
    text = refused_without_a_trace(desk, run, lambda: tab.press("retry-compensation"))
    assert "Its compensation was retried by ada (dashboard)" in text


def test_an_approval_does_not_cover_a_state_that_has_changed_since(desk):
    run = desk.settled(desk.flow().wait_for_approval(), {"amount": 5})
    old = Tab(desk, run)
    Tab(desk, run, "grace").press("update-state", values='{"amount": 5000}', reason="more")
    assert "state was changed by grace" in refused_without_a_trace(desk, run, lambda: old.press("approve"))


def test_a_workers_progress_stops_a_skip_but_not_a_pause_or_a_cancel(desk):
    flow = desk.flow("a").wait_for_signal("go").wait_for_approval(name="gate")
    tab = Tab(desk, run := flow.dispatch())
    desk.drain()
    assert "went on by itself" in refused_without_a_trace(
        desk, run, lambda: tab.press("skip-step", reason="x")
    )
    tab.press("cancel")
    assert desk.status(run).status == "cancelled"

    tab = Tab(desk, run := desk.settled(flow))
    desk.queuety.signal(run, "go")
    assert "signalled by the application" in refused_without_a_trace(desk, run, lambda: tab.press("cancel"))
    tab.press("pause")
    assert desk.status(run).status == "paused"


def test_a_skip_that_is_still_undoing_a_child_is_named(desk):
    child = desk.flow("a", undoable=True).wait_for_approval()
    tab = Tab(desk, run := desk.settled(desk.queuety.workflow("parent").run_workflow("child", child)))
    tab.press("skip-step", reason="stuck")
    text = refused_without_a_trace(desk, run, lambda: tab.press("skip-step", reason="stuck"))
    assert "Its step is being skipped by ada (dashboard)" in text


def test_cancel_says_that_the_running_step_will_be_undone(desk):
    pages = []

    def cancel(run):
        tab = Tab(desk, run)
        pages.extend(map(text_of, [tab.page, tab.press("cancel")]))

    flow = desk.flow("reserve", "pay", undoable=True)
    desk.during("pay", cancel)
    run = desk.settled(flow)
    assert "will be undone: “reserve”. Step “pay” will be undone if it is under way" in pages[0]
    assert "Cancelled. These steps will be undone: “reserve”. Step “pay” will be undone if" in pages[1]
    assert desk.names(run) == ["reserve", "pay", "undo_pay", "undo_reserve"]
    plain = desk.settled(desk.flow("look").wait_for_approval())
    assert "So far it has no compensation to run" in text_of(Tab(desk, plain).page)


def test_a_notice_follows_an_action_once_and_never_a_link(desk):
    tab = Tab(desk, desk.settled(desk.flow().wait_for_approval()))
    assert 'class="notice"' not in tab.client.get(f"{tab.url}?done=approve").text
    assert "Approved." in text_of(tab.press("approve"))
    assert 'class="notice"' not in tab.client.get(tab.url).text


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_an_answer_takes_a_comment(desk, answer):
    tab = Tab(desk, desk.settled(desk.flow().wait_for_approval()))
    assert f"({answer}): <b>phoned</b>" in text_of(tab.press(answer, comment=" <b>phoned</b> "))


def test_a_run_is_mended_with_who_and_why(desk):
    flow = desk.flow("pay", "ship")
    desk.fail("pay")
    run = desk.settled(flow, {"iban": "wrong", "old": 1, "older": 2})
    desk.queuety.register_workflow(desk.flow("pay", "thank"))
    Tab(desk, run).press("update-state", values='{"iban": "right"}', remove="old\r\nolder", reason="typo")
    Tab(desk, run).press("upgrade", template="desk", reason="new flow")
    Tab(desk, run).press("skip-step", output='{"paid": true}', reason="by hand")
    assert desk.finish(run).state == {"iban": "right", "paid": True, "thank": True, "last": "thank"}
    assert [(e.kind, e.actor, e.note) for e in desk.queuety.workflow_timeline(run) if e.note] == [
        ("state_updated", "ada (dashboard)", "typo"),
        ("upgraded", "ada (dashboard)", "new flow"),
        ("step_skipped", "ada (dashboard)", "by hand"),
    ]
    assert 'id="mend"' not in Tab(desk, run).page.text


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("update-state", {}, "Give values to set"),
        ("update-state", {"values": "{"}, "is not valid JSON"),
        ("update-state", {"values": "[" * 10_000}, "is not valid JSON"),
        ("update-state", {"values": '{"a": 1, "a": 2}'}, "appears twice"),
        ("update-state", {"values": '{"a": 1}', "remove": "a"}, "both set and removed"),
        ("skip-step", {"output": "[1]"}, "must be a JSON object"),
        ("skip-step", {"reason": " "}, "Give a reason"),
        ("skip-step", {"seen": "many"}, "seen must be a whole number"),
        ("upgrade", {"template": "none"}, "No template is named 'none'"),
        ("upgrade", {"template": "desk"}, "Cannot upgrade workflow"),
    ],
)
def test_a_mistake_in_a_form_is_named(desk, name, fields, message):
    desk.queuety.register_workflow(desk.flow("other"))
    tab = Tab(desk, run := desk.settled(desk.flow().wait_for_approval(name="gate")))
    assert message in refused_without_a_trace(
        desk, run, lambda: tab.press(name, **{"reason": "x", **fields}), 400
    )


@pytest.mark.parametrize(("button", "refunds"), [("run-held", 1), ("dismiss-compensation", 0)])
def test_a_held_compensation_is_run_or_dismissed(desk, button, refunds):
    run = desk.run(charging(desk, raising(TimeoutError())).compensate_on_failure()).workflow_id
    tab = Tab(desk, run)
    assert "Step “charge” is in doubt TimeoutError" in text_of(tab.page)

    assert tab.press(button, reason="Checked with the bank").status_code == 200

    assert (desk.finish(run).compensation, len(desk.keys("refund"))) == ("completed", refunds)
