"""The calls that make and steer schedules."""

import secrets
from datetime import datetime, tzinfo
from functools import partial
from typing import Any

from ..builder import WorkflowBuilder
from ..builder.base import Headers, Payload
from ..errors import DefinitionError, QueuetyError
from ..inspection import schedules
from ..model import ScheduleStatus
from ..operations import scheduling
from ..values import checks, clock
from ..values.checks import Seconds
from ..values.timetable import Timetable
from .base import Apart, Client
from .schedule_requests import Declared, Wanted
from .templates import Templates


class Scheduling(Client):
    _templates: Templates
    _declared: Declared

    def _through(self, workflow: WorkflowBuilder | str) -> WorkflowBuilder | str:
        return workflow._through(self) if isinstance(workflow, WorkflowBuilder) else workflow

    def schedule(
        self,
        key: str,
        workflow: WorkflowBuilder | str,
        *,
        cron: str | None = None,
        every: Seconds | None = None,
        tz: str | tzinfo = "UTC",
        payload: Payload = None,
        overlap: bool = False,
        catch_up: bool = True,
    ) -> None:
        """Declare a schedule in code. It touches no database: workers apply it when they start.

        Each tick starts one run, with ``state["scheduled_for"]``. Without ``overlap``, a tick waits until the
        run before has ended. Without ``catch_up``, only the newest of the ticks that are due runs.

        ``key`` has up to 200 characters. ``cron`` is five fields or a word such as ``@daily``, in the time
        zone ``tz``, and ``L`` is the last day of the month. ``every`` is at least 0.1 s, and its first tick
        comes that long after the schedule is made. If a newer definition is registered under the workflow's
        name, ticks use that.

        Ticks count from when the schedule was made, changed or resumed. Setting it again with the same
        arguments does not move them. Those that are due at a pause or a change of times count as missed.
        """
        timetable = Timetable.checked(cron, every, tz)
        new = Wanted.checked(key, self._through(workflow), timetable, payload, overlap, catch_up)
        if (old := self._declared.by_key.get(new.key)) and old.rule.workflow != new.rule.workflow:
            raise DefinitionError(
                f"The schedule {key!r} is declared already, for {old.rule.workflow!r}. Use another key."
            )
        self._declared.by_key[new.key] = new
        if isinstance(new.workflow, WorkflowBuilder):
            self._templates.note_state_class(new.workflow)
        if self._test_engine:
            self._declared.apply(self._test_engine, [new.key])

    def set_schedule(
        self,
        key: str,
        workflow: WorkflowBuilder | str,
        *,
        cron: str | None = None,
        every: Seconds | None = None,
        tz: str | tzinfo = "UTC",
        payload: Payload = None,
        overlap: bool = False,
        catch_up: bool = True,
        connection: Any = None,
        headers: Headers = None,
    ) -> None:
        """Make or change a schedule at run time, with the arguments of ``schedule``.

        Its runs get ``headers``.

        The key of a schedule that is declared in code is refused.
        """
        timetable = Timetable.checked(cron, every, tz)
        wanted = Wanted.checked(
            self._undeclared(key), self._through(workflow), timetable, payload, overlap, catch_up
        )
        new, definition = wanted.to_store(self._templates, headers, None)
        self._write(partial(scheduling.put, new=new, definition=definition), connection)

    def _undeclared(self, key: str) -> str:
        if _checked(key) in self._declared.by_key:
            raise scheduling.declared_in_code(key)
        return key

    def pause_schedule(self, key: str, *, connection: Any = None) -> None:
        """Start no more ticks, and hold any backfill. Its runs go on."""
        self._write(partial(scheduling.set_paused, key=_checked(key), is_paused=True), connection)

    def resume_schedule(self, key: str, *, connection: Any = None) -> None:
        """Count ticks from now. Those of the pause run only if you backfill them."""
        self._write(partial(scheduling.set_paused, key=_checked(key), is_paused=False), connection)

    def delete_schedule(self, key: str, *, connection: Any = None) -> None:
        """Delete a schedule that ``set_schedule`` made. Its runs go on."""
        self._write(partial(scheduling.delete, key=self._undeclared(key)), connection, repeatable=False)

    def trigger_schedule(self, key: str, *, connection: Any = None) -> int:
        """Start a run now, even if the schedule is paused or has a run going, and return its id."""
        return self._write(
            partial(scheduling.trigger, key=_checked(key), uid=secrets.token_hex(16)), connection
        )

    def backfill_schedule(self, key: str, start: datetime, end: datetime, *, connection: Apart = None) -> int:
        """Queue the past ticks from ``start`` to before ``end`` that have no run, and return how many.

        It takes up to 100,000, follows the timetable that was in force then, and works on a paused schedule.
        """
        for name, moment in (("start", start), ("end", end)):
            if not isinstance(moment, datetime) or moment.utcoffset() is None or moment.year < 1971:
                raise checks.wrong(name, "a datetime with a time zone, after 1970", moment, QueuetyError)
        first, last = clock.from_datetime(start), clock.from_datetime(end)
        if last < first:
            raise QueuetyError("The backfill's end is before its start. Give the earlier moment first.")
        return self._write(
            lambda tx: scheduling.backfill(tx, _checked(key), first, last), connection, is_whole=True
        )

    def list_schedules(self) -> list[ScheduleStatus]:
        """All schedules, by key."""
        return sorted((status for _, status in schedules.statuses(self._engine)), key=lambda one: one.key)


def _checked(key: str) -> str:
    return checks.name("A schedule's key", key)
