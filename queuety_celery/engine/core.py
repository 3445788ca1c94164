"""Runs transactions of the write path, and hands what they queued to the relay."""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection

from ..store.db.database import Database
from ..store.queries import runs
from ..store.tables.records import Job
from ..values.clock import Clock
from .flow import advance, compensate
from .transaction.change import Change, Transaction, not_found
from .transaction.view import Context, View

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
        finally:
            # A COMMIT that went unanswered may have worked, and a needless message does no harm.
            for tx in reached_commit:
                self._publish(tx)
        for announce in reached_commit[-1].after_commit:
            announce()
        return result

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
            change.save()
        return result

    def _publish(self, tx: Transaction) -> None:
        if tx.outgoing:
            self.relay.send(tx.outgoing, next(iter(tx.changes.values())).clock)
        if tx.has_near_timers and tx.will_publish:
            self.relay.send_near_timers()
