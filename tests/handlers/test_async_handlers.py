import asyncio

import pytest

from queuety_celery.testing import WorkflowKit
from tests.app import awaiting
from tests.support.lab import Lab


@pytest.fixture(scope="module", params=["prefork", "threads", "gevent"])
def site(request, session_lab, shared_site):
    """Only on a main thread, as in prefork, does an alarm take part in time-outs."""
    if request.param == "prefork":
        yield shared_site("mariadb")
        return
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        site.start_worker(f"--pool={request.param}")
        yield site


def finish(site, handler):
    return site.finish(site.queuety.workflow("async").then(handler, "work").dispatch())


def test_a_coroutine_is_retried_and_its_subtasks_see_the_context(site):
    status = finish(site, awaiting.fetch)

    assert status.state == {"attempts": [2, 2], "run": status.workflow_id}
    assert status.artifact_keys == ["page"]


def test_a_class_may_be_async_in_every_role(site):
    flow = site.queuety.workflow("async").then(awaiting.Squares)
    run = flow.for_each("numbers", awaiting.Squares, reducer=awaiting.Squares).dispatch()

    assert site.finish(run).state["sum"] == 14


def test_async_generators_stream_and_resume(site):
    assert finish(site, awaiting.dictate).state == {"work_chunks": ["one", "two", "three"]}
    assert finish(site, awaiting.Dictation).state == {"text": "ab"}


def test_a_timeout_cancels_the_coroutine_and_uses_an_attempt(site):
    status = finish(site, awaiting.hang)

    assert "timed out" in status.error
    assert site.effects.wait_for(status.workflow_id, "hang", 2, "cleaned up").attempt == 2


def test_prefork_interrupts_a_coroutine_that_blocks_its_loop(shared_site):
    site = shared_site("mariadb")
    status = finish(site, awaiting.block_the_loop)

    assert "timed out" in status.error
    site.effects.wait_for(status.workflow_id, "block", phase="interrupted")


def test_a_timeout_stops_an_async_generator_and_keeps_its_chunks(site):
    status = finish(site, awaiting.hang_in_mid_stream)

    assert "timed out" in status.error
    assert list(site.queuety.stream_chunks(status.workflow_id, "work")) == ["first"]


def test_a_cancelled_coroutine_is_an_ordinary_failure(site):
    assert "coroutine was cancelled" in finish(site, awaiting.cancel_itself).error


def test_the_threads_own_event_loop_is_left_alone(offline_queuety):
    theirs = asyncio.new_event_loop()
    asyncio.set_event_loop(theirs)
    try:
        with WorkflowKit(offline_queuety) as kit:
            assert kit.run(offline_queuety.workflow("async").then(awaiting.fetch)).status == "completed"
        assert asyncio.get_event_loop() is theirs
    finally:
        asyncio.set_event_loop(None)
        theirs.close()


def test_the_kit_runs_async_handlers_from_an_async_test(offline_queuety):
    async def async_test():
        with WorkflowKit(offline_queuety) as kit:
            return kit.run(offline_queuety.workflow("async").then(awaiting.fetch))

    assert asyncio.run(async_test()).state["attempts"] == [2, 2]
