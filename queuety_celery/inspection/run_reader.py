"""One run, read once, and whatever else a screen or a page asks about it."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from ..engine.view import View
from ..model import Explanation, WorkflowSummary
from ..store.queries import browsing
from ..values.clock import to_datetime
from ..values.state import long_digests
from . import explaining, jobs, previews, reading, redacted, updates
from .explaining.deployment import Deployment
from .explaining.runs import child_of
from .updates import Cursor


@dataclass(frozen=True)
class BranchCounts:
    total: int
    succeeded: int
    failed: int
    in_flight: int


class RunReader:
    """It hides what ``queuety_redact`` names. The other modules of this package take its ``view``."""

    def __init__(self, view: View, deployment: Deployment) -> None:
        self.view = view
        self._deployment = deployment
        self._redactor = view.context.settings.redactor
        run, fan = view.run, view.run.visit.fan
        self.id = run.id
        self.definition = view.definition
        self.status = run.status
        self.compensation = run.compensation
        self.step = run.step
        self.is_live = run.live
        self.is_over = run.is_over
        self.is_undone = run.undo.has_begun
        self.is_in_doubt = run.undo.is_in_doubt
        self.is_exported = run.live and run.is_exported
        self.is_in_delay = (run.visit.due_at or 0) > view.now
        self.finished_at = to_datetime(run.finished_at) if run.finished_at else None
        self.revision = run.revision
        self.visit_number = run.visit.number
        self.event_count = run.events
        self.failed_branches = run.failed_branches
        self.key_count = len(run.entries)
        self.branches = BranchCounts(fan.total, fan.succeeded, fan.failed, fan.out) if fan else None

    @property
    def now(self) -> datetime:
        """On the database's clock."""
        return to_datetime(self.view.now)

    def summary(self) -> WorkflowSummary:
        return reading.summary_of(self.view)

    def explain(self) -> Explanation:
        return explaining.explain(self.view, self._deployment)

    def diagnose(self) -> explaining.Diagnosis:
        return explaining.diagnose(self.view, self._deployment)

    def jobs(self, most: int, *, time_limits: bool = False) -> list[jobs.JobSummary]:
        return jobs.busiest(self.view, self._deployment.default_queue, most, time_limits=time_limits)

    def news(self, cursor: Cursor) -> updates.Page:
        """Without the successes of branches, which a fan-out's counts sum up."""
        found = updates.page(self.view, cursor, without=["branch_completed"])
        redact = partial(redacted.event, self._redactor)
        shown = [replace(one, event=one.event and redact(one.event)) for one in found.updates]
        return found._replace(updates=shown)

    def child(self) -> "RunReader | None":
        """That of the current step."""
        view = child_of(self.view)
        return RunReader(view, self._deployment) if view else None

    def branch_outcomes(self, most: int) -> list[str]:
        """Completed, failed or pending, for the first branches."""
        return self.view.query(lambda db: browsing.branch_outcomes(db, self.id, most))

    def state_previews(self, start: int, count: int) -> list[previews.Preview]:
        entries = previews.some(self.view.run.entries, start, count)
        return previews.shown(entries, previews.beginnings(self.view, [entries]), self._redactor)

    def state_as_json(self) -> str:
        return previews.as_one_object(self.view.state, self._redactor)

    def value_as_json(self, digest: str) -> str:
        entries = self.view.run.entries
        keys = (key for key in entries if long_digests({key: entries[key]}) == [digest])
        return self._redactor.encoded(self.view.fetch(digest), next(filter(self._redactor.hides, keys), None))
