"""An existing Celery task as a handler, with its parameters filled from the state."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from celery import Celery, Task
from celery.app.autoretry import add_autoretry_behaviour

from ..definition import Plan
from ..errors import DefinitionError, PermanentError, StepTimeout
from ..handlers.annotations import parameters_of
from ..handlers.context import JobFacts, running_step
from ..handlers.job_options import JobOptions, NewJob
from ..handlers.registry import Handler, Registry
from ..model import CANCEL, END
from ..values import checks
from .canvas.canvases import Canvases
from .host_tasks import calling
from .host_tasks import options as job_options
from .host_tasks.outputs import StepOutput
from .host_tasks.routes import Routes, queue_in

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Parameters:
    """Where in the state a task's arguments are."""

    paths: Sequence[Sequence[str]]
    named: Mapping[str, bool]
    """Whether each is required."""

    @classmethod
    def of(cls, task: Any, args: Any, kwargs: Any) -> "Parameters":
        declared = list(parameters_of(task.run).values())
        kinds = {one.kind: one.name for one in declared}
        for option, given, kind in (
            ("args", args, _Parameter.VAR_POSITIONAL),
            ("kwargs", kwargs, _Parameter.VAR_KEYWORD),
        ):
            if given is None and kind in kinds:
                raise DefinitionError(
                    f"The task {task.name} takes {'*' if option == 'args' else '**'}{kinds[kind]}. Give "
                    f"task_step {option}=[...] with the state's keys for it, or {option}=[] for none."
                )
            if not isinstance(given, list | tuple | None):
                raise checks.wrong(option, "a list of the state's keys", given)
        paths = [checks.path("Each of args", one) for one in args or ()]
        positional = [one.name for one in declared if one.kind in _POSITIONAL]
        if len(paths) > len(positional) and _Parameter.VAR_POSITIONAL not in kinds:
            raise DefinitionError(
                f"args has {len(paths)} paths, and the task {task.name} takes {len(positional)}."
            )
        filled = positional[: len(paths)]
        named = {
            one.name: one.default is one.empty
            for one in declared
            if one.kind in _BY_NAME and one.name not in filled
        }
        for key in (checks.state_key("Each of kwargs", one) for one in kwargs or ()):
            if key in filled or (key not in named and _Parameter.VAR_KEYWORD not in kinds):
                raise DefinitionError(
                    f"kwargs has {key!r}, and the task {task.name} has no place left for it."
                )
            named[key] = True
        return cls(paths, named)

    @property
    def has_item(self) -> bool:
        return "item" in self.named or any(path[0] == "item" for path in self.paths)

    def fill(self, task_name: str, state: Mapping[str, Any]) -> list[Any]:
        def at(path: Sequence[str], what: str) -> Any:
            value: Any = state
            for key in path:
                if not isinstance(value, Mapping) or key not in value:
                    raise PermanentError(
                        f"The task {task_name} needs {what}, which the state lacks. "
                        "Put it in the payload, or return it from an earlier step."
                    )
                value = value[key]
            return value

        args = [at(path, "state" + "".join(f"[{key!r}]" for key in path)) for path in self.paths]
        names = [name for name, is_required in self.named.items() if is_required or name in state]
        return [args, {name: at([name], f"its parameter {name!r}") for name in names}]


def register(
    app: Celery,
    registry: Registry,
    canvases: Callable[[], Canvases],
    task: Any,
    result_key: str | None,
    options: dict[str, Any],
) -> Handler:
    if not isinstance(task, Task):
        raise checks.wrong("task_step's argument", "a Celery task, as @app.task makes it", task)
    # Decorators return proxies, and a shared task's follows whichever app is current.
    task = task._get_current_object() if hasattr(task, "_get_current_object") else task
    if task.app is not app:
        task = app.tasks.get(task.name, task)
    args, kwargs = options.pop("args"), options.pop("kwargs")
    parameters = Parameters.of(task, args, kwargs)
    name = options.pop("name", None) or _name_for(task, result_key, parameters.paths, kwargs)
    given = {option: value for option, value in options.items() if value is not None}
    step = TaskStep(canvases, task, result_key, parameters, Handler.declare(register, name, **given))
    if (known := registry.get(name)) and isinstance(known.target, TaskStep):
        if (known.target.options, known.target.parameters) != (step.options, parameters):
            raise DefinitionError(
                f"task_step has been given other options for the step {name!r} already. Call it once and "
                "share what it returns, or give this one its own name=..."
            )
        return known
    registry.add(handler := step.as_handler())
    return handler


def _name_for(task: Any, result_key: str | None, paths: Sequence[Sequence[str]], keys: Any) -> str:
    filled = ", ".join([*map(".".join, paths), *(f"{key}=" for key in keys or ())])
    suffix = "" if result_key is None else f":{checks.result_key('result_key', result_key)}"
    return f"task:{task.name}{f'({filled})' if filled else ''}{suffix}"


def _own_max_retries(task: Any) -> Any:
    """``Task``, for a task that never chose a number."""
    owners = [task, *takewhile(lambda base: base is not Task, type(task).__mro__)]
    own = task.max_retries if any("max_retries" in vars(owner) for owner in owners) else Task
    return (getattr(task, "retry_kwargs", None) or {}).get("max_retries", own)


def _with_max_retries(task: Any, retries: int) -> Any:
    """A copy, because the task itself must keep its limit outside workflows."""
    twin = object.__new__(type(task))
    vars(twin).update(vars(task), max_retries=retries)
    if vars(twin).pop("_orig_run", None):
        twin.run = type(task).run.__get__(twin) if inspect.ismethod(task._orig_run) else task._orig_run
        add_autoretry_behaviour(twin)
    return twin


class TaskStep:
    def __init__(
        self,
        canvases: Callable[[], Canvases],
        task: Any,
        result_key: str | None,
        parameters: Parameters,
        options: Handler,
    ) -> None:
        """``options`` has those that were given, which outrank the task's own."""
        self.task = task
        self.parameters = parameters
        self.options = options
        self._canvases = canvases
        self._result_key = result_key
        self._of_task = Routes(task.app).options(task.name, task, {}, lambda: ((), {}))
        for option, outranked in (
            ("timeout", ("time_limit", "soft_time_limit")),
            ("priority", ("priority",)),
        ):
            for name in outranked if getattr(options, option) else ():
                self._of_task.pop(name, None)

    def as_handler(self) -> Handler:
        task, given, retries = self.task, self.options, _own_max_retries(self.task)
        is_timeout_final = not (given.timeout or given.max_attempts)
        return replace(
            given,
            target=self,
            max_attempts=given.max_attempts or (retries + 1 if isinstance(retries, int) else None),
            timeout=given.timeout or self._job_options(0).time_limit,
            queue=given.queue or queue_in(task.app, task.name, self._of_task),
            no_retry_on=(*given.no_retry_on, *([StepTimeout] if is_timeout_final else [])),
            limits=(*given.limits, *job_options.limits_of(task)),
            choose_options=self._choose_options,
            retries_itself=not given.max_attempts,
            takes_item=self.parameters.has_item,
        )

    def _choose_options(self, job: NewJob) -> JobOptions:
        return self._job_options(job.now)

    def _job_options(self, now: int) -> JobOptions:
        """The queue is the handler's."""
        options = {
            name: one
            for name, one in self._of_task.items()
            if name not in ("queue", "exchange", "routing_key")
        }
        return job_options.for_job(self.task.app, self.task.name, options, now)

    def __call__(self, state: Mapping[str, Any], *branch: Any) -> Any:
        """In a ``for_each``, the keys ``item`` and ``index`` are the branch's."""
        facts = running_step().facts
        own = dict(zip(("item", "index"), branch, strict=False))
        arguments = self.parameters.fill(self.task.name, ChainMap(own, state) if own else state)  # type: ignore[arg-type]
        may_jump = facts.may_be_replaced and not facts.is_branch
        on_ignore = (CANCEL if facts.is_saga else END) if may_jump else None
        output = StepOutput(self.task.name, self._result_key, bool(branch), on_ignore)
        options = facts.options or self._job_options(facts.now)
        call = calling.TaskCall(
            self._task_for(facts), arguments, lambda same: same, deepcopy, output.of, options
        )
        outcome = calling.call(call, facts)
        if isinstance(outcome, calling.Replaced):
            return self._canvases().replacement(
                outcome.signature, facts, is_saga=True, output=output._asdict()
            )
        return output.of_ignored() if isinstance(outcome, calling.Ignored) else outcome.value

    def _task_for(self, facts: JobFacts) -> Any:
        """A number of attempts that the step or its workflow has chosen outranks Celery's default."""
        attempts = self.options.max_attempts
        if not attempts and facts.max_attempts != Plan.max_attempts and _own_max_retries(self.task) is Task:
            attempts = facts.max_attempts
        return _with_max_retries(self.task, attempts - 1) if attempts else self.task
