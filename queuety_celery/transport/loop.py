"""The relay's loop: publish what is left in the outbox, and recover what went missing. Any number may run."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable

from .. import log_context
from ..engine.core import Engine
from ..errors import QueuetyError
from ..maintenance import due_ticks, held_signals, limits, stalled_slots
from ..maintenance.expired_leases import LeaseRecovery
from ..maintenance.retention import Retention
from ..store.queries import outbox
from ..values.clock import SECOND, micros
from . import probes
from .relay import BATCH, Relay
from .reminders import Reminders
from .rota import Rota

log = log_context.get_logger(__name__)

_WARY_REPUBLISH_SECONDS = 4
# While workers are behind, a full batch of ticks starts this often, which is 12,000 a minute.
_CROWD_SECONDS = 0.5


class RelayLoop:
    def __init__(self, engine: Engine, relay: Relay, leases: LeaseRecovery | None = None) -> None:
        self._engine = engine
        self._relay = relay
        self._settings = engine.context.settings
        self._leases = leases or LeaseRecovery(engine)
        self._stopping = threading.Event()
        self._probed_at = self._crowd_until = 0.0
        self._reconnected_at = -math.inf
        self._audit_at, self._audited_run = 0.0, 0
        self._stalls_at, self._last_allowance = 0.0, ""
        self._reminders = Reminders()
        name = f"{socket.gethostname()}:{os.getpid()}"
        self._rota = Rota(engine.database, name, self._settings.poll_seconds)
        self._complaints: Reminders | None = None
        seconds = self._settings.retention
        self._retention = Retention(engine, seconds) if seconds else None
        self.in_pass = threading.Lock()
        self.may_start_ticks: Callable[[], bool] = lambda: True
        """A worker's schedules come first, or a tick that is due at a deploy would get the old definition."""

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        next_pass_at, turn = 0.0, self._rota.turn
        while not self._stopping.is_set():
            try:
                with self.in_pass:
                    self._rota.beat_if_due()
                    if time.monotonic() >= next_pass_at or turn != self._rota.turn:
                        pause = self.one_pass()
                        next_pass_at, turn = time.monotonic() + pause, self._rota.turn
                pause = min(next_pass_at - time.monotonic(), self._rota.seconds_to_beat())
            except Exception as error:
                self._leases.forget()
                self._complain(error)
                pause = max(self._settings.poll_seconds, 0.5)
            else:
                if self._complaints is not None:
                    log.warning("The workflow relay is working again.")
                    self._complaints = None
            self._stopping.wait(pause)
        with self.in_pass:
            self._rota.leave()

    def one_pass(self) -> float:
        """Seconds until the next. An idle pass is one query."""
        database, pause = self._engine.database, self._settings.poll_seconds
        checks = database.run_autocommit(outbox.next_checks)
        self._rota.beat_if_due(checks.relay_count)
        now = checks.clock.reading
        if self._rota.turn[0] == 0 and self._reminders.is_due("statuses"):
            database.run(outbox.report_unknown_statuses)
        # Work that this relay has begun does not wait for its next turn.
        at_most = math.inf
        if checks.running is not None and checks.running <= now:
            self._leases.run(now)
            at_most = min(pause, 0.5)
        else:
            self._leases.forget()
        if checks.held_signal is not None and checks.held_signal <= now:
            held_signals.sweep(self._engine, now)
        if checks.run_with_ticket is not None and time.monotonic() >= self._audit_at:
            self._audit_at = time.monotonic() + self._settings.republish_seconds
            self._audited_run = limits.audit(self._engine, self._audited_run)
        if checks.run_with_ticket is not None and time.monotonic() >= self._stalls_at:
            has_freed, self._last_allowance = stalled_slots.look(self._engine, self._last_allowance)
            seconds = min(self._settings.republish_seconds, stalled_slots.SECONDS_BETWEEN_LOOKS)
            self._stalls_at = 0 if has_freed else time.monotonic() + seconds
        if checks.allowance is not None:
            if checks.allowance > now:
                pause = min(pause, max((checks.allowance - checks.clock.now()) / SECOND, 0.005))
            else:
                pause = min(pause, 0.001 if limits.release_due(self._engine, now) else 0.05)
        if checks.schedule is not None and self.may_start_ticks():
            pause = min(pause, self._start_ticks(checks))
        if self._retention and self._rota.turn[0] == 0 and self._retention.take_turn():
            at_most = min(at_most, 0.005)
        if not self._relay.ready():
            return min(self._rota.on_duty_after(min(pause, 0.5)), at_most)
        if checks.pending is not None:
            if checks.pending <= now and self._relay.send_due() == BATCH:
                return 0.001
            if checks.pending <= now + self._relay.horizon and self._relay.send_timers() == BATCH:
                return 0.001
            if checks.pending > now:
                pause = min(pause, max((checks.pending - checks.clock.now()) / SECOND, 0.005))
        if checks.sent is not None:
            self._probe(checks.sent, now)
        return min(self._rota.on_duty_after(pause), at_most)

    def note_reconnection(self) -> None:
        """The worker's own connection to the broker has been made anew."""
        self._reconnected_at = time.monotonic()

    def _probe(self, first_overdue_at: int, now: int) -> None:
        """A failover or a dying worker loses messages, so for a while they count as overdue much sooner."""
        database, publisher, usual = (
            self._engine.database,
            self._relay.publisher,
            self._settings.republish_seconds,
        )
        since_trouble = time.monotonic() - max(database.outage_at, publisher.failed_at, self._reconnected_at)
        is_wary = self._rota.has_lost_one or since_trouble < usual + self._settings.countdown_horizon_seconds
        interval = min(usual, _WARY_REPUBLISH_SECONDS) if is_wary else usual
        overdue_at = now + micros(usual) - micros(interval)
        # Counting a long backlog is not free, so it is not done on every pass.
        if first_overdue_at <= overdue_at and time.monotonic() - self._probed_at >= min(interval / 8, 5):
            self._probed_at = time.monotonic()
            probes.send_where_overdue(database, publisher, micros(interval), now, overdue_at)

    def _start_ticks(self, checks: outbox.NextChecks) -> float:
        """Seconds until the next look. A crowd of ticks is spread out, so that other runs get workers too."""
        now, started = checks.clock.reading, time.monotonic()
        if (due_at := checks.schedule or 0) > now:
            return max((due_at - checks.clock.now()) / SECOND, 0.005)
        oldest_message_at = (checks.sent or math.inf) - micros(self._settings.republish_seconds)
        if started < self._crowd_until and oldest_message_at < now - micros(_CROWD_SECONDS):
            return 0.05
        count = due_ticks.start(self._engine, now)
        self._crowd_until = started + _CROWD_SECONDS * count / due_ticks.MOST_AT_ONCE
        return 0.001 if count else 0.05

    def _complain(self, error: Exception) -> None:
        self._complaints = self._complaints or Reminders()
        if self._complaints.is_due():
            expected = isinstance(error, QueuetyError)
            log.error("The workflow relay is waiting. %s", error, exc_info=None if expected else error)
