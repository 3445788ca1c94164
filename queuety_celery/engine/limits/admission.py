"""Settling what a transaction has done to limits: free slots, take slots, and release the jobs that are next.

A slot is held from its job's release until the transaction that ends the job's claim. So it is free again
as soon as recovery has taken back a dead worker's job.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ... import log_context
from ...model import Priority
from ...store.queries import allowances, jobs, runs, tickets
from ...store.queries.tickets import Rows, TicketRow, TicketStatus
from ...store.tables.job_details import Ticket
from ...store.tables.records import Job
from ...values.clock import Clock
from ...values.formats import Damaged
from ..transaction.change import Transaction
from ..transaction.needs import Need, digest
from .lines import LOOK_AGAIN, Lines
from .locked import LockedAllowances

log = log_context.get_logger(__name__)

_RANKS = {priority.value: rank for rank, priority in enumerate(reversed(Priority))}


def settle(tx: Transaction) -> None:
    slots = tx.slots
    if slots.asked or slots.freed or slots.to_check or slots.locked:
        _Admission(tx).settle()


def line_of(priority: str, needs: Sequence[Need], *, replaces: bool) -> str:
    return digest(priority, replaces, sorted((need.allowance, need.fair_value) for need in needs))


def _serve_together(names: Mapping[str, str], tx: Transaction) -> None:
    tx.slots.is_second_try = True
    LockedAllowances.of(tx).lock([], names)


class _Admission:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._db = tx.db
        self._locked = LockedAllowances.of(tx)
        self._lines = Lines(tx.db, self._locked)
        self._new_jobs: dict[int, Job] = {}
        self._reserved: list[tuple[int, str]] = []

    def settle(self) -> None:
        tx, slots = self._tx, self._tx.slots
        left_behind = {run_id: self._left_behind(run_id) for run_id in slots.to_check}
        names = {one: name for _, ticket in slots.freed.values() for name, one in ticket.allowances.items()}
        names.update(
            (row.allowance, row.limit_name)
            for found in left_behind.values()
            for rows in found
            for row in rows
        )
        # Only the allowances of whole runs are ever locked by a caller, who may keep them for long.
        wait = tx.waits_for_runs or not any(change.definition.limits for change in tx.changes.values())
        self._locked.lock((need for _, needs in slots.asked for need in needs), names, wait=wait)
        tx.clock = tx.clock or Clock(self._locked.now, time.monotonic())
        for run_id, ticket in slots.freed.values():
            for allowance in ticket.allowances.values():
                self._free(run_id, ticket.number, allowance, had_claim=bool(ticket.claims))
        for run_id, found in left_behind.items():
            self._drop(run_id, {rows[0].number for rows in found})
        self._ask(slots.asked)
        for row in slots.unsent:
            self._send_late(row)
        if not tx.borrowed:
            self._lines.serve(self._release)
        allowances.reserve_claims(self._db, self._reserved)
        self._hold_back_the_rest()
        self._locked.save()
        if self._lines.out_of_reach and not slots.is_second_try:
            tx.afterwards.append(partial(_serve_together, self._lines.out_of_reach))

    def _left_behind(self, run_id: int) -> list[Rows]:
        """It needs no lock on the run, since it reads in the order in which a ticket is handed on."""
        slots = self._tx.slots
        found = tickets.of_run(self._db, run_id)
        if not found and not slots.asked:
            return []
        in_use = jobs.ticket_numbers(self._db, run_id)
        slots.asked = [
            (job, needs)
            for job, needs in slots.asked
            if job.run_id != run_id or _ticket(job).number in in_use
        ]
        in_use.update(
            ledger.ticket.number for ledger in runs.ledgers(self._db, [run_id]).values() if ledger.ticket
        )
        return [rows for rows in found if rows[0].number not in in_use]

    def _free(self, run_id: int, number: int, allowance_id: str, *, had_claim: bool) -> None:
        allowance = self._locked[allowance_id]
        allowance.running -= tickets.delete(self._db, run_id, number, allowance_id)
        if had_claim and allowance.claims and number != self._tx.slots.claimed:
            allowance.claims -= allowances.drop_unclaimed(self._db, number, allowance_id)

    def _drop(self, run_id: int, numbers: set[int]) -> None:
        """They are read again, as one may have been released before its allowances were locked."""
        lines = []
        for rows in tickets.of_run(self._db, run_id) if numbers else ():
            if rows[0].number not in numbers:
                continue
            if run_id not in self._tx.changes:
                message = "Workflow %s had a place in the limit %r for a job that is gone. It is free again."
                about = log_context.about(run_id)
                self._tx.after_commit.append(
                    partial(log.warning, message, run_id, rows[0].limit_name, extra=about)
                )
            if rows[0].line is None:
                for row in rows:
                    self._free(run_id, row.number, row.allowance, had_claim=True)
            else:
                lines.append(self._lines.leave(rows))
                for row in rows:
                    tickets.delete(self._db, run_id, row.number, row.allowance)
        for line in filter(None, lines):
            self._lines.move_up(line)

    def _ask(self, asked: Sequence[tuple[Job, Sequence[Need]]]) -> None:
        locked, new_rows = self._locked, []
        for place, (job, needs) in enumerate(sorted(asked, key=lambda one: _RANKS[one[0].priority])):
            rank, number = _RANKS[job.priority], _ticket(job).number
            held = (job.id, len(needs), TicketStatus.HELD, rank, locked.now + place)
            rows = [TicketRow(job.run_id, number, need.allowance, need.limit.name, *held) for need in needs]
            self._new_jobs[number] = job
            new_rows += rows
            if all(
                not locked[row.allowance].waiting and locked.has_room(locked[row.allowance]) for row in rows
            ):
                self._send(rows[0], self._take(rows))
                continue
            change = self._tx.changes[job.run_id]
            line = line_of(
                job.priority, needs, replaces=change.run.live and "replace" in change.definition.when_full
            )
            for row, need in zip(rows, needs, strict=True):
                row.status, row.line = TicketStatus.WAITING, line
                row.share = need.fair_value and digest(need.allowance, rank, need.fair_value)
            self._lines.join(rows)
        tickets.insert(self._db, new_rows)

    def _take(self, rows: Rows) -> int:
        """Returns for how many rates a claim was reserved."""
        before = len(self._reserved)
        for row in rows:
            allowance = self._locked[row.allowance]
            allowance.running += 1
            if self._locked.numbers[row.limit_name].rate:
                allowance.claims += 1
                self._reserved.append((row.number, row.allowance))
        return len(self._reserved) - before

    def _release(self, rows: Rows) -> None:
        is_sent = self._send(rows[0], self._take(rows))
        for row in rows:
            row.status = TicketStatus.UNSENT if row is rows[0] and not is_sent else TicketStatus.HELD
            tickets.save(self._db, row)

    def _send(self, first: TicketRow, claims: int) -> bool:
        """False if the job's row is locked or gone, which nearly always means that its run is dropping it."""
        tx = self._tx
        assert tx.clock is not None
        job = as_stored = self._new_jobs.pop(first.number, None)
        if job is None and (job := self._lock_job(first)):
            status, check_at = tx.status_when_due(tx.clock)
            job = replace(job, status=status, check_at=check_at)
        if job is None:
            self._locked.check_by(self._locked[first.allowance], self._locked.now + LOOK_AGAIN)
            return False
        if claims != _ticket(job).claims:
            job = job.with_details(ticket=_ticket(job)._replace(claims=claims))
        if job is not as_stored:
            jobs.save_release(self._db, job)
        tx.publish(job)
        return True

    def _lock_job(self, row: TicketRow) -> Job | None:
        try:
            job = jobs.lock_if_limited(self._db, row.run_id, row.job_id)
        except Damaged:
            return None  # it must not stop the run that has freed the slot
        return job if job and job.details.ticket and job.details.ticket.number == row.number else None

    def _send_late(self, row: TicketRow) -> None:
        if self._send(row, allowances.reserved_for(self._db, row.number)):
            row.status = TicketStatus.HELD
            tickets.save(self._db, row)

    def _hold_back_the_rest(self) -> None:
        by_run = defaultdict(list)
        for job in self._new_jobs.values():
            by_run[job.run_id].append(job)
        for run_id, (first, *others) in by_run.items():
            jobs.mark_limited(self._db, run_id, [job.id for job in (first, *others)])
            message = "Workflow %s, %s: waits for the limit %s."
            names = ", ".join(map(repr, _ticket(first).allowances))
            said = partial(
                log.info, message, run_id, first.details.label, names, extra=log_context.about_job(first)
            )
            self._tx.after_commit.append(said)


def _ticket(job: Job) -> Ticket:
    assert job.details.ticket is not None
    return job.details.ticket
