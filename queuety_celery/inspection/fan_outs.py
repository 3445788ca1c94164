"""How a run's fan-outs went: their counts, and the items that failed.

The branch rows tell while the run is at the step. They are then deleted, and the step's output tells, or else
the event that ended the visit.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from ..engine.view import View
from ..steps.fan_out import FanOutStep
from ..steps.for_each import ForEach
from ..store.queries import attachments, blobs, events, links, timeline
from ..store.queries.timeline import MILESTONES
from ..store.tables.run import Fan
from ..values import codec
from ..values.redaction import HIDDEN
from ..values.state import Entry
from . import previews
from .route import Route
from .wording import shorten

PAGE = 20
_ATTEMPTS_READ = 300
_BYTES_READ_UNASKED = 1_000_000
_LONGEST_ERROR = 1000
_COUNTS = re.compile(r'\{"mode":"\w+","quorum":\w+,"total":(\d+),"succeeded":(\d+),"failed":(\d+),"winner":')


@dataclass(frozen=True)
class FailedItem:
    position: int
    item: str | None
    """For a parallel step, the branch's handler or workflow. None if it is too long to read."""
    error: str
    leg_id: int | None = None


@dataclass(frozen=True)
class FanOut:
    step: int
    step_name: str
    total: int | None
    """None if the step left no tally: none of its items failed, and its reducer replaced the aggregate."""
    succeeded: int
    failed: int = 0
    failures: Sequence[FailedItem] = ()
    """A page of them. None are read from a long result unless they are asked for."""
    first_failure: int = 0
    faltering: Sequence[FailedItem] = ()
    """Items that have not ended, and whose last attempt failed. Only the latest attempts are read."""
    has_more_faltering: bool = False
    failed_attempts: int = 0
    """Counted only if there is no tally."""
    failures_kept: int | None = None
    """Set if no more than so many can be listed."""

    @property
    def unfinished(self) -> int:
        return 0 if self.total is None else self.total - self.succeeded - self.failed


def read(view: View, route: Route, asked: dict[int, int]) -> dict[int, FanOut]:
    """The last pass of each, by step, the newest first. ``asked`` has the first failure to give of a step."""
    run, found = view.run, {}
    if run.visit.fan:
        found[run.step] = _current(view, run.visit.fan, asked.get(run.step, 0))
    budget = _BYTES_READ_UNASKED
    for index, numbers in sorted(route.last_visit.items(), key=lambda visit: -visit[1].stop):
        step = view.definition.steps[index]
        if index in found or not isinstance(step, FanOutStep):
            continue
        details = view.query(partial(timeline.details, run_id=run.id, number=numbers[-1]))
        entry, visit = details.get("output", {}).get(step.aggregate_key), details.get(events.VISIT, 0)
        if (tally := details.get("fan")) and ("failures" in tally or not tally["failed"]):
            found[index] = _from_tally(view, index, visit, tally, asked.get(index, 0))
            continue
        if not isinstance(step, ForEach):
            continue
        if entry is None or not (counts := _COUNTS.match(_beginning(view, entry))):
            found[index] = _from_events(view, index, numbers)
            continue
        total, succeeded, failed = map(int, counts.groups())
        size, start = len(entry) if isinstance(entry, str) else int(entry[1]), asked.get(index, 0)
        failures = []
        if failed and (index in asked or size <= budget):
            budget -= size
            for one in _failures(view, entry)[start : start + PAGE]:
                item = codec.encode_trusted(one["item"])
                failures.append(_failed_item(view, index, one["index"], item, one["error_message"]))
        failures = _with_legs(view, index, visit, failures)
        found[index] = FanOut(index, step.title, total, succeeded, failed, failures, start)
    return found


def _from_tally(view: View, index: int, visit: int, tally: dict[str, Any], start: int) -> FanOut:
    kept = tally.get("failures", [])
    failures = _with_legs(
        view, index, visit, [_failed_item(view, index, *row) for row in kept[start : start + PAGE]]
    )
    counts = tally["total"], tally["succeeded"], tally["failed"]
    return FanOut(
        index, view.definition.steps[index].title, *counts, failures, start, failures_kept=len(kept)
    )


def _with_legs(view: View, index: int, visit: int, failures: list[FailedItem]) -> list[FailedItem]:
    if not (failures and view.definition.steps[index].legs()):
        return failures
    ids = view.query(lambda db: links.legs_at(db, view.run.id, visit, [one.position for one in failures]))
    return [replace(one, leg_id=ids.get(one.position)) for one in failures]


def _beginning(view: View, entry: Entry) -> str:
    if isinstance(entry, str):
        return entry
    begun = view.query(lambda db: blobs.beginnings(db, view.run.id, {entry[0]}, 200))
    return begun.get(entry[0], b"").decode(errors="replace")


def _failures(view: View, entry: Entry) -> list[dict[str, Any]]:
    """A reducer may have returned a tally of its own making."""
    listed = codec.decode(view.state.text(entry)).get("failures")
    found = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    return [one for one in found if one.keys() >= {"index", "item", "error_message"}]


def _from_events(view: View, index: int, numbers: range) -> FanOut:
    kinds = view.query(lambda db: timeline.tally(db, view.run.id, numbers))
    name, succeeded = view.definition.steps[index].title, kinds.get("branch_completed", 0)
    failed_attempts = kinds.get("attempt_failed", 0) + kinds.get("leg_failed", 0)
    return FanOut(index, name, None, succeeded, failed_attempts=failed_attempts)


def _current(view: View, fan: Fan, start: int) -> FanOut:
    run = view.run
    rows = view.query(lambda db: attachments.failed_branches(db, run.id, start, PAGE)) if fan.failed else ()
    errors, has_more = _last_errors(view) if fan.succeeded + fan.failed < fan.total else ({}, False)
    still_open = view.query(lambda db: attachments.open_branches(db, run.id, errors)) if errors else ()
    failures = _with_legs(
        view, run.step, run.visit.number, [_failed_item(view, run.step, *row) for row in rows]
    )
    faltering = [_failed_item(view, run.step, at, item, errors[at]) for at, item in still_open]
    counts = fan.total, fan.succeeded, fan.failed
    return FanOut(run.step, view.step.title, *counts, failures, start, faltering, has_more)


def _last_errors(view: View) -> tuple[dict[int, str], bool]:
    """By branch, and whether this visit has failed attempts that were not read."""
    kinds = ["attempt_failed", *MILESTONES]
    found = view.query(lambda db: timeline.read(db, view.run.id, _ATTEMPTS_READ, only=kinds))
    attempts = list(takewhile(lambda event: event.kind not in MILESTONES, reversed(found)))
    details = [event.details for event in reversed(attempts)]
    errors = {one["branch"]: one["error"] for one in details if "branch" in one}
    return errors, len(attempts) == _ATTEMPTS_READ


def _failed_item(view: View, index: int, position: int, item: str | None, error: str) -> FailedItem:
    step, redactor = view.definition.steps[index], view.context.settings.redactor
    shown: str | None
    if not isinstance(step, ForEach):
        assert isinstance(step, FanOutStep)
        shown = step.describe_branch(position)
    elif any(map(redactor.hides, [step.items_key, step.item_key, step.aggregate_key])):
        shown = HIDDEN
    else:
        shown = item and previews.brief(redactor.encoded(item))
    return FailedItem(position, shown, shorten(str(error), _LONGEST_ERROR))
