"""Relays take turns at polling, so that together they poll no more often than one does.

Each has one poll interval in every round, by the database's clock. Nobody leads, so a relay that dies or
loses its broker costs only its own turns. The others share out those of one that has stopped beating.
"""

import time
from contextlib import suppress

from sqlalchemy import Connection

from ..errors import QueuetyError
from ..store.db.database import Database, read_clock
from ..store.queries import relays
from ..values.clock import SECOND, Clock, micros

# Or a beat that came a moment before its slot would be repeated at once.
_SLACK_SECONDS = 0.1
_BEATS_A_CONNECTION = 3


class Rota:
    def __init__(self, database: Database, name: str, poll_seconds: float) -> None:
        self._database = database
        self._name = name
        self._turn = micros(poll_seconds)
        self._place, self._count = 0, 1
        self._clock: Clock | None = None
        self._next_beat = 0.0
        self.has_lost_one = False
        """Another relay has stopped lately, and its worker may have taken messages along."""

    @property
    def turn(self) -> tuple[int, int]:
        """This relay's place, and among how many."""
        return self._place, self._count

    def seconds_to_beat(self) -> float:
        return self._next_beat - time.monotonic()

    def beat_if_due(self, count: int | None = None) -> None:
        """Say that this relay is alive, and learn who else is. A new ``count`` of relays makes that due."""
        if self.seconds_to_beat() > 0 and count in (None, self._count):
            return
        self._clock, names, self.has_lost_one = self._database.run_autocommit(self._beat)
        self._place, self._count = names.index(self._name), len(names)
        # Beats are spread over the interval, so that the latest of them is never old.
        interval = relays.beat_interval(self._count)
        self._database.keep_connections_for(_BEATS_A_CONNECTION * interval / SECOND)
        since_slot = (self._clock.reading - interval * self._place // self._count) % interval
        self._next_beat = self._clock.asked_at + (interval - since_slot) / SECOND + _SLACK_SECONDS

    def _beat(self, db: Connection) -> tuple[Clock, list[str], bool]:
        clock = read_clock(db)
        alive, has_lost_one = relays.alive_and_gone(db, clock.reading)
        names = sorted(alive | {self._name})
        relays.beat(db, self._name, clock.reading, relays.beat_interval(len(names)))
        return clock, names, has_lost_one

    def leave(self) -> None:
        """Give up this relay's turns. If the database is away, its beats are missed instead."""
        with suppress(QueuetyError):
            self._database.run_autocommit(lambda db: relays.mark_stopped(db, self._name), patience=0)

    def on_duty_after(self, seconds: float) -> float:
        """That many seconds if they end in this relay's turn, or else the time until its turn after that."""
        if self._clock is None or self._count == 1:
            return seconds
        a_round = self._turn * self._count
        since_turn = (self._clock.now() + micros(seconds) - self._turn * self._place) % a_round
        return seconds if since_turn < self._turn else seconds + (a_round - since_turn) / SECOND
