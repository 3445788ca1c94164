"""A schedule as a caller asks for it, and the ones that this process's code declares."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import log_context
from ..builder import WorkflowBuilder
from ..builder.base import Headers, Payload
from ..definition import Definition
from ..engine.core import Engine
from ..errors import DefinitionError, InvalidPayload
from ..operations import scheduling
from ..store.queries import schedules
from ..store.tables.schedule import SCHEDULED_FOR, Progress, Rule, RunStart, Schedule
from ..values import checks, codec, headers
from ..values.clock import system_clock
from ..values.state import Entries, entries_of
from ..values.timetable import Timetable
from .dispatcher import Dispatcher
from .templates import Templates

log = log_context.get_logger(__name__)

_REPEAT_SECONDS = 60
_IDLE_SECONDS = 3600


@dataclass(frozen=True)
class Wanted:
    key: str
    workflow: WorkflowBuilder | str
    rule: Rule
    payload: Entries

    @classmethod
    def checked(
        cls, key: str, workflow: Any, timetable: Timetable, payload: Payload, overlap: bool, catch_up: bool
    ) -> "Wanted":
        """It touches no database."""
        if not isinstance(workflow, WorkflowBuilder | str):
            raise checks.wrong("workflow", "a builder, or the name of a registered one", workflow)
        if isinstance(workflow, WorkflowBuilder) and workflow._key:
            raise DefinitionError(
                "A scheduled workflow has no idempotency key or debounce: each tick has its own key."
            )
        name = (
            checks.name("workflow", workflow) if isinstance(workflow, str) else workflow._definition.plan.name
        )
        if SCHEDULED_FOR in (entries := entries_of(payload, "payload")):
            raise InvalidPayload(f"Each tick sets {SCHEDULED_FOR!r} by itself. Leave it out of the payload.")
        wanted = cls(
            checks.name("A schedule's key", key),
            workflow,
            Rule(name, timetable, bool(overlap), bool(catch_up)),
            entries,
        )
        if isinstance(workflow, WorkflowBuilder):
            wanted._validated(workflow)
        return wanted

    def _validated(self, builder: WorkflowBuilder) -> dict[str, Any]:
        moment = codec.encode(self.rule.timetable.local(system_clock()))
        found = Dispatcher.of(builder).validated({**self.payload, SCHEDULED_FOR: moment})
        return {key: entry for key, entry in found.items() if key != SCHEDULED_FOR}

    def to_store(
        self, templates: Templates, given: Headers, declared_by: str | None
    ) -> tuple[Schedule, Definition | None]:
        new = Schedule(
            0,
            self.key,
            self.rule,
            Progress(),
            RunStart(self.payload),
            headers.NONE,
            None,
            declared_by=declared_by,
        )
        try:
            builder = templates.get(self.workflow) if isinstance(self.workflow, str) else self.workflow
        except DefinitionError:
            if declared_by is None:
                raise
            return new, None  # another code base may publish it later
        definition, dispatcher = builder._definition, Dispatcher.of(builder)
        first, second = self._validated(builder), self._validated(builder)
        steady = {key: entry for key, entry in first.items() if second.get(key) == entry}
        if len(steady) < len(first) and not (declared_by or self.rule.workflow in templates.own):
            raise DefinitionError(
                f"The state of {self.rule.workflow!r} has a default for "
                f"{min(first.keys() - steady.keys())!r} "
                "that is made anew each time. Register the workflow, so that the workers can make one for "
                "each tick."
            )
        new.definition_hash, new.launch.validated = (
            definition.hash,
            None if steady == self.payload else steady,
        )
        new.launch.routes, new.launch.queue = dispatcher.checked_routes(definition), dispatcher.queue
        if declared_by is None:
            new.headers = dispatcher.headers(given, traced={})  # ticks are no part of the caller's trace
        return new, definition


class Declared:
    def __init__(self, templates: Templates) -> None:
        self._templates = templates
        self.by_key: dict[str, Wanted] = {}
        self._repeat_at = self._retire_at = 0.0

    def apply(self, engine: Engine, keys: list[str] | None = None) -> None:
        for key in list(self.by_key) if keys is None else keys:
            try:
                new, definition = self.by_key[key].to_store(
                    self._templates, None, engine.context.code_base.key
                )
            except (DefinitionError, InvalidPayload) as error:
                log.error("The declared schedule %r is not applied. %s", key, error)
            else:
                engine.write(partial(scheduling.put, new=new, definition=definition))

    def apply_once(self, engine: Engine) -> None:
        """When a worker starts."""
        if not self._repeat_at:
            self.apply(engine)
            self._repeat_at = time.monotonic() + _REPEAT_SECONDS

    def keep(self, engine: Engine, unbroken_seconds: float) -> None:
        """At a worker's heartbeat. It stores only what is missing, or old and new code would take turns."""
        now = time.monotonic()
        if 0 < self._repeat_at <= now:
            repeat = engine.database.transact
            self.apply(
                engine,
                [
                    key
                    for key in list(self.by_key)
                    if not repeat(partial(schedules.still_declared, key=key), patience=0)
                ],
            )
            self._repeat_at = now + _REPEAT_SECONDS
        if unbroken_seconds >= scheduling.RETIRE_AFTER_SECONDS and now >= self._retire_at:
            has_any = engine.write_at_once(scheduling.retire_undeclared)
            self._retire_at = now + (_REPEAT_SECONDS if has_any else _IDLE_SECONDS)
