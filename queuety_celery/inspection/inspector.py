"""The way into this layer. Everything that it returns is plain values, or a ``RunReader`` that gives them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from ..definition import Definition
from ..engine import unreadable
from ..engine.core import Engine
from ..errors import QueuetyError, WorkflowNotFound
from ..model import Explanation, ScheduleStatus, WorkflowSummary
from ..operations import scheduling
from ..store.db.database import read_clock
from ..store.queries import definitions, runs
from ..values.clock import to_datetime
from ..values.formats import Damaged, MissingKey, Unreadable
from . import counts, expired_signals, filters, health, listing, overview, reading, schedules, step_figures
from .explaining.deployment import Deployment
from .run_reader import RunReader

_MOST_DEFINITIONS = 1000


class Inspector:
    def __init__(self, engine: Engine, default_queue: str, *, simulated: bool = False) -> None:
        self._engine = engine
        self._default_queue = default_queue
        self._simulated = simulated

    def run(self, run_id: int) -> RunReader:
        return RunReader(self._engine.view(run_id), self._deployment())

    def explain(self, run_id: int) -> Explanation:
        try:
            return self.run(run_id).explain()
        except (MissingKey, Damaged) as error:
            return self._explain_unreadable(error)

    def _explain_unreadable(self, error: Exception) -> Explanation:
        engine = self._engine
        is_lost = engine.database.run(partial(unreadable.is_lost, context=engine.context, error=error))
        problem = f"is damaged ({error})." if isinstance(error, Damaged) else f"cannot be read here. {error}"
        remedy = " It holds up no other run. If it cannot be mended, delete it." if is_lost else ""
        return Explanation(
            "unreadable", f"The run, or a child of it, {problem}{remedy}", ("delete_workflow",) * is_lost
        )

    def explain_all(self, run_ids: Iterable[int]) -> dict[int, Explanation]:
        """It leaves out a run that is gone or cannot be read."""
        deployment, found = self._deployment(), {}
        for run_id in run_ids:
            with suppress(WorkflowNotFound, Unreadable, Damaged):
                found[run_id] = RunReader(self._engine.view(run_id), deployment).explain()
        return found

    def runs(self, limit: int, before: int | None = None, **wanted: Any) -> list[WorkflowSummary]:
        """Newest first. It takes the arguments of ``filters.checked``."""
        if wanted.get("key_prefix") and not self.has_key_prefixes:
            raise QueuetyError(
                "Idempotency keys are encrypted, so they cannot be searched by their start. Give the whole "
                "key, or use a field of search_by."
            )
        if queue := wanted.pop("queue", None):
            wanted["queues"] = [queue, ""] if queue == self._default_queue else [queue]
        return reading.summaries(self._engine, filters.checked(**wanted), limit, before)

    def summary(self, run_id: int) -> WorkflowSummary | None:
        return next((run for run in self.runs(1, run_id + 1) if run.workflow_id == run_id), None)

    def extras(self, listed: Sequence[WorkflowSummary]) -> dict[int, listing.Extras]:
        return listing.extras(self._engine, listed)

    def roots(self, listed: Sequence[WorkflowSummary]) -> dict[int, int]:
        return listing.roots(self._engine, listed)

    def errors_being_retried(self, run_ids: Sequence[int]) -> dict[int, list[str]]:
        return listing.errors_being_retried(self._engine, run_ids)

    def definition(self, digest: str) -> Definition | None:
        return step_figures.definition_of(self._engine, digest)

    def overview(self, period: str) -> overview.Overview:
        return overview.read(self._engine, self._deployment(), period)

    def expired_signals(self, most: int, before: int | None = None) -> list[expired_signals.ExpiredSignal]:
        return expired_signals.page(self._engine, most, before)

    @property
    def has_key_prefixes(self) -> bool:
        return not self._engine.database.keys

    def search_paths(self) -> set[tuple[str, ...]] | None:
        """Those that any stored workflow has in ``search_by``. None if they are too many, or unreadable."""
        try:
            texts = self._engine.database.run(partial(definitions.texts, most=_MOST_DEFINITIONS))
        except (MissingKey, Damaged):
            return None
        paths = (Definition.from_text(text).plan.search_paths or () for text in texts)
        return {tuple(path) for some in paths for path in some} if len(texts) < _MOST_DEFINITIONS else None

    def counts(self, **scope: Any) -> dict[str, counts.Count]:
        return self._engine.database.run(lambda db: counts.by_status(db, **scope))

    def undone(self, run_ids: Sequence[int]) -> set[int]:
        """Those that have begun to undo their steps, and so cannot be retried."""
        found = self._engine.database.run(lambda db: runs.those_readable(db, run_ids))
        return {run.id for run in found.values() if run.undo.has_begun}

    def schedule(self, key: str) -> ScheduleStatus:
        if (found := schedules.by_key(self._engine, key)) is None:
            raise scheduling.not_found(key)
        return found

    def schedules(self, after: int, most: int, *, behind: bool = False) -> list[tuple[int, ScheduleStatus]]:
        """Each with the number to pass as ``after`` for the next page."""
        return list(islice(schedules.statuses(self._engine, after, behind=behind), most))

    def health(self) -> health.Report:
        return health.read(self._engine, self._deployment())

    def now(self) -> datetime:
        """On the database's clock."""
        return to_datetime(self._engine.database.run(read_clock).now())

    def wait(self, seconds: float) -> None:
        """Between two looks at a run."""
        self._engine.wait(seconds)

    def _deployment(self) -> Deployment:
        return Deployment(self._engine, self._default_queue, simulated=self._simulated)
