"""Whose fault an error is. Nothing else in a worker decides that.

The handler's uses an attempt. The environment's uses none: the job waits, and says so. Ours fails the run
with its own traceback, and undoes nothing.
"""

import asyncio
from collections.abc import Iterator
from concurrent import futures
from enum import Enum

from sqlalchemy.exc import DBAPIError

from .. import log_context
from ..errors import (
    DatabaseUnavailable,
    InvalidPayload,
    PermanentError,
    RetryAfter,
    SetupError,
    StepTimeout,
    WorkflowNotFound,
)
from ..failure import Doubt
from ..store.db import causes
from ..store.db.causes import Cause
from ..store.tables.job import Job
from ..values.clock import SECOND
from ..values.formats import Damaged, Unreadable

log = log_context.get_logger(__name__)

# Past these, what interrupts a handler every time is taken to be its own doing.
_MOST_CONFLICTS = 8
_LONGEST_INTERRUPTION = 3600 * SECOND
# The first three are one class only from Python 3.11.
_UNANSWERED = (TimeoutError, asyncio.TimeoutError, futures.TimeoutError, ConnectionResetError)


class Fault(Enum):
    HANDLER = "handler"
    ENVIRONMENT = "environment"
    OURS = "ours"


def of_engine_error(error: BaseException) -> Fault:
    """For an error before the handler was called, or after it returned."""
    if isinstance(error, DatabaseUnavailable | SetupError):
        return Fault.ENVIRONMENT
    return Fault.HANDLER if isinstance(error, InvalidPayload | PermanentError) else Fault.OURS


def passes_with_time(error: Exception) -> bool:
    """Whether this process may get past an error of the engine by waiting."""
    return of_engine_error(error) is Fault.ENVIRONMENT and not isinstance(error, Unreadable)


def of_handler_error(error: BaseException, job: Job, now: int, *, transactional: bool) -> Fault:
    """A handler's own connections are its own affair, but those that we give it are the environment."""
    if isinstance(error, PermanentError | RetryAfter | StepTimeout):
        return Fault.HANDLER
    if now - (job.interrupted_since or now) >= _LONGEST_INTERRUPTION:
        return Fault.HANDLER
    if any(isinstance(link, DatabaseUnavailable) for link in chain_of(error)):
        return Fault.ENVIRONMENT
    if not transactional or database_error_behind(error) is None:
        return Fault.HANDLER
    always_conflicts = is_conflict(error) and job.conflicts >= _MOST_CONFLICTS
    return Fault.HANDLER if always_conflicts else Fault.ENVIRONMENT


def doubt_after(error: BaseException) -> Doubt | None:
    """Whether a handler that raised this may have had its effect, as with a call that got no answer."""
    if isinstance(error, StepTimeout):
        return Doubt.TIMED_OUT
    found = [error]
    for link in found:
        # By name, since this layer does not import Celery.
        if isinstance(link, _UNANSWERED) or type(link).__name__ == "SoftTimeLimitExceeded":
            return Doubt.NO_ANSWER
        members = getattr(link, "exceptions", ())  # of an exception group
        behind = (
            link.__cause__,
            link.__context__,
            *link.args,
            *(members if isinstance(members, tuple) else ()),
        )
        found += [
            one for one in behind if isinstance(one, BaseException) and all(one is not seen for seen in found)
        ]
    return None


def database_error_behind(error: BaseException) -> DBAPIError | None:
    """One that the statement is not to blame for, also if the handler has wrapped it."""
    errors = (link for link in chain_of(error) if isinstance(link, DBAPIError))
    return next((link for link in errors if causes.of_any_statement(link) is not Cause.STATEMENT), None)


def unreadable_behind(error: BaseException) -> Unreadable | None:
    return next((link for link in chain_of(error) if isinstance(link, Unreadable)), None)


def is_conflict(error: BaseException) -> bool:
    behind = database_error_behind(error)
    return behind is not None and causes.of_any_statement(behind) is Cause.CONTENTION


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def ends_the_process(error: BaseException) -> bool:
    """For an error that is no ``Exception``, in a process that is not a Celery worker."""
    return not isinstance(error, SystemExit | asyncio.CancelledError)


def report_error(doing: str, run_id: int, error: Exception) -> None:
    about = log_context.about(run_id)
    if isinstance(error, Damaged | WorkflowNotFound):
        log.error("Could not %s: workflow %s is damaged (%s).", doing, run_id, error, extra=about)
    elif isinstance(error, Unreadable | DatabaseUnavailable):
        log.warning("Could not %s of workflow %s. %s", doing, run_id, error, extra=about)
    else:
        message = "Could not %s of workflow %s, because of a bug in queuety_celery."
        log.error(message, doing, run_id, exc_info=error, extra=about)
