"""The whole database at a glance, for monitoring."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from ..engine.core import Engine
from ..errors import WorkflowNotFound
from ..model import CAUSES, LIVE, LimitStatus, WorkflowStatus
from ..store.queries import browsing, health
from ..store.queries.health import Health
from ..store.queries.runs import summary
from ..values.clock import micros
from ..values.formats import Damaged, Unreadable
from . import limits
from .explaining import runs
from .explaining.deployment import Deployment

UNEXAMINED = "unexamined"
RUNS_PER_GROUP = 50
_ENDINGS = ("completed", "failed", "cancelled", "compensation_failed")
# Unless a job of theirs is due, the status of these is their cause.
_PLAIN = {WorkflowStatus.PAUSED.value: "paused", WorkflowStatus.WAITING_FOR_SIGNAL.value: "signal"}
_COMPENSATING = "compensating"


@dataclass(frozen=True)
class Report(Health):
    unfinished: dict[str, int]
    """By cause, with ``UNEXAMINED`` for those beyond the bound."""
    limits: list[LimitStatus]


def read(engine: Engine, deployment: Deployment) -> Report:
    republish = micros(engine.context.settings.republish_seconds)
    found = engine.database.run(lambda db: health.read(db, republish))
    totals = Counter({_COMPENSATING: found.compensating})
    for (_, status), count in found.runs.items():
        if status in LIVE:
            totals[status] += count
    unfinished = _by_cause(engine, deployment, totals, republish)
    return Report(**vars(found), unfinished=unfinished, limits=limits.statuses(engine))


def _by_cause(engine: Engine, deployment: Deployment, totals: Counter[str], republish: int) -> dict[str, int]:
    """Explains the runs whose jobs have waited longest, and then the oldest of each group in ``totals``."""
    causes = dict.fromkeys([*(cause for cause in CAUSES if cause not in _ENDINGS), UNEXAMINED], 0)
    left, seen = Counter(totals), set[int]()

    def examine(run_ids: list[int]) -> None:
        for run_id in sorted(set(run_ids) - seen):
            seen.add(run_id)
            try:
                view = engine.view(run_id)
                if view.run.is_over:
                    continue
                cause, status = runs.examine(view, deployment).cause, view.run.status.value
            except (WorkflowNotFound, Unreadable):
                continue  # one such run must not hide the others
            except Damaged:
                row = engine.database.run(partial(summary, run_id=run_id))
                cause, status = "unreadable", row and row.status
            if cause in causes:
                causes[cause] += 1
                left[status if status in LIVE else _COMPENSATING] -= 1

    examine(engine.database.run(lambda db: health.runs_with_oldest_jobs(db, republish, RUNS_PER_GROUP)))
    for group in totals:
        if group in _PLAIN:
            causes[_PLAIN[group]] += max(left[group], 0)
        elif left[group] > 0:
            equal = {"compensation": "running"} if group == _COMPENSATING else {"status": group}
            oldest = engine.database.run(partial(browsing.oldest_ids, most=RUNS_PER_GROUP, equal=equal))
            examine(oldest)
            causes[UNEXAMINED] += max(left[group], 0)
    return causes
