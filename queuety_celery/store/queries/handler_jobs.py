"""For monitoring: the jobs whose handler is running, and those whose handler no worker has."""

from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import Connection, LargeBinary, func, select, type_coerce

from ...values.clock import SECOND
from ...values.formats import Damaged, Unreadable
from ..db.columns import PlainDocument
from ..db.dialects import using_index
from ..tables.job import JobStatus
from ..tables.schema import jobs
from .jobs import has_status

MOST_PASSED_ON = 1000
# A job that a worker has passed on is due again within this time.
_LONGEST_PAUSE = 30 * SECOND
_job = jobs.c
# As bytes, so that a damaged row hides no other and no encryption key is needed.
_DETAILS = type_coerce(_job.details, LargeBinary)
_IS_PACKED = func.substr(_DETAILS, 1, 1, type_=LargeBinary) == b"x"
_PASSED_ON = (
    using_index(select(_DETAILS), jobs, "queuety_jobs_check")
    .where(_job.due_at > 0, (func.instr(_DETAILS, b"missing_since") > 0) | _IS_PACKED)
    .limit(MOST_PASSED_ON)
)


class Attempt(NamedTuple):
    handler: str
    run_id: int
    claim: int
    """New for each attempt."""


def running(db: Connection, now: int) -> list[Attempt]:
    """Those whose lease holds."""
    is_held = has_status(JobStatus.RUNNING) & (_job.check_at > now)
    query = select(_DETAILS, _job.run_id, _job.claim).where(is_held)
    found = [Attempt(_handler(_parse(details)), *claim) for details, *claim in db.execute(query)]
    return [attempt for attempt in found if attempt.handler]


def missing(db: Connection, now: int, republish: int, *where: Any) -> Counter[str]:
    """How many jobs wait for each handler."""
    counts = Counter[str]()
    for status, until in ((JobStatus.PENDING, now), (JobStatus.SENT, now + republish)):
        query = _PASSED_ON.where(has_status(status), _job.check_at <= until + _LONGEST_PAUSE, *where)
        for details in map(_parse, db.scalars(query)):
            if "missing_since" in details and "lacks_key" not in details and (handler := _handler(details)):
                counts[handler] += 1
    return counts


def _parse(details: bytes) -> dict[str, Any]:
    try:
        document = PlainDocument().process_result_value(details, None)
    except (Damaged, Unreadable):
        return {}
    return document if isinstance(document, dict) else {}


def _handler(details: dict[str, Any]) -> str:
    handler = details.get("handler")
    return handler if isinstance(handler, str) else ""
