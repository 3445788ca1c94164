"""What a running handler can ask about its step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, cast

from sqlalchemy import Connection

from .. import log_context
from ..errors import QueuetyError
from ..failure import Failure
from ..privacy import Privacy
from .job_options import JobOptions


class Stopped(BaseException):
    """Raised by ``save``. It is no ``Exception``, so that a handler's own error handling lets it through."""


class StepContext(Protocol):
    """What a handler or a middleware can know of the work in hand."""

    @property
    def workflow_id(self) -> int:
        """The id of the run."""

    @property
    def step_name(self) -> str:
        """The step that this work belongs to."""

    @property
    def workflow_name(self) -> str:
        """The name that was given to ``Queuety.workflow``."""

    @property
    def definition_version(self) -> str | None:
        """The label that was given to the builder's ``version``."""

    @property
    def task_name(self) -> str:
        """As Flower lists this work, such as ``order.charge`` or ``order.charge.compensate``."""

    @property
    def headers(self) -> Mapping[str, Any]:
        """Those that were stored with the run at its dispatch."""

    @property
    def item_index(self) -> int | None:
        """In a ``for_each`` branch or leg, or in a run that ``start_workflows`` started."""

    @property
    def error(self) -> dict[str, Any] | None:
        """The failure's ``type``, ``message`` and ``step``: in ``on_failure`` and in compensations."""

    @property
    def attempt(self) -> int:
        """Counted from 1."""

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this piece of work, and for no other."""

    @property
    def cancelled(self) -> bool:
        """True once the work is unwanted or past its timeout, so that a long handler can stop early."""

    def heartbeat(self, progress: Any = None) -> None:
        """Renew the lease now, and show ``progress`` in the run's status."""

    @property
    def checkpoint(self) -> Any:
        """The last value that this piece of work has saved, in any attempt, or None."""

    def save(self, value: Any) -> None:
        """Store a checkpoint. It then stops the handler if the run or the worker has been told to stop."""

    @property
    def chunks(self) -> list[str]:
        """What this streaming step has stored so far. An attempt that reads this first goes on from there."""

    @property
    def connection(self) -> Connection:
        """For a ``transactional=True`` handler: writes on it commit with the step, or not at all."""

    def put_artifact(self, key: str, content: Any, kind: str = "json", metadata: Any = None) -> None:
        """Store a named output now, outside the state. It replaces one with the same key."""


class JobFacts(NamedTuple):
    """What a Celery task's request is made from, and what bounds the task."""

    options: JobOptions | None
    retries: int
    retry_arguments: str | None
    queue: str
    priority: str
    worker: str | None
    now: int
    root_id: int
    depth: int
    """How many runs are above this one."""
    max_attempts: int
    """The workflow's."""
    is_saga: bool
    is_compensation: bool
    is_branch: bool
    group: str | None
    has_next_step: bool
    may_be_replaced: bool


class RunningStep(StepContext, Protocol):
    """What the calling conventions and the adapters need besides."""

    @property
    def facts(self) -> JobFacts: ...

    @property
    def privacy(self) -> Privacy: ...

    @property
    def failure(self) -> Failure | None:
        """The one that ``error`` describes."""

    @property
    def may_stream(self) -> bool: ...

    def store_chunk(self, chunk: str) -> None: ...

    def streamed(self) -> list[str]: ...


_current: ContextVar[StepContext] = ContextVar("queuety_step")


def step_context() -> StepContext:
    """The context of the handler that is running."""
    context = _current.get(None)
    if context is None:
        raise QueuetyError("step_context() works only inside a handler that a workflow is running.")
    return context


def running_step() -> RunningStep:
    return cast(RunningStep, step_context())


@contextmanager
def entered(context: StepContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        with log_context.working_on(context.workflow_id, context.step_name, context.attempt):
            yield
    finally:
        _current.reset(token)
