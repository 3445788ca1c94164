"""Every error that the library raises or that a handler raises to steer it."""

from datetime import timedelta
from math import isfinite


class QueuetyError(Exception):
    """The base of all errors in this package."""


class DefinitionError(QueuetyError):
    """A workflow or a handler is declared wrongly, or a template or a step is unknown."""


class InvalidPayload(QueuetyError):
    """A value cannot be stored, or an export is damaged."""


class WorkflowNotFound(QueuetyError):
    """No run has this id, or its run was purged."""


class ScheduleNotFound(QueuetyError):
    """No schedule has this key."""


class InvalidTransition(QueuetyError):
    """The operation does not fit the run's status."""


class IdempotencyConflict(QueuetyError):
    """An idempotency key came again with another payload. ``workflow_id`` is the run that has the key."""

    def __init__(self, message: str, workflow_id: int) -> None:
        super().__init__(message, workflow_id)
        self.workflow_id = workflow_id

    def __str__(self) -> str:
        return str(self.args[0])


class SetupError(QueuetyError):
    """A setting, a table or an encryption key is missing or wrong, or a ``connection=`` cannot be used."""


class DatabaseUnavailable(QueuetyError):
    """The database did not answer, or would not take a write. Trying again later may work."""


class DatabaseBusy(DatabaseUnavailable):
    """The database is up, but the rows or the connections that are needed are all in use."""


class StepTimeout(QueuetyError, TimeoutError):
    """A handler ran past its ``timeout``."""


class PermanentError(QueuetyError):
    """Raise from a handler to fail now, without further attempts."""


class Refused(PermanentError):
    """Raise from a signal's handler to turn the signal down. The caller of ``request`` then gets it."""


class RequestTimeout(QueuetyError, TimeoutError):
    """A request got no reply in time. If it is ``withdrawn``, it has had no effect and never will."""

    def __init__(self, message: str, withdrawn: bool) -> None:
        super().__init__(message)
        self.withdrawn = withdrawn

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        return type(self), (str(self), self.withdrawn)


class RetryAfter(QueuetyError):
    """Raise from a handler to end this attempt and choose the wait before the next."""

    def __init__(self, seconds: float | timedelta, *, use_attempt: bool = True) -> None:
        self.use_attempt = use_attempt
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not isfinite(number):
            raise ValueError(f"RetryAfter needs a finite number of seconds, got {seconds!r}")
        # A wait worked out from a moment that has just passed means "now".
        self.seconds = max(number, 0.0)
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"retry after {self.seconds:g} s"


def members_of(error: BaseException) -> list[BaseException]:
    """Those of an exception group, at any depth. By name, since Python 3.10 lacks the class."""
    if not any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__):
        return []
    return [leaf for one in getattr(error, "exceptions", ()) for leaf in members_of(one) or [one]]


def message_of(error: BaseException) -> str:
    """The exception's message, short enough to store with every attempt."""
    try:
        return "; ".join([str(error), *map(describe, members_of(error)[:10])])[:4000]
    except Exception:
        return "(its __str__ failed)"


def describe(error: BaseException) -> str:
    return ": ".join(filter(None, [type(error).__name__, message_of(error)]))
