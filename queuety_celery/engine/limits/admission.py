"""Settling what a transaction has done to limits: free slots, take slots, and release the jobs that are next.

A slot is held from its job's release until the transaction that ends the job's claim. So it is free again
as soon as recovery has taken back a dead worker's job.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from ... import log_context
from ...model import Priority
from ...store.db.prepared import Packet
from ...store.queries import allowances, jobs, runs, tickets
from ...store.queries.tickets import Rows, TicketRow, TicketStatus
from ...store.tables.job import Job, StartJob, Ticket
from ...values.clock import Clock
from ...values.codec import digest
from ...values.formats import Damaged
from ..transaction import Transaction
from .lines import LOOK_AGAIN, Lines
from .locked import LockedAllowances
from .needs import Need

log = log_context.get_logger(__name__)

_RANKS = {priority.value: rank for rank, priority in enumerate(reversed(Priority))}


def _rank(job: Job) -> int:
    """A task's priority is the broker's number, which says nothing about its turn at a limit."""
    return _RANKS.get(job.priority, _RANKS[Priority.NORMAL.value])


def line_of(priority: str, needs: Sequence[Need], *, owner: str | int | bool = False) -> str:
    """With an ``owner``, the line is for one workflow whose runs replace each other, or for one run."""
    return digest(priority, owner, sorted((need.allowance, need.fair_value) for need in needs))


def _serve_together(names: Mapping[str, str], tx: Transaction) -> None:
    admission = Admission.of(tx)
    admission.is_second_try = True
    admission.locked.lock([], names)


class Admission:
    """What one transaction has done that concerns limits. It is settled last, after all runs' locks."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._db = tx.db
        self.locked = LockedAllowances(tx)
        self.asked: list[tuple[Job, Sequence[Need]]] = []
        self.freed: dict[int, tuple[int, Ticket]] = {}
        """The run's id and the ticket, by its number."""
        self.succeeded: set[str] = set()
        """The allowances whose breakers close."""
        self.answered: set[str] = set()
        """Those that have met another error than their breaker counts."""
        self.to_check: set[int] = set()
        """The runs that may have tickets whose jobs were deleted."""
        self.evicted: dict[int, list[Rows]] = {}
        """The tickets to take from runs that cannot be read."""
        self.unsent: list[TicketRow] = []
        self.has_locked_for_run = False
        """A caller's transaction holds the locks on the allowances of its new run anyway."""
        self.is_second_try = False
        self._lines = Lines(tx.db, self.locked, self._keep, self.give_back)
        self._new_jobs: dict[int, Job] = {}
        self._reserved: list[tuple[int, str]] = []

    @classmethod
    def of(cls, tx: Transaction) -> "Admission":
        if not isinstance(tx.slots, cls):
            tx.slots = cls(tx)
        return tx.slots

    def settle(self) -> None:
        tx = self._tx
        left_behind = {run_id: self._left_behind(run_id) for run_id in self.to_check}
        left_behind |= self.evicted
        names = {one: name for _, ticket in self.freed.values() for name, one in ticket.allowances.items()}
        for found in left_behind.values():
            names.update((row.allowance, row.limit_name) for rows in found for row in rows)
        # Only the allowances of whole runs are ever locked by a caller, who may keep them for long.
        wait = tx.waits_for_runs or not any(change.definition.limits for change in tx.changes.values())
        self.locked.lock((need for _, needs in self.asked for need in needs), names, wait=wait)
        tx.clock = tx.clock or Clock(self.locked.now, time.monotonic())
        for one in self.locked.by_id.values():
            if one.id in self.succeeded or (one.id in self.answered and not self.locked.is_open(one)):
                one.failures = one.failed_at = one.probe = None
        for run_id, ticket in self.freed.values():
            for allowance in ticket.allowances.values():
                self._free(run_id, ticket.number, allowance, had_claim=bool(ticket.claims))
        for run_id, found in left_behind.items():
            self._drop(run_id, {rows[0].number for rows in found})
        self._ask(self.asked)
        for row in self.unsent:
            self._send_late(row)
        if not tx.borrowed:
            self._lines.serve(self._release)
        self._hold_back_the_rest()
        self.locked.save(allowances.reserve_claims(Packet(self._db), self._reserved))
        if self._lines.out_of_reach and not self.is_second_try:
            tx.write_afterwards(partial(_serve_together, self._lines.out_of_reach))

    def _left_behind(self, run_id: int) -> list[Rows]:
        """It needs no lock on the run, since it reads in the order in which a ticket is handed on."""
        found = tickets.of_run(self._db, run_id)
        if not found and not self.asked:
            return []
        in_use = jobs.ticket_numbers(self._db, run_id)
        self.asked = [
            (job, needs) for job, needs in self.asked if job.run_id != run_id or _ticket(job).number in in_use
        ]
        stored = runs.without_state(self._db, [run_id]).values()
        in_use.update(run.slots.ticket.number for run in stored if run.slots.ticket)
        return [rows for rows in found if rows[0].number not in in_use]

    def _free(self, run_id: int, number: int, allowance_id: str, *, had_claim: bool) -> None:
        allowance = self.locked[allowance_id]
        allowance.running -= tickets.delete(self._db, run_id, number, allowance_id)
        if allowance.probe == number:
            allowance.probe = None
        if had_claim and allowance.claims:
            allowance.claims -= allowances.drop_unclaimed(self._db, number, allowance_id)

    def _drop(self, run_id: int, numbers: set[int]) -> None:
        """They are read again, as one may have been released before its allowances were locked."""
        lines = []
        for rows in tickets.of_run(self._db, run_id) if numbers else ():
            if rows[0].number not in numbers:
                continue
            if run_id not in self._tx.changes and run_id not in self.evicted:
                message = "Workflow %s had a place in the limit %r for a job that is gone. It is free again."
                about = log_context.about(run_id)
                warn = partial(log.warning, message, run_id, rows[0].limit_name, extra=about)
                self._tx.after_commit.append(warn)
            if rows[0].line is None:
                for row in rows:
                    self._free(run_id, row.number, row.allowance, had_claim=True)
            else:
                lines.append(self._lines.leave(rows))
                for row in rows:
                    self.give_back(row)
                    tickets.delete(self._db, run_id, row.number, row.allowance)
        for line in filter(None, lines):
            self._lines.move_up(line)

    def _ask(self, asked: Sequence[tuple[Job, Sequence[Need]]]) -> None:
        locked, new_rows = self.locked, []
        for place, (job, needs) in enumerate(sorted(asked, key=lambda one: _rank(one[0]))):
            rank, number = _rank(job), _ticket(job).number
            rest = (
                job.id,
                len(needs),
                TicketStatus.HELD,
                rank,
                locked.now + place,
                isinstance(job, StartJob),
            )
            rows = [TicketRow(job.run_id, number, one.allowance, one.limit.name, *rest) for one in needs]
            self._new_jobs[number] = job
            new_rows += rows
            wanted = [locked[row.allowance] for row in rows]
            if all(not one.waiting and locked.has_room(one) for one in wanted):
                self._send(rows[0], self._take(rows))
                continue
            change = self._tx.changes[job.run_id]
            replaces = change.run.live and "replace" in change.definition.when_full
            # A caller's snapshot may not show who is first in a line, and a caller serves none.
            line = line_of(
                job.priority,
                needs,
                owner=job.run_id if self._tx.borrowed else replaces and change.definition.plan.name,
            )
            for one in wanted if self._tx.borrowed else ():
                locked.check_by(one, locked.now)
            for row, need in zip(rows, needs, strict=True):
                row.status, row.line = TicketStatus.WAITING, line
                row.share = need.fair_value and digest(need.allowance, rank, need.fair_value)
            self._lines.join(rows)
        tickets.insert(self._db, new_rows)

    def _take(self, rows: Rows) -> int:
        """Returns for how many rates a claim was reserved."""
        before = len(self._reserved)
        for row in rows:
            self.give_back(row)
            allowance = self.locked[row.allowance]
            allowance.running += 1
            if self.locked.may_probe(allowance):
                allowance.probe = row.number
            if self.locked.numbers[row.limit_name].rate:
                allowance.claims += 1
                self._reserved.append((row.number, row.allowance))
        return len(self._reserved) - before

    def _keep(self, row: TicketRow) -> None:
        self._take([row])
        row.status = TicketStatus.KEPT
        # Now, because giving it back deletes its row.
        allowances.reserve_claims(Packet(self._db), self._reserved).send()
        self._reserved = []

    def give_back(self, row: TicketRow) -> None:
        """Free the row's slot, if its ticket has kept that while it waits."""
        if row.status is TicketStatus.KEPT:
            allowance, row.status = self.locked[row.allowance], TicketStatus.WAITING
            allowance.running -= 1
            if allowance.probe == row.number:
                allowance.probe = None
            if allowance.claims:
                allowance.claims -= allowances.drop_unclaimed(self._db, row.number, row.allowance)

    def release_over_limit(self, rows: Rows) -> None:
        """Let a waiting ticket go, although its allowances are full."""
        line = self._lines.leave(rows)
        self._release(rows)
        if line:
            self._lines.move_up(line)

    def _release(self, rows: Rows) -> None:
        is_sent = self._send(rows[0], self._take(rows))
        for row in rows:
            row.status = TicketStatus.UNSENT if row is rows[0] and not is_sent else TicketStatus.HELD
        tickets.save(self._db, *rows)

    def _send(self, first: TicketRow, claims: int) -> bool:
        """False if the job's row is locked or gone, which nearly always means that its run is dropping it."""
        tx = self._tx
        assert tx.clock is not None
        job = as_stored = self._new_jobs.pop(first.number, None)
        if job is None and (job := self._lock_job(first)):
            status, check_at = tx.status_when_due(tx.clock)
            job.status, job.check_at = status, check_at
        if job is None:
            self.locked.check_by(self.locked[first.allowance], self.locked.now + LOOK_AGAIN)
            return False
        if claims != _ticket(job).claims:
            job = job.changed(ticket=_ticket(job)._replace(claims=claims))
        if job is not as_stored:
            jobs.save_release(self._db, job)
        tx.publish(job)
        return True

    def _lock_job(self, row: TicketRow) -> Job | None:
        try:
            job = jobs.lock_if_limited(self._db, row.run_id, row.job_id)
        except Damaged:
            return None  # it must not stop the run that has freed the slot
        return job if job and job.ticket and job.ticket.number == row.number else None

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
            said = partial(log.info, message, run_id, first.label, names, extra=log_context.about_job(first))
            self._tx.after_commit.append(said)


def _ticket(job: Job) -> Ticket:
    assert job.ticket is not None
    return job.ticket
