"""``Engine``: runs every change in a transaction, and hands the jobs that it queued to the relay."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection

from .. import log_context
from ..errors import DatabaseUnavailable
from ..store.db import server
from ..store.queries import runs, schedules
from . import advance, compensation, starting
from .transaction import JobRelay, Transaction, not_found
from .view import Context, View

T = TypeVar("T")

log = log_context.get_logger(__name__)


class Transact(Protocol):
    def __call__(self, work: Callable[[Connection], T], *, repeatable: bool) -> T: ...


class Engine:
    def __init__(self, context: Context, relay: JobRelay) -> None:
        self.context = context
        self.database = context.database
        self.relay = relay
        self.begin_step: Callable[[], Any] | None = None
        """Opens a transactional handler's transaction where a framework has its own, or returns None."""

    def view(self, run_id: int) -> View:
        found = self.database.run(lambda db: runs.read(db, run_id))
        if found is None:
            raise not_found(run_id)
        return View(self.context, *found, self.database.run)

    def write(
        self,
        work: Callable[[Transaction], T],
        *,
        repeatable: bool = True,
        connection: Any = None,
        transact: Transact | None = None,
        is_whole: bool = False,
    ) -> T:
        """``connection`` is a caller's, who commits it. ``transact`` commits in the database's place.

        Work that ``is_whole`` leaves nothing to a follow-up job, so it must not read an old snapshot.
        """
        if connection is not None:
            with self.database.borrow(connection) as db:
                if is_whole:
                    server.require_read_committed(db)
                tx = Transaction(self, db, borrowed=not is_whole)
                tx.will_publish = False
                return self._write(tx, work)
        tries: list[Transaction] = []

        def try_once(db: Connection) -> T:
            tries.append(Transaction(self, db))
            return self._write(tries[-1], work)

        try:
            result = (transact or self.database.transact)(try_once, repeatable=repeatable)
        finally:
            # A COMMIT that went unanswered may have worked, and a needless message does no harm.
            for tx in tries:
                if tx.is_written and tx.outgoing and tx.clock:
                    self.relay.send(tx.outgoing, tx.clock)
        for action in tries[-1].after_commit:
            action()
        return result

    def write_at_once(self, work: Callable[[Transaction], T]) -> T:
        """As ``write``, but it raises ``DatabaseBusy`` where that would try again."""
        return self.write(work, transact=partial(self.database.transact, patience=0))

    def try_to_write(self, work: Callable[[Transaction], None]) -> None:
        """For work that follows a commit, which must not seem to have failed."""
        try:
            self.write_at_once(work)
        except DatabaseUnavailable:
            pass
        except Exception:
            log.exception("Work that follows a commit failed, and is left to the relay.")

    def wait(self, seconds: float) -> None:
        """Pause between two looks at a run that others are moving."""
        time.sleep(seconds)

    def _write(self, tx: Transaction, work: Callable[[Transaction], T]) -> T:
        """Everything short of the commit."""
        result = work(tx)
        _move_runs(tx)
        tx.save(tx.changes.values())
        if tx.slots:
            tx.slots.settle()
        tx.is_written = True
        return result


def _move_runs(tx: Transaction) -> None:
    """Take each run that the transaction has touched as far as it goes. That may touch further runs."""
    for change in tx.changes.values():
        if change.run.has_lost_slots and not tx.borrowed:
            starting.ask_for_lost_slots(change)
        if change.run.visit.exit:  # any job that ended may be the last that it was waiting for
            change.proceed_soon()
    seen = 0
    while tx.to_proceed or seen < len(tx.changes):
        moved = []
        while tx.to_proceed:
            moved.append(tx.to_proceed.pop(next(iter(tx.to_proceed))))
            advance.proceed(moved[-1])
        fresh, seen = list(tx.changes.values())[seen:], len(tx.changes)
        # Last, so that compensation sees every result that was recorded.
        for change in dict.fromkeys([*fresh, *moved]):
            if change.run.compensation == "running" and not tx.borrowed:
                compensation.proceed(change)
    for change in tx.changes.values():
        if (change.run.slots.ticket or change.run.slots.held_above) and not tx.borrowed:
            starting.free_slots_if_over(change)
        if change.run.schedule_id and change.run.is_over and not tx.borrowed:
            schedules.wake(change.db, change.run.schedule_id)
