"""Finding runs that wait for each other in a circle: as awaited runs, as children, or for slots."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..failure import Failure, FailureKind
from ..store.queries import links, runs
from ..store.queries.links import LinkStatus
from ..values.formats import Damaged, Unreadable
from . import limits
from .transaction import Transaction

# A larger circle is not found. Whatever lies beyond this many runs is taken to be able to end.
_MOST_RUNS = 300


class _Waits(NamedTuple):
    """A run waits for these others, and can do without ``spare`` of them."""

    others: frozenset[int]
    spare: int = 0


def circle_through(tx: Transaction, run_id: int) -> list[int]:
    """The runs of the circle that this one is in, or none if it may yet go on."""
    found = _circle(_stuck(tx, run_id), run_id)
    # The runs are read one after the other, so a circle must be seen twice to be believed.
    return found if found and found == _circle(_stuck(tx, run_id), run_id) else []


def failure_for(circle: Sequence[int]) -> Failure:
    message = (
        f"the workflows {', '.join(map(str, circle)):.500} wait for each other, or for each other's slots, "
        "so none could ever end. This one has failed, with nothing undone, so that the others can go on. "
        "Retry it once they have ended, or cancel it."
    )
    return Failure(FailureKind.INVALID_STATE, message, undo=False)


def _circle(stuck: Mapping[int, set[int]], run_id: int) -> list[int]:
    def reached_from(start: int) -> set[int]:
        found, rest = set[int](), [start]
        while rest:
            rest += (new := stuck.get(rest.pop(), set()) - found)
            found |= new
        return found

    return sorted(other for other in reached_from(run_id) if run_id in reached_from(other))


def _stuck(tx: Transaction, run_id: int) -> dict[int, set[int]]:
    """The runs around this one that can never go on, each with those of them that it waits for."""
    waits: dict[int, list[_Waits]] = {}
    reached = [run_id]
    for one in reached:
        waits[one] = list(_waits_of(tx, one))
        further = {other for wait in waits[one] for other in wait.others}.difference(reached)
        reached += sorted(further)[: _MOST_RUNS - len(reached)]
    stuck = set(waits)
    while True:
        blocking = {
            one: [wait.others & stuck for wait in waits[one] if len(wait.others & stuck) > wait.spare]
            for one in stuck
        }
        if all(blocking.values()):
            return {one: set[int]().union(*others) for one, others in blocking.items()}
        stuck = {one for one in stuck if blocking[one]}


def _waits_of(tx: Transaction, run_id: int) -> Iterator[_Waits]:
    try:
        run = (
            tx.changes[run_id].run
            if run_id in tx.changes
            else runs.without_state(tx.db, [run_id]).get(run_id)
        )
    except (Damaged, Unreadable):
        return
    if run is None:
        return

    def linked(status: LinkStatus) -> frozenset[int]:
        return frozenset(link.target_id for link in links.having(tx.db, run_id, status, most=_MOST_RUNS))

    visit = run.visit
    if run.slots.has_tickets:
        yield from (
            _Waits(frozenset(holders), len(holders) - 1) for holders in limits.runs_in_the_way(tx.db, run_id)
        )
    if run.live and visit.wait and not visit.wait.for_signals and visit.wait.timeout_at is None:
        yield _Waits(linked(LinkStatus.AWAITED), max(visit.wait.spare, 0))
    if run.usage.started_workflows:
        fan = visit.fan if run.live else None
        yield _Waits(
            linked(LinkStatus.OPEN), fan.total - fan.failed - fan.needed if fan and fan.needed else 0
        )
        if visit.exit or not run.live:
            yield _Waits(linked(LinkStatus.UNDOING))
