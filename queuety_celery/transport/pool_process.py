"""What a prefork worker tells its pool's processes. It uses the environment, which spawned ones get too."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from celery import signals

from ..process import PerProcess
from . import stopping
from .lease_files import LeaseFile
from .runtime import Runtime

_VARIABLE = "QUEUETY_POOL"


@dataclass(frozen=True)
class Pool:
    lease_directory: str | None
    modules: list[str]
    """Those that made the ``Queuety`` and registered its handlers."""


def announce(pool: Pool | None) -> None:
    if pool is None:
        os.environ.pop(_VARIABLE, None)  # this worker may have been started by another's task
    else:
        os.environ[_VARIABLE] = json.dumps(asdict(pool))


def announced() -> Pool | None:
    return Pool(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


def _stop_file(pool: Pool | None) -> Path | None:
    return Path(pool.lease_directory, "stop") if pool and pool.lease_directory else None


def tell_to_stop() -> None:
    """A warm shutdown signals only the main process, and a task must not go on to further steps."""
    with suppress(OSError):
        if path := _stop_file(announced()):
            path.touch()


def is_told_to_stop() -> bool:
    path = _own_stop_file.get()
    return bool(path) and os.access(path, os.F_OK)


_own_stop_file = PerProcess(lambda: str(_stop_file(announced()) or ""))


def prepare(runtime: Runtime) -> Runtime:
    """Before the first job or probe of a process."""

    def finish_backlog(**_: Any) -> None:
        runtime.executor.finish_backlog(at_once=stopping.is_terminating())

    if pool := announced():
        signals.worker_process_shutdown.connect(finish_backlog, weak=False)
        if pool.lease_directory:
            runtime.executor.keeper.get().on_change = LeaseFile(pool.lease_directory).write
    return runtime
