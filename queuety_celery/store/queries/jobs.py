"""Jobs as a run and a worker see them: written, claimed, leased and finished."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, and_, bindparam, literal_column, null, or_, select

from ...values.clock import Clock
from ...values.formats import FORMAT, Damaged, wrong_format
from ..db.columns import JobDocument, Row, member
from ..db.dialects import CommaJoined, Now, in_batches, using_index
from ..db.prepared import Packet, Prepared
from ..tables import schema
from ..tables.job import BY_KIND, PAUSED_JOBS, Job, JobStatus, JobTypes, WakeJob
from ..tables.run import Run
from ..tables.schema import runs as runs_table
from . import deleting, runs

LARGEST = 2**62  # leaves room to add to a BIGINT
_jobs = schema.jobs
_c = _jobs.c


def has_status(status: JobStatus) -> Any:
    return _c.status == literal_column(f"'{status.value}'")


IS_THIS = (_c.run_id == bindparam("of_run"), _c.id == bindparam("job_id"))
# The fence: a worker may touch a job only while the row still holds the token of its claim.
IS_MINE = (*IS_THIS, _c.claim == bindparam("token"))
_WORK_COLUMNS = (_c.kind, _c.queue, _c.priority, _c.task_number, _c.details, _c.due_at, _c.attempt)
JOB_COLUMNS = (_c.run_id, _c.id, *_WORK_COLUMNS, _c.status, _c.check_at, _c.claim, _c.worker, _c.task_id)

_INSERT = Prepared(_jobs.insert())
_CLAIM = Prepared(
    _jobs.update()
    .where(*IS_THIS, or_(has_status(JobStatus.SENT), has_status(JobStatus.PENDING)), _c.due_at <= Now())
    .values(
        status=literal_column("'running'"),
        attempt=_c.attempt + literal_column("1"),
        check_at=Now() + bindparam("lease"),
    )
)
_JOB_WORDS = (_c.kind, _c.priority, _c.task_number, _c.due_at, _c.attempt)
# A locking read, so that a proxy sends it to the primary. The run is in subqueries, which lock nothing.
_RUN_PARTS = [
    select(part).where(runs_table.c.id == bindparam("of_run")).scalar_subquery()
    for part in (CommaJoined(*runs.RUN_WORDS), *runs.RUN_TEXTS)
]
_READ_CLAIMED = Prepared(
    select(CommaJoined(*_JOB_WORDS), _c.queue, _c.details, *_RUN_PARTS).where(*IS_MINE).with_for_update()
)
# The same with less work for the server. A replica that lags does not have the claim, and finds nothing.
_READ_JUST_CLAIMED = Prepared(
    select(CommaJoined(*_JOB_WORDS), _c.queue, _c.details, CommaJoined(*runs.RUN_WORDS), *runs.RUN_TEXTS)
    .join_from(_jobs, runs_table, runs_table.c.id == _c.run_id)
    .where(*IS_MINE)
)
_READ_RUN_IF_MINE = Prepared(select(*_RUN_PARTS).select_from(_jobs).where(*IS_MINE).with_for_update())
_UNTIL_DUE = select(_c.due_at - Now()).where(*IS_THIS, has_status(JobStatus.SENT)).with_for_update()
_SET_LEASE = _jobs.update().where(*IS_MINE).values(check_at=Now() + bindparam("lease"))
_UPDATE_MINE = _jobs.update().where(*IS_MINE)
_REPLACE_MINE = Prepared(_UPDATE_MINE)
_DELETE_MINE = Prepared(_jobs.delete().where(*IS_MINE))
_UNCLAIM = _UPDATE_MINE.values(status="pending", check_at=Now(), attempt=_c.attempt - 1, claim=null())
_LOCK_MINE = select(_c.id).where(*IS_MINE).with_for_update()
_LOCK = select(*JOB_COLUMNS).where(*IS_THIS).with_for_update()
_LOCK_IF_LIMITED = Prepared(
    using_index(select(*JOB_COLUMNS), _jobs, "PRIMARY")
    .where(*IS_THIS, has_status(JobStatus.LIMITED))
    .with_for_update(skip_locked=True)
)
_IN_COLUMNS = Job.__struct_fields__[: Job.__struct_fields__.index("label")]
_UPDATE = Prepared(_jobs.update().where(*IS_THIS))


class Claim(NamedTuple):
    run_id: int
    id: str
    claim: int


def key_of(job: Job) -> dict[str, Any]:
    return {"of_run": job.run_id, "job_id": job.id}


def fence(job: Job) -> dict[str, Any]:
    return {"of_run": job.run_id, "job_id": job.id, "token": job.claim}


def parse(kind: str, details: Any) -> Job:
    """A job that has only the fields of the column ``details``."""
    try:
        if isinstance(details, dict) and msgspec.convert(details.get("format", FORMAT), int) > FORMAT:
            return msgspec.convert({key: details.get(key) for key in ("label", "headers")}, Job)
        if kind not in BY_KIND:
            raise Damaged(f"the job has the unknown kind {kind!r:.20}")
        return msgspec.convert(details, BY_KIND[kind])
    except msgspec.ValidationError as error:
        raise Damaged(f"the job's details are not valid: {error}") from None


def dump_details(job: Job) -> dict[str, Any]:
    return {key: value for key, value in msgspec.to_builtins(job).items() if key not in _IN_COLUMNS}


def to_job(row: Sequence[Any]) -> Job:
    """The row has ``JOB_COLUMNS``."""
    run_id, job_id, kind, queue, priority, number, details, due_at, attempt, status, *lease = row
    job = parse(kind, details)
    job.run_id, job.id, job.queue, job.priority, job.task_number = run_id, job_id, queue, priority, number
    job.due_at, job.attempt, job.status = due_at, attempt, member(JobStatus, status)
    job.check_at, job.claim, job.worker, job.task_id = lease
    # With any of these wrong, its message would reach no worker, or its row could not be written again.
    sound = {
        "id": job_id.isascii(),
        "queue": "\N{REPLACEMENT CHARACTER}" not in queue,
        "due_at": due_at < LARGEST,
        "attempt": attempt < 2**31 - 1,
        "task_number": 0 <= number < 2**63 - 1,
        "claim": job.claim is not None or job.status is not JobStatus.RUNNING,
    }
    if not all(sound.values()):
        raise Damaged(f"bad {', '.join(column for column in sound if not sound[column])}")
    return job


def _values(job: Job) -> dict[str, Any]:
    columns = dict(zip(_IN_COLUMNS, msgspec.structs.astuple(job), strict=False))
    return {**columns, "kind": job.kind, "status": job.status.value, "details": dump_details(job)}


def insert(packet: Packet, jobs: Sequence[Job]) -> None:
    packet.insert(_INSERT, map(_values, jobs))


def delete_if_mine(packet: Packet, job: Job, lost: type[Exception]) -> None:
    packet.add(_DELETE_MINE, fence(job), lost)


def replace_if_mine(packet: Packet, old: Job, new: Job, lost: type[Exception]) -> None:
    """Finish ``old`` and write ``new`` in one statement. Progress stays only with the same job."""
    values = {**_values(new), **fence(old)}
    if new.id != old.id:
        values["progress"] = None
    packet.add(_REPLACE_MINE, values, lost)


def claim(
    db: Connection,
    run_id: int,
    job_id: str,
    token: int,
    lease: int,
    worker: str,
    task_id: str,
    earlier: Sequence[int] = (),
) -> tuple[Job, Run, Clock] | None:
    """Take the job if it is due and nobody has it. One of the ``earlier`` tries may have taken it already."""
    key = {"of_run": run_id, "job_id": job_id}
    mark = {"lease": lease, "claim": token, "worker": worker, "task_id": task_id}
    packet = Packet(db).add(_CLAIM, {**key, **mark}).add(_READ_JUST_CLAIMED, {**key, "token": token})
    taken, read = packet.send()
    rows, to_read = _READ_JUST_CLAIMED.rows_of(read), [token] if taken.matched else [*earlier]
    asked_at = read.asked_at
    while not rows and to_read:
        token, asked_at = to_read.pop(), time.monotonic()
        rows = _READ_CLAIMED.read(db, {**key, "token": token})
    for words, queue, details, run_words, *run_texts in rows:
        if run_words is None:
            return None  # recovery drops the jobs of a run that is gone
        run, clock = runs.to_run(run_id, run_words, run_texts, asked_at)
        if words.count(",") != len(_JOB_WORDS) - 1:
            raise Damaged("the job has a bad kind or priority")
        kind, priority, number, due_at, attempt = words.split(",")
        work = (kind, queue, priority, int(number), details, int(due_at), int(attempt))
        job = to_job((run_id, job_id, *work, "running", clock.reading + lease, token, worker, task_id))
        if type(job) is Job:
            raise wrong_format(FORMAT + 1)
        if job.encrypted:
            JobDocument.decrypt(job.encrypted)  # which raises, and names the key
        return job, run, clock
    return None


def run_if_mine(db: Connection, job: Job, after: Packet | None = None) -> tuple[Run, Clock] | None:
    """The job's run as it stands, with no wait for its lock."""
    asked_at = time.monotonic()
    for words, *texts in (after or Packet(db)).read(_READ_RUN_IF_MINE, fence(job)):
        return None if words is None else runs.to_run(job.run_id, words, texts, asked_at)
    return None


def unclaim(db: Connection, run_id: int, job_id: str, token: int) -> None:
    db.execute(_UNCLAIM, {"of_run": run_id, "job_id": job_id, "token": token})


def give_back_if_mine(db: Connection, job: Job, pause: int) -> None:
    """Undo the claim and its attempt, without the run's lock. The relay publishes the job after the pause."""
    db.execute(_UNCLAIM.values(check_at=Now() + pause, details=dump_details(job)), fence(job))


def try_a_write(db: Connection) -> None:
    """It changes nothing, but a server that takes no writes refuses it."""
    unclaim(db, 0, "", 0)


def leave_to_others(
    db: Connection, run_id: int, job_id: str, token: int, pause: Callable[[int], int], lacks_key: str | None
) -> bool:
    """Give a claim back without parsing the job. ``pause`` gets how long it has been passed on.

    True the first time.
    """
    mine = {"of_run": run_id, "job_id": job_id, "token": token}
    for now, details in db.execute(select(Now(), _c.details).where(*IS_MINE).with_for_update(), mine).all():
        since = details.setdefault("missing_since", now)
        if lacks_key:
            details["lacks_key"] = lacks_key
        due_at = now + pause(now - since)
        db.execute(_UNCLAIM.values(check_at=due_at, due_at=due_at, details=details), mine)
        return bool(since == now)
    return False


def until_due(db: Connection, run_id: int, job_id: str) -> int | None:
    """Microseconds until a published job is due. None if there is no such job."""
    found: int | None = db.scalar(_UNTIL_DUE, {"of_run": run_id, "job_id": job_id})
    return found


def set_lease_if_mine(db: Connection, job: Job, lease: int, **also: Any) -> bool:
    return db.execute(_SET_LEASE, {**fence(job), "lease": lease, **also}).rowcount == 1


def renew_leases(db: Connection, jobs: Sequence[Job | Claim], lease: int) -> dict[int | None, bool]:
    """For each claim that still holds, whether it was renewed. A locked row is not waited for."""
    mine = or_(*(and_(_c.run_id == job.run_id, _c.id == job.id, _c.claim == job.claim) for job in jobs))
    claims = select(_c.claim).where(mine)
    free = db.scalars(claims.with_for_update(skip_locked=True)).all()
    renewable = [and_(_c.run_id == job.run_id, _c.id == job.id) for job in jobs if job.claim in free]
    if renewable:
        db.execute(_jobs.update().where(or_(*renewable)).values(check_at=Now() + lease))
    return {claim: claim in free for claim in (free if len(free) == len(jobs) else db.scalars(claims))}


def lock_if_mine(db: Connection, job: Job) -> bool:
    return db.execute(_LOCK_MINE, fence(job)).first() is not None


def lock(db: Connection, run_id: int, job_id: str) -> Job | None:
    row = db.execute(_LOCK, {"of_run": run_id, "job_id": job_id}).first()
    return None if row is None else to_job(row)


def lock_of_kinds(db: Connection, run_id: int, kinds: JobTypes) -> list[Job]:
    job_ids = sorted(db.scalars(select(_c.id).where(*_of_kinds(run_id, kinds))))
    return [job for job_id in job_ids if (job := lock(db, run_id, job_id))]


def lock_all_and_get_running(db: Connection, run_id: int) -> list[Job]:
    query = using_index(select(_c.id, _c.status), _jobs, "PRIMARY").where(_c.run_id == run_id)
    running = [row.id for row in db.execute(query.with_for_update()) if row.status == JobStatus.RUNNING]
    return [job for job_id in running if (job := lock(db, run_id, job_id))]


def _of_kinds(run_id: int, kinds: JobTypes) -> tuple[Any, ...]:
    return _c.run_id == run_id, _c.kind.in_([one.kind for one in kinds])


def delete_unclaimed(db: Connection, run_id: int, kinds: JobTypes, *, by_key: bool = False) -> None:
    """The row lock decides a race with a claim: a job is either deleted or left running."""
    deleting.delete(db, _jobs, *_of_kinds(run_id, kinds), ~has_status(JobStatus.RUNNING), by_key=by_key)


def any_of(db: Connection, run_id: int, kinds: JobTypes) -> bool:
    return db.scalar(select(_c.id).where(*_of_kinds(run_id, kinds)).limit(1)) is not None


def of_visit(db: Connection, run_id: int, visit: int, kinds: JobTypes) -> list[Job]:
    rows = db.execute(select(*JOB_COLUMNS).where(*_of_kinds(run_id, kinds))).all()
    return [job for job in map(to_job, rows) if job.visit == visit]


def hold_wake_job(db: Connection, run_id: int) -> bool:
    """Whether the run has a wake job, which nobody can then claim before this transaction ends."""
    # By the start of its id, so that the run's other jobs are neither read nor locked.
    is_wake_job = (_c.run_id == run_id, _c.id.like(f"{WakeJob.kind}.%"))
    query = using_index(select(_c.id), _jobs, "PRIMARY").where(*is_wake_job)
    unclaimed = query.where(~has_status(JobStatus.RUNNING)).limit(1)
    return db.scalar(unclaimed.with_for_update(skip_locked=True)) is not None


def has_lease(db: Connection, run_id: int) -> bool:
    """Whether a worker may be working on the run. No other can claim one of its jobs before the commit."""
    query = using_index(select(_c.status, _c.check_at > Now()), _jobs, "PRIMARY").where(_c.run_id == run_id)
    return any(
        status == JobStatus.RUNNING and is_ahead
        for status, is_ahead in db.execute(query.with_for_update()).all()
    )


def hold_back(db: Connection, run_ids: Collection[int], until: int) -> list[Row]:
    """Keep workers from starting these runs' work for a while. Returns the key and due time of each job."""
    query = using_index(select(_c.run_id, _c.id, _c.due_at), _jobs, "PRIMARY")
    which = (
        _c.run_id.in_(run_ids),
        _c.kind.in_([one.kind for one in PAUSED_JOBS]),
        ~has_status(JobStatus.RUNNING),
        _c.due_at < until,
    )
    rows = db.execute(query.where(*which).with_for_update()).all()
    db.execute(using_index(_jobs.update(), _jobs, "PRIMARY").where(*which).values(due_at=until))
    return list(rows)


def let_go(db: Connection, held: Sequence[Row], until: int) -> None:
    """Undo ``hold_back``. A message that came meanwhile has been spent, so the relay sends another."""
    left = db.scalars(
        select(_c.run_id).where(_c.run_id.in_({row[0] for row in held}), _c.due_at == until)
    ).all()
    for run_id, job_id, due_at in (row for row in held if row[0] in left):
        this = _jobs.update().where(_c.run_id == run_id, _c.id == job_id, _c.due_at == until)
        is_due = or_(has_status(JobStatus.SENT), has_status(JobStatus.PENDING))
        db.execute(
            this.where(is_due).values(status=JobStatus.PENDING.value, check_at=due_at or Now(), due_at=due_at)
        )
        db.execute(this.values(due_at=due_at))


def delete_all(db: Connection, run_id: int) -> None:
    db.execute(_jobs.delete().where(_c.run_id == run_id))


def take_parked(db: Connection, run_id: int) -> list[Job]:
    parked = (_c.run_id == run_id, has_status(JobStatus.PARKED))
    jobs = [to_job(row) for row in db.execute(select(*JOB_COLUMNS).where(*parked))]
    if jobs:
        db.execute(_jobs.delete().where(*parked))
    return jobs


def sample(db: Connection, run_id: int, most: int = 20) -> list[tuple[Job, str | None]]:
    """Enough of a run's jobs to say what it is doing, each with its progress."""
    query = select(*JOB_COLUMNS, _c.progress).where(_c.run_id == run_id).order_by(_c.id).limit(most)
    return [(to_job(row[:-1]), row.progress) for row in db.execute(query)]


def ticket_numbers(db: Connection, run_id: int) -> set[int]:
    rows = db.execute(select(_c.kind, _c.details).where(_c.run_id == run_id))
    return {ticket.number for row in rows if (ticket := parse(*row).ticket)}


def lock_if_limited(db: Connection, run_id: int, job_id: str) -> Job | None:
    """None also if somebody else has locked it."""
    found = _LOCK_IF_LIMITED.read(db, {"of_run": run_id, "job_id": job_id})
    return to_job(found[0]) if found else None


def save_release(db: Connection, job: Job) -> None:
    values = {"status": job.status.value, "check_at": job.check_at, "details": dump_details(job)}
    _UPDATE.write(db, {**key_of(job), **values})


def mark_limited(db: Connection, run_id: int, job_ids: Collection[str]) -> None:
    for batch in in_batches(job_ids):
        statement = using_index(_jobs.update(), _jobs, "PRIMARY").where(_c.run_id == run_id, _c.id.in_(batch))
        db.execute(statement.values(status=JobStatus.LIMITED.value, check_at=0))
