"""The handler for a task of a canvas. It finds the task's call in the state, by its step or as its item."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from celery.backends.base import DisabledBackend
from kombu.exceptions import EncodeError
from msgspec import structs
from sqlalchemy.exc import SQLAlchemyError

from ...errors import DatabaseUnavailable, StepTimeout
from ...handlers.calling import AttemptFailed, NotInThisProcess
from ...handlers.context import JobFacts, running_step
from ...handlers.job_options import NO_PRIORITY, JobOptions, NewJob
from ...handlers.registry import Handler
from ...steps.canvas import CALLS, IGNORED, IS_SAGA, RESULT, TASK_PREFIX, Ending
from ...values.formats import Damaged, Unreadable
from ...values.state import LazyState
from ..host_tasks import calling
from ..host_tasks import options as job_options
from ..messages import JOB_TASK
from . import errors, values
from .canvases import Canvases

Call = Mapping[str, Any]

_OURS = (DatabaseUnavailable, SQLAlchemyError, Unreadable, Damaged)
"""Reading the state raises these."""


def stored_arguments(call: Call, state: Mapping[str, Any]) -> list[Any]:
    takes_result = RESULT in state and not call.get("immutable")
    return [[*([state[RESULT]] if takes_result else ()), *call.get("args", ())], call.get("kwargs", {})]


def _call_of_step(state: Mapping[str, Any], step: str, *, is_compensation: bool) -> Call:
    call: Call = state[CALLS].get(step, {}) if CALLS in state else {}
    return call["compensate"] if is_compensation else call


class CanvasTask:
    def __init__(self, canvases: Canvases, name: str) -> None:
        self._canvases = canvases
        self._name = name
        self.task: Any = canvases.app.tasks.get(name)
        """None in a process that only sends it by name."""
        of_worker: Any = getattr(canvases.app.tasks[JOB_TASK], "limits_of_worker", (None, None))
        self._time_limit, self._soft_time_limit = of_worker

    def as_handler(self) -> Handler:
        return Handler(
            TASK_PREFIX + self._name,
            self,
            timeout=getattr(self.task, "time_limit", None) or self._time_limit,
            no_retry_on=(StepTimeout,),
            limits=() if self.task is None else job_options.limits_of(self.task),
            choose_options=self._choose_options,
            retries_itself=True,
        )

    def running(self, body: Callable[..., Any]) -> "CanvasTask":
        """The same, with a plain function in the task's place."""
        changed, app = copy(self), self._canvases.app
        changed.task = type("StandIn", (app.Task,), {"name": self._name, "run": staticmethod(body)})()
        changed.task.bind(app)
        return changed

    def _choose_options(self, job: NewJob) -> JobOptions:
        state = LazyState(job.state)
        try:
            is_branch = "item" in state
            call = (
                state["item"]
                if is_branch
                else _call_of_step(state, job.step, is_compensation=job.is_compensation)
            )
            return self._options(call, state, job.now)
        except _OURS:
            raise
        except Exception:  # a router is the host's code, and must not undo the commit of the task before
            return JobOptions(self._name, has_no_route=True)

    def _options(self, call: Call, state: Mapping[str, Any], now: int) -> JobOptions:
        canvases = self._canvases
        given = canvases.routes.options(
            self._name,
            self.task,
            call.get("options", {}),
            lambda: canvases.values.load(stored_arguments(call, state)),
        )
        chosen = job_options.for_job(canvases.app, self._name, given, now)
        return structs.replace(
            chosen,
            queue=chosen.queue or job_options.default_queue(canvases.app),
            priority=chosen.priority or NO_PRIORITY,
        )

    def __call__(self, state: Mapping[str, Any], *branch: Any) -> Any:
        if self.task is None:
            raise NotInThisProcess
        step = running_step()
        facts = step.facts
        if facts.is_compensation and state.get(RESULT) == IGNORED:
            return None  # as a link would not be called
        call = (
            branch[0]
            if branch
            else _call_of_step(state, step.step_name, is_compensation=facts.is_compensation)
        )
        try:
            outcome = self._attempt(call, state, facts)
            if isinstance(outcome, calling.Replaced):
                return self._canvases.replacement(outcome.signature, facts, is_saga=IS_SAGA in state)
        except AttemptFailed as failed:
            if failed.retry_in is None:
                task_id = call.get("options", {}).get("task_id") or step.idempotency_key
                failed.details = errors.details_of(failed.error, task_id, self._canvases.values)
            raise
        if isinstance(outcome, calling.Ignored):
            return IGNORED
        return Ending(*outcome) if outcome.ends_chain or outcome.skips_links else outcome.value

    def _attempt(self, call: Call, state: Mapping[str, Any], facts: JobFacts) -> Any:
        given, options, arguments = call.get("options", {}), facts.options, stored_arguments(call, state)
        if options is None or options.has_no_route:
            try:
                options = self._options(call, state, facts.now)
            except _OURS:
                raise
            except Exception as error:
                raise AttemptFailed(error, None) from None
        if not options.soft_time_limit and (limit := self.task.soft_time_limit or self._soft_time_limit):
            options = structs.replace(options, soft_time_limit=limit)
        request = {
            "headers": given.get("headers", {}),
            "callbacks": calling.placeholders(call.get("has_links")),
        }
        request.update({"id": given["task_id"]} if "task_id" in given else {})
        if stamps := given.get("stamps"):
            request.update(stamps=stamps, stamped_headers=list(stamps))
        store = partial(
            self._canvases.values.store, serializer=given.get("serializer") or self.task.serializer
        )
        accept = (lambda _: None) if facts.is_compensation else partial(self._accept, store, given)
        load = self._canvases.values.load_arguments
        return calling.call(
            calling.TaskCall(self.task, arguments, store, load, accept, options, request), facts
        )

    def _accept(self, store: Callable[[Any], Any], given: Call, value: Any) -> Any:
        try:
            return store(value)
        except EncodeError:
            task = self.task
            if given.get("ignore_result", task.ignore_result) or isinstance(task.backend, DisabledBackend):
                return values.unstorable(value)
            raise
