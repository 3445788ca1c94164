import asyncio
import threading
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from queuety_celery import InvalidTransition, SetupError, WorkflowNotFound
from queuety_celery.store.db.database import Database
from tests.support.tenants import request_of

DRIVERS = {"sqlite": "sqlite+aiosqlite", "mariadb": "mysql+aiomysql", "mysql": "mysql+asyncmy"}


@asynccontextmanager
async def session_on(site, database):
    url = make_url(site.database_url)
    engine = create_async_engine(url.set(drivername=DRIVERS[database]))
    try:
        async with AsyncSession(engine) as session:
            yield session
    finally:
        await engine.dispose()


def talking(bench, words):
    def talk(state):
        yield from words

    return bench.queuety.workflow("talk").wait_for_signal("go").then(bench.queuety.handler(talk), "talk")


async def collect(iterator):
    return [one async for one in iterator]


@pytest.mark.all_databases
def test_calls_join_an_async_sessions_transaction_and_never_use_the_loops_thread(
    bench, database, monkeypatch
):
    aio, threads, connect = bench.queuety.aio, set(), Database.connect
    flow = bench.queuety.workflow("order").wait_for_signal("paid", "payment")
    monkeypatch.setattr(
        Database, "connect", lambda *a, **k: threads.add(threading.current_thread()) or connect(*a, **k)
    )

    async def main():
        async with session_on(bench.site, database) as session:
            await session.execute(text("SELECT COUNT(*) FROM queuety_runs"))
            await aio.dispatch(flow, connection=session)
            await session.rollback()
            assert await aio.list_workflows() == []
            with request_of("acme"):
                run = await aio.dispatch(
                    flow.idempotency_key("a"), {"long": "'" * 20_000}, connection=session
                )
                more = await aio.dispatch_many(flow, [{}, {}], connection=await session.connection())
            await session.commit()
            await asyncio.to_thread(bench.drain)
            assert await aio.signal_by_key("order", "a", "paid", b"\xff", connection=session) == run
            await aio.cancel_workflow(more[0], connection=session)
            with pytest.raises(InvalidTransition):
                await aio.resume_workflow(more[1], connection=session)
            await session.commit()
        await asyncio.to_thread(bench.drain)
        return await aio.wait_until_finished(run), await aio.export_workflow(run)

    status, export = asyncio.run(main())
    assert (status.state["payment"], export["run"]["headers"]) == (b"\xff", '{"tenant":"acme"}')
    assert threads
    assert threading.current_thread() not in threads


def test_followers_get_what_the_blocking_calls_give_and_share_a_few_threads(bench):
    aio, words = bench.queuety.aio, [f"word {number}" for number in range(250)]
    run = talking(bench, words).dispatch()

    async def main():
        before = threading.active_count()
        tasks = [asyncio.create_task(collect(aio.follow_workflow(run))) for _ in range(60)]
        tasks += [asyncio.create_task(collect(aio.stream_chunks(run, "talk", 5))) for _ in range(3)]
        tasks += [asyncio.create_task(aio.wait_until_finished(run)) for _ in range(20)]
        with pytest.raises(TimeoutError, match="still waiting_for_signal after"):
            await aio.wait_until_finished(run, timeout=0.2)
        assert threading.active_count() - before <= 3
        await aio.signal(run, "go")
        await asyncio.to_thread(bench.drain)
        found = await asyncio.gather(*tasks)
        return found, await collect(aio.follow_workflow(run, after=found[0][100].cursor))

    found, resumed = asyncio.run(main())
    updates = list(bench.queuety.follow_workflow(run))
    assert found == [updates] * 60 + [words[5:]] * 3 + [bench.status(run)] * 20
    assert (resumed, aio._watchers) == (updates[101:], {})


def test_a_follower_that_leaves_disturbs_nobody_and_a_deleted_run_ends_the_others(bench):
    aio, run = bench.queuety.aio, talking(bench, []).dispatch()

    async def main():
        leaver, stayer = (asyncio.create_task(collect(aio.follow_workflow(run))) for _ in range(2))
        with pytest.raises(TimeoutError):
            await aio.wait_until_finished(run, timeout=0.1)
        leaver.cancel()
        with bench.site.engine.begin() as db:
            db.execute(text("DELETE FROM queuety_runs"))
        with pytest.raises(WorkflowNotFound):
            await stayer

    asyncio.run(main())


def test_the_kit_moves_while_a_coroutine_waits_and_a_blocking_connection_is_refused(desk):
    async def main():
        with pytest.raises(SetupError, match="AsyncConnection or an AsyncSession"):
            await desk.queuety.aio.dispatch(desk.flow("a"), connection=object())
        return await desk.queuety.aio.wait_until_finished(await desk.queuety.aio.dispatch(desk.flow("a")))

    assert asyncio.run(main()).status == "completed"
