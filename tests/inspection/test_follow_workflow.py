import pytest

from queuety_celery import QueuetyError, RetryAfter, step_context


@pytest.fixture
def run(desk):
    @desk.queuety.handler
    def write(state):
        done = state.get("passes", 0)
        assert len(step_context().chunks) == 2 * (step_context().attempt - 1)
        yield f"{done}.{step_context().attempt}a"
        yield f"{done}.{step_context().attempt}b"
        if step_context().attempt == 1:
            raise RetryAfter(0)
        return {"passes": done + 1}

    return desk.flow().then(write, "write").repeat_until("write", "passes", 2).dispatch()


def test_events_and_chunks_come_in_order_across_attempts_and_passes(desk, run):
    updates = list(desk.queuety.follow_workflow(run))

    def one_pass(n):
        return [
            f"{n}.1a",
            f"{n}.1b",
            "attempt_failed",
            f"{n}.2a",
            f"{n}.2b",
            "step_completed",
            "step_completed",
        ]

    assert [update.text or update.kind for update in updates] == [
        "dispatched",
        *one_pass(0),
        *one_pass(1),
        "completed",
    ]
    assert {update.step_name for update in updates if update.kind == "chunk"} == {"write"}


def test_every_cursor_resumes_exactly(desk, run):
    updates = list(desk.queuety.follow_workflow(run))
    for number, update in enumerate(updates, 1):
        assert list(desk.queuety.follow_workflow(run, after=update.cursor)) == updates[number:]
    with pytest.raises(QueuetyError, match="after must be the cursor"):
        desk.queuety.follow_workflow(run, after="7")
