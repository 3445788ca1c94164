"""Runs the heartbeat, the watchdog and the relay's loop in threads of every ``celery worker``."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from celery import Celery, bootsteps, signals
from celery.concurrency import prefork

from .. import log_context
from ..errors import SetupError
from ..store.queries.workers import Worker
from ..values.formats import FORMAT
from . import pool_process, sealed_headers, stopping
from .heartbeat import Duties, Heartbeat
from .loop import RelayLoop
from .messages import JOB_TASK, LEAST_TIME_LIMIT, SPARE_SECONDS
from .runtime import GetRuntime, Runtime
from .watchdog import Watchdog

log = log_context.get_logger(__name__)

_FORK_WAIT_SECONDS = 1
_STOP_WAIT_SECONDS = 3


def install(app: Celery, get_runtime: GetRuntime, duties: Duties) -> None:
    class QueuetyRelay(_RelayStep):
        name = "queuety_celery.relay"

        def runtime(self) -> Runtime:
            return get_runtime()

        def duties(self) -> Duties:
            return duties

    steps: Any = app.steps
    steps["worker"].add(QueuetyRelay)


class _RelayStep(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    _runtime: Runtime | None = None
    _loop: RelayLoop | None = None
    _heartbeat: Heartbeat | None = None
    _watchdog: Watchdog | None = None
    _while_stopping: Worker | None = None
    _restarts = 0

    def runtime(self) -> Runtime:
        raise NotImplementedError

    def duties(self) -> Duties:
        raise NotImplementedError

    def create(self, worker: Any) -> None:
        """Before the pool starts its processes."""
        try:
            self._runtime = self.runtime()
        except SetupError as error:
            log.error("Workflows are off in this worker. %s", error)
        else:
            _outlast_global_time_limits(worker, self._runtime)
            signals.worker_shutdown.connect(self._finish_backlog)
            if self._runtime.settings.encryption_keys:
                signals.task_received.connect(self._open_headers)
        pool_process.announce(self._prefork_pool() if isinstance(worker.pool, prefork.TaskPool) else None)

    def _open_headers(self, request: Any, **_: Any) -> None:
        sealed_headers.open_on_receipt(self.runtime().database, request)

    def _prefork_pool(self) -> pool_process.Pool:
        runtime = self._runtime
        if runtime and hasattr(os, "waitid"):  # which macOS has from Python 3.13
            try:
                self._watchdog = Watchdog(runtime.database, runtime.settings.lease_seconds)
            except OSError as error:
                log.warning(
                    "A step that holds the GIL will lose its lease, and one that ignores its timeout will "
                    "not be ended. Set TMPDIR to a directory that this worker can write to. %s",
                    error,
                )
        modules = runtime.engine.context.registry.modules if runtime else []
        return pool_process.Pool(self._watchdog.directory if self._watchdog else None, modules)

    def start(self, worker: Any) -> None:
        runtime = self._runtime
        if runtime is None:
            return
        self._heartbeat = Heartbeat(runtime.database, lambda: self._look_at(worker, runtime), self.duties())
        locks = [self._heartbeat.in_pass]
        if runtime.settings.embedded_relay:
            self._loop = RelayLoop(runtime.engine, runtime.relay)
            self._loop.may_start_ticks = self._heartbeat.has_published
            locks.append(self._loop.in_pass)
        if self._watchdog is not None:
            locks.append(self._watchdog.in_pass)
        _fork_between_passes(locks, runtime)
        if self._watchdog is not None:
            _in_thread("queuety-watchdog", self._watchdog.run)
        self._heartbeat_thread = _in_thread("queuety-heartbeat", self._heartbeat.run)
        # A warm shutdown stops this step first, and sends the signal once the pool has finished its tasks.
        signals.worker_shutdown.connect(self._after_last_task, sender=worker)
        if self._loop is not None:
            self._relay_thread = _in_thread("queuety-relay", self._loop.run)

    def _look_at(self, worker: Any, runtime: Runtime) -> Worker:
        if (restarts := worker.consumer.restart_count) > self._restarts and self._loop:
            self._restarts = restarts
            self._loop.note_reconnection()
        return self._while_stopping or _describe(worker, runtime)

    def close(self, worker: Any) -> None:
        """The first that a shutdown does."""
        pool_process.tell_to_stop()

    def stop(self, worker: Any) -> None:
        if self._heartbeat is not None and self._runtime is not None:
            self._while_stopping = replace(_describe(worker, self._runtime), queues=[])
        if self._loop is not None:
            self._loop.stop()
            self._relay_thread.join(_STOP_WAIT_SECONDS)

    def terminate(self, worker: Any) -> None:
        if self._loop is not None:
            self._loop.stop()
        self._after_last_task()

    def _after_last_task(self, **_: Any) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat_thread.join(_STOP_WAIT_SECONDS)

    def _finish_backlog(self, **_: Any) -> None:
        if self._runtime is not None:
            self._runtime.executor.finish_backlog(at_once=stopping.is_terminating())


def _in_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def _describe(worker: Any, runtime: Runtime) -> Worker:
    # Until it has connected to the broker, it has only the queues that it was started with.
    consumer = worker.consumer.task_consumer
    queues = consumer.queues if consumer else worker.app.amqp.queues.consume_from.values()
    return Worker(
        name=worker.hostname,
        queues=sorted(name for queue in queues for name in (queue.name, queue.alias) if name),
        format=FORMAT,
        pool=worker.pool_cls.__module__.rpartition(".")[2],
        concurrency=getattr(worker, "max_concurrency", None) or worker.pool.num_processes,
        key_names=runtime.database.key_names or None,
    )


def _outlast_global_time_limits(worker: Any, runtime: Runtime) -> None:
    """The host's limits were chosen for its own tasks. Celery cannot lift them for one, only raise them.

    Not to infinity: a prefork worker keeps each task's timer in memory until it is due.
    """
    if limits := [limit for limit in (worker.time_limit, worker.soft_time_limit) if limit]:
        timeouts = [handler.timeout or 0 for handler in runtime.engine.context.registry.all()]
        task = worker.app.tasks[JOB_TASK]
        task.limits_of_worker = worker.time_limit, worker.soft_time_limit  # for canvases' tasks
        task.soft_time_limit = max(LEAST_TIME_LIMIT, *limits, max(timeouts, default=0) + SPARE_SECONDS)
        task.time_limit = task.soft_time_limit + 60


def _fork_between_passes(locks: Sequence[threading.Lock], runtime: Runtime) -> None:
    """Replacement pool processes fork while our threads run, and would inherit any lock that they hold.

    A pass that takes longer than the wait is blocked on a server, holding nothing that a child uses.
    """
    worker_pid = os.getpid()
    forking = threading.local()

    def before() -> None:
        ours = locks if os.getpid() == worker_pid else ()
        forking.held = [lock for lock in ours if lock.acquire(timeout=_FORK_WAIT_SECONDS)]
        if len(forking.held) == len(locks):
            runtime.database.before_fork()

    def after() -> None:
        for lock in forking.held:
            lock.release()

    os.register_at_fork(before=before, after_in_parent=after)
