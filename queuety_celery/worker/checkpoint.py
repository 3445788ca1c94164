"""One attempt's use of its job's checkpoint."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from sqlalchemy import Connection

from ..engine.view import Context
from ..errors import InvalidPayload, PermanentError
from ..handlers.context import Stopped
from ..store.queries import checkpoints
from ..store.tables.job import Job
from ..values import codec
from .backlog import through_outage
from .job_kinds import KINDS
from .leases import Lease


class Checkpoint:
    def __init__(self, context: Context, job: Job, lease: Lease, is_stopping: Callable[[], bool]) -> None:
        """For an item of a batch, the lease is the batch's."""
        self._context = context
        self._job = job
        self._lease = lease
        self._is_stopping = is_stopping
        self._text: str | None = None
        self._numbers = count(1)
        self.is_saved = self.was_found = False
        self.stopped_because: str | None = None

    def _run(self, work: Callable[[Connection], Any]) -> Any:
        once = partial(self._context.database.run_autocommit, work)
        return through_outage(once, self._context.settings.lease_seconds)

    def read(self) -> Any:
        if self._text is None:
            row = self._run(partial(checkpoints.read, job=self._job))
            self._text, self.was_found = row.content if row else codec.encode(None), row is not None
        return codec.decode(self._text)

    def save(self, value: Any) -> None:
        try:
            text = codec.encode(value, "checkpoint")
        except InvalidPayload as error:
            raise PermanentError(str(error)) from None
        job, number, self.is_saved = self._job, next(self._numbers), True
        found = self._run(lambda db: checkpoints.save(db, self._lease.job, job.id, number, text))
        self._text = text
        if found is None:
            self.stopped_because = "this worker has lost its lease"
        elif not KINDS[type(job)].may_go_on(found[0], job, found[1].reading):
            self.stopped_because = "the run has stopped, or no longer needs this work"
        elif self._is_stopping():
            self.stopped_because = "the worker is shutting down"
        if self.stopped_because:
            raise Stopped(self.stopped_because)
