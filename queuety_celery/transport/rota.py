"""Relays take turns at polling, so that together they poll no more often than one does.

Each has one poll interval in every round, by the database's clock. Nobody leads, so a relay that dies or
loses its broker costs only its own turns. The others share out a dead one's when its beats have stopped.
"""

import time

from sqlalchemy import Connection

from ..store.db.database import Database, read_clock
from ..store.queries import relays
from ..values.clock import SECOND, Clock, micros


class Rota:
    def __init__(self, database: Database, name: str, poll_seconds: float) -> None:
        self._database = database
        self._name = name
        self._turn = micros(poll_seconds)
        self._place, self._count = 0, 1
        self._clock: Clock | None = None
        self.has_lost_one = False
        """Another relay has stopped lately, and its worker may have taken messages along."""

    @property
    def turn(self) -> tuple[int, int]:
        """This relay's place, and among how many."""
        return self._place, self._count

    def seconds_to_beat(self) -> float:
        return 0 if self._clock is None else self._clock.asked_at + relays.BEAT_SECONDS - time.monotonic()

    def beat_if_due(self) -> None:
        """Say that this relay is alive, and learn who else is."""
        if self.seconds_to_beat() <= 0:
            self._clock, (names, self.has_lost_one) = self._database.run(self._beat)
            self._place, self._count = names.index(self._name), len(names)

    def _beat(self, db: Connection) -> tuple[Clock, tuple[list[str], bool]]:
        clock = read_clock(db)
        relays.beat(db, self._name, clock.reading)
        return clock, relays.alive_and_gone(db, clock.reading)

    def on_duty_after(self, seconds: float) -> float:
        """That many seconds if they end in this relay's turn, or else the time until its turn after that."""
        if self._clock is None or self._count == 1:
            return seconds
        a_round = self._turn * self._count
        since_turn = (self._clock.now() + micros(seconds) - self._turn * self._place) % a_round
        return seconds if since_turn < self._turn else seconds + (a_round - since_turn) / SECOND
