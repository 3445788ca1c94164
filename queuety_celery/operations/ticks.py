"""Starting the runs of schedules. A tick is a keyed dispatch, which commits with its schedule's progress."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from .. import log_context
from ..engine import other_code
from ..engine.launch import Launch
from ..engine.templates import Template
from ..engine.transaction import Transaction
from ..errors import DefinitionError, InvalidPayload
from ..privacy import Privacy
from ..store.db.database import read_clock
from ..store.queries import definitions, schedules
from ..store.tables.schedule import SCHEDULED_FOR, Schedule
from ..values import codec
from ..values.clock import SECOND
from . import dispatching

log = log_context.get_logger(__name__)

MOST_AT_ONCE = 100
# A run wakes its schedule as it ends, so this is only for one that is deleted without ending.
_LOOK_AGAIN = 60 * SECOND


def note_missed(tx: Transaction, schedule: Schedule, number: int, why: str) -> None:
    if number:
        schedule.progress.missed += number
        name = Privacy(tx.context.settings).name_for_log(schedule.given_key)
        message = "The schedule %s of %r has missed %s tick(s), because %s."
        tx.after_commit.append(partial(log.warning, message, name, schedule.rule.workflow, number, why))


class Ticks:
    """Those of one transaction, which has locked their schedules."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._clock = read_clock(tx.db)
        self._published = tx.context.templates.published(tx.db)
        self.now = self._clock.reading

    def start_due(self, locked: Sequence[Schedule]) -> None:
        db = self._tx.db
        busy = schedules.not_over(db, [run_id for one in locked for run_id in one.progress.open_runs])
        new: list[tuple[Schedule, Launch]] = []
        for one in locked:
            one.progress.open_runs = [run_id for run_id in one.progress.open_runs if run_id in busy]
            ticks = self._take(one, MOST_AT_ONCE // len(locked) if one.rule.overlap else 1)
            new += [(one, self.launch(one, tick)) for tick in ticks]
        self.dispatch(new)
        schedules.save_progress(db, locked)

    def _take(self, one: Schedule, most: int) -> list[int]:
        """The oldest ticks that may start now. The schedule moves past them."""
        db, now, progress = self._tx.db, self.now, one.progress
        queued = list(schedules.backfilled(db, one.id, most + 1)) if progress.has_backfill else []
        oldest = min([*queued, *filter(None, [progress.next_at])], default=None)
        is_due = oldest is not None and oldest <= now
        one.is_waiting = is_due and bool(progress.open_runs) and not one.rule.overlap
        if one.is_waiting or not is_due:
            one.check_at = now + max(now - (oldest or now), _LOOK_AGAIN) if one.is_waiting else oldest
            return []
        taken: list[int] = []
        while len(taken) < most:
            is_next = not queued or (progress.next_at or now) < queued[0]
            if not one.rule.catch_up and is_next and not self._skip_to_newest(one):
                break
            tick = min([*queued[:1], *filter(None, [progress.next_at])], default=now + 1)
            if tick > now:
                break
            taken.append(tick)
            queued = [other for other in queued if other != tick]
            if tick == progress.next_at:
                progress.next_at = one.tick_after(tick)
        if progress.has_backfill:
            schedules.remove_backfill(db, one.id, taken)
            progress.has_backfill = bool(queued) or progress.is_paused
        one.check_at = now if queued else progress.next_at and max(progress.next_at, now)
        return taken

    def _skip_to_newest(self, one: Schedule) -> bool:
        """False if so many ticks are due that the rest have yet to be counted."""
        if (first := one.progress.next_at) is None or first > self.now:
            return True
        number, one.progress.next_at = one.rule.timetable.due(first, self.now)
        note_missed(self._tx, one, number - 1, "a later one is due and catch_up is off")
        return (one.tick_after(one.progress.next_at) or self.now + 1) > self.now

    def _template(self, one: Schedule) -> tuple[Template, bool]:
        """And whether it is the schedule's own."""
        context, digest = self._tx.context, one.definition_hash
        newest = context.templates.newest(one.rule.workflow, self._published, context.code_base, self._clock)
        if newest and newest.definition.hash not in (one.launch.supersedes, digest):
            return Template(newest.definition, one.launch.queue or newest.queue), False
        if digest is None:
            raise DefinitionError(
                f"No workflow is registered as {one.rule.workflow!r}. Register it in a worker."
            )
        known = context.definitions.get(digest)
        definition = known or context.definition(
            digest, definitions.read(self._tx.db, digest, context.database.run)
        )
        return Template(definition, one.launch.queue), True

    def launch(self, one: Schedule, tick: int, uid: str | None = None) -> Launch:
        """With a ``uid`` it is a triggered run, which has no key."""
        context, ((definition, queue), is_own) = self._tx.context, self._template(one)
        moment = {SCHEDULED_FOR: codec.encode(one.rule.timetable.local(tick))}
        payload = {**(one.launch.validated or one.launch.payload), **moment}
        if validate := context.templates.validators.get(definition.hash):
            with suppress(InvalidPayload):  # the first handler that reads it then fails the run, and says why
                payload = {**validate({**one.launch.payload, **moment}), **moment}
        routes = (
            one.launch.routes
            if is_own
            else other_code.routes_for(definition, context, self._published.handlers)
        )
        key = None if uid else one.idempotency_key(tick)
        new = Launch(definition, payload, routes, one.headers, key, queue=queue, uid=uid)
        new.replaceable = [name for name in payload if name not in one.launch.payload and name not in moment]
        new.schedule_id = one.id
        return new

    def dispatch(self, new: Sequence[tuple[Schedule, Launch]]) -> None:
        by_definition: dict[str, list[Launch]] = defaultdict(list)
        for _, launch in new:
            if launch.definition.when_full.keys() - {"wait"}:
                dispatching.dispatch(self._tx, launch)
            else:
                by_definition[launch.definition.hash].append(launch)
        for launches in by_definition.values():
            dispatching.dispatch_all(self._tx, launches)
        for one, launch in new:
            if launch.run_id:
                note_run(one, launch.run_id)
            elif "skip" in launch.definition.when_full:
                note_missed(self._tx, one, 1, "its workflow's limit was full")


def note_run(schedule: Schedule, run_id: int) -> None:
    progress = schedule.progress
    progress.last_run, progress.open_runs = run_id, [*progress.open_runs, run_id][-MOST_AT_ONCE:]
