"""``Queuety``: the one object that users add to their Celery app."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar, overload

from celery import Celery
from sqlalchemy import URL, Engine

from .builder import WorkflowBuilder
from .definition import Plan
from .dispatcher import Dispatcher
from .engine.core import Engine as WorkflowEngine
from .engine.flow import artifacts
from .engine.operations import (
    control,
    export,
    held_signals,
    history,
    overrides,
    purge,
    rewinding,
    signalling,
)
from .engine.operations.signalling import NewSignal
from .engine.transaction.change import Change, Transaction, not_found
from .errors import DefinitionError, InvalidPayload, QueuetyError, SetupError
from .handlers.registry import Handler, Registry
from .inspection import reading, streams, updates
from .inspection.inspector import Inspector
from .limit import Limit
from .model import (
    COMPENSATION_STATES,
    Artifact,
    Explanation,
    LimitStatus,
    Priority,
    WorkflowEvent,
    WorkflowSignal,
    WorkflowState,
    WorkflowStatus,
    WorkflowSummary,
    WorkflowUpdate,
)
from .runtime import Runtime
from .store.queries import runs
from .transport import bootstep, task_step, tasks
from .values import checks
from .values.checks import Seconds

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ATTRIBUTE = "_queuety"


def attached_to(app: Celery) -> "Queuety | None":
    found: Queuety | None = getattr(app, _ATTRIBUTE, None)
    return found


class Queuety:
    """Durable workflows on ``app``, stored at ``url`` or ``queuety_url``. Opens no connection."""

    def __init__(self, app: Celery, url: str | URL | Engine | None = None) -> None:
        if not isinstance(app, Celery):
            raise checks.wrong("Queuety's first argument", "your Celery app", type(app), SetupError)
        if attached_to(app) is not None:
            raise SetupError(
                "This Celery app already has a Queuety. Import that one instead of making another."
            )
        setattr(app, _ATTRIBUTE, self)
        self.app = app
        self._url = url
        self._registry = Registry()
        self._templates: dict[str, WorkflowBuilder] = {}
        self._built: list[Runtime] = []
        self._test_engine: WorkflowEngine | None = None
        tasks.register(app, self._runtime)
        bootstep.install(app, self._runtime)

    def _runtime(self) -> Runtime:
        # No lock, which a fork could inherit: if two threads race, both use the first.
        if not self._built:
            self._built.append(Runtime(self.app, self._url, self._registry))
        return self._built[0]

    @property
    def _engine(self) -> WorkflowEngine:
        return self._test_engine or self._runtime().engine

    @property
    def _inspector(self) -> Inspector:
        return Inspector(self._engine, self.app.conf.task_default_queue, simulated=bool(self._test_engine))

    def migrate(self) -> None:
        """Create or upgrade the tables. Safe to repeat, and to run from several processes at once."""
        from .store.tables.migrate import migrate

        migrate(self._engine.database)

    # Defining

    @overload
    def handler(self, target: F, /) -> F: ...

    @overload
    def handler(
        self,
        *,
        name: str | None = None,
        max_attempts: int | None = None,
        backoff: str | Sequence[Seconds] | None = None,
        timeout: Seconds | None = None,
        queue: str | None = None,
        priority: Priority | str | None = None,
        cost_units: int | None = None,
        transactional: bool = False,
        no_retry_on: type[BaseException] | Sequence[type[BaseException]] | None = None,
        limits: Sequence[Limit] | None = None,
    ) -> Callable[[F], F]: ...

    def handler(self, target: Any = None, **options: Any) -> Any:
        """Register a function or a class as a handler, and return it unchanged."""

        def register(target: F) -> F:
            self._registry.add(Handler.declare(target, **options))
            return target

        return register if target is None else register(target)

    def task_step(
        self, celery_task: Any, result_key: str | None = None, **options: Any
    ) -> Callable[..., Any]:
        """Register an existing Celery task as a handler. Its parameters are filled by name from the state."""
        return task_step.register(self.app, self._registry, celery_task, result_key, options).target

    def workflow(self, name: str) -> WorkflowBuilder:
        dispatcher = Dispatcher(self._registry, self._write, self._refuse_eager)
        return WorkflowBuilder(Plan(checks.name("A workflow's name", name)), self._registry, dispatcher)

    def register_workflow(self, builder: WorkflowBuilder) -> WorkflowBuilder:
        """Keep ``builder`` as a template under its name, replacing any earlier one."""
        if not isinstance(builder, WorkflowBuilder):
            raise checks.wrong("A template", "a builder from queuety.workflow(name)", builder)
        self._templates[builder._definition().plan.name] = builder
        return builder

    def run_workflow(
        self,
        name: str,
        payload: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        connection: Any = None,
    ) -> int:
        """Dispatch the template with this name."""
        if name not in self._templates:
            raise DefinitionError(
                f"No template is named {name!r}. Register it with queuety.register_workflow(builder). "
                f"Registered: {', '.join(sorted(self._templates)) or 'none'}."
            )
        template = self._templates[name]
        if idempotency_key is not None:
            template = template.idempotency_key(idempotency_key)
        return template.dispatch(payload, connection=connection)

    def _refuse_eager(self) -> None:
        if self._test_engine is None:
            self._runtime().relay.host.refuse_eager()

    def _write(self, work: Callable[[Transaction], T], connection: Any, *, repeatable: bool = True) -> T:
        if not hasattr(connection, "in_atomic_block"):
            return self._engine.write(work, connection=connection, repeatable=repeatable)
        if self._test_engine is not None:
            return self._engine.write(work, repeatable=repeatable)
        from .store.db.django import joined

        with joined(connection) as db:
            return self._engine.write(work, connection=db)

    # Reading

    def workflow_status(self, id: int) -> WorkflowState:
        return reading.of_run(self._engine, _run_id(id))

    def explain_workflow(self, id: int) -> Explanation:
        """Why the run is where it is, and which methods fit now."""
        return self._inspector.run(_run_id(id)).explain()

    def wait_until_finished(self, id: int, timeout: Seconds | None = None) -> WorkflowState:
        """The status once the run has ended and so has its compensation. Raises ``TimeoutError``."""
        limit = None if timeout is None else checks.seconds("timeout", timeout, error=QueuetyError)
        return reading.wait_until_finished(self._engine, _run_id(id), limit)

    def list_workflows(
        self,
        *,
        status: WorkflowStatus | str | None = None,
        name: str | None = None,
        idempotency_key: str | None = None,
        limit: int = 50,
        before: int | None = None,
        compensation: str | None = None,
    ) -> list[WorkflowSummary]:
        """Newest first. For the next page, pass the last id as ``before``."""
        if compensation not in (None, *COMPENSATION_STATES):
            raise checks.wrong(
                "compensation", "'running', 'completed' or 'failed'", compensation, QueuetyError
            )
        return reading.summaries(
            self._engine,
            compensation=compensation,
            status=status and checks.choice("status", status, WorkflowStatus, QueuetyError).value,
            name=name and checks.key("name", name, QueuetyError),
            idempotency_key=idempotency_key and checks.key("idempotency_key", idempotency_key, QueuetyError),
            limit=checks.count("limit", limit, 0, QueuetyError),
            before=before and checks.count("before", before, 0, QueuetyError),
        )

    def find_workflow(self, name: str, key: str) -> int | None:
        """The id of that workflow's run with this idempotency key."""
        found = _run_key(name, key)
        row = self._engine.database.run(lambda db: runs.by_key(db, found.workflow, found.digest))
        return None if row is None else int(row.id)

    def follow_workflow(self, id: int, after: str | None = None) -> Iterator[WorkflowUpdate]:
        """The run's events and chunks as they come, until it has finished. ``after`` is a cursor."""
        return updates.follow(self._engine, self._engine.view(_run_id(id)), updates.Cursor.parse(after))

    def workflow_timeline(self, id: int) -> list[WorkflowEvent]:
        """Everything that happened to the run, oldest first."""
        return history.timeline(self._engine.view(_run_id(id)))

    def workflow_signals(self, id: int) -> list[WorkflowSignal]:
        """Every signal that the run was sent, oldest first."""
        return reading.signals_of(self._engine.view(_run_id(id)))

    def workflow_state_at(self, id: int, step: int | str) -> dict[str, Any]:
        """The state right after the step with this index or name last completed."""
        return history.state_after(self._engine.view(_run_id(id)), step)

    def stream_chunks(self, id: int, step_name: str, after: int = 0) -> Iterator[str]:
        """A streaming step's chunks as they are stored, until it ends. ``after`` is how many to skip."""
        view = self._engine.view(_run_id(id))
        start = checks.count("after", after, 0, QueuetyError)
        return streams.follow(self._engine, view, view.step_index(step_name), start)

    # Limits

    def list_limits(self) -> list[LimitStatus]:
        """By name, each with the numbers that count now."""
        return self._inspector.limits()

    def set_limit(
        self, name: str, *, concurrency: int | None = None, rate: str | float | None = None
    ) -> None:
        """Override the code's numbers for all workers. With neither, end the override."""
        overrides.set_limit(self._engine, name, concurrency, rate)

    # Artifacts

    def put_artifact(
        self,
        id: int,
        key: str,
        content: Any,
        kind: str = "json",
        metadata: Any = None,
        *,
        connection: Any = None,
    ) -> None:
        new = artifacts.NewArtifact.of(key, content, kind, metadata)
        self._change(id, new.store, connection, repeatable=True)

    def workflow_artifact(self, id: int, key: str) -> Artifact | None:
        found = artifacts.read(self._engine.view(_run_id(id)), checks.key("key", key, QueuetyError))
        return found[0] if found else None

    def workflow_artifacts(self, id: int) -> list[Artifact]:
        return artifacts.read(self._engine.view(_run_id(id)))

    # Signalling

    def signal(
        self, id: int, name: str, data: Any = None, *, signal_id: str | None = None, connection: Any = None
    ) -> None:
        """Store a signal for the run's current or later waits. A repeated ``signal_id`` is ignored."""
        new = NewSignal.of(checks.name("A signal's name", name, InvalidPayload), data, signal_id)
        self._change(id, lambda change: signalling.send(change, new), connection, repeatable=True)

    def signal_by_key(
        self,
        name: str,
        key: str,
        signal_name: str,
        data: Any = None,
        *,
        signal_id: str | None = None,
        hold_for: Seconds | None = None,
        connection: Any = None,
    ) -> int | None:
        """Signal that workflow's run with this idempotency key, and return its id.

        With ``hold_for``, a run that is dispatched within that time gets the signal, and None is returned.
        """
        run_key = _run_key(name, key)
        new = NewSignal.of(checks.name("signal_name", signal_name, InvalidPayload), data, signal_id)
        seconds = None if hold_for is None else checks.seconds("hold_for", hold_for, error=QueuetyError)
        run_id = self._write(lambda tx: held_signals.send(tx, run_key, new, seconds), connection)
        if run_id is None and connection is None:
            return held_signals.look_again(self._engine, run_key, new)
        return run_id

    def approve_workflow(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        """With ``gate``, from ``wait_details["gate_id"]``, it answers that one visit or raises."""
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "approve", gate), connection)

    def reject_workflow(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        """At ``wait_for_decision`` this is one of two outcomes. At ``wait_for_approval`` it fails the run."""
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "reject", gate), connection)

    def submit_workflow_input(
        self,
        id: int,
        data: Any = None,
        signal_name: str | None = None,
        *,
        gate: str | None = None,
        signal_id: str | None = None,
        connection: Any = None,
    ) -> None:
        self._answer(id, NewSignal.of(signal_name, data, signal_id, "input", gate), connection)

    def _answer(self, id: int, new: NewSignal, connection: Any) -> None:
        self._change(id, lambda change: signalling.send(change, new), connection, repeatable=True)

    # Managing

    def pause_workflow(self, id: int, *, connection: Any = None) -> None:
        """Work in flight finishes and is recorded. Nothing else starts."""
        self._change(id, control.pause, connection)

    def resume_workflow(self, id: int, *, connection: Any = None) -> None:
        self._change(id, control.resume, connection)

    def retry_workflow(self, id: int, *, connection: Any = None) -> None:
        """Go on from the step that failed, with fresh attempts."""
        self._change(id, control.retry, connection)

    def cancel_workflow(self, id: int, *, connection: Any = None) -> None:
        """Stop the run and undo its completed steps, newest first."""
        self._change(id, control.cancel, connection)

    def retry_compensation(self, id: int, *, connection: Any = None) -> None:
        """Run again the compensations and hooks that were out of attempts."""
        self._change(id, control.retry_compensation, connection)

    def rewind_workflow(self, id: int, to_step: int | str, *, connection: Any = None) -> None:
        """Restore the state after ``to_step``, and go on from the next step. Nothing is undone."""
        self._change(id, lambda change: rewinding.rewind(change, to_step), connection)

    def fork_workflow(self, id: int, *, connection: Any = None) -> int:
        """Start an independent copy at the run's current step, and return its id."""
        uid = secrets.token_hex(16)
        return self._change(id, lambda change: rewinding.fork(change, uid), connection, repeatable=True)

    def export_workflow(self, id: int) -> dict[str, Any]:
        """The whole run, as a document that ``json.dumps`` takes."""
        return export.export(self._engine, _run_id(id))

    def replay_workflow(self, data: Mapping[str, Any] | str | bytes, *, connection: Any = None) -> int:
        """Make a new run that goes on from an export, given as the document or as its JSON text."""
        run = export.open_document(data)
        return self._write(lambda tx: export.replay(tx, run), connection, repeatable=False)

    def purge(self, older_than: Seconds | datetime) -> int:
        """Delete the runs that finished longer ago than this, or before this moment. Returns how many."""
        return sum(self._purge_batches(older_than))

    def _purge_batches(self, older_than: Seconds | datetime) -> Iterator[int]:
        return purge.batches(self._engine, purge.cutoff_for(self._engine, older_than))

    def _change(
        self, id: int, operation: Callable[[Change], T], connection: Any = None, *, repeatable: bool = False
    ) -> T:
        return self._write(lambda tx: operation(tx.lock(_run_id(id))), connection, repeatable=repeatable)


def _run_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**63:
        raise not_found(value)
    return value


def _run_key(name: str, key: str) -> held_signals.RunKey:
    return held_signals.RunKey.of(
        checks.name("name", name, QueuetyError), checks.key("key", key, QueuetyError)
    )
