"""Slots that would never come free by themselves: who holds them, and the ways to get past those holders."""

from collections.abc import Collection, Iterator

from sqlalchemy import Connection

from ...store.db.database import read_clock
from ...store.queries import limits, tickets
from ...store.queries.tickets import Rows, TicketRow, TicketStatus
from ..transaction import Transaction
from .admission import Admission


def runs_in_the_way(db: Connection, run_id: int) -> Iterator[list[int]]:
    """For each allowance that the run waits for, and that whole runs fill: those runs."""
    for allowance, name in tickets.awaited_allowances(db, run_id).items():
        if holders := _filled_by_runs(db, allowance, name):
            yield holders


def _filled_by_runs(db: Connection, allowance: str, limit_name: str) -> list[int]:
    holders = [row.run_id for row in tickets.holding(db, allowance) if row.is_for_run]
    numbers = limits.read(db, limit_name)
    return [] if numbers is None or numbers.has_free_slot(len(holders)) else holders


def _lock_ticket(tx: Transaction, rows: Rows) -> Rows:
    """Its rows as they are once nobody else can change them. None are left if it has stopped waiting."""
    Admission.of(tx).locked.lock([], {row.allowance: row.limit_name for row in rows})
    return next(
        (
            again
            for again in tickets.of_run(tx.db, rows[0].run_id)
            if again[0].number == rows[0].number and again[0].line
        ),
        [],
    )


def lend(tx: Transaction, run_id: int, idle: Collection[int]) -> bool:
    """Let one of the run's waiting jobs go, if only the slots of these idle runs are in its way."""
    admission = Admission.of(tx)
    for found in [rows for rows in tickets.of_run(tx.db, run_id) if rows[0].line][:1]:
        rows = _lock_ticket(tx, found)
        full = [
            row
            for row in rows
            if row.status is not TicketStatus.KEPT
            and not admission.locked.has_room(admission.locked[row.allowance])
        ]
        holders = [tickets.holding(tx.db, row.allowance) for row in full]
        if full and all(
            held and all(row.is_for_run and row.run_id in idle for row in held) for held in holders
        ):
            tx.clock = tx.clock or read_clock(tx.db)
            admission.release_over_limit(rows)
            return True
    return False


def give_back_if_stalled(tx: Transaction, kept: TicketRow) -> None:
    """Free the slots that a waiting job has kept, if another limit holds all work or is full of runs."""
    for found in [rows for rows in tickets.of_run(tx.db, kept.run_id) if rows[0].number == kept.number]:
        rows, admission = _lock_ticket(tx, found), Admission.of(tx)
        if any(
            admission.locked.numbers[row.limit_name].concurrency == 0
            or admission.locked.is_open(admission.locked[row.allowance])
            or _filled_by_runs(tx.db, row.allowance, row.limit_name)
            for row in rows
        ):
            for row in rows:
                admission.give_back(row)
                tickets.save(tx.db, row)


def evict(tx: Transaction, run_id: int, *, waiting_too: bool = False) -> None:
    """Free the slots of a run that cannot be read. If it ever can, it asks for them again."""
    Admission.of(tx).evicted[run_id] = [
        rows for rows in tickets.of_run(tx.db, run_id) if waiting_too or not rows[0].line
    ]
