"""Which allowances a job or a run needs a slot of."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from ...limit import Limit, Path
from ...steps.outcomes import Fail
from ...store.queries import snapshots
from ...store.queries.tickets import TicketRow
from ...store.tables.job_details import BranchDetails, StartDetails, Ticket, UndoDetails
from ...store.tables.records import Job
from ...values import codec
from ...values.state import State
from .view import Context, View


class Need(NamedTuple):
    limit: Limit
    allowance: str
    fair_value: str | None


@dataclass
class SlotRequests:
    """What a transaction has done that concerns limits. It is settled last, after all runs' locks."""

    asked: list[tuple[Job, Sequence[Need]]] = field(default_factory=list)
    freed: dict[int, tuple[int, Ticket]] = field(default_factory=dict)
    """The run's id and the ticket, by its number."""
    to_check: set[int] = field(default_factory=set)
    """The runs that may have tickets whose jobs were deleted."""
    unsent: list[TicketRow] = field(default_factory=list)
    claimed: int | None = None
    """The ticket whose claim is known to have been counted."""
    is_second_try: bool = False
    has_room_for_run: bool = False
    """A caller's transaction has locked the allowances of its new run, and nothing is in the way."""
    locked: Any = None
    """The ``LockedAllowances``, once there are any."""


def digest(*parts: object) -> str:
    return sha256(codec.to_bytes(repr(parts))).hexdigest()[:32]


def of_job(view: View, job: Job) -> list[Need] | Fail:
    details, ledger = job.details, view.run.ledger
    if isinstance(details, StartDetails):
        return [] if ledger.starts_at or details.replaces else of_run(view)
    handler = view.context.registry.get(job.handler) if job.handler else None
    if handler is None or not handler.limits:
        return []
    state = view.state
    if isinstance(details, BranchDetails) and details.item is not None:
        state = state.merged({"item": details.item})
    elif isinstance(details, UndoDetails):
        state = State(view.query(lambda db: snapshots.state_of(db, job.run_id, details.position)), view.fetch)
    return of_state(view.context, handler.limits, state, held_by(view))


def of_run(view: View) -> list[Need] | Fail:
    limits, ledger = view.definition.limits, view.run.ledger
    if not (had := ledger.allowances):
        return of_state(view.context, limits, view.state, ledger.held_above)
    return [Need(limit, str(had[limit.name][0]), had[limit.name][1]) for limit in limits]


def named(needs: Iterable[Need], limit_name: str) -> Need:
    (found,) = (need for need in needs if need.limit.name == limit_name)
    return found


def held_by(view: View) -> list[str]:
    """The allowances of which the run, and the runs that wait for it, hold slots."""
    ledger = view.run.ledger
    return [*ledger.held_above, *(ledger.ticket.allowances.values() if ledger.ticket else ())]


def of_state(
    context: Context, limits: Iterable[Limit], state: State, held: Collection[str] = ()
) -> list[Need] | Fail:
    needs = []
    for limit in limits:
        key, fair_value = (_value(context, limit, path, state) for path in (limit.per, limit.fair_by))
        if isinstance(key, Fail):
            return key
        if isinstance(fair_value, Fail):
            return fair_value
        needs.append(Need(limit, digest(limit.name, key), fair_value))
        if needs[-1].allowance in held:
            return Fail(f"DefinitionError: {describe_nesting(limit.name)}", undo=False)
    return needs


def describe_nesting(name: str) -> str:
    return (
        f"a run holds a slot of the limit {name!r} while its own step, child or leg needs one too, so they "
        "could wait for each other for ever. Give the inner work a limit with another name."
    )


def _value(context: Context, limit: Limit, path: Path | None, state: State) -> str | Fail | None:
    if path is None:
        return None
    try:
        text = codec.encode(state.at([path] if isinstance(path, str) else path))
    except LookupError as missing:
        return Fail(
            f"InvalidState: the limit {limit.name!r} goes by {missing.args[0]}, which is missing. "
            "Put it in the payload, or return it from an earlier step."
        )
    plain = digest(json.dumps(json.loads(text), sort_keys=True))
    return context.keys.conceal(plain) if context.keys else plain
