"""What handlers have saved. A job keeps its id through attempts and retries, and so its checkpoint."""

from sqlalchemy import BigInteger, Connection, String, bindparam, or_, select

from ...values.clock import Clock
from ..db.columns import Encoded, Row
from ..db.dialects import Replace
from ..db.prepared import Packet, Prepared
from ..tables import schema
from ..tables.job import Job
from ..tables.run import Run
from . import jobs

_table, _job = schema.checkpoints, schema.jobs.c
_c = _table.c
_OWNER, _NUMBER = bindparam("owner", type_=String), bindparam("place", type_=BigInteger)
# The job's row is locked for the fence. The number keeps out what a broken connection left behind.
_NEW_ROW = (
    select(_job.run_id, _OWNER, _job.claim, _NUMBER, bindparam("text", type_=Encoded))
    .outerjoin_from(schema.jobs, _table, (_c.run_id == _job.run_id) & (_c.job_id == _OWNER))
    .where(*jobs.IS_MINE, or_(_c.claim.is_(None), _c.claim != _job.claim, _c.number < _NUMBER))
    .with_for_update()
)
_SAVE = Prepared(Replace(_table).from_select(list(_c), _NEW_ROW))


def save(db: Connection, claimed: Job, job_id: str, number: int, text: str) -> tuple[Run, Clock] | None:
    """In one round trip, which also reads the run. None if the claim is lost, and nothing was stored."""
    values = {**jobs.fence(claimed), "owner": job_id, "place": number, "text": text}
    return jobs.run_if_mine(db, claimed, Packet(db).add(_SAVE, values))


def read(db: Connection, job: Job) -> Row:
    """Its ``claim`` and ``content``, or None. A locking read, so that a proxy sends it to the primary."""
    query = select(_c.claim, _c.content).where(_c.run_id == job.run_id, _c.job_id == job.id)
    return db.execute(query.with_for_update()).first()


def delete(db: Connection, run_id: int) -> None:
    db.execute(_table.delete().where(_c.run_id == run_id))
