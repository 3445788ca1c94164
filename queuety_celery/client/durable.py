"""What ``Queuety.durable`` returns, and the result of starting that."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery import exceptions, states

from ..definition import IdempotencyKey
from ..engine.core import Engine
from ..engine.transaction import Change
from ..engine.view import View
from ..errors import DefinitionError, QueuetyError
from ..failure import Failure
from ..inspection import canvas_results, waiting
from ..model import WorkflowStatus
from ..operations import control
from ..steps.canvas import RESULT, is_ignored
from ..transport.canvas import errors
from ..transport.canvas.canvases import Canvases
from ..transport.canvas.flattening import Given, as_signature
from ..values import checks, codec
from ..values.checks import Seconds
from .base import Client, as_timeout


class ResultTimeout(exceptions.TimeoutError, TimeoutError):
    """Celery's class for a result that has not come in time, and Python's."""


class DurableResult:
    """Stands for a canvas's run as an ``AsyncResult`` does for a task. Each look reads the database."""

    def __init__(self, client: Client, canvases: Canvases, workflow_id: int) -> None:
        self._client = client
        self._values = canvases.values
        self.workflow_id = workflow_id
        """The run's id, for ``retry_workflow`` and the other calls."""
        self.id = str(workflow_id)
        """The same, as text."""

    def __repr__(self) -> str:
        return f"<DurableResult: {self.id}>"

    def get(self, timeout: Seconds | None = None, propagate: bool = True) -> Any:
        """Wait for the canvas and any compensations, and return its result or raise its task's error."""
        seconds = as_timeout(timeout)
        state: str = states.PENDING
        while state == states.PENDING:  # somebody may retry the run between the wait and the look
            try:
                engine = self._client._engine_apart(self.workflow_id)
                waiting.ForEnd(engine, self.workflow_id).until_answered(seconds)
            except TimeoutError as error:
                raise ResultTimeout(str(error)) from None
            state, value = self._look(view := self._view(self._client._own_engine))
        if state not in states.PROPAGATE_STATES:
            return value
        if propagate:
            raise value
        members = canvas_results.members(view) if view.run.status is WorkflowStatus.FAILED else None
        return value if members is None else [self._member(one) for one in members]

    @property
    def state(self) -> str:
        """``PENDING`` until the run is over, then ``SUCCESS``, ``FAILURE``, ``REVOKED`` or ``IGNORED``."""
        return self._look(self._view())[0]

    status = state

    @property
    def result(self) -> Any:
        """The canvas's result or its error. It is None until there is one."""
        return self._look(self._view())[1]

    def ready(self) -> bool:
        return self.state != states.PENDING

    def successful(self) -> bool:
        return self.state == states.SUCCESS

    def failed(self) -> bool:
        return self.state == states.FAILURE

    def revoke(self, *, terminate: bool = False) -> None:
        """Cancel the run, unless it has ended. A running task finishes, and a saga is then undone."""
        if terminate:
            raise QueuetyError(
                "A durable task is never terminated, since nobody could tell what it had done. Call revoke() "
                "without terminate, and have a long task look at step_context().cancelled."
            )
        self._client._change(self.workflow_id, _cancel_if_live)

    def _view(self, engine: Engine | None = None) -> View:
        view = (engine or self._client._engine).view(self.workflow_id)
        if view.definition.plan.returns is None:
            raise QueuetyError(f"Workflow {self.id} is no canvas. Read it with workflow_status({self.id}).")
        return view

    def _look(self, view: View) -> tuple[str, Any]:
        run = view.run
        if not run.is_over:
            return states.PENDING, None
        if run.status is WorkflowStatus.FAILED and run.failure:
            error = errors.rebuild(run.failure, self._values)
            return states.REVOKED if isinstance(error, exceptions.TaskRevokedError) else states.FAILURE, error
        result = view.state.text(run.entries.get(RESULT, "null"))
        if is_ignored(result):
            return states.IGNORED, self._member(result)
        if run.status is WorkflowStatus.COMPLETED:
            return states.SUCCESS, self._member(result)
        return states.REVOKED, exceptions.TaskRevokedError("revoked")

    def _member(self, ending: str | Failure) -> Any:
        if isinstance(ending, Failure):
            return errors.rebuild(ending, self._values)
        return self._values.load(codec.decode(ending), strict=False)


def _cancel_if_live(change: Change) -> None:
    if change.run.live:
        control.cancel(change)


class DurableCanvas:
    """Made by ``Queuety.durable``. Each call starts one run."""

    def __init__(self, client: Client, canvases: Canvases, signature: Any, name: str | None) -> None:
        self._client = client
        self._canvases = canvases
        self._signature = as_signature(canvases.app, signature, "durable's argument")
        self._name = None if name is None else checks.name("A workflow's name", name)

    def delay(self, *args: Any, **kwargs: Any) -> DurableResult:
        """Start the canvas, with these arguments added to its first tasks'."""
        return self.apply_async(args, kwargs)

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        connection: Any = None,
        idempotency_key: str | None = None,
        any_payload: bool = False,
        headers: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> DurableResult:
        """As ``delay``, with Celery's options. The other parameters are as in ``Queuety.run_workflow``."""
        if not isinstance(args, list | tuple | None):
            raise checks.wrong("args", "a list or a tuple", args)
        if not isinstance(kwargs, Mapping | None):
            raise checks.wrong("kwargs", "a dict", kwargs)
        options = {name: value for name, value in options.items() if value is not None}
        if "task_id" in options:
            raise DefinitionError(
                "A durable canvas cannot take a task_id, since its id is its run's. To start it only once, "
                "or to find it again, give it an idempotency_key."
            )
        # The caller's callbacks take the place of the signature's own, as in Celery.
        callbacks = {name: options.pop(name) for name in ("link", "link_error") if name in options}
        signature = self._signature
        if callbacks:
            signature = {**signature, "options": {**signature["options"], **callbacks}}
        key = None
        if idempotency_key is not None:
            key = IdempotencyKey(checks.key("idempotency_key", idempotency_key), bool(any_payload))
        given = Given(args or (), kwargs or {}, options)
        run_id = self._canvases.start(signature, given, self._name, key, headers, connection)
        return DurableResult(self._client, self._canvases, run_id)
