"""The order in which waiting tickets get their slots.

A ticket takes all of its slots at once or none, so a waiter is in nobody's way. Only a job that has lost a
turn that way keeps a slot while it waits for the next, and takes them in one order, so jobs never deadlock.
Tickets that need the same allowances stand in one line, oldest first. Only the first of a line is queued, at
one allowance that is full. So a release reads a few rows, however many tickets wait.
"""

from collections import defaultdict
from collections.abc import Callable

from sqlalchemy import Connection

from ...store.queries import tickets
from ...store.queries.allowances import Allowance
from ...store.queries.tickets import Rows, TicketRow, TicketStatus
from ...values.clock import SECOND
from .locked import LockedAllowances

# Beyond this, a transaction leaves the rest to the relay.
_MOST_MOVES = 200
LOOK_AGAIN = SECOND // 4


class Lines:
    def __init__(
        self,
        db: Connection,
        locked: LockedAllowances,
        keep: Callable[[TicketRow], None],
        give_back: Callable[[TicketRow], None],
    ) -> None:
        """``keep`` takes the slot of a row, and ``give_back`` frees one that was kept."""
        self._db = db
        self._keep, self._give_back = keep, give_back
        self._locked = locked
        self._last_turns: dict[str, int] = {}
        self._begun: set[str] = set()
        # The allowances at whose front each ticket has been.
        self._passed: dict[int, set[str]] = defaultdict(set)
        self.out_of_reach: dict[str, str] = {}
        """What must be locked together to go on, because somebody else had one of them."""

    def join(self, rows: Rows) -> None:
        """For a new ticket, whose rows the caller stores."""
        line = rows[0].line
        assert line is not None
        may_exist = all(self._locked[row.allowance].waiting for row in rows)
        if line not in self._begun and not (may_exist and tickets.first_in_line(self._db, line)):
            self._queue_at(self._where_to_wait(rows))
        self._begun.add(line)
        for row in rows:
            self._locked[row.allowance].waiting += 1

    def leave(self, rows: Rows) -> str | None:
        """Returns the ticket's line if that now needs ``move_up``."""
        line, was_first = rows[0].line, False
        for row in rows:
            allowance = self._locked[row.allowance]
            allowance.waiting -= 1
            if row.status is TicketStatus.QUEUED:
                allowance.queued -= 1
                was_first = True
            row.line = row.turn = None
        return line if was_first else None

    def move_up(self, line: str) -> None:
        if rows := tickets.first_in_line(self._db, line):
            tickets.save(self._db, self._queue_at(self._where_to_wait(rows)))

    def _where_to_wait(self, rows: Rows) -> TicketRow:
        """At a key of its own it delays nobody else, and otherwise its turn should count."""

        def drawbacks(row: TicketRow) -> tuple[bool, ...]:
            is_shared = self._locked.numbers[row.limit_name].declared.per is None
            return self._locked.has_room(self._locked[row.allowance]), is_shared, row.share is None

        return min(rows, key=drawbacks)

    def _queue_at(self, row: TicketRow) -> TicketRow:
        allowance = self._locked[row.allowance]
        allowance.queued += 1
        row.status, row.turn = TicketStatus.QUEUED, 0
        if share := row.share:
            if share not in self._last_turns:
                self._last_turns[share] = tickets.last_turn(self._db, share)
            served = allowance.turns.get(str(row.priority), 0)
            row.turn = self._last_turns[share] = max(self._last_turns[share], served) + 1
        return row

    def serve(self, release: Callable[[Rows], None]) -> None:
        """Give every free slot of the locked allowances to the ticket that is next for it."""
        locked, moves = self._locked, 0
        stack = [here for here in locked.by_id.values() if here.queued and locked.has_room(here)]
        if len(stack) > 1:
            stack.sort(key=self._precedence, reverse=True)
        while stack:
            here = stack[-1]
            if not here.queued or not locked.has_room(here):
                stack.pop()
            elif moves >= _MOST_MOVES:
                locked.check_by(stack.pop(), locked.now)
            elif not (rows := self._lock_first(here)):
                stack.pop()
            else:
                moves += 1
                stack[:0] = [locked[row.allowance] for row in rows if row.allowance != here.id]
                # On top, so that a ticket which has had its turn here is not overtaken for that slot.
                stack.append(self._serve_first(here, rows, release))

    def _precedence(self, here: Allowance) -> tuple[int, ...]:
        """Those who wait at a key of their own get to a shared limit before it gives its slots away."""
        if self._locked.numbers[here.limit_name].declared.per:
            return ()
        return next(((row.priority, row.since) for row in tickets.first_queued(self._db, here.id)), ())

    def _lock_first(self, here: Allowance) -> Rows:
        locked = self._locked
        # Probes take turns whatever their priority, or one urgent job could keep a breaker open.
        rows = (tickets.oldest_queued if locked.is_open(here) else tickets.first_queued)(self._db, here.id)
        names = {row.allowance: row.limit_name for row in rows}
        if rows and locked.try_lock(names):
            return rows
        # A caller may be holding a whole run's allowance, for longer than anybody should wait.
        if not rows or rows[0].is_for_run:
            locked.check_by(here, locked.now + LOOK_AGAIN)
        else:
            locked.check_by(here, locked.now)
            self.out_of_reach.update(names)
        return []

    def _serve_first(self, here: Allowance, rows: Rows, release: Callable[[Rows], None]) -> Allowance:
        """Release the ticket, or move it to another allowance that it has to wait at, which is returned."""
        locked, passed = self._locked, self._passed[rows[0].number]
        (queued,) = (row for row in rows if row.allowance == here.id)
        passed.add(here.id)
        in_the_way = [
            row
            for row in rows
            if row.status is not TicketStatus.KEPT
            and (
                not locked.has_room(locked[row.allowance])
                or (locked[row.allowance].queued and row.allowance not in passed)
            )
        ]
        if in_the_way:
            here.queued -= 1
            queued.status, queued.turn = TicketStatus.WAITING, None
            there = self._queue_at(self._yield_turn(rows, queued, in_the_way))
            tickets.save(self._db, *rows)
            return locked[there.allowance]
        if queued.turn:
            here.turns = {**here.turns, str(queued.priority): queued.turn}
        line = self.leave(rows)
        release(rows)
        assert line is not None
        self.move_up(line)
        return here

    def _yield_turn(self, rows: Rows, had_turn: TicketRow, in_the_way: Rows) -> TicketRow:
        """Where a ticket waits next. From its second lost turn on, it keeps the slots that come earlier."""
        full = [row for row in in_the_way if not self._locked.has_room(self._locked[row.allowance])]
        if not full or had_turn.is_for_run:
            return self._where_to_wait(in_the_way)
        if not any(row.has_yielded for row in rows):
            had_turn.has_yielded = True
            return self._where_to_wait(in_the_way)
        there = min(full, key=self._order)
        for row in rows:
            if row.status is TicketStatus.KEPT and self._order(row) > self._order(there):
                self._give_back(row)
        if self._order(had_turn) < self._order(there):
            self._keep(had_turn)
        return there

    def _order(self, row: TicketRow) -> tuple[bool, str]:
        """A key of its own comes first, so that no shared slot is kept for a job that waits for its key."""
        return self._locked.numbers[row.limit_name].declared.per is None, row.allowance
