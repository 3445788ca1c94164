"""One attempt at a Celery task, with its request, its time limit, its hooks and its retries."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timezone
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from billiard.einfo import ExceptionInfo
from celery import signals, states
from celery.app.trace import task_has_custom
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded, TaskRevokedError
from kombu.exceptions import DecodeError, EncodeError
from msgspec import structs

from ... import log_context
from ...errors import DefinitionError, RetryAfter
from ...handlers import timeouts
from ...handlers.calling import AttemptFailed
from ...handlers.context import JobFacts, running_step
from ...handlers.job_options import JobOptions
from ...values import codec
from ...values.clock import to_datetime
from . import options as job_options
from .request import Request, current, own_receivers

log = log_context.get_logger(__name__)

_REQUEUE_SECONDS = 1


@dataclass(frozen=True)
class TaskCall:
    task: Any
    arguments: Any
    """The args and the kwargs, as ``store`` made them."""
    store: Callable[[Any], Any]
    load: Callable[[Any], Any]
    """It makes a copy, which the task may change."""
    accept: Callable[[Any], Any]
    """Turns the task's result into the handler's. If it raises, the task has failed."""
    options: JobOptions
    request: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the request that the caller has set."""


class Returned(NamedTuple):
    value: Any
    ends_chain: bool
    """It has emptied ``self.request.chain``."""
    skips_links: bool
    """It has emptied ``self.request.callbacks``."""


class Replaced(NamedTuple):
    signature: Any


class Ignored:
    pass


def placeholders(are_there_any: Any) -> list[dict[str, Any]] | None:
    """For the signatures that follow a task. With two, taking one away differs from emptying the list."""
    return [{}, {}] if are_there_any else None


def call(task_call: TaskCall, facts: JobFacts) -> Returned | Replaced | Ignored:
    """Raises ``AttemptFailed``. It has a wait only if Celery would have run the task again."""
    if (expires_at := task_call.options.expires_at) is not None and facts.now > expires_at:
        raise AttemptFailed(TaskRevokedError("expired"), None)
    attempt = _Attempt(task_call, facts)
    with current(task_call.task, attempt.request):
        return attempt.run()


class _Attempt:
    def __init__(self, task_call: TaskCall, facts: JobFacts) -> None:
        self._call, self._task, self._facts = task_call, task_call.task, facts
        self._step = running_step()
        self._has_links = bool(task_call.request.get("callbacks"))
        self._stored, self._headers = task_call.arguments, None
        if facts.retry_arguments is not None:
            first, last, self._headers = codec.decode(facts.retry_arguments)
            self._stored = _with_corrections(last, first, task_call.arguments)
        try:
            self._args, self._kwargs = task_call.load(self._stored)
        except (DecodeError, EncodeError) as error:
            raise AttemptFailed(error, None) from None
        self.request = self._request()
        self._id = self.request.id
        self._state: str | None = None
        self._result: Any = None

    def _request(self) -> Request:
        facts, options = self._facts, self._call.options
        own = self._call.request
        headers = {**self._step.headers, **own.get("headers", {})} if self._headers is None else self._headers
        self._headers, task_id = dict(headers), own.get("id") or self._step.idempotency_key
        queue = facts.queue or job_options.default_queue(self._task.app)
        priority = int(facts.priority) if facts.priority.isdecimal() else None
        return Request(
            {
                **headers,
                **own,
                "id": task_id,
                "correlation_id": task_id,
                "group": facts.group,
                "group_index": self._step.item_index if facts.group else None,
                "task": self._task.name,
                "args": self._args,
                "kwargs": self._kwargs,
                "headers": headers or None,
                "retries": facts.retries,
                "root_id": str(facts.root_id),
                "hostname": facts.worker,
                "chain": placeholders(facts.has_next_step),
                "delivery_info": {"exchange": "", "routing_key": queue, "priority": priority},
                "eta": to_datetime(options.due_at).isoformat() if options.due_at else None,
                "expires": options.expires_at and to_datetime(options.expires_at).isoformat(),
                "timelimit": (options.time_limit, options.soft_time_limit),
                "time_limit": options.time_limit,
                "soft_time_limit": options.soft_time_limit,
            }
        )

    def run(self) -> Returned | Replaced | Ignored:
        about = {"task_id": self._id, "task": self._task, "args": self._args, "kwargs": self._kwargs}
        self._send(signals.task_prerun, **about)
        try:
            return self._outcome()
        finally:
            self._send(signals.task_postrun, **about, retval=self._result, state=self._state)

    def _outcome(self) -> Returned | Replaced | Ignored:
        request, started = self.request, time.monotonic()
        try:
            value = self._body()
        except RetryAfter:
            raise
        except Exception as error:
            if retry := request.sent_retry() or (error if isinstance(error, Retry) else None):
                self._retry(retry)
            if isinstance(error, Ignore):
                self._state = states.IGNORED
                return Ignored() if request.replacement is None else self._replaced()
            if isinstance(error, Reject) and getattr(error, "requeue", False) and self._task.acks_late:
                raise RetryAfter(_REQUEUE_SECONDS, use_attempt=False) from error
            self._fail(error)
        if retry := request.sent_retry() or (value if isinstance(value, Retry) else None):
            self._retry(retry)
        if request.replacement is not None:
            return self._replaced()
        if any(left and left != placeholders(True) for left in (request.chain, request.callbacks)):
            self._refuse("self.request.chain and callbacks can only be emptied. To add a task, use replace()")
        try:
            accepted = self._call.accept(value)
        except Exception as error:
            self._fail(error, has_returned=True)
        self._state, self._result = states.SUCCESS, value
        self._guarded(self._task.on_success, value, self._id, self._args, self._kwargs)
        self._send(signals.task_success, result=value, runtime=time.monotonic() - started)
        self._after_return()
        skips_links = self._has_links and not request.callbacks
        return Returned(accepted, self._facts.has_next_step and not request.chain, skips_links)

    def _body(self) -> Any:
        task, seconds = self._task, self._call.options.soft_time_limit
        with timeouts.raising_after(seconds, SoftTimeLimitExceeded()) if seconds else nullcontext():
            task.before_start(self._id, self._args, self._kwargs)
            return (task if task_has_custom(task, "__call__") else task.run)(*self._args, **self._kwargs)

    def _replaced(self) -> Replaced:
        if not self._facts.may_be_replaced:
            self._refuse("replace() works only in a step or a branch. Do the work in the task itself")
        if task_has_custom(self._task, "on_replace"):
            self._refuse("on_replace() would send the replacement past the workflow. Do not override it")
        return Replaced(self.request.replacement)

    def _refuse(self, problem: str) -> NoReturn:
        try:
            raise DefinitionError(f"In the task {self._task.name}, {problem}.")
        except DefinitionError as error:
            self._fail(error, has_returned=True)

    def _fail(self, error: Exception, *, has_returned: bool = False) -> NoReturn:
        """While ``error`` is being handled, which is where ``ExceptionInfo`` looks."""
        self._state, self._result, info = states.FAILURE, error, ExceptionInfo()
        self._guarded(self._task.on_failure, error, self._id, self._args, self._kwargs, info)
        about = {"task_id": self._id, "args": self._args, "kwargs": self._kwargs, "einfo": info}
        self._send(signals.task_failure, **about, exception=error, traceback=error.__traceback__)
        self._after_return()
        raise AttemptFailed(error, None, has_returned=has_returned) from None

    def _retry(self, retry: Any) -> NoReturn:
        cause = retry.exc if isinstance(retry.exc, Exception) else retry
        again = AttemptFailed(cause, _seconds_until(retry.when))
        try:
            if retry.sig is not None:
                again.options, again.arguments = self._next_options(retry.sig), self._new_arguments(retry.sig)
            elif self._task.max_retries is not None and self._facts.retries >= self._task.max_retries:
                raise cause  # it has raised Retry by itself, and nothing else would count that
        except Exception as error:
            self._fail(error, has_returned=retry.sig is not None)
        self._state, self._result = states.RETRY, retry
        info = ExceptionInfo((type(retry), retry, retry.__traceback__ or _traceback_to_here()))
        self._guarded(self._task.on_retry, retry.exc, self._id, self._args, self._kwargs, info)
        self._send(signals.task_retry, request=self.request, reason=retry, einfo=info)
        raise again from None

    def _next_options(self, signature: Any) -> JobOptions:
        given, before = signature.options, self._call.options
        own = {"link": self.request.callbacks, "link_error": None, "task_id": self._id}
        if unfit := [name for name, value in own.items() if given.get(name) != value]:
            raise DefinitionError(
                f"A durable task cannot give {unfit[0]}= to retry(). Put it on its signature."
            )
        new = job_options.for_job(self._task.app, before.name, given, self._facts.now)
        return structs.replace(new, priority=new.priority or before.priority)

    def _new_arguments(self, signature: Any) -> str | None:
        """They are kept with the first ones, so that a later correction to those can be told."""
        arguments = self._call.store([list(signature.args), signature.kwargs])
        headers = signature.options.get("headers") or {}
        if (
            codec.encode(arguments, "retry()'s arguments") == codec.encode_trusted(self._stored)
            and headers == self._headers
        ):
            return None
        return codec.encode_trusted([self._call.arguments, arguments, headers])

    def _after_return(self) -> None:
        self._guarded(
            self._task.after_return, self._state, self._result, self._id, self._args, self._kwargs, None
        )

    def _send(self, signal: Any, **named: Any) -> None:
        for receiver in own_receivers(signal, self._task):
            self._guarded(receiver, signal=signal, sender=self._task, **named)

    def _guarded(self, hook: Callable[..., Any], /, *arguments: Any, **named: Any) -> None:
        call_logging_errors(f"A hook of the task {self._task.name}", lambda: hook(*arguments, **named))


def _with_corrections(last: Any, first: Any, now: Any) -> list[Any]:
    """The arguments of the last retry, except where the first ones have been changed since."""
    args, before = list(last[0]), first[0]
    for place, value in enumerate(now[0][: min(len(args), len(before))]):
        args[place] = args[place] if value == before[place] else value
    changed = {
        name: value for name, value in now[1].items() if name not in first[1] or value != first[1][name]
    }
    return [args, {**last[1], **changed}]


def call_logging_errors(what: str, work: Callable[[], Any]) -> None:
    """As in Celery, an error in a hook or an errback changes nothing about the task."""
    try:
        work()
    except Exception as error:
        log.error("%s has failed.", what, exc_info=running_step().privacy.exception(error))


def _traceback_to_here() -> TracebackType:
    frame = sys._getframe(1)
    return TracebackType(None, frame, frame.f_lasti, frame.f_lineno)


def _seconds_until(when: Any) -> float:
    if isinstance(when, datetime):
        when = (
            (when if when.tzinfo else when.replace(tzinfo=timezone.utc)) - datetime.now(timezone.utc)
        ).total_seconds()
    return max(float(when or 0), 0)
