"""One Celery task as the worker sees it, and how that task should end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..handlers.registry import Handler
from ..store.tables.job import Job
from ..store.tables.run import Run
from ..values.clock import Clock
from . import faults


@dataclass
class Delivery:
    """With inline steps or a batch, one task does several jobs in turn."""

    run_id: int
    job_id: str
    task_id: str
    worker: str
    call: Callable[[Handler, Callable[[], Any]], Any] = lambda handler, call: call()
    """Wraps each call of a handler."""
    ends_the_process: Callable[[BaseException], bool] = faults.ends_the_process
    may_go_on: Callable[[], bool] = lambda: True
    """Whether the task may start another handler after its first."""
    is_stopping: Callable[[], bool] = lambda: False
    """Whether the worker is shutting down."""
    unreadable: Exception | None = None
    """Why the message's headers could not be opened. The host's receivers have then missed them."""
    started_at: float = field(default_factory=time.monotonic)
    items: dict[int, str] = field(default_factory=dict)
    """Those of its batch that have been read, by position."""


class Claimed(NamedTuple):
    job: Job
    run: Run
    clock: Clock


@dataclass
class TaskResult:
    summary: str
    error: BaseException | None = None
    retry: bool = False
    """Another attempt is in the outbox."""
    is_final: bool = False
    """The run has taken the job's success, or its last failure."""
    job: Job | None = None
    """The one that the message named, if the task claimed it."""
