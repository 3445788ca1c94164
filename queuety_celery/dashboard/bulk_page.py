"""Acting on what the list's filters find: a preview first, and then the progress."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from flask import abort, request

from .. import bulk
from ..admin import Admin, acting_as
from ..client import Queuety
from ..errors import QueuetyError
from ..values import parsing
from . import filters, mending

OPERATIONS = {operation.name: operation for operation in bulk.OPERATIONS}
# So that one request ends within a web server's usual time-out.
MOST_AT_ONCE = 1000
_SHOWN = 20


def preview(queuety: Queuety, name: str) -> dict[str, Any]:
    operation, wanted = OPERATIONS[name], _wanted()
    now = Admin(queuety).inspector.now()
    found = list(islice(operation.candidates(queuety, wanted), MOST_AT_ONCE + 1))
    ids, has_more = [run.workflow_id for run in found[:MOST_AT_ONCE]], len(found) > MOST_AT_ONCE
    shown = {"runs": found[:_SHOWN], "extras": Admin(queuety).inspector.extras(found[:_SHOWN])}
    upgrade = bulk.UpgradePreview()
    for run in found if name == "upgrade" else ():
        upgrade.add(Admin(queuety), run)
    return {"operation": operation, **shown, "upgrade": upgrade, "ids": ids, "has_more": has_more, "now": now}


def _wanted() -> bulk.Filter:
    if (wanted := filters.of_request()) == bulk.Filter():
        abort(400, "Choose a status or another filter first, so that this cannot reach every run by mistake.")
    return wanted


class Progress:
    """Reaches only the runs that the preview listed, and none that has ended again since."""

    def __init__(self, queuety: Queuety, name: str, actor: str) -> None:
        words = request.form.get("ids", "").split()
        are_ids = all(word.isascii() and word.isdigit() and len(word) < 19 for word in words)
        if len(words) > MOST_AT_ONCE or not are_ids:
            abort(400, "That is not the list of runs that the preview gave. Open the preview again.")
        self.operation = OPERATIONS[name]
        self.report = bulk.Report(matched=sorted(set(map(int, words))))
        self.problem: str | None = None
        self._actor = actor
        seen_at = parsing.moment(request.form.get("seen_at", ""))
        options: dict[str, Any] = {}
        if name == "upgrade":
            options = {
                "reason": mending.reason_in(request.form),
                "previewed": mending.previewed(request.form),
            }
        self._work = bulk.apply(queuety, self.operation, _wanted(), self.report, seen_at, **options)

    def __iter__(self) -> Iterator[int]:
        """Does the work, and says now and then how many runs it has been through."""
        with closing(self._work):
            for done in range(0, len(self.report.matched), 10):
                yield done
                try:
                    with acting_as(self._actor):
                        list(islice(self._work, 10))
                except QueuetyError as error:  # the page has begun, so it must say this itself
                    self.problem = str(error)
                    return
