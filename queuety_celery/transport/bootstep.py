"""Runs the relay's loop in a thread of every ``celery worker``."""

import os
import threading
from typing import Any

from celery import Celery, bootsteps, signals

from .. import log_context
from ..errors import SetupError
from .loop import RelayLoop
from .messages import JOB_TASK
from .services import GetServices, Services

log = log_context.get_logger(__name__)

_FORK_WAIT_SECONDS = 1
_STOP_WAIT_SECONDS = 3
_LEAST_TIME_LIMIT = 3600


def install(app: Celery, get_services: GetServices) -> None:
    class QueuetyRelay(_RelayStep):
        name = "queuety_celery.relay"

        def services(self) -> Services:
            return get_services()

    steps: Any = app.steps
    steps["worker"].add(QueuetyRelay)


class _RelayStep(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)

    _services: Services | None = None
    _loop: RelayLoop | None = None
    _thread: threading.Thread | None = None

    def services(self) -> Services:
        raise NotImplementedError

    def create(self, worker: Any) -> None:
        """Before the pool forks, so that its processes inherit the receivers."""
        try:
            self._services = self.services()
        except SetupError as error:
            log.error("Workflows are off in this worker. %s", error)
        else:
            _outlast_global_time_limits(worker, self._services)
            signals.worker_process_shutdown.connect(self._finish_backlog)
            signals.worker_shutdown.connect(self._finish_backlog)

    def start(self, worker: Any) -> None:
        services = self._services
        if services is None or not services.settings.embedded_relay:
            return
        self._loop = RelayLoop(services.engine, services.relay)
        _fork_between_passes(self._loop, services)
        self._thread = threading.Thread(target=self._loop.run, name="queuety-relay", daemon=True)
        self._thread.start()

    def stop(self, worker: Any) -> None:
        self.terminate(worker)
        if self._thread is not None:
            self._thread.join(_STOP_WAIT_SECONDS)

    def terminate(self, worker: Any) -> None:
        if self._loop is not None:
            self._loop.stop()

    def _finish_backlog(self, **_: Any) -> None:
        if self._services is not None:
            self._services.executor.finish_backlog()


def _outlast_global_time_limits(worker: Any, services: Services) -> None:
    """The host's limits were chosen for its own tasks. Celery cannot lift them for one, only raise them.

    Not to infinity: a prefork worker keeps each task's timer in memory until it is due.
    """
    if limits := [limit for limit in (worker.time_limit, worker.soft_time_limit) if limit]:
        timeouts = [handler.timeout or 0 for handler in services.engine.context.registry.all()]
        task = worker.app.tasks[JOB_TASK]
        task.soft_time_limit = max(_LEAST_TIME_LIMIT, *limits, max(timeouts, default=0) + 60)
        task.time_limit = task.soft_time_limit + 60


def _fork_between_passes(loop: RelayLoop, services: Services) -> None:
    """Replacement pool processes fork while the loop runs, and would inherit any lock that it holds.

    A pass that takes longer than the wait is blocked on a server, holding nothing that a child uses.
    """
    worker_pid = os.getpid()
    forking = threading.local()

    def before() -> None:
        forking.held = os.getpid() == worker_pid and loop.in_pass.acquire(timeout=_FORK_WAIT_SECONDS)
        if forking.held and services.database.is_sqlite:
            services.database.close()  # SQLite's record of its file locks must not cross a fork

    def after() -> None:
        if forking.held:
            loop.in_pass.release()

    os.register_at_fork(before=before, after_in_parent=after)
