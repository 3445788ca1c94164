"""One run, read once, and whatever else a screen or a page asks about it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..engine.transaction.view import View
from ..model import Explanation, WorkflowEvent, WorkflowSummary
from ..store.queries import browsing
from ..values.clock import to_datetime
from ..values.state import long_digests
from . import attachments, event_pages, explaining, fan_outs, following, jobs, previews, reading, route
from .explaining.deployment import Deployment
from .explaining.runs import child_of
from .route import Numbered, Route


@dataclass(frozen=True)
class BranchCounts:
    total: int
    succeeded: int
    failed: int
    in_flight: int


@dataclass(frozen=True)
class Compensation:
    """What one step or hook is owed. ``status`` is stored, running, done or failed."""

    step_name: str
    handler: str
    status: str
    passes: int


class RunReader:
    """It hides what ``queuety_redact`` names.

    Only ``step_marks``, ``news`` and the ``*_as_json`` methods read more as the run grows.
    """

    def __init__(self, view: View, deployment: Deployment) -> None:
        self._view = view
        self._deployment = deployment
        self._redactor = view.context.settings.redactor
        run, fan = view.run, view.run.visit.fan
        self.id = run.id
        self.definition = view.definition
        self.status = run.status
        self.compensation = run.compensation
        self.step = run.step
        self.is_live = run.live
        self.is_over = reading.is_over(run.status, run.compensation)
        self.is_undone = run.ledger.undoing
        self.is_in_delay = (run.visit.due_at or 0) > view.now
        self.finished_at = to_datetime(run.finished_at) if run.finished_at else None
        self.revision = run.revision
        self.visit_number = run.ledger.activation
        self.event_count = run.ledger.events
        self.key_count = len(run.entries)
        self.branches = BranchCounts(fan.total, fan.succeeded, fan.failed, fan.out) if fan else None

    @property
    def now(self) -> datetime:
        """On the database's clock."""
        return to_datetime(self._view.now)

    def summary(self) -> WorkflowSummary:
        return reading.summary_of(self._view)

    def explain(self) -> Explanation:
        return explaining.explain(self._view, self._deployment)

    def diagnose(self) -> explaining.Diagnosis:
        return explaining.diagnose(self._view, self._deployment)

    def jobs(self, most: int, *, time_limits: bool = False) -> list[jobs.JobSummary]:
        return jobs.busiest(self._view, self._deployment.default_queue, most, time_limits=time_limits)

    def expected_data(self) -> dict[str, Any]:
        return following.expected_data(self._view)

    def step_marks(self) -> dict[int, str]:
        return following.step_marks(self._view)

    def news(self, follower: following.Follower) -> Iterator[WorkflowEvent | following.Chunk]:
        return follower.news(self._view)

    def route(self, history: Sequence[Numbered] | None = None) -> Route:
        return route.read(self._view, history)

    def child(self) -> "RunReader | None":
        """That of the current step."""
        view = child_of(self._view)
        return RunReader(view, self._deployment) if view else None

    def fan_outs(self, taken: Route, asked: dict[int, int]) -> dict[int, fan_outs.FanOut]:
        return fan_outs.read(self._view, taken, asked)

    def payload(self, most_keys: int) -> attachments.Payload | None:
        return attachments.payload(self._view, most_keys)

    def artifacts(self, start: int, most: int, whole: str | None) -> list[attachments.ArtifactPreview]:
        return attachments.artifact_previews(self._view, start, most, whole)

    def streams(self, most: int, before: dict[int, int]) -> list[attachments.Stream]:
        return attachments.streams(self._view, most, before)

    def unused_signals(self, most: int, before: int | None) -> list[attachments.UnusedSignal]:
        return attachments.unused_signals(self._view, most, before)

    def events(
        self,
        limit: int,
        *,
        only: Collection[str] = (),
        without: Collection[str] = (),
        before: int | None = None,
        after: int | None = None,
    ) -> list[event_pages.PagedEvent]:
        """The first events ``after`` a number, or else the last. Oldest first either way."""
        return event_pages.read(self._view, limit, only=only, without=without, before=before, after=after)

    def branch_outcomes(self, most: int) -> list[str]:
        """Completed, failed or pending, for the first branches."""
        return self._view.query(lambda db: browsing.branch_outcomes(db, self.id, most))

    def compensations(self, under_way: Collection[str | None]) -> list[Compensation]:
        """Nothing until compensation has begun. A deadline's hook alone does not make the steps owed."""
        if self.compensation is None:
            return []
        return [
            Compensation(
                row.step_name,
                row.handler,
                "running" if row.status == "stored" and row.step_name in under_way else row.status,
                row.passes,
            )
            for row in self._view.query(lambda db: browsing.tally_snapshots(db, self.id))
            if self.is_undone or row.position < 0
        ]

    def state_previews(self, start: int, count: int) -> list[previews.Preview]:
        entries = previews.some(self._view.run.entries, start, count)
        return previews.shown(entries, previews.beginnings(self._view, [entries]), self._redactor)

    def state_as_json(self) -> str:
        return previews.as_one_object(self._view.state, self._redactor)

    def value_as_json(self, digest: str) -> str:
        entries = self._view.run.entries
        keys = (key for key in entries if long_digests({key: entries[key]}) == [digest])
        return self._redactor.encoded(
            self._view.fetch(digest), next(filter(self._redactor.hides, keys), None)
        )

    def output_as_json(self, event_number: int) -> str | None:
        return event_pages.output_as_json(self._view, event_number)
