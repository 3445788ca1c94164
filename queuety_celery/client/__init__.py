"""``Queuety``: the one object that users add to their Celery app."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from celery import Celery
from sqlalchemy import URL, Engine
from typing_extensions import Unpack

from ..builder import WorkflowBuilder
from ..builder.base import Headers, Payload
from ..definition import Definition, Plan
from ..errors import SetupError
from ..handlers.middleware import Middleware
from ..handlers.registry import Handler
from ..limit import Limit
from ..model import BackoffName, Priority, PriorityName, Problem
from ..steps.canvas import HANDLER_PREFIXES
from ..transport import bootstep, heartbeat, tasks
from ..values import checks, records
from ..values.checks import Seconds
from .aio import AsyncQueuety
from .base import as_run_id
from .dispatcher import Dispatcher
from .managing import Managing
from .mending import Mending
from .reading import Reading
from .schedule_requests import Declared
from .scheduling import Scheduling
from .signalling import Signalling
from .templates import Templates

if TYPE_CHECKING:  # an app that has no canvas does not import them
    from ..transport.canvas.canvases import Canvases
    from ..transport.canvas.handlers import CanvasHandlers
    from .durable import DurableCanvas, DurableResult

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Middleware)

_ATTRIBUTE = "_queuety"


class HandlerOptions(TypedDict, total=False):
    name: str | None
    max_attempts: int | None
    backoff: BackoffName | Sequence[Seconds] | None
    timeout: Seconds | None
    queue: str | None
    priority: Priority | PriorityName | None
    cost_units: int | None
    transactional: bool
    no_retry_on: type[BaseException] | Sequence[type[BaseException]] | None
    limits: Sequence[Limit] | None


def attached_to(app: Celery) -> "Queuety | None":
    found: Queuety | None = getattr(app, _ATTRIBUTE, None)
    return found


def new_plan(name: str, state: type | None) -> Plan:
    if state is not None and not records.is_class(state):
        raise checks.wrong("state", "a Pydantic model or a dataclass", state)
    return Plan(checks.name("A workflow's name", name))


class Queuety(Reading, Signalling, Managing, Mending, Scheduling):
    """Durable workflows on ``app``, stored at ``url`` or ``queuety_url``. Opens no connection."""

    def __init__(self, app: Celery, url: str | URL | Engine | None = None) -> None:
        if not isinstance(app, Celery):
            raise checks.wrong("Queuety's first argument", "your Celery app", type(app), SetupError)
        if attached_to(app) is not None:
            message = "This Celery app already has a Queuety. Import that one instead of making another."
            raise SetupError(message)
        setattr(app, _ATTRIBUTE, self)
        super().__init__(app, url)
        self._templates = Templates(self)
        self._declared = Declared(self._templates)
        self._aio = AsyncQueuety(self, self._templates.keyed)
        self._registry.find = self._canvas_handler
        tasks.register(app, self._runtime)
        bootstep.install(app, self._runtime, heartbeat.Duties(self._publish, self._keep_schedules))

    def _publish(self, queues: list[str]) -> None:
        self._templates.publish(queues)
        self._declared.apply_once(self._runtime().engine)

    def _keep_schedules(self, unbroken_seconds: float) -> None:
        self._declared.keep(self._runtime().engine, unbroken_seconds)

    @property
    def aio(self) -> AsyncQueuety:
        """The same calls, for ``async`` code."""
        return self._aio

    @overload
    def handler(self, target: F, /) -> F: ...

    @overload
    def handler(self, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...

    def handler(self, target: Any = None, **options: Any) -> Any:
        """Register a function or a class as a handler, and return it unchanged."""

        def register(target: F) -> F:
            self._registry.add(Handler.declare(target, **options))
            return target

        return register if target is None else register(target)

    def task_step(
        self,
        celery_task: Any,
        result_key: str | None = None,
        *,
        args: Sequence[str | tuple[str, ...]] | None = None,
        kwargs: Sequence[str] | None = None,
        **options: Unpack[HandlerOptions],
    ) -> Callable[..., Any]:
        """Register an existing Celery task as a handler. Its parameters are filled from the state.

        ``args`` has the paths for its first parameters, and ``kwargs`` the keys for its ``**kwargs``. The
        other parameters are filled by name.

        A task with ``*args`` or ``**kwargs`` needs those lists, even if they are empty. Without
        ``result_key``, a dict is merged into the state, and another value is kept under the task's name. The
        options are a handler's, and outrank the task's own. The workflow's ``max_attempts`` counts only if
        the task sets no ``max_retries``. A route by exchange must lead to exactly one of ``task_queues``.
        """
        from ..transport.task_step import register

        given = {**options, "args": args, "kwargs": kwargs}
        return register(
            self.app, self._registry, lambda: self._canvases, celery_task, result_key, given
        ).target

    def durable(self, signature: Any, name: str | None = None) -> "DurableCanvas":
        """A signature, chain, group or chord, to be started as a run with ``delay`` or ``apply_async``."""
        from .durable import DurableCanvas

        return DurableCanvas(self, self._canvases, signature, name)

    def durable_result(self, workflow_id: int | str) -> "DurableResult":
        """The result that starting a canvas returned, by its ``workflow_id`` or its ``id``."""
        from .durable import DurableResult

        is_text = isinstance(workflow_id, str) and workflow_id.isascii() and workflow_id.isdecimal()
        return DurableResult(self, self._canvases, as_run_id(int(workflow_id) if is_text else workflow_id))

    @cached_property
    def _canvases(self) -> "Canvases":
        from ..transport.canvas.canvases import Canvases

        return Canvases(self.app, Dispatcher(self, None))

    @cached_property
    def _canvas_handlers(self) -> "CanvasHandlers":
        from ..transport.canvas.handlers import CanvasHandlers

        return CanvasHandlers(self._canvases, self._registry)

    def _canvas_handler(self, name: str) -> Handler | None:
        return self._canvas_handlers.find(name) if name.startswith(HANDLER_PREFIXES) else None

    def middleware(self, generator: M) -> M:
        """Register a generator that takes the step's context and yields once, around every handler call."""
        self._registry.add_middleware(generator)
        return generator

    def workflow(self, name: str, *, state: type | None = None) -> WorkflowBuilder:
        """Begin a definition. With ``state``, a Pydantic model or a dataclass, every payload must fit it.

        The class is no part of the definition, so runs still work after you have changed it.
        """
        plan, dispatcher = new_plan(name, state), Dispatcher(self, state)
        if state:
            self._validators[plan.name] = dispatcher.validated
        return WorkflowBuilder(plan, self._registry, dispatcher)

    def register_workflow(self, builder: WorkflowBuilder) -> WorkflowBuilder:
        """Keep ``builder`` as a template under its name, replacing any earlier one."""
        if not isinstance(builder, WorkflowBuilder):
            raise checks.wrong("A template", "a builder from queuety.workflow(name)", builder)
        self._templates.register(builder._through(self))
        return builder

    def run_workflow(
        self,
        name: str,
        payload: Payload = None,
        *,
        idempotency_key: str | None = None,
        any_payload: bool = False,
        connection: Any = None,
        headers: Headers = None,
    ) -> int:
        """Dispatch the template with this name. It may be one that only a worker has registered."""
        return self._templates.keyed(name, idempotency_key, any_payload).dispatch(
            payload, connection=connection, headers=headers
        )

    def check(self) -> list[Problem]:
        """The mistakes in the registered and the scheduled workflows. It needs no server."""
        from ..checking import problems

        return problems(self._definitions(), self._registry)

    def _definitions(self) -> list[Definition]:
        scheduled = (one.workflow for one in self._declared.by_key.values())
        builders = (*self._templates.own.values(), *(one for one in scheduled if not isinstance(one, str)))
        return list({builder._definition.hash: builder._definition for builder in builders}.values())
