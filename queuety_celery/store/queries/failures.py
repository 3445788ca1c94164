"""The attempts that failed, by their time."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select

from ..db.columns import Row
from ..db.dialects import using_index
from ..db.prepared import Prepared
from ..tables.schema import failures

INSERT = Prepared(failures.insert())
LONGEST_NAME = 200
_c = failures.c


def tally(db: Connection, since: int, workflow: str | None, most: int | None = None) -> Sequence[Row]:
    """Most attempts first. With ``most``, it counts only so many of the latest."""
    found: Any = using_index(select(failures), failures, "queuety_failures_time").where(_c.failed_at >= since)
    found = found if workflow is None else found.where(_c.workflow == workflow)
    c = (found.order_by(_c.failed_at.desc()).limit(most) if most else found).subquery().c
    group, attempts, last = (c.workflow, c.step, c.error), func.count(), func.max(c.failed_at)
    query = select(*group, attempts, func.count(c.run_id.distinct()), last).group_by(*group)
    return db.execute(query.order_by(attempts.desc(), last.desc())).all()
