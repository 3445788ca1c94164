"""``queuety.aio``: the calls that touch the database, for ``async`` code.

A call runs in a thread, on the process's usual connections. One with ``connection=`` runs on the caller's
asyncio connection, through SQLAlchemy's ``run_sync``.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy.util import await_only

from ..builder import WorkflowBuilder
from ..builder.base import Headers, Payload
from ..errors import QueuetyError, SetupError
from ..inspection import streams, updates, waiting
from ..inspection.watcher import Watcher
from ..model import WorkflowState, WorkflowUpdate
from ..store.db.database import off_the_loop
from ..values import checks
from ..values.checks import Seconds
from .base import Client, as_run_id, as_timeout
from .managing import Managing
from .mending import Mending
from .reading import Reading
from .replies import ForReply
from .scheduling import Scheduling
from .signalling import Signalling

T = TypeVar("T")
P = ParamSpec("P")


async def _call(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    if (connection := options.get("connection")) is None or connection is False:
        return await asyncio.to_thread(function, *arguments, **options)
    if not hasattr(connection, "run_sync") and hasattr(connection, "session_factory"):
        connection = connection()  # a scoped session
    if not hasattr(connection, "run_sync"):
        raise SetupError(
            f"Here, connection= must be an AsyncConnection or an AsyncSession; got "
            f"{type(connection).__name__}. For any other, use the call on Queuety itself."
        )

    def on_the_loop(db: Any) -> T:
        context, loop = copy_context(), asyncio.get_running_loop()
        token = off_the_loop.set(lambda work: await_only(loop.run_in_executor(None, context.run, work)))
        try:
            return function(*arguments, **{**options, "connection": db})
        finally:
            off_the_loop.reset(token)

    result: T = await connection.run_sync(on_the_loop)
    return result


def _as_coroutine(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate["AsyncQueuety", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncQueuety", /, *arguments: P.args, **options: P.kwargs) -> T:
        bound: Callable[..., T] = getattr(self._client, method.__name__)
        return await _call(bound, *arguments, **options)

    return call


class AsyncQueuety:
    """Each method takes the same arguments as its namesake on ``Queuety``.

    ``connection=`` takes an ``AsyncSession`` or an ``AsyncConnection``, on aiomysql, asyncmy or aiosqlite.
    With Django's connections, use the ordinary calls inside ``sync_to_async``.

    Waiting and following hold no thread or connection: one poll every 50 ms serves all of a loop's tasks. If
    a process follows many runs, call ``gc.freeze()`` after start-up, or the garbage collector stalls its
    loop. Other calls run in the loop's thread pool, and finish even if their task is cancelled.
    """

    def __init__(self, client: Client, template: Callable[[str, str | None, bool], WorkflowBuilder]) -> None:
        self._client = client
        self._template = template
        self._watchers: dict[object, Watcher] = {}

    workflow_status = _as_coroutine(Reading.workflow_status)
    explain_workflow = _as_coroutine(Reading.explain_workflow)
    list_workflows = _as_coroutine(Reading.list_workflows)
    failures = _as_coroutine(Reading.failures)
    step_times = _as_coroutine(Reading.step_times)
    find_workflow = _as_coroutine(Reading.find_workflow)
    workflow_timeline = _as_coroutine(Reading.workflow_timeline)
    workflow_signals = _as_coroutine(Reading.workflow_signals)
    workflow_state_at = _as_coroutine(Reading.workflow_state_at)
    list_limits = _as_coroutine(Reading.list_limits)
    workflow_artifact = _as_coroutine(Reading.workflow_artifact)
    workflow_artifacts = _as_coroutine(Reading.workflow_artifacts)
    signal = _as_coroutine(Signalling.signal)
    signal_by_key = _as_coroutine(Signalling.signal_by_key)
    approve_workflow = _as_coroutine(Signalling.approve_workflow)
    reject_workflow = _as_coroutine(Signalling.reject_workflow)
    submit_workflow_input = _as_coroutine(Signalling.submit_workflow_input)
    migrate = _as_coroutine(Managing.migrate)
    pause_workflow = _as_coroutine(Managing.pause_workflow)
    resume_workflow = _as_coroutine(Managing.resume_workflow)
    retry_workflow = _as_coroutine(Managing.retry_workflow)
    cancel_workflow = _as_coroutine(Managing.cancel_workflow)
    retry_compensation = _as_coroutine(Managing.retry_compensation)
    dismiss_compensation = _as_coroutine(Managing.dismiss_compensation)
    rewind_workflow = _as_coroutine(Managing.rewind_workflow)
    fork_workflow = _as_coroutine(Managing.fork_workflow)
    export_workflow = _as_coroutine(Managing.export_workflow)
    replay_workflow = _as_coroutine(Managing.replay_workflow)
    delete_workflow = _as_coroutine(Managing.delete_workflow)
    purge = _as_coroutine(Managing.purge)
    set_limit = _as_coroutine(Managing.set_limit)
    put_artifact = _as_coroutine(Managing.put_artifact)
    set_schedule = _as_coroutine(Scheduling.set_schedule)
    pause_schedule = _as_coroutine(Scheduling.pause_schedule)
    resume_schedule = _as_coroutine(Scheduling.resume_schedule)
    delete_schedule = _as_coroutine(Scheduling.delete_schedule)
    trigger_schedule = _as_coroutine(Scheduling.trigger_schedule)
    backfill_schedule = _as_coroutine(Scheduling.backfill_schedule)
    list_schedules = _as_coroutine(Scheduling.list_schedules)
    update_state = _as_coroutine(Mending.update_state)
    skip_step = _as_coroutine(Mending.skip_step)
    upgrade_workflow = _as_coroutine(Mending.upgrade_workflow)

    async def dispatch(
        self,
        flow: WorkflowBuilder,
        payload: Payload = None,
        *,
        connection: Any = None,
        headers: Headers = None,
    ) -> int:
        """As ``flow.dispatch``."""
        return await _call(
            _builder(flow)._through(self._client).dispatch, payload, connection=connection, headers=headers
        )

    async def dispatch_many(
        self,
        flow: WorkflowBuilder,
        payloads: Iterable[Payload],
        *,
        keys: Iterable[str | None] | None = None,
        any_payload: bool = False,
        connection: Any = None,
        headers: Headers = None,
    ) -> list[int]:
        """As ``flow.dispatch_many``."""
        dispatch = _builder(flow)._through(self._client).dispatch_many
        return await _call(
            dispatch, payloads, keys=keys, any_payload=any_payload, connection=connection, headers=headers
        )

    async def run_workflow(
        self,
        name: str,
        payload: Payload = None,
        *,
        idempotency_key: str | None = None,
        any_payload: bool = False,
        connection: Any = None,
        headers: Headers = None,
    ) -> int:
        """Dispatch the template with this name."""
        flow = await asyncio.to_thread(self._template, name, idempotency_key, any_payload)
        return await self.dispatch(flow, payload, connection=connection, headers=headers)

    async def wait_until_finished(self, id: int, timeout: Seconds | None = None) -> WorkflowState:
        """The status once the run has ended and so has its compensation. Raises ``TimeoutError``."""
        return await self._until_answered(waiting.ForEnd(self._client._own_engine, id), as_timeout(timeout))

    async def wait_until_step(
        self, id: int, step: int | str, timeout: Seconds | None = None
    ) -> WorkflowState:
        """The status once this step has completed in the current round."""
        return await self._until_answered(
            waiting.ForStep(self._client._own_engine, id, step), as_timeout(timeout)
        )

    async def request(
        self,
        id: int,
        signal_name: str,
        data: Any = None,
        *,
        timeout: Seconds | None = 10,
        signal_id: str | None = None,
    ) -> dict[str, Any]:
        """Send a signal that ``on_signal`` handles, and return what its handler returned."""
        limit = as_timeout(timeout)
        wait = await asyncio.to_thread(
            lambda: ForReply(self._client, id, signal_name, data, signal_id).send()
        )
        return await self._until_answered(wait, limit)

    async def _until_answered(self, wait: waiting.Wait[T], timeout: float | None) -> T:
        started, mark = time.monotonic(), None
        with self._watching(wait.run_id, wait.longest_pause) as watcher:
            while (found := await watcher.read(wait.look)) is None:
                left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
                try:
                    mark = await asyncio.wait_for(watcher.change(wait.run_id, mark), left)
                except asyncio.TimeoutError:
                    break
            else:
                return found
        return await asyncio.to_thread(wait.give_up, timeout or 0)

    async def follow_workflow(
        self, id: int, after: str | None = None, timeout: Seconds | None = None
    ) -> AsyncIterator[WorkflowUpdate]:
        """The run's events and chunks as they come, for ``async for``. ``after`` is a cursor."""
        cursor, mark, patience = updates.Cursor.parse(after), None, updates.Patience(id, as_timeout(timeout))
        with self._watching(id) as watcher:
            engine = watcher.engine

            def read(cursor: updates.Cursor, is_first: bool) -> updates.Page:
                view = engine.view(id) if is_first else streams.patiently(partial(engine.view, id))
                return streams.patiently(partial(updates.page, view, cursor))

            page = await watcher.read(partial(read, cursor, True))
            while True:
                for update in page.updates:
                    yield update
                cursor = page.cursor
                if not page.is_full:
                    if page.is_over:
                        return
                    left = patience.left()
                    try:
                        mark = await asyncio.wait_for(watcher.change(id, mark), left)
                    except asyncio.TimeoutError:
                        raise patience.timed_out from None
                page = await watcher.read_once(id, cursor, partial(read, cursor, False))

    async def stream_chunks(self, id: int, step_name: str, after: int = 0) -> AsyncIterator[str]:
        """A streaming step's chunks as they are stored, for ``async for``. ``after`` is how many to skip."""
        start, mark = checks.count("after", after, 0, QueuetyError), None
        with self._watching(id) as watcher:
            view = await watcher.read(partial(watcher.engine.view, id))
            pages = streams.pages(watcher.engine, view, view.step_index(step_name), start)
            while (found := await watcher.read(partial(next, pages, False))) is not False:
                if isinstance(found, list):
                    for chunk in found:
                        yield chunk
                else:
                    mark = await watcher.change(id, mark)

    @contextmanager
    def _watching(self, run_id: int, pause: float = streams.POLL_SECONDS) -> Iterator[Watcher]:
        engine = self._client._own_engine
        key = (asyncio.get_running_loop(), engine)
        watcher = self._watchers.get(key) or self._watchers.setdefault(key, Watcher(engine))
        try:
            with watcher.watching(as_run_id(run_id), pause):
                yield watcher
        finally:
            if watcher.is_idle:
                self._watchers.pop(key, None)


def _builder(flow: object) -> WorkflowBuilder:
    if not isinstance(flow, WorkflowBuilder):
        raise checks.wrong("flow", "a builder from queuety.workflow(name)", flow)
    return flow
