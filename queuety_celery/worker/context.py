"""What ``step_context()`` returns while a job's handler runs."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, TypeVar
from uuid import UUID, uuid5

from sqlalchemy import Connection

from ..engine.artifacts import NewArtifact
from ..engine.core import Engine
from ..engine.transaction import LeaseLost, Transaction
from ..engine.view import View
from ..errors import DatabaseUnavailable, InvalidPayload, PermanentError
from ..failure import Failure
from ..handlers.context import JobFacts
from ..privacy import Privacy
from ..steps.canvas import Task
from ..steps.then import Then
from ..store.queries import chunks, jobs, runs, snapshots
from ..store.tables.job import BranchJob, CompensationJob, HookJob, Job, StepJob
from ..values import codec, headers
from .backlog import through_outage
from .checkpoint import Checkpoint
from .delivery import Delivery
from .job_kinds import KINDS
from .leases import Lease

T = TypeVar("T")

# Lets a handler ask in a tight loop.
_ASK_EVERY_SECONDS = 0.1


class JobContext:
    def __init__(
        self,
        engine: Engine,
        view: View,
        job: Job,
        lease: Lease,
        shared: Connection | None,
        delivery: Delivery,
    ) -> None:
        self._delivery = delivery
        self.checkpoint_in_use: Checkpoint | None = None
        self._engine = engine
        self._view = view
        self._shared = shared
        # A second connection would wait for the handler's own.
        self._only_writer = shared if engine.database.has_one_writer else None
        self._chunks: list[str] | None = None
        self._stream = chunks.Stream(job.run_id, view.run.step, job.visit)
        self._restarts, self._last_event = view.run.visit.stream_restarts, view.run.events
        self._lease = lease
        self._job = job
        self._unwanted = False
        self.has_seen_cancelled = self.has_seen_timeout = False
        self._asked_at = 0.0
        self.workflow_id = job.run_id
        self.step_name = str(job.step)
        self.workflow_name = view.definition.plan.name
        self.definition_version = view.definition.plan.version
        self.task_name = job.options.name if job.options else job.label
        self.attempt = job.attempt
        self.may_stream = isinstance(job, StepJob) and view.step.may_stream

    @property
    def idempotency_key(self) -> str:
        run, job = self._view.run, self._job
        position = job.snapshot if isinstance(job, CompensationJob) else job.visit
        # In a replayed run, work that was begun or owed before the export keeps its key.
        uid = next((uid for uid, last, events in run.origins if -events <= position <= last), run.uid)
        return str(uuid5(UUID(uid), job.id))

    @cached_property
    def headers(self) -> Mapping[str, Any]:
        return MappingProxyType(headers.decode(self._engine.database.open_headers(self._view.run.headers)))

    @property
    def item_index(self) -> int | None:
        job = self._job
        return (
            job.position
            if isinstance(job, BranchJob) and job.item is not None
            else self._view.run.family.item_index
        )

    @property
    def facts(self) -> JobFacts:
        view, job, run = self._view, self._job, self._view.run
        arguments, above = run.visit.retry_arguments.get(job.id), run.family.ancestors
        is_step, is_branch = isinstance(job, StepJob), isinstance(job, BranchJob)
        return JobFacts(
            options=job.options,
            retries=job.attempt - 1 - job.lost,
            retry_arguments=None if arguments is None else view.state.text(arguments),
            queue=job.queue,
            priority=job.priority,
            worker=job.worker,
            now=view.now,
            root_id=above[0] if above else run.id,
            depth=len(above),
            max_attempts=view.definition.plan.max_attempts,
            is_saga=view.definition.plan.compensate_on_failure,
            is_compensation=type(job) is CompensationJob,
            is_branch=is_branch,
            group=f"{run.id}.{job.visit}" if is_branch else None,
            has_next_step=is_step and view.definition.step_after(run.step, None) < len(view.definition.steps),
            may_be_replaced=is_branch or (is_step and isinstance(view.step, Then | Task)),
        )

    @property
    def privacy(self) -> Privacy:
        return self._view.privacy()

    @property
    def error(self) -> dict[str, Any] | None:
        failure = self.failure
        return failure.to_dict() if failure else None

    @property
    def failure(self) -> Failure | None:
        job = self._job
        if isinstance(job, HookJob):
            return self._read(lambda db: snapshots.read(db, job.run_id, job.snapshot)).failure
        return self._why_undone() if isinstance(job, CompensationJob) else None

    def _why_undone(self) -> Failure | None:
        """The run's own failure, or that of the nearest ancestor for which it is being undone."""
        line = [*self._view.run.family.ancestors, self.workflow_id]
        found = self._read(lambda db: runs.without_state(db, line))
        for run in map(found.get, reversed(line)):
            if run and run.visit.exit and run.visit.exit.failure:
                return run.visit.exit.failure
            if not run or not run.undo.has_begun:
                break
            if run.failure:
                return run.failure
        return None

    def _read(self, work: Callable[[Connection], T], /) -> T:
        patience = self._engine.context.settings.lease_seconds
        return through_outage(partial(self._engine.database.run, work), patience)

    @property
    def cancelled(self) -> bool:
        if time.monotonic() - self._asked_at >= _ASK_EVERY_SECONDS:
            self._asked_at = time.monotonic()
            with suppress(DatabaseUnavailable):
                found = self._engine.database.run(lambda db: runs.read(db, self.workflow_id))
                self._unwanted = found is None or not KINDS[type(self._job)].is_wanted(found[0], self._job)
        self.has_seen_cancelled |= self._unwanted or self._lease.lost
        self.has_seen_timeout |= self._lease.is_overdue and not self.has_seen_cancelled
        return self.has_seen_cancelled or self.has_seen_timeout

    def heartbeat(self, progress: Any = None) -> None:
        shown = {} if progress is None else {"progress": codec.encode(progress, "progress")}
        if self._only_writer is None:
            self._lease.renew(**shown)

    def _checkpoint(self) -> Checkpoint:
        if self.checkpoint_in_use is None:
            is_stopping = self._delivery.is_stopping
            self.checkpoint_in_use = Checkpoint(self._engine.context, self._job, self._lease, is_stopping)
        return self.checkpoint_in_use

    @property
    def checkpoint(self) -> Any:
        return None if self._shared is not None else self._checkpoint().read()

    def save(self, value: Any) -> None:
        if self._shared is not None:
            raise PermanentError(
                "A transactional handler cannot save a checkpoint, since its writes commit only at its end, "
                "and the next attempt would skip them. Leave transactional=True off, or use several steps."
            )
        self._checkpoint().save(value)

    @property
    def connection(self) -> Connection:
        if self._shared is None:
            raise PermanentError("step_context().connection needs @queuety.handler(transactional=True).")
        return self._shared

    @property
    def chunks(self) -> list[str]:
        if self._chunks is None:
            read = partial(chunks.read, stream=self._stream, start=0, most=None, lock=True)
            stored = self._view.query(read) if self.may_stream else []
            self._chunks = [codec.decode(chunk.content) for chunk in stored]
        return list(self._chunks)

    def streamed(self) -> list[str]:
        """The step's chunks. An attempt that has not taken the earlier ones starts the stream again."""
        if self._chunks is None and self.checkpoint_in_use and self.checkpoint_in_use.was_found:
            self._chunks = self.chunks  # it goes on from there, and so does its stream
        if self._chunks is None:
            if self._view.query(partial(chunks.read, stream=self._stream, start=0, most=1, lock=True)):
                self._write(self._restart_stream)
                self._restarts += 1
            self._chunks = []
        return self._chunks

    def _restart_stream(self, tx: Transaction) -> None:
        change = tx.lock(self.workflow_id)
        self._require_claim(change.db)
        visit = change.run.visit
        if visit.number == self._job.visit and visit.stream_restarts == self._restarts:
            visit.stream_restarts += 1
            chunks.delete(change.db, self._stream)
            change.record("stream_restarted")
        self._last_event = change.run.events

    def store_chunk(self, chunk: str) -> None:
        if not isinstance(chunk, str):
            message = f"A streaming step yields strings, and this one yielded {type(chunk).__name__}."
            raise PermanentError(message)
        stored = self.streamed()
        try:
            content = codec.encode(chunk, f"chunk {len(stored)}")
        except InvalidPayload as error:
            raise PermanentError(str(error)) from None

        def append(tx: Transaction) -> None:
            self._require_claim(tx.db)
            chunks.append(
                tx.db, self._stream, chunks.number_of(self._restarts, len(stored)), content, self._last_event
            )

        self._write(append)
        stored.append(chunk)

    def put_artifact(self, key: str, content: Any, kind: str = "json", metadata: Any = None) -> None:
        artifact = NewArtifact.of(key, content, kind, metadata)

        def store(tx: Transaction) -> None:
            change = tx.lock(self.workflow_id)
            self._require_claim(change.db)
            # Work that the run has left behind must not overwrite what a later pass stored.
            if isinstance(self._job, CompensationJob) or self._job.visit == change.run.visit.number:
                artifact.store(change, self.step_name)

        self._write(store)

    def _require_claim(self, db: Connection) -> None:
        if not jobs.lock_if_mine(db, self._lease.job):
            raise LeaseLost("this worker lost its lease, and another has the job")

    def _write(self, work: Callable[[Transaction], None]) -> None:
        write = partial(self._engine.write, work, connection=self._only_writer)
        through_outage(write, self._engine.context.settings.lease_seconds)
