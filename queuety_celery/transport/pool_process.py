"""What a prefork worker tells its pool's processes. It uses the environment, which spawned ones get too."""

import json
import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from celery import signals

from .. import log_context
from ..process import PerProcess
from . import stopping
from .lease_files import LeaseFile
from .runtime import Runtime

_VARIABLE = "QUEUETY_POOL"
_WARM = "warm"
# The main process may notice the signal this much later than a pool process, or this much sooner.
_SAME_MOMENT_SECONDS, _AHEAD_SECONDS = 3, 1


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
            path.write_text("cold" if stopping.is_terminating() else _WARM)


def is_told_to_stop() -> bool:
    path = _own_stop_file.get()
    return bool(path) and os.access(path, os.F_OK)


_own_stop_file = PerProcess(lambda: str(_stop_file(announced()) or ""))


def _outlast_signal_to_group(stop_file: Path) -> None:
    """A supervisor such as systemd sends SIGTERM to the pool too. That must not cut a step short.

    It is told from Celery's own, which revokes a task or ends a cold shutdown, by the warm shutdown that the
    main process begins at the same moment.
    """
    theirs = signal.getsignal(signal.SIGTERM)
    if not callable(theirs) or threading.current_thread() is not threading.main_thread():
        return

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if log_context.current.get() and _warm_shutdown_begins(stop_file):
            signal.signal(signal.SIGTERM, theirs)
        else:
            theirs(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)


def _warm_shutdown_begins(stop_file: Path) -> bool:
    signalled_at = time.time()
    while time.time() < signalled_at + _SAME_MOMENT_SECONDS:
        with suppress(OSError):
            if text := stop_file.read_text():
                return text == _WARM and stop_file.stat().st_mtime > signalled_at - _AHEAD_SECONDS
        time.sleep(0.02)
    return False


def prepare(runtime: Runtime) -> Runtime:
    """Before the first job or probe of a process."""

    def finish_backlog(**_: Any) -> None:
        runtime.executor.finish_backlog(at_once=stopping.is_terminating())

    if pool := announced():
        signals.worker_process_shutdown.connect(finish_backlog, weak=False)
        if stop_file := _stop_file(pool):
            _outlast_signal_to_group(stop_file)
        if pool.lease_directory:
            runtime.executor.keeper.get().on_change = LeaseFile(pool.lease_directory).write
    return runtime
