"""What the CLI, the dashboard and the metrics may do beyond the methods of ``Queuety``. Not for users."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from .builder import WorkflowBuilder
from .client import Queuety
from .client.base import as_run_id
from .client.mending import checked_reason
from .definition import Definition
from .engine.actors import acting_as, of_this_process
from .engine.transaction import Change
from .errors import InvalidPayload, InvalidTransition
from .inspection import redacted
from .inspection.explaining.actions import undone_by_cancel
from .inspection.inspector import Inspector
from .model import WorkflowState, WorkflowStatus
from .operations import holding, mending, rekey, scheduling, signalling
from .operations.stale_actions import MovedOn, Seen, has_moved_since, require_unmoved
from .transport import doctor
from .transport.loop import RelayLoop
from .values import codec, corrections
from .values.clock import from_datetime, to_datetime
from .values.redaction import Redactor
from .values.state import entries_of

__all__ = ["Admin", "LockedRun", "MovedOn", "Seen", "acting_as", "doctor", "of_this_process"]


@dataclass(frozen=True)
class LockedRun:
    """A run as it is under its lock."""

    status: WorkflowStatus
    compensation: str | None
    error: str | None
    is_undone: bool
    is_exported: bool
    finished_at: datetime | None
    was_moved_since: Callable[[datetime, bool], bool]
    """By a person or the application. The flag says whether to disregard signals."""


def _was_moved_since(change: Change, moment: datetime, despite_signals: bool) -> bool:
    return has_moved_since(change, from_datetime(moment), despite_signals=despite_signals)


class Admin:
    def __init__(self, queuety: Queuety) -> None:
        self._queuety = queuety

    @property
    def inspector(self) -> Inspector:
        return self._queuety._inspector

    @property
    def database_name(self) -> str:
        """Its URL, without the password. Wrong settings raise ``SetupError``; no connection is opened."""
        return str(self._queuety._engine.database)

    @property
    def templates(self) -> list[str]:
        """The names of this process's, and of those that workers have published."""
        return self._queuety._templates.names()

    def template(self, name: str, previewed: Collection[str] = ()) -> WorkflowBuilder:
        """With the hashes of the definitions that a preview showed, it refuses any other."""
        template = self._queuety._templates.get(name)
        if previewed and template._definition.hash not in previewed:
            raise InvalidTransition(f"The workflow {name!r} has changed since the preview. Look at it again.")
        return template

    @property
    def redactor(self) -> Redactor:
        return self._queuety._engine.context.settings.redactor

    def status(self, run_id: int) -> WorkflowState:
        return redacted.status(self.redactor, self._queuety.workflow_status(run_id))

    def rekey(self) -> Iterator[rekey.Progress]:
        return rekey.rekey(self._queuety._engine_apart().database)

    def definition_of(self, template: WorkflowBuilder) -> Definition:
        return template._definition

    def migrate(self, report: Callable[[str], None]) -> None:
        """As ``Queuety.migrate``, with a sentence for each batch of converted runs, and for each wait."""
        from .store.tables.migrate import migrate

        migrate(self._queuety._engine_apart().database, report)

    def check_schema(self) -> None:
        self._queuety._engine.database.check_schema()

    def check_deployment(self, skip: Collection[str]) -> list[doctor.Finding]:
        queuety = self._queuety
        return list(
            doctor.examine(queuety._runtime, doctor.Code(queuety._definitions(), queuety.check), skip)
        )

    def relay_loop(self) -> RelayLoop:
        runtime = self._queuety._runtime()
        return RelayLoop(runtime.engine, runtime.relay)

    def purge_in_batches(self, older_than: timedelta | datetime, *, dry_run: bool = False) -> Iterator[int]:
        """Yields how many runs each batch deleted, or would delete."""
        return self._queuety._purge_batches(older_than, dry_run=dry_run)

    def apply_if(self, fits: Callable[[LockedRun], bool], call: Callable[[Queuety], None]) -> list[int]:
        """Make the call, which changes one run, if that fits under its lock. Returns the runs reached."""
        tries: list[Change] = []

        def require_fit(change: Change) -> None:
            run = change.run
            finished_at = to_datetime(run.finished_at) if run.finished_at else None
            facts = (
                run.status,
                run.compensation,
                run.error,
                run.undo.has_begun,
                run.live and run.is_exported,
            )
            if not fits(LockedRun(*facts, finished_at, partial(_was_moved_since, change))):
                raise _NoLongerFits
            tries.append(change)

        guarded = copy(self._queuety)
        guarded._guard = require_fit
        try:
            call(guarded)
        except _NoLongerFits:
            return []
        return list(tries[-1].tx.changes)

    def holding_back(self, run_ids: Sequence[int]) -> AbstractContextManager[None]:
        """Keep the queued work of these runs, and of those below them, from starting during the block."""
        return holding.held_back(self._queuety._engine_apart(), run_ids)

    def unless_moved(self, seen: Seen) -> Queuety:
        """A ``Queuety`` whose calls raise ``MovedOn``, under the run's lock, unless it is still as seen."""

        guarded = copy(self._queuety)
        guarded._guard = partial(require_unmoved, seen=seen)
        return guarded

    def fitted(self, run_id: int, typed: Any, *, insists: bool = True) -> Any:
        """An output or a signal's data that an operator has typed, with the types of the run's state."""
        if not isinstance(typed, dict):
            return typed
        return corrections.fitted(typed, self._queuety._engine.view(as_run_id(run_id)).state, insists=insists)

    def correct_state(self, run_id: int, typed: Any, remove: Sequence[str], reason: str | None) -> None:
        """As ``update_state``, for what an operator has typed. It keeps types, and what is not mentioned."""
        if not isinstance(typed, dict | None):
            raise InvalidPayload('The values must be a JSON object, such as {"amount": 5}.')
        why = checked_reason(reason)

        def correct(change: Change) -> None:
            values, removed = corrections.applied(typed or {}, remove, change.state)
            mending.update_state(change, entries_of(values, "values"), removed, why)

        self._queuety._change(run_id, correct, is_whole=True)

    def backfill(self, key: str, start: datetime, end: datetime) -> int:
        """As ``backfill_schedule``. A moment without a time zone is in the schedule's."""
        zone = ZoneInfo(self.inspector.schedule(key).tz)
        start, end = (one if one.tzinfo else one.replace(tzinfo=zone) for one in (start, end))
        return self._queuety.backfill_schedule(key, start, end)

    def trigger_once(self, key: str, token: str) -> int:
        """As ``trigger_schedule``. It starts one run for one token, however often a button is pressed."""
        uid = codec.digest(key, token)
        return self._queuety._write(partial(scheduling.trigger, key=key, uid=uid), None)

    def undone_by_cancel(self, run_id: int) -> str:
        """In a sentence or two, for whoever must confirm it."""
        return undone_by_cancel(self._queuety._engine.view(run_id))

    def answer(
        self, run_id: int, answer: str, data: Any, signal: str | None, gate: str | None, comment: str | None
    ) -> None:
        """As ``approve_workflow`` and its like. The comment goes into the timeline."""
        data = self.fitted(run_id, data, insists=False)
        new = replace(signalling.NewSignal.of(signal, data, None, answer, gate), comment=comment)
        self._queuety._answer(run_id, new, None)


class _NoLongerFits(Exception):
    """Rolls the transaction back."""
