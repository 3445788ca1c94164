"""The way into this layer. Everything that it returns is plain values, or a ``RunReader`` that gives them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from ..engine.core import Engine
from ..errors import WorkflowNotFound
from ..model import Explanation, LimitStatus, WorkflowSummary
from ..store.db.database import read_clock
from ..values.clock import to_datetime
from ..values.formats import Damaged, MissingKey, Unreadable
from . import counts, filters, following, health, limits, reading
from .explaining.deployment import Deployment
from .run_reader import RunReader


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
        except MissingKey as error:
            return Explanation("handler_missing", f"The run cannot be read here. {error}", ())

    def explain_all(self, run_ids: Iterable[int]) -> dict[int, Explanation]:
        """It leaves out a run that is gone or cannot be read."""
        deployment, found = self._deployment(), {}
        for run_id in run_ids:
            with suppress(WorkflowNotFound, Unreadable, Damaged):
                found[run_id] = RunReader(self._engine.view(run_id), deployment).explain()
        return found

    def runs(self, limit: int, before: int | None = None, **wanted: Any) -> list[WorkflowSummary]:
        """Newest first. It takes the arguments of ``filters.checked``."""
        return reading.summaries(self._engine, filters.checked(**wanted), limit, before)

    def counts(
        self, *, name: str | None = None, idempotency_key: str | None = None, parent_id: int | None = None
    ) -> dict[str, counts.Count]:
        return self._engine.database.run(lambda db: counts.by_status(db, name, idempotency_key, parent_id))

    def undone(self, run_ids: Sequence[int]) -> set[int]:
        return following.undone(self._engine, run_ids)

    def health(self) -> health.Report:
        return health.read(self._engine, self._deployment())

    def limits(self) -> list[LimitStatus]:
        return limits.statuses(self._engine)

    def now(self) -> datetime:
        """On the database's clock."""
        return to_datetime(self._engine.database.run(read_clock).now())

    def wait(self, seconds: float) -> None:
        """Between two looks at a run."""
        self._engine.wait(seconds)

    def _deployment(self) -> Deployment:
        return Deployment(self._engine, self._default_queue, simulated=self._simulated)
