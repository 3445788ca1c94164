"""Runs transactions of the write path, and hands what they queued to the relay."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection

from .. import log_context
from ..errors import DatabaseUnavailable
from ..store.db.database import Database
from ..store.queries import runs
from ..store.tables.records import Job
from ..values.clock import Clock
from .flow import advance, compensate, starting
from .limits import admission
from .transaction.change import Change, Transaction, not_found
from .transaction.view import Context, View

log = log_context.get_logger(__name__)

T = TypeVar("T")


class JobRelay(Protocol):
    """The relay, as the engine sees it. No method raises: what is not published stays in the outbox."""

    def ready(self) -> bool: ...

    def send(self, jobs: list[Job], clock: Clock) -> None: ...

    def send_near_timers(self) -> None: ...


class Transact(Protocol):
    def __call__(self, work: Callable[[Connection], T], *, repeatable: bool) -> T: ...


class Engine:
    def __init__(self, database: Database, context: Context, relay: JobRelay) -> None:
        self.database = database
        self.context = context
        self.relay = relay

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
    ) -> T:
        """``connection`` is a caller's, who commits it. ``transact`` commits in the database's place."""
        if connection is not None:
            with self.database.borrow(connection) as db:
                return self._complete(
                    Transaction(self.context, db, will_publish=False, outside=self.database.run), work
                )
        reached_commit: list[Transaction] = []

        def attempt(db: Connection) -> T:
            tx = Transaction(self.context, db, will_publish=self.relay.ready())
            result = self._complete(tx, work)
            reached_commit.append(tx)
            return result

        try:
            result = (transact or self.database.transact)(attempt, repeatable=repeatable)
        except Exception:
            _doubt(reached_commit)
            raise
        else:
            _doubt(reached_commit[:-1])
        finally:
            # A COMMIT that went unanswered may have worked, and a needless message does no harm.
            for tx in reached_commit:
                self._publish(tx)
        for announce in reached_commit[-1].after_commit:
            announce()
        for more in reached_commit[-1].afterwards:
            self._try(more)
        return result

    def _try(self, work: Callable[[Transaction], None]) -> None:
        """What has been committed must not seem to have failed."""
        try:
            self.write(work, transact=partial(self.database.transact, patience=0))
        except DatabaseUnavailable:
            pass
        except Exception:
            log.exception("Work that follows a commit failed, and is left to the relay.")

    def change(self, run_id: int, work: Callable[[Change], T], **options: Any) -> T:
        return self.write(lambda tx: work(tx.lock(run_id)), **options)

    def wait(self, seconds: float) -> None:
        """Between two looks at a run that others are moving."""
        time.sleep(seconds)

    def _complete(self, tx: Transaction, work: Callable[[Transaction], T]) -> T:
        """Everything short of the commit."""
        result = work(tx)
        # Any job that ended may be the last that a step which is being left was waiting for.
        tx.to_proceed |= {run_id: change for run_id, change in tx.changes.items() if change.run.visit.leaving}
        seen = 0
        while tx.to_proceed or seen < len(tx.changes):
            moved = []
            while tx.to_proceed:
                moved.append(tx.to_proceed.pop(next(iter(tx.to_proceed))))
                advance.proceed(moved[-1])
            fresh, seen = list(tx.changes.values())[seen:], len(tx.changes)
            # Last, so that compensation sees every result that was recorded. It may cancel more runs.
            for change in () if tx.borrowed else dict.fromkeys([*fresh, *moved]):
                compensate.proceed(change)
        for change in tx.changes.values():
            starting.free_slots_if_over(change)
        tx.save(tx.changes.values())
        admission.settle(tx)
        return result

    def _publish(self, tx: Transaction) -> None:
        if tx.outgoing and tx.clock:
            self.relay.send(tx.outgoing, tx.clock)
        if tx.has_near_timers and tx.will_publish:
            self.relay.send_near_timers()


def _doubt(unconfirmed: list[Transaction]) -> None:
    for tx in unconfirmed:
        for tell in tx.if_in_doubt:
            tell()
