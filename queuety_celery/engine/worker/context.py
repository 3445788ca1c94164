"""What ``step_context()`` returns while a job's handler runs."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, TypeVar
from uuid import UUID, uuid5

from sqlalchemy import Connection

from ...errors import DatabaseUnavailable, InvalidPayload, PermanentError
from ...store.queries import chunks, events, jobs, runs
from ...store.tables.job_details import BranchDetails, JobKind, UndoDetails
from ...values import codec, headers
from ...values.state import State
from ..core import Engine
from ..flow import failure, owed
from ..flow.artifacts import NewArtifact
from ..transaction.change import LeaseLost, Transaction
from ..transaction.view import View
from .backlog import through_outage
from .endings import Endings
from .work import WORK

T = TypeVar("T")

# Lets a handler ask in a tight loop.
_ASK_EVERY_SECONDS = 0.1


class JobContext:
    def __init__(self, engine: Engine, view: View, endings: Endings, shared: Connection | None) -> None:
        self._engine = engine
        self._view = view
        self._shared = shared
        # SQLite has one writer, so a second connection would wait for the handler's own.
        self._only_writer = shared if engine.database.is_sqlite else None
        self._chunks: list[str] | None = None
        self._lease = endings.lease
        self._keeper = endings.keeper
        self._job = job = endings.job
        self._unwanted = False
        self._asked_at = 0.0
        self.workflow_id = job.run_id
        self.step_name = str(job.details.step)
        self.workflow_name = view.definition.plan.name
        self.definition_version = view.definition.plan.version
        self.task_name = job.details.label
        self.attempt = job.attempt
        self.may_stream = job.kind is JobKind.STEP and view.step.may_stream

    @property
    def idempotency_key(self) -> str:
        # A job's id names the activation, branch or compensation, and is the same after a retry.
        details = self._job.details
        position = details.position if isinstance(details, UndoDetails) else details.activation
        uid = self._view.run.ledger.uid_at(position)
        return str(uuid5(UUID(uid), self._job.id))

    @cached_property
    def headers(self) -> Mapping[str, Any]:
        return MappingProxyType(headers.decode(self._view.run.headers))

    @property
    def item_index(self) -> int | None:
        details = self._job.details
        if isinstance(details, BranchDetails) and details.item is not None:
            return details.branch
        return self._read(lambda db: events.details(db, self.workflow_id, 1).get("item_index"))

    @property
    def error(self) -> dict[str, Any] | None:
        details = self._job.details
        if not isinstance(details, UndoDetails) or (details.is_hook and details.step != "on_failure"):
            return None
        if details.is_hook:
            return _as_error(
                self._read(
                    lambda db: events.details(db, self.workflow_id, owed.failure_event(details.position))
                )
            )
        # A child or a leg is also undone for the failure of a run above it.
        for run_id in reversed([*self._view.run.ledger.ancestors, self.workflow_id]):
            found = self._read(partial(runs.read, run_id=run_id))
            if found and (leaving := found[0].visit.leaving) and leaving["output"]:
                (error,) = (
                    State(leaving["output"], View(self._engine.context, *found, self._read).fetch)
                    .to_dict()
                    .values()
                )
                return dict(error)
            if not found or not found[0].ledger.undoing:
                break
            if found[0].error:
                return _as_error(self._read(partial(events.last_failure, run_id=run_id)))
        return None

    def _read(self, work: Callable[[Connection], T], /) -> T:
        return through_outage(
            partial(self._engine.database.run, work), self._engine.context.settings.lease_seconds
        )

    @property
    def cancelled(self) -> bool:
        if time.monotonic() - self._asked_at >= _ASK_EVERY_SECONDS:
            self._asked_at = time.monotonic()
            with suppress(DatabaseUnavailable):
                found = self._engine.database.run(lambda db: runs.read(db, self.workflow_id))
                self._unwanted = found is None or not WORK[self._job.kind].is_wanted(found[0], self._job)
        return self._unwanted or self._lease.lost

    def heartbeat(self, progress: Any = None) -> None:
        shown = {} if progress is None else {"progress": codec.encode(progress, "progress")}
        if self._only_writer is None:
            self._keeper.renew(self._lease, **shown)

    @property
    def connection(self) -> Connection:
        if self._shared is None:
            raise PermanentError("step_context().connection needs @queuety.handler(transactional=True).")
        return self._shared

    @property
    def chunks(self) -> list[str]:
        return list(self._stored_chunks())

    def _stored_chunks(self) -> list[str]:
        if self._chunks is None:
            where = (self.workflow_id, self._view.run.step, self._job.activation)
            stored = (
                self._view.query(lambda db: chunks.read(db, *where, start=0, lock=True))
                if self.may_stream
                else []
            )
            self._chunks = [codec.decode(chunk) for chunk in stored]
        return self._chunks

    def store_chunk(self, chunk: str) -> None:
        if not isinstance(chunk, str):
            raise PermanentError(
                f"A streaming step yields strings, and this one yielded {type(chunk).__name__}."
            )
        stored = self._stored_chunks()
        try:
            content = codec.encode(chunk, f"chunk {len(stored)}")
        except InvalidPayload as error:
            raise PermanentError(str(error)) from None

        def append(tx: Transaction) -> None:
            db = tx.db
            self._require_claim(db)
            chunks.append(
                db,
                self.workflow_id,
                self._view.run.step,
                self._job.activation,
                len(stored),
                content,
                self._view.run.ledger.events,
            )

        self._write(append)
        stored.append(chunk)

    def put_artifact(self, key: str, content: Any, kind: str = "json", metadata: Any = None) -> None:
        artifact = NewArtifact.of(key, content, kind, metadata)

        def store(tx: Transaction) -> None:
            change = tx.lock(self.workflow_id)
            self._require_claim(change.db)
            # Work that the run has left behind must not overwrite what a later pass stored.
            if self._job.kind is JobKind.UNDO or self._job.activation == change.run.ledger.activation:
                artifact.store(change, self.step_name)

        self._write(store)

    def _require_claim(self, db: Connection) -> None:
        if not jobs.lock_if_mine(db, self._lease.job):
            raise LeaseLost("this worker lost its lease, and another has the job")

    def _write(self, work: Callable[[Transaction], None]) -> None:
        write = partial(self._engine.write, work, connection=self._only_writer)
        through_outage(write, self._engine.context.settings.lease_seconds)


def _as_error(failed_event: dict[str, Any]) -> dict[str, Any]:
    return failure.recorded(failed_event).to_dict(failed_event.get("step_name"))
