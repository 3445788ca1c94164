"""An attempt that does not take the earlier chunks starts its stream again."""

import pytest

from queuety_celery import step_context


def payments(state):
    yield "pay ann"
    if step_context().attempt == 1:
        raise ValueError("dropped")
    yield "pay bob"


class Payments:
    def stream(self, state):
        return payments(state)


@pytest.mark.parametrize("handler", [payments, Payments])
def test_a_retried_stream_has_each_chunk_once(desk, handler):
    desk.queuety.handler(handler)
    run = desk.settled(desk.flow().then(handler, "pay"))
    live = desk.queuety.stream_chunks(run, "pay")
    assert next(live) == "pay ann"
    seen = [update.cursor for _, update in zip(range(2), desk.queuety.follow_workflow(run), strict=False)]

    assert desk.finish(run).state == {"pay_chunks": ["pay ann", "pay bob"]}

    assert list(desk.queuety.stream_chunks(run, "pay")) == ["pay ann", "pay bob"]
    assert list(live) == list(desk.queuety.stream_chunks(run, "pay", after=1)) == ["pay bob"]
    later = [update.text or update.kind for update in desk.queuety.follow_workflow(run, after=seen[-1])]
    assert later == [
        "attempt_failed",
        "stream_restarted",
        "pay ann",
        "pay bob",
        "step_completed",
        "completed",
    ]
