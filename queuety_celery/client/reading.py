"""The calls that read runs."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ..engine import artifacts
from ..errors import QueuetyError
from ..inspection import events, limits, reading, step_figures, streams, updates, waiting
from ..inspection.filters import Where
from ..model import (
    Artifact,
    CompensationState,
    Explanation,
    FailureCount,
    LimitStatus,
    StatusName,
    StepTime,
    WaitType,
    WorkflowEvent,
    WorkflowSignal,
    WorkflowState,
    WorkflowStatus,
    WorkflowSummary,
    WorkflowUpdate,
)
from ..operations import history, purge
from ..store.db import hash_keys
from ..store.queries import runs
from ..values import checks
from ..values.checks import Seconds
from .base import Client, as_run_id, as_run_key, as_timeout


class Reading(Client):
    def workflow_status(self, id: int) -> WorkflowState:
        """The run as it is now, with its state. Raises ``WorkflowNotFound``."""
        return reading.of_run(self._engine, as_run_id(id))

    def explain_workflow(self, id: int) -> Explanation:
        """Why the run is where it is, and which methods fit now."""
        return self._inspector.explain(as_run_id(id))

    def wait_until_finished(self, id: int, timeout: Seconds | None = None) -> WorkflowState:
        """The status once the run has ended and so has its compensation. Raises ``TimeoutError``.

        A failed run raises nothing.
        """
        return waiting.ForEnd(self._engine_apart(as_run_id(id)), id).until_answered(as_timeout(timeout))

    def wait_until_step(self, id: int, step: int | str, timeout: Seconds | None = None) -> WorkflowState:
        """The status once this step has completed in the current round.

        It raises ``InvalidTransition`` if the run ends without that, and ``TimeoutError``.
        """
        return waiting.ForStep(self._engine_apart(as_run_id(id)), id, step).until_answered(
            as_timeout(timeout)
        )

    def list_workflows(
        self,
        *,
        status: WorkflowStatus | StatusName | None = None,
        name: str | None = None,
        idempotency_key: str | None = None,
        limit: int = 50,
        before: int | None = None,
        compensation: CompensationState | None = None,
        where: Where | None = None,
        key_prefix: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        wait_type: WaitType | None = None,
        unconsumed_signals: bool = False,
    ) -> list[WorkflowSummary]:
        """Newest first. For the next page, pass the last id as ``before``.

        ``where`` has paths that the workflow gave to ``search_by``. All must match, and a list means any.
        ``unconsumed_signals`` finds the runs that ended with a signal that nothing took.

        A list in ``where`` can have 100 values. Moments need a time zone, and ``key_prefix`` is refused
        with encryption.
        """
        return self._inspector.runs(
            checks.count("limit", limit, 0, QueuetyError),
            before and checks.count("before", before, 0, QueuetyError),
            status=status,
            name=name,
            idempotency_key=idempotency_key,
            compensation=compensation,
            where=where,
            key_prefix=key_prefix,
            created_after=created_after,
            created_before=created_before,
            wait_type=wait_type,
            unconsumed_signals=unconsumed_signals,
        )

    def failures(self, since: Seconds | datetime, *, name: str | None = None) -> list[FailureCount]:
        """The attempts that have failed since a moment, or in a length of time up to now. Most first.

        It counts those that a retry made good too. ``name`` is a workflow's.
        """
        return step_figures.failures(self._engine, *self._period(since, name))

    def step_times(self, since: Seconds | datetime, *, name: str | None = None) -> list[StepTime]:
        """How long the handlers took that have succeeded since then. The slowest at ``p95`` come first.

        It reads the events of every run that is unfinished or has ended since, so keep the period short.
        """
        return step_figures.times(self._engine, *self._period(since, name))

    def _period(self, since: Seconds | datetime, name: str | None) -> tuple[int, str | None]:
        workflow = None if name is None else checks.key("name", name, QueuetyError)
        return purge.cutoff_for(self._engine, since, "since"), workflow

    def find_workflow(self, name: str, key: str) -> int | None:
        """The id of that workflow's run with this idempotency key."""
        found = as_run_key(name, key)
        row = self._engine.database.run(lambda db: runs.by_key(db, found.workflow, found.digest))
        if row is None:
            self._engine.database.run(lambda db: hash_keys.require_ours(hash_keys.oldest(db)))
        return None if row is None else int(row.id)

    def follow_workflow(
        self, id: int, after: str | None = None, timeout: Seconds | None = None
    ) -> Iterator[WorkflowUpdate]:
        """The run's events and chunks as they come, until it has finished. ``after`` is a cursor.

        If it would have to wait longer than ``timeout`` after the call, it raises ``TimeoutError``.

        To go on after an update, even in another process, pass its ``cursor``.
        """
        engine = self._engine_apart(as_run_id(id))
        return updates.follow(
            engine, engine.view(id), updates.Cursor.parse(after), updates.Patience(id, as_timeout(timeout))
        )

    def workflow_timeline(self, id: int) -> list[WorkflowEvent]:
        """Everything that happened to the run, oldest first."""
        return events.all_of(self._engine.view(as_run_id(id)))

    def workflow_signals(self, id: int) -> list[WorkflowSignal]:
        """Every signal that the run was sent, oldest first."""
        return reading.signals_of(self._engine.view(as_run_id(id)))

    def workflow_state_at(self, id: int, step: int | str) -> dict[str, Any]:
        """The state right after the step with this index or name last completed.

        An unknown step raises ``DefinitionError``, and one that never completed raises ``InvalidTransition``.
        """
        return history.state_after(self._engine.view(as_run_id(id)), step)

    def stream_chunks(self, id: int, step_name: str, after: int = 0) -> Iterator[str]:
        """A streaming step's chunks as they are stored, until it ends. ``after`` is how many to skip.

        Before the step it waits, and after it, it gives the chunks of the last pass that stored any. When a
        stream starts again, chunks that repeat those already yielded are skipped. It has no time-out, so
        check the run's status to tell a whole stream from a broken one.
        """
        engine = self._engine_apart(as_run_id(id))
        view = engine.view(id)
        start = checks.count("after", after, 0, QueuetyError)
        return streams.follow(engine, view, view.step_index(step_name), start)

    def list_limits(self) -> list[LimitStatus]:
        """By name, each with the numbers that count now."""
        return limits.statuses(self._engine)

    def workflow_artifact(self, id: int, key: str) -> Artifact | None:
        """The run's artifact with this key, or None."""
        found = artifacts.read(self._engine.view(as_run_id(id)), checks.key("key", key, QueuetyError))
        return found[0] if found else None

    def workflow_artifacts(self, id: int) -> list[Artifact]:
        """All of the run's artifacts, with their contents."""
        return artifacts.read(self._engine.view(as_run_id(id)))
