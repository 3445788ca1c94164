"""``save`` and ``checkpoint``."""

import asyncio
from contextlib import suppress
from decimal import Decimal

import pytest

from queuety_celery import PermanentError, step_context
from queuety_celery.store.queries import checkpoints, jobs
from queuety_celery.values.clock import SECOND
from tests.app import lasting


def counting(seen, at_two=lambda run: None):
    """A handler that counts to three, and lets something happen once, just before it saves the two."""
    actions = [at_two]

    def handle(state, *_):
        context = step_context()
        for number in range((context.checkpoint or 0) + 1, 4):
            seen.append((number, context.attempt))
            if number == 2 and actions:
                actions.pop()(context.workflow_id)
            with suppress(Exception):
                context.save(number)

    return handle


def failing(run):
    raise ConnectionError("the file is gone")


@pytest.mark.all_databases
def test_a_checkpoint_outlives_attempts_and_a_retry_but_not_its_visit(bench):
    seen = []

    def step(state):
        seen.append(step_context().checkpoint)
        step_context().save({"last": Decimal(len(seen))})
        assert step_context().checkpoint == {"last": len(seen)}
        assert len(seen) > 2

    run = bench.flow(bench.handler("step", does=step, max_attempts=2, backoff=[0]), "step").dispatch()
    bench.drain()
    bench.queuety.retry_workflow(run)
    bench.drain()

    assert (seen, bench.status(run).status) == ([None, {"last": 1}, {"last": 2}, None], "completed")


@pytest.mark.all_databases
def test_neither_a_lost_claim_nor_a_late_statement_takes_a_checkpoint_back(bench):
    run, ask = bench.flow(bench.handler("step")).dispatch(), bench.engine.database.run_autocommit
    old = ask(lambda db: jobs.claim(db, run, "1", 11, SECOND, "one", "task"))[0]
    for number in (1, 3, 2):
        assert ask(lambda db, number=number: checkpoints.save(db, old, "1", number, str(number)))
    assert ask(lambda db: checkpoints.read(db, old)).content == "3"

    ask(lambda db: jobs.unclaim(db, run, "1", 11))
    new = ask(lambda db: jobs.claim(db, run, "1", 12, SECOND, "two", "task"))[0]
    ask(lambda db: checkpoints.save(db, new, "1", 1, "4"))
    assert ask(lambda db: checkpoints.save(db, old, "1", 9, "0")) is None
    assert ask(lambda db: checkpoints.read(db, new)).content == "4"


@pytest.mark.parametrize("kind", ["step", "branch", "batch", "signal"])
def test_a_pause_stops_the_handler_after_the_save_and_uses_no_attempt(desk, kind):
    seen = []
    name = desk.step("count", counting(seen, desk.queuety.pause_workflow))
    flow = {
        "step": desk.flow().then(name),
        "branch": desk.flow().for_each("items", name, max_concurrency=1),
        "batch": desk.flow().for_each("items", name, batch_size=5),
        "signal": desk.flow().delay(60).on_signal("count", name),
    }[kind]
    run = flow.dispatch({"items": ["a", "b"]})
    desk.queuety.signal(run, "count")
    desk.drain()
    assert seen == [(1, 1), (2, 1)]

    desk.queuety.resume_workflow(run)
    assert desk.finish(run).status == "completed"
    assert sorted(seen) == sorted([(1, 1), (2, 1), (3, 1)] * (2 if kind in ("branch", "batch") else 1))


@pytest.mark.parametrize("ending", ["cancel", "error"])
@pytest.mark.parametrize("partial", [None, True])
def test_a_step_that_saved_and_did_not_complete_is_in_doubt(desk, ending, partial):
    seen, undone = [], []
    name = desk.step("count", counting(seen, desk.queuety.cancel_workflow if ending == "cancel" else failing))
    flow = desk.flow().then(name).compensate_with(desk.step("undo", counting(undone)), partial=partial)
    run = desk.run(flow.compensate_on_failure())

    assert len(seen) == 2
    if partial:
        assert (run.compensation, [number for number, _ in undone]) == ("completed", [1, 2, 3])
    else:
        assert (run.compensation, undone, "saved a checkpoint" in run.error) == ("failed", [], True)


@pytest.mark.parametrize("how", ["caught", "in a group"])
def test_a_handler_that_hides_its_stop_has_not_completed(desk, how):
    async def save():
        step_context().save(1)

    async def in_a_group():
        await asyncio.gather(save(), return_exceptions=True)
        raise KeyError("something else")

    def step(state):
        if step_context().checkpoint is None:
            desk.queuety.pause_workflow(step_context().workflow_id)
            if how == "in a group":
                return in_a_group()
            with suppress(BaseException):
                step_context().save(1)
        return {"whole": step_context().checkpoint == 1 and len(desk.calls) == 2}

    run = desk.settled(desk.flow().then(desk.step("step", step)))
    desk.queuety.resume_workflow(run)

    assert desk.finish(run).state == {"whole": True}


def test_an_export_keeps_it_and_a_rewind_and_a_fork_clear_it(desk):
    seen = []
    run = desk.settled(
        desk.flow("first").then(desk.step("count", counting(seen, desk.queuety.pause_workflow)))
    )
    document = desk.queuety.export_workflow(run)
    desk.queuety.rewind_workflow(run, "first")
    for other, rest in [(desk.queuety.fork_workflow(run), [1, 2, 3]), (run, [1, 2, 3])]:
        del seen[:]
        with suppress(Exception):
            desk.queuety.resume_workflow(other)
        assert (desk.finish(other).status, [number for number, _ in seen]) == ("completed", rest)
    desk.queuety.resume_workflow(desk.queuety.replay_workflow(document))
    desk.drain()
    assert seen[3:] == [(3, 1)]


def test_it_is_refused_in_a_transactional_handler_and_for_what_cannot_be_stored(desk):
    desk.queuety.handler(name="together", transactional=True)(lambda state: step_context().save(1))
    with pytest.raises(PermanentError, match="transactional"):
        desk.call("together")
    with pytest.raises(PermanentError, match="checkpoint"):
        desk.call(desk.step("odd", lambda state: step_context().save(object())))


def rows_of(site, run):
    return [effect.details["row"] for effect in site.effects.of(run, "row")]


def test_a_lost_worker_uses_an_attempt_only_if_it_got_no_further(private_site):
    private_site.start_worker("--concurrency=2")
    flow = private_site.queuety.workflow("export").then(lasting.export_rows)
    healthy, stuck = (
        flow.dispatch({"rows": 4, "dies_after": [1, 2, 3]}),
        flow.dispatch({"rows": 4, "dies_before": [2]}),
    )

    assert (private_site.finish(healthy, 60).status, rows_of(private_site, healthy)) == (
        "completed",
        [1, 2, 3, 4],
    )
    assert private_site.finish(stuck, 60).error.startswith("WorkerLost")


@pytest.mark.parametrize(
    ("pool", "handler"),
    [
        ("prefork", lasting.export_rows),
        pytest.param("threads", lasting.export_rows_async, marks=pytest.mark.slow),
        pytest.param("solo", lasting.export_rows, marks=pytest.mark.slow),
        pytest.param("gevent", lasting.export_rows_async, marks=pytest.mark.slow),
    ],
)
def test_three_deploys_do_not_fail_a_healthy_export(private_site, pool, handler):
    site = private_site
    run = site.queuety.workflow("export").then(handler).dispatch({"rows": 100_000, "pause": 0.02})
    for _ in range(3):
        worker = site.start_worker(f"--pool={pool}")
        site.effects.wait_for(run, "row", len(rows_of(site, run)) + 2)
        worker.stop()

    assert (site.status(run).status, {effect.attempt for effect in site.effects.of(run)}) == ("running", {1})
    assert rows_of(site, run) == list(range(1, len(rows_of(site, run)) + 1))


def test_a_stream_goes_on_from_its_checkpoint(desk):
    def talk(state):
        for number in range((step_context().checkpoint or 0) + 1, 4):
            yield str(number)
            if number == 2:
                desk.queuety.pause_workflow(step_context().workflow_id)
            step_context().save(number)

    desk.queuety.handler(name="talk")(talk)
    run = desk.settled(desk.flow().then("talk", "talk"))
    desk.queuety.resume_workflow(run)

    assert desk.finish(run).state == {"talk_chunks": ["1", "2", "3"]}
