"""The few facts that the invariants need and that no public call gives. Only here do they meet the tables."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

import sqlalchemy
from sqlalchemy import func, select

from queuety_celery import step_context
from queuety_celery.operations import purge as purging
from queuety_celery.store.db.dialects import Now
from queuety_celery.store.queries.events import VISIT
from queuety_celery.store.queries.links import LinkStatus
from queuety_celery.store.queries.runs import load_details
from queuety_celery.store.tables import schema
from tests.proof import money

# A table with a run_id that is named nowhere here must have no rows for a run that has ended.
KEPT_UNTIL_PURGED = {
    "failures",
    "events",
    "blobs",
    "snapshots",
    "signals",
    "chunks",
    "artifacts",
    "search",
    "stray_branches",
    "checkpoints",
    "rounds",
}
KEPT_UNLESS_COMPLETED = {"branches"}
JUDGED_BY_STATUS = {"links"}
JUDGED_AS_SLOTS = {"tickets"}
_PREFIX = "queuety_"
_jobs, _links = schema.jobs.c, schema.links.c


def connected(queuety, work):
    """Calls ``work`` with a connection to the client's database."""
    return queuety._engine.database.run(work)


def tables_by_run(db):
    """The tables that have rows for each run, going by what the database itself says it has."""
    inspector, found = sqlalchemy.inspect(db), defaultdict(set)
    for name in inspector.get_table_names():
        if name.startswith(_PREFIX) and any(one["name"] == "run_id" for one in inspector.get_columns(name)):
            for (run_id,) in db.exec_driver_sql(f"SELECT DISTINCT run_id FROM {name}"):
                found[run_id].add(name.removeprefix(_PREFIX))
    # What a run shares with its legs is under the negative of its id. It belongs to whichever of them is
    # left.
    runs = schema.runs.c
    for shared in [run_id for run_id, names in found.items() if run_id < 0 and names == {"blobs"}]:
        if heir := db.scalar(
            select(func.min(runs.id)).where((runs.id == -shared) | (runs.parent_id == -shared))
        ):
            found[heir] |= found.pop(shared)
    return found


def runs_with_a_gap(db):
    """The timeline does not show the numbers of its events, nor how many there should be."""
    events, runs = schema.events.c, schema.runs.c
    query = select(events.run_id, func.count(), func.min(events.number), func.max(events.number))
    found = {run_id: numbers for run_id, *numbers in db.execute(query.group_by(events.run_id))}
    written = {
        run_id: load_details(text).events for run_id, text in db.execute(select(runs.id, runs.details))
    }
    return {run_id for run_id, count in written.items() if found.get(run_id) != [count, 1, count]}


@dataclass
class Numbering:
    """The numbers in a run's events that its timeline leaves out. An event goes by its place, from 1."""

    visit: int = 1
    """The one that the run is in."""
    visits: dict = field(default_factory=dict)
    """The visit that each event ended."""
    claims: dict = field(default_factory=dict)
    """The claims that each event ended. Those of a batch's items follow the batch's own."""
    last_branches: dict = field(default_factory=dict)
    """The last item of each event that stands for a whole batch."""

    def add(self, place, details):
        if VISIT in details:
            self.visits[place] = details[VISIT]
        items = 1
        if "last_branch" in details:
            self.last_branches[place] = details["last_branch"]
            items += details["last_branch"] - details["branch"]
        if "attempt" in details:
            self.claims[place] = range(details["claim"], details["claim"] + items)


def numberings(db):
    events, runs = schema.events.c, schema.runs.c
    found, places = defaultdict(Numbering), Counter()
    for run_id, text in db.execute(select(runs.id, runs.details)):
        found[run_id].visit = load_details(text).visit.number
    for run_id, details in db.execute(
        select(events.run_id, events.details).order_by(events.run_id, events.number)
    ):
        places[run_id] += 1
        found[run_id].add(places[run_id], details)
    return found


def legs_noted(db):
    """What its parent takes each leg to be, such as "counted" or "undone"."""
    query = select(_links.target_id, _links.status).where(_links.status != LinkStatus.AWAITED.value)
    return dict(db.execute(query).all())


def link_statuses(db):
    """Those of the links from each run, such as "awaited", or "open" for a child that it still follows."""
    found = defaultdict(set)
    for run_id, status in db.execute(select(_links.run_id, _links.status).distinct()):
        found[run_id].add(status)
    return found


def undos_noted(db):
    """The steps that each run knew it owed a compensation. Whether a step had begun does not always show."""
    snapshots, found = schema.snapshots.c, defaultdict(Counter)
    for run_id, step in db.execute(
        select(snapshots.run_id, snapshots.step_name).where(snapshots.position > 0)
    ):
        found[run_id][step] += 1
    return found


def tree_of(queuety, run_id):
    """The summaries of the run and of all below it, oldest first."""
    found = queuety._inspector.runs(1, run_id + 1)
    tree = [one for one in found if one.workflow_id == run_id]
    for one in tree:
        tree += queuety._inspector.runs(100, parent_id=one.workflow_id)
    return sorted(tree, key=lambda one: one.workflow_id)


def purge(queuety, run_ids):
    """One batch of a purge, on these runs alone. The others' histories are still to be checked."""
    engine = queuety._engine
    engine.database.transact(partial(purging._purge, engine.context, run_ids, 2**62))


def holds_slots(queuety, run_id):
    return queuety._engine.view(run_id).run.slots.ticket is not None


def runs_that_need_attention(db, prefix=money.PREFIX):
    """The id and the revision of the top-level runs that move money, and wait for somebody."""
    runs = schema.runs.c
    is_idle = runs.status.in_(["paused", "waiting_for_signal"]) | (runs.compensation == "failed")
    is_idle |= (runs.status == "failed") & runs.compensation.is_(None)
    rows = db.execute(select(runs.id, runs.revision, runs.name).where(is_idle, runs.parent_id.is_(None)))
    return [(row.id, row.revision) for row in rows if row.name.startswith(prefix)]


def held_signals(db):
    return db.scalar(select(func.count()).select_from(schema.held_signals))


def jobs(db):
    return db.scalar(select(func.count()).select_from(schema.jobs))


def moment_of_claim():
    """Inside a handler: in seconds on the database's clock, plus a constant. A rate counts claims."""
    return step_context()._job.check_at / 1e6


def leases_with_slots(db):
    """The handler and the item of each. One that has no slots was claimed only to be put in line."""
    leased = db.scalars(select(_jobs.details).where(_jobs.status == "running"))
    return [(details.get("handler"), details.get("item")) for details in leased if details.get("ticket")]


def jobs_for_workers(db, only_due=False):
    """The status and the attempt of each job that waits neither for a limit nor for its run to resume."""
    query = select(_jobs.run_id, _jobs.id, _jobs.status, _jobs.attempt).where(
        _jobs.status.not_in(["parked", "limited"]), *[_jobs.due_at <= Now()] * only_due
    )
    return {(job.run_id, job.id): (job.status, job.attempt) for job in db.execute(query)}


def leaked_slots(db):
    """Also while runs are under way, and also what ``list_limits`` does not count."""
    tickets, claims = db.execute(schema.tickets.select()).all(), db.execute(schema.claims.select()).all()
    in_use = {
        details["ticket"][0] for details in db.scalars(select(schema.jobs.c.details)) if "ticket" in details
    }
    runs = schema.runs.c
    unfinished = runs.status.not_in(["completed", "failed", "cancelled"]) | (runs.compensation == "running")
    holding = set(db.scalars(select(runs.id).where(unfinished)))
    parents = select(runs.parent_id).where(runs.parent_id.is_not(None))
    while above := set(db.scalars(parents.where(runs.id.in_(holding)))) - holding:
        holding |= above  # a failed run keeps its slot while its legs go on
    for ticket in tickets:
        if ticket.number not in in_use and not (
            ticket.job_id.startswith("start.") and ticket.run_id in holding
        ):
            yield f"leak: run {ticket.run_id} keeps a place in {ticket.limit_name}"
    for claim in claims:
        if claim.claimed_at is None and claim.ticket not in in_use:
            yield "leak: a claim is reserved for a job that is gone"
    for allowance in db.execute(schema.allowances.select()):
        rows = Counter(ticket.status for ticket in tickets if ticket.allowance == allowance.id)
        counted = (allowance.running, allowance.waiting, allowance.queued, allowance.claims)
        found = (
            *(
                rows["held"] + rows["unsent"] + rows["kept"],
                rows["waiting"] + rows["queued"] + rows["kept"],
                rows["queued"],
            ),
            sum(claim.allowance == allowance.id for claim in claims),
        )
        if counted != found:
            yield f"leak: {allowance.limit_name} counts {counted}, and has the rows {found}"
