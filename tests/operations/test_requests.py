"""``request`` and ``wait_until_step``."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from sqlalchemy import text

from queuety_celery import END, DefinitionError, InvalidTransition, Refused, RequestTimeout, step_context
from tests.app import basic, lasting
from tests.support.tills import raising


def deposit(state, data):
    if data["amount"] < 0:
        raise Refused("a deposit is never negative")
    return {
        "balance": state.get("balance", 0) + data["amount"],
        "_next_step": END if data.get("last") else None,
    }


def account(desk, handler=deposit):
    return desk.settled(
        desk.flow()
        .wait_for_signal("next", "got", name="wait")
        .restart()
        .on_signal("deposit", desk.step("deposit", handler))
    )


def kinds(queuety, run):
    return [event.kind for event in queuety.workflow_timeline(run)]


def test_the_reply_is_what_the_handler_returned_also_as_the_run_ends(desk):
    run = account(desk)

    assert desk.queuety.request(run, "deposit", {"amount": Decimal("1.50")}) == {"balance": Decimal("1.50")}
    assert desk.queuety.request(run, "deposit", {"amount": 1, "last": True}) == {"balance": Decimal("2.50")}
    with pytest.raises(InvalidTransition, match="it is completed"):
        desk.queuety.request(run, "deposit", {"amount": 1})


def test_a_refusal_changes_nothing_and_the_run_goes_on(desk):
    run = account(desk)
    with pytest.raises(Refused, match=r"^a deposit is never negative$"):
        desk.queuety.request(run, "deposit", {"amount": -1})
    desk.queuety.signal(run, "deposit", {"amount": -2})
    desk.drain()

    assert (desk.status(run).status, desk.status(run).state) == ("waiting_for_signal", {})
    assert (kinds(desk.queuety, run).count("signal_refused"), len(desk.calls)) == (2, 2)


def test_a_refusal_rolls_a_transactional_handler_back(desk):
    def handle(state, data):
        step_context().connection.execute(text("INSERT INTO paid VALUES (1)"))
        if data["refuse"]:
            raise Refused("no")

    desk._database.transact(lambda db: db.execute(text("CREATE TABLE paid (id PRIMARY KEY)")))
    desk.queuety.handler(name="pay", transactional=True, max_attempts=1)(handle)
    run = desk.settled(desk.flow().wait_for_signal("end").on_signal("pay", "pay"))
    with pytest.raises(Refused):
        desk.queuety.request(run, "pay", {"refuse": True})

    assert desk.queuety.request(run, "pay", {"refuse": False}) == {}


def test_a_repeated_id_gets_the_first_reply_after_a_restart_a_purge_and_the_end(desk):
    run, ask = account(desk), desk.queuety.request
    ask(run, "deposit", {"amount": 1}, signal_id="one")
    desk.queuety.signal(run, "deposit", {"amount": 1}, signal_id="plain")
    desk.queuety.signal(run, "next")
    desk.drain()
    desk.queuety.purge(0)
    desk.cancel(run)

    assert (ask(run, "deposit", {"amount": 5}, signal_id="one"), len(desk.calls)) == ({"balance": 1}, 2)
    with pytest.raises(InvalidTransition, match="no reply"):
        ask(run, "deposit", signal_id="plain")


def test_a_signal_that_nothing_would_answer_is_refused(desk):
    with pytest.raises(DefinitionError, match="It has one for: deposit"):
        desk.queuety.request(account(desk), "next")


def test_a_request_that_no_handler_has_begun_is_withdrawn_and_can_be_sent_again(desk):
    run = account(desk)
    desk.queuety.pause_workflow(run)
    with pytest.raises(TimeoutError, match="The run is paused") as late:
        desk.queuety.request(run, "deposit", {"amount": 1}, timeout=0.01, signal_id="one")
    desk.queuety.resume_workflow(run)
    desk.drain()

    assert (
        pickle.loads(pickle.dumps(late.value)).withdrawn,
        desk.calls,
        desk.queuety.workflow_signals(run),
    ) == (True, [], [])
    assert desk.queuety.request(run, "deposit", {"amount": 2}, signal_id="one") == {"balance": 2}


def test_one_whose_handler_has_failed_an_attempt_is_not_withdrawn(desk):
    desk.queuety.handler(name="flaky", backoff=[60])(deposit)
    desk.fail("flaky", times=1)
    run = desk.settled(desk.flow().wait_for_signal("end").on_signal("deposit", "flaky"))
    with pytest.raises(RequestTimeout, match="same signal_id") as late:
        desk.queuety.request(run, "deposit", {"amount": 1}, timeout=0.01, signal_id="one")
    desk.skip(61)

    assert (late.value.withdrawn, desk.queuety.request(run, "deposit", signal_id="one")) == (
        False,
        {"balance": 1},
    )


def test_a_request_that_a_failed_run_left_unanswered_is_not_applied_by_a_retry(desk):
    desk.fail(desk.step("work"), times=1)
    run = desk.flow().then("work").on_signal("deposit", desk.step("deposit", deposit)).dispatch()
    with pytest.raises(InvalidTransition, match="was withdrawn"):
        desk.queuety.request(run, "deposit", {"amount": 1})
    desk.queuety.retry_workflow(run)

    assert (desk.finish(run).status, desk.names(run)) == ("completed", ["work"])


def test_a_handler_that_fails_the_run_ends_the_wait(desk):
    with pytest.raises(InvalidTransition, match="may take effect"):
        desk.queuety.request(account(desk, raising(KeyError())), "deposit")


@pytest.mark.all_databases
def test_with_no_worker_it_says_so_and_the_old_message_does_nothing(bench):
    bench.queuety.handler(name="deposit")(deposit)
    run = bench.queuety.workflow("account").wait_for_signal("end").on_signal("deposit", "deposit").dispatch()
    with pytest.raises(RequestTimeout, match=r"(?i)no worker|no relay") as late:
        bench.queuety.request(run, "deposit", {"amount": 1}, timeout=0)
    bench.queuety.signal(run, "end")
    bench.drain()

    assert (late.value.withdrawn, bench.status(run).status, bench.status(run).state) == (
        True,
        "completed",
        {},
    )


def test_one_whose_handler_is_at_work_is_not_withdrawn(site):
    site.gates.hold("deposit")
    run = (
        site.queuety.workflow("account")
        .wait_for_signal("end")
        .on_signal("deposit", lasting.deposit)
        .dispatch()
    )
    with ThreadPoolExecutor(1) as thread:
        patient = thread.submit(
            site.queuety.request, run, "deposit", {"amount": 1}, signal_id="one", timeout=60
        )
        site.effects.wait_for(run, "deposit")
        with pytest.raises(RequestTimeout) as late:
            site.queuety.request(run, "deposit", signal_id="one", timeout=0)
        site.gates.release("deposit")

        assert (late.value.withdrawn, patient.result()) == (False, {"balance": 1})


def test_asyncio_callers_each_get_their_own_reply_across_restarts(site):
    flow = (
        site.queuety.workflow("account")
        .then(basic.do_nothing, "open")
        .delay(0.05)
        .restart()
        .on_signal("deposit", lasting.deposit)
    )
    run, aio = flow.dispatch(), site.queuety.aio

    async def ask():
        await aio.wait_until_step(run, "open", 30)
        asked = [aio.request(run, "deposit", {"amount": amount}, timeout=60) for amount in [1] * 30 + [-1]]
        return await asyncio.gather(*asked, return_exceptions=True)

    *replies, refused = asyncio.run(ask())
    site.queuety.cancel_workflow(run)

    assert (sorted(reply["balance"] for reply in replies), type(refused)) == (list(range(1, 31)), Refused)


def test_wait_until_step_is_about_this_round(desk):
    run, wait = (
        desk.flow("a").wait_for_signal("next", "got").then(desk.step("b"), "b").restart().dispatch(),
        desk.queuety.wait_until_step,
    )
    assert wait(run, "a").status == "waiting_for_signal"
    desk.queuety.signal(run, "next")
    assert (wait(run, "b").round, wait(run, 0, timeout=0).round) == (2, 2)

    with pytest.raises(TimeoutError, match="waiting_for_signal"):
        wait(run, "b", timeout=0.01)
    with pytest.raises(DefinitionError, match="no step 'c'"):
        wait(run, "c")
    desk.cancel(run)
    with pytest.raises(InvalidTransition, match="is cancelled"):
        wait(run, "b")


def test_a_step_that_a_rewind_has_taken_back_has_not_completed(desk):
    run = desk.run(
        desk.flow("a").wait_for_signal("go", timeout=1, on_timeout="b").then(desk.step("b"), "b")
    ).workflow_id
    desk.queuety.rewind_workflow(run, "a")

    assert desk.queuety.wait_until_step(run, "a", timeout=0)
    with pytest.raises(TimeoutError):
        desk.queuety.wait_until_step(run, "b", timeout=0)


def test_following_has_a_timeout(desk):
    run, seen = account(desk), []

    async def follow():
        async for update in desk.queuety.aio.follow_workflow(run, timeout=0.05):
            seen.append(update.kind)

    for call in (
        lambda: seen.extend(one.kind for one in desk.queuety.follow_workflow(run, timeout=0.05)),
        lambda: asyncio.run(follow()),
    ):
        with pytest.raises(TimeoutError, match="has not finished"):
            call()
    assert seen == ["dispatched", "waiting"] * 2
